"""Runs a real ZooKeeper and a cluster of brokers, and brings faults upon them.

On a busy machine a broker may be suspected wrongly at any time. So whatever here depends on who
leads is tried again until it works.
"""

import json
import shutil
import signal
import socket
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress

from applications import JAVA
from harness import BINARY, PATIENCE_S, Broker, corelog, free_port, wait_until
from wire import LATEST, RETRIABLE, Connection

VIOLATIONS = ["lost", "doubled", "reordered", "misplaced", "changed"]


class ZooKeeper:
    """One server of Debian's package, which keeps its port and data over restarts."""

    def __init__(self, directory):
        directory.mkdir(exist_ok=True)
        self.directory, self.port, self.process = directory, free_port(), None
        self.address = f"127.0.0.1:{self.port}"

    def start(self):
        settings = {
            "clientPortAddress": "127.0.0.1",
            "clientPort": self.port,
            "dataDir": self.directory,
            "tickTime": 500,
            "maxClientCnxns": 0,
            "admin.enableServer": "false",
            "4lw.commands.whitelist": "srvr,dump",
        }
        file = write_properties(self.directory / "zoo.cfg", settings)
        server = "org.apache.zookeeper.server.ZooKeeperServerMain"
        self.process = subprocess.Popen(
            [*JAVA, "-cp", "/usr/share/java/zookeeper.jar", server, file]
        )
        wait_until(lambda: "Mode:" in self.ask("srvr"), "ZooKeeper")
        return self

    def ask(self, word):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 1) as server:
            server.sendall(word.encode())
            return server.makefile().read()
        return ""

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process:
            self.kill()


def write_properties(file, settings):
    file.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    return file


class Node(Broker):
    """A broker of a cluster."""

    def __init__(self, directory, number, settings):
        super().__init__(directory, {"broker.id": number, **settings})
        self.id, self.is_frozen = number, False

    def freeze(self):
        self.is_frozen = True
        self.process.send_signal(signal.SIGSTOP)

    def revive(self):
        """Undoes `freeze`, `kill` or `stop`."""
        if self.is_frozen:
            self.is_frozen = False
            self.process.send_signal(signal.SIGCONT)
        else:
            self.start()

    def wipe(self):
        shutil.rmtree(self.data)

    def files(self, topic):
        """The contents of the topic's segments, by their paths within the data directory."""
        segments = self.data.glob(f"{topic}-*/*.log")
        found = {str(it.relative_to(self.data)): it.read_bytes() for it in segments}
        return {path: contents for path, contents in found.items() if contents}

    def __exit__(self, *_):
        """A clean stop would wait for brokers that the test has left down."""
        if self.process:
            # pytest shows this if the test has failed.
            print(f"broker {self.id}:\n{self.log}")
            self.kill()
            assert "panicked" not in self.log


