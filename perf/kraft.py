"""Apache Kafka from a distribution's directory: in KRaft mode, on loopback, and warmed up."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from brokers import Brokers, scratch
from network import Host
from results import FLUSHING, KAFKA
from target import PATIENT, Target
from testbed import Server, free_ports, wait_until, write_settings

CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
# Both makes get this, so that neither's timer is what is measured.
PROMPT_CLEANER = "log.cleaner.backoff.ms=200"
SETTINGS = {
    "controller.listener.names": "CONTROLLER",
    "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
    "inter.broker.listener.name": "PLAINTEXT",
    "socket.send.buffer.bytes": -1,
    "socket.receive.buffer.bytes": -1,
    "replica.socket.receive.buffer.bytes": -1,
    "offsets.topic.replication.factor": 1,
    "group.initial.rebalance.delay.ms": 0,
    "log.retention.check.interval.ms": 1000,
    "log.segment.delete.delay.ms": 500,
    "log.initial.task.delay.ms": 1000,
    # A broker must not be given up while it is frozen.
    "broker.session.timeout.ms": 86_400_000,
} | dict([PROMPT_CLEANER.split("=")])

# Seconds of each load, 40 in all.
WARM_UP: dict[str, dict[str, float]] = {
    KAFKA: {
        "bulk": 3,
        "keyed": 6,
        "tiny": 4,
        "lone": 3,
        "bulk --mode=end-to-end": 3,
        "keyed --mode=end-to-end": 3,
        "lone --mode=end-to-end --group": 2,
        **{f"bulk --mode=end-to-end --compressible --codec={it}": 1.5 for it in CODECS[1:]},
    },
    FLUSHING: {"bulk": 2, "keyed": 4, "tiny": 2, "lone": 2},
}


class KafkaTarget(Target):
    def __init__(self, system: str, brokers: Brokers, directories: list[Path]) -> None:
        # log.flush.interval.messages is no more than the default of this setting.
        super().__init__(system, directories, *["flush.messages=1"] * (system == FLUSHING))
        self.running = brokers

    @property
    def brokers(self) -> Brokers:
        return self.running


class Kafka:
    def __init__(self, servers: list[Server], brokers: Brokers, started: float) -> None:
        self.servers, self.brokers, self.started = servers, brokers, started

    def target(self, system: str = KAFKA) -> Target:
        return KafkaTarget(system, self.brokers, [it.log.with_name("data") for it in self.servers])

    def send(self, how: signal.Signals) -> None:
        for server in self.servers:
            server.check()
            server.process.send_signal(how)

    @contextmanager
    def thawed(self, system: str) -> Iterator[Target]:
        """Afterwards it is empty, and frozen so that it takes nothing from the others."""
        self.send(signal.SIGCONT)
        target = self.target(system)
        yield target
        target.clear()
        self.send(signal.SIGSTOP)
        os.sync()

    def warm_up(self) -> None:
        """Gives the JIT 40 s of load for each broker."""
        for _ in self.servers:
            for system, loads in WARM_UP.items():
                with self.thawed(system) as target:
                    target.create("warm", 48)
                    for load, seconds in loads.items():
                        flags = f"--workload={load} --warmup=0 --duration={seconds}".split()
                        words = ["bench", "--topic=warm", "--write-existing", *flags]
                        # A cold cluster may time a request out, which does no harm here.
                        subprocess.run(self.brokers.words(*words), stdout=subprocess.DEVNULL)


def is_listening(server: Server, port: int) -> bool:
    server.check()
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running_kafka(home: Path, binary: Path, parent: Path, count: int) -> Iterator[Kafka]:
    """The first broker is also the only controller."""
    ports = free_ports()
    controller, *listeners = (next(ports) for _ in range(count + 1))
    heap = "2g" if count == 1 else "1g"
    with scratch(parent) as directory, ExitStack() as running:
        # Were KAFKA_JMX_OPTS empty, the scripts would start an agent that opens a port.
        java = ["env", "-u", "JMX_PORT", "KAFKA_JMX_OPTS=-Dkafka.jmx=off", f"LOG_DIR={directory}"]
        java += ["EXTRA_ARGS=", f"KAFKA_HEAP_OPTS=-Xms{heap} -Xmx{heap}"]
        servers = []
        for number, port in enumerate(listeners, 1):
            own, listener = directory / f"kafka-{number}", f"PLAINTEXT://127.0.0.1:{port}"
            settings = SETTINGS | {
                "node.id": number,
                "process.roles": "broker" + ",controller" * (number == 1),
                "listeners": listener + f",CONTROLLER://127.0.0.1:{controller}" * (number == 1),
                "advertised.listeners": listener,
                "controller.quorum.voters": f"1@127.0.0.1:{controller}",
                "log.dirs": own / "data",
            }
            storage = [*java, str(home / "bin/kafka-storage.sh"), "format", "-t", "A" * 20 + "pQ"]
            subprocess.check_output([*storage, "-c", write_settings(own, settings)])
            start = [*java, str(home / "bin/kafka-server-start.sh")]
            started = time.monotonic()
            servers.append(Server(Host(), own, start, settings))
            running.callback(servers[-1].end)
        address = ",".join(f"127.0.0.1:{it}" for it in listeners)
        brokers = Brokers(binary, address, [it.process.pid for it in servers])
        # A broker listens before it serves, but answers only once the controller has let it in.
        for server, port in zip(servers, listeners, strict=True):
            wait_until(partial(is_listening, server, port), "Kafka to listen")
            Brokers(binary, f"127.0.0.1:{port}", []).run("topics", "--list", *PATIENT)
        yield Kafka(servers, brokers, started)
