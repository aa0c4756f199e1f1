"""ZooKeepers and brokers with default settings, on any hosts, ready for faults."""

import json
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from brokers import Brokers
from network import Host

ZOOKEEPER_JAR = Path("/usr/share/java/zookeeper.jar")
PATIENCE_S = 300
# The keys of `bench verify` that must be 0.
VIOLATIONS = ["lost", "doubled", "reordered", "misplaced", "changed"]


def wait_until(condition: Callable[[], object], what: str, pause_s: float = 0.2) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"timed out waiting for {what}")
        time.sleep(pause_s)


def free_ports() -> Iterator[int]:
    """Ports below the ephemeral range, so that no client takes one while its server restarts."""
    for port in range(30_000, 32_768):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        yield port


def write_settings(home: Path, settings: Mapping[str, object]) -> Path:
    home.mkdir(exist_ok=True)
    file = home / "server.properties"
    file.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    return file


class Server:
    """A process whose last argument is its file of settings."""

    def __init__(
        self, host: Host, home: Path, program: list[str], settings: Mapping[str, object]
    ) -> None:
        file, self.log = write_settings(home, settings), home / "log"
        self.host, self.command = host, [*host.enter, *program, str(file)]
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log)

    def end(self, how: signal.Signals = signal.SIGKILL) -> None:
        self.process.send_signal(how)
        self.process.wait()

    def check(self) -> None:
        if self.process.poll() is not None:
            sys.exit(f"{self.command} has ended:\n{self.log.read_text()[-4000:]}")


class Cluster:
    def __init__(self, binary: Path) -> None:
        self.binary = binary
        self.zookeepers: list[Server] = []
        # Both by broker id.
        self.brokers: dict[int, Server] = {}
        self.addresses: dict[int, str] = {}

    def clients(self, without: int | None = None) -> Brokers:
        ids = [it for it in self.brokers if it != without]
        address = ",".join(self.addresses[it] for it in ids)
        return Brokers(self.binary, address, [self.brokers[it].process.pid for it in ids])

    def status(self) -> Any:
        """None while no broker answers."""
        words = self.clients().words("cluster", "status", "--json")
        return json.loads(subprocess.run(words, capture_output=True).stdout or "null")

    def create(self, topic: str, partitions: int, *settings: str) -> None:
        flags = [f"--topic={topic}", f"--partitions={partitions}", "--replication-factor=3"]
        self.clients().run("topics", "--create", *flags, *(f"--config={it}" for it in settings))
        self.settle()

    def until_whole(self) -> None:
        """Waits until all brokers are up, and all replicas in sync."""

        def is_whole() -> bool:
            for server in [*self.zookeepers, *self.brokers.values()]:
                server.check()
            status = self.status()
            return bool(
                status and status["healthy"] and len(status["brokers"]) == len(self.brokers)
            )

        wait_until(is_whole, "the cluster to be whole")

    def settle(self) -> None:
        """Waits until it is whole, and the preferred replicas lead."""

        def is_settled() -> bool:
            self.until_whole()
            topics = json.loads(self.clients().run("topics", "--describe", "--json"))
            partitions = [partition for topic in topics for partition in topic["partitions"]]
            return all(it["leader"] == it["replicas"][0] for it in partitions)

        wait_until(is_settled, "the cluster to settle")

    def ends(self, topic: str) -> set[bytes]:
        return set(self.clients().run("offsets", f"--topic={topic}").split())

    def until_written(self, topic: str, earlier_ends: set[bytes]) -> None:
        wait_until(lambda: earlier_ends.isdisjoint(self.ends(topic)), "a write to every partition")

    @contextmanager
    def verifying(self, topic: str, rate: int) -> Iterator[dict[str, Any]]:
        """Runs `bench verify` meanwhile. Afterwards the result holds its report."""
        flags = [f"--topic={topic}", f"--rate={rate}", "--request-timeout-ms=1000"]
        words = self.clients().words("bench", "verify", "--json", "--write-existing", *flags)
        report: dict[str, Any] = {}
        before = self.ends(topic)
        with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
            try:
                self.until_written(topic, before)
                yield report
                process.terminate()
                report |= json.loads(process.communicate(timeout=PATIENCE_S)[0])
            finally:
                process.kill()


@contextmanager
def running_cluster(
    binary: Path,
    directory: Path,
    zookeeper_hosts: Sequence[Host] = (Host(),),
    broker_hosts: Sequence[Host] = (Host(),) * 3,
) -> Iterator[Cluster]:
    if not ZOOKEEPER_JAR.exists():
        sys.exit("ZooKeeper is not installed; on Debian, run: sudo apt-get install zookeeper")
    cluster, ports, ensemble = Cluster(binary), free_ports(), []
    main = "org.apache.zookeeper.server.quorum.QuorumPeerMain"
    java = ["java", "-Xmx512m", "-XX:+UseSerialGC", "-cp", str(ZOOKEEPER_JAR), main]
    common = {"tickTime": 500, "initLimit": 20, "syncLimit": 5, "admin.enableServer": "false"}
    for number, host in enumerate(zookeeper_hosts, 1):
        common[f"server.{number}"] = f"{host.ip}:{next(ports)}:{next(ports)}"

    with ExitStack() as servers:
        for number, host in enumerate(zookeeper_hosts, 1):
            home, port = directory / f"zookeeper-{number}", next(ports)
            home.mkdir()
            (home / "myid").write_text(str(number))
            own = {"dataDir": home, "clientPortAddress": host.ip, "clientPort": port}
            cluster.zookeepers.append(Server(host, home, java, common | own))
            servers.callback(cluster.zookeepers[-1].end)
            ensemble.append(f"{host.ip}:{port}")
        for number, host in enumerate(broker_hosts, 1):
            home, address = directory / f"broker-{number}", f"{host.ip}:{next(ports)}"
            settings = {
                "broker.id": number,
                "listeners": f"PLAINTEXT://{address}",
                "log.dirs": home / "data",
                "zookeeper.connect": ",".join(ensemble),
            }
            cluster.brokers[number] = Server(host, home, [str(binary), "serve"], settings)
            servers.callback(cluster.brokers[number].end)
            cluster.addresses[number] = address
        cluster.settle()
        yield cluster