class Cluster:
    """Brokers with the ids from 1. It can stand in for a broker where only `address` is used."""

    def __init__(self, directory, zookeeper, size, settings=None):
        self.directory, self.zookeeper = directory, zookeeper
        self.chroot = f"/{uuid.uuid4().hex}"
        self.settings = {"zookeeper.connect": zookeeper.address + self.chroot, **(settings or {})}
        self.nodes, self.stack = [], ExitStack()
        for _ in range(size):
            self.add()

    def add(self):
        number = len(self.nodes) + 1
        node = Node(self.directory / f"broker-{number}", number, self.settings)
        self.nodes.append(self.stack.enter_context(node))
        return node

    def __getitem__(self, number):
        return self.nodes[number - 1]

    @property
    def address(self):
        return ",".join(node.address for node in self.nodes)

    @property
    def running(self):
        return [node for node in self.nodes if node.process and not node.is_frozen]

    def start(self):
        """Starts all that are not running, at the same moment."""
        for node in [node.launch() for node in self.nodes if not node.process]:
            node.await_ready()
        self.wait_until_healthy()
        return self

    def tool(self, *words, **options):
        return corelog(*words, "--bootstrap-server", self.address, **options)

    def status(self):
        servers = ",".join(node.address for node in self.running)
        words = ["cluster", "status", "--json", "--bootstrap-server", servers]
        return json.loads(corelog(*words, check=False).stdout)

    def wait_until_healthy(self):
        """Waits until every broker knows of all the others, and sees every replica in sync."""

        def is_content(view):
            partitions = [partition for topic in view.topics for partition in topic.partitions]
            return (
                len(view.brokers) == len(self.nodes)
                and view.controller_id > 0
                and all(it.leader_id > 0 for it in partitions)
                and all(len(it.isr_nodes) == len(it.replica_nodes) for it in partitions)
            )

        wait_until(lambda: all(map(is_content, self.views(None))), "the cluster to be healthy")

    def views(self, topics):
        """Each running broker's metadata."""
        for node in self.running:
            with Connection(node) as client:
                yield client.ask("Metadata", 12, topics=topics, allow_auto_topic_creation=False)

    def agreed(self, topics, extract, what):
        """Waits until all running brokers give the same true value, and returns it."""

        def common():
            first, *others = map(extract, self.views(topics))
            return all(other == first for other in others) and first

        return wait_until(common, what)

    def running_one(self, number):
        return next((node for node in self.running if node.id == number), None)

    def controller(self):
        return self.agreed([], lambda view: self.running_one(view.controller_id), "a controller")

    def partitions(self, topic, condition=lambda _: True):
        """Waits until each meets `condition`, and returns them by index."""

        def extract(view):
            found = sorted(view.topics[0].partitions, key=lambda it: it.partition_index)
            return all(map(condition, found)) and found

        return self.agreed([dict(name=topic)], extract, f"the partitions of {topic}")

    def leader(self, topic, index=0):
        return self[
            self.partitions(topic, lambda it: self.running_one(it.leader_id))[index].leader_id
        ]

    def wait_for_in_sync(self, topic, *numbers):
        self.partitions(topic, lambda it: set(it.isr_nodes) == set(numbers))

    def plain_leader(self, topic):
        """A broker that leads some of the topic's partitions, and is not the controller."""

        def extract(view):
            leaders = {it.leader_id for it in view.topics[0].partitions} - {view.controller_id}
            return self.running_one(min(leaders, default=None))

        return self.agreed([dict(name=topic)], extract, "a leader beside the controller")

    def create(self, topic, layout, settings=None):
        """`layout` is a number of partitions with three replicas, or an assignment like "1:2"."""
        words = ["--replica-assignment", layout]
        if isinstance(layout, int):
            words = ["--partitions", layout, "--replication-factor", 3]
        words += [f"--config={key}={value}" for key, value in (settings or {}).items()]
        create = ["topics", "--create", "--if-not-exists", "--topic", topic, *words]
        wait_until(lambda: self.tool(*create, check=False).returncode == 0, f"{topic} to be made")
        self.leader(topic)

    def at_leader(self, topic, call, index=0):
        """The first reply to `call(connection)` whose error, if any, is a lasting one."""

        def attempt():
            with Connection(self.leader(topic, index)) as client:
                reply = call(client)
                return reply.error_code not in RETRIABLE and [reply]

        return wait_until(attempt, f"the leader of {topic}-{index}")[0]

    def ends(self, topic):
        def end(index):
            return self.at_leader(topic, lambda it: it.offset(topic, LATEST, index), index).offset

        return [end(it.partition_index) for it in self.partitions(topic)]

    def wait_for_writes(self, topic):
        """Waits until each partition has taken records since this was called."""
        before = self.ends(topic)
        wait_until(lambda: all(map(int.__gt__, self.ends(topic), before)), f"writes to {topic}")

    def write(self, topic, values):
        lines = "".join(f"key\t{value}\n" for value in values)
        self.tool("produce", "--topic", topic, "--property", "parse.key=true", input=lines)

    def read(self, topic, *flags):
        """The topic's values, as kcat reads them."""
        return self.running[0].kcat("-C", "-e", "-q", "-t", topic, *flags).stdout.split()

    def stop_and_compare(self, topic):
        """Stops all brokers cleanly. The topic must be on each, and the same to the byte."""
        self.wait_until_healthy()
        for node in self.nodes:
            node.stop()
        first, *others = [node.files(topic) for node in self.nodes]
        sizes = [{path: len(data) for path, data in it.items()} for it in (first, *others)]
        assert first and all(other == sizes[0] for other in sizes)
        assert not [path for other in others for path in first if other[path] != first[path]]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        return self.stack.__exit__(*exception)


@contextmanager
def background(*words, **options):
    """A command of corelog's that is killed on leaving."""
    with subprocess.Popen([BINARY, *map(str, words)], text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def verifier(broker, topic, *flags):
    target = ["--bootstrap-server", broker.address, "--topic", topic, "--write-existing"]
    return background("bench", "verify", "--json", *target, *flags, stdout=subprocess.PIPE)


def verdict(process):
    """Ends a verifier, and returns its report."""
    process.terminate()
    return json.loads(process.communicate(timeout=2 * PATIENCE_S)[0])


@contextmanager
def verified_load(cluster, topic):
    """Writes to all partitions meanwhile. No send may fail, and nothing may be violated."""
    with verifier(cluster, topic, "--rate", 500) as process:
        cluster.wait_for_writes(topic)
        yield
        cluster.wait_for_writes(topic)
        report = verdict(process)
    assert process.returncode == 0 and report["acknowledged"] > 0, report
    assert not any(report[key] for key in ["failed", *VIOLATIONS]), report
