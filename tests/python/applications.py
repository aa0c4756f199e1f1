"""Runs the programs of tests/clients, and keeps track of what they print."""

import os
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from harness import PATIENCE_S, ROOT, TARGET, run, wait_until
from wire import Connection, Error, batch

PROGRAMS = ROOT / "tests/clients"
OLD_KAFKA_PYTHON = Path(sys.prefix) / "old-kafka-python"
# These make a short-lived JVM start sooner.
JAVA = ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]

MEMBER = {
    "auto.offset.reset": "earliest",
    "auto.commit.interval.ms": 100,
    "heartbeat.interval.ms": 100,
    # Long enough that no live member expires on a busy machine.
    "session.timeout.ms": 15_000,
}
JAVA_MEMBER = MEMBER | {"fetch.max.wait.ms": 100, "metadata.max.age.ms": 500}
LIBRDKAFKA_MEMBER = MEMBER | {"fetch.wait.max.ms": 100, "topic.metadata.refresh.interval.ms": 500}


@dataclass
class Application:
    """A client's program, and the settings that make it a quick member of a group."""

    program: list
    member_settings: dict
    environment: dict = field(default_factory=dict)

    def invocation(self, broker, command, name, settings=None):
        """The program's arguments, and its environment."""
        settings = {"bootstrap.servers": broker.address} | (settings or {})
        pairs = [f"{key}={value}" for key, value in settings.items()]
        return [*self.program, command, name, *pairs], os.environ | self.environment

    def run(self, broker, command, name, **options):
        arguments, environment = self.invocation(broker, command, name)
        return run(*arguments, env=environment, **options)


KAFKA_PYTHON = [sys.executable, PROGRAMS / "with_kafka_python.py"]
APPLICATIONS = {
    "confluent-kafka": Application(
        [sys.executable, PROGRAMS / "with_confluent_kafka.py"], LIBRDKAFKA_MEMBER
    ),
    "kafka-python-2.0.2": Application(KAFKA_PYTHON, JAVA_MEMBER, {"PYTHONPATH": OLD_KAFKA_PYTHON}),
    "kafka-python": Application(KAFKA_PYTHON, JAVA_MEMBER),
    "aiokafka": Application([sys.executable, PROGRAMS / "with_aiokafka.py"], JAVA_MEMBER),
    "kcat": Application([PROGRAMS / "with_kcat.sh"], LIBRDKAFKA_MEMBER),
    "kafkajs": Application(
        ["node", PROGRAMS / "with_kafkajs.js"],
        JAVA_MEMBER,
        {"NODE_PATH": TARGET / "node/node_modules"},
    ),
    "java": Application(
        [*JAVA, "-cp", f"{TARGET}/java:{TARGET}/java/*", "JavaClient"], JAVA_MEMBER
    ),
}


def all_but(*left_out):
    return [name for name in APPLICATIONS if name not in left_out]


class Record(NamedTuple):
    partition: str
    offset: int
    key: str
    value: str


def partitions(topic, count):
    return {f"{topic}:{index}" for index in range(count)}


def fill(broker, wanted, count=5):
    """Appends `count` records to each of the wanted partitions, and returns them, sorted."""
    written = []
    with Connection(broker) as client:
        for partition in sorted(wanted):
            topic, index = partition.split(":")
            values = [os.urandom(8).hex() for _ in range(count)]
            base = client.append(topic, batch(*map(str.encode, values), key=b"key"), int(index))
            written += [Record(partition, base + n, "key", it) for n, it in enumerate(values)]
    return written


def ends(records):
    """What a group has committed once it has read `records`, which are in order of offset."""
    return {record.partition: record.offset + 1 for record in records}


def commits(client, group):
    return {
        f"{topic.name}:{partition.partition_index}": partition.committed_offset
        for topic in client.ask("OffsetFetch", 7, group_id=group, topics=None).topics
        for partition in topic.partitions
    }


def commit(client, group, offsets):
    """Commits `offsets` by partition for a group that has no members."""

    def accepted(partition, offset):
        topic, index = partition.split(":")
        wanted = dict(partition_index=int(index), committed_offset=offset, committed_metadata="")
        topics = [dict(name=topic, partitions=[wanted])]
        reply = client.ask("OffsetCommit", 8, group_id=group, member_id="", topics=topics)
        return reply.topics[0].partitions[0].error_code == Error.NONE

    client.ask("FindCoordinator", 3, key=group, key_type=0)
    wait_until(lambda: all(accepted(*each) for each in offsets.items()), "the coordinator")


class Member:
    """A running `consume`. Its errors go to the test's own output."""

    def __init__(self, arguments, environment, output):
        self.output = output
        with open(output, "ab") as file:
            self.process = subprocess.Popen(
                arguments, env=environment, stdin=subprocess.DEVNULL, stdout=file
            )
        self.ended = False

    def events(self, *kinds):
        assert self.ended or self.process.poll() is None, f"{self.process.args} ended by itself"
        *whole_lines, _ = self.output.read_text().split("\n")
        return [words for words in map(str.split, whole_lines) if words[0] in kinds]

    @property
    def rebalances(self):
        return [(kind, set(named)) for kind, *named in self.events("assigned", "revoked")]

    @property
    def owned(self):
        owned = set()
        for kind, named in self.rebalances:
            owned = owned | named if kind == "assigned" else owned - named
        return owned

    @property
    def records(self):
        events = self.events("record")
        return [Record(where, int(offset), key, value) for _, where, offset, key, value in events]

    def close(self):
        """Has the member commit and leave."""
        self.ended = True
        self.process.terminate()
        # The JVM reports the signal even after an orderly end.
        assert self.process.wait(PATIENCE_S) in (0, 128 + signal.SIGTERM)

    def kill(self):
        self.ended = True
        self.process.kill()
        self.process.wait()


class Group:
    """A consumer group, with every member that it has had."""

    def __init__(self, broker, subscription, directory):
        directory.mkdir()
        self.broker, self.subscription, self.directory = broker, subscription, directory
        self.name = directory.name
        self.members = []

    def start_at_zero(self, wanted):
        """Commits offset 0, so that members which join in a row need not look up the log's start.

        If a partition is revoked during that lookup, librdkafka goes on to read it unassigned, and
        delivers those records when it next owns it, whatever has been committed since.
        """
        with Connection(self.broker) as client:
            commit(client, self.name, dict.fromkeys(wanted, 0))

    def join(self, application, settings=None):
        chosen, client_id = APPLICATIONS[application], f"member-{len(self.members)}"
        identity = {"group.id": self.name, "client.id": client_id}
        settings = chosen.member_settings | identity | (settings or {})
        invocation = chosen.invocation(self.broker, "consume", self.subscription, settings)
        self.members.append(Member(*invocation, self.directory / client_id))
        return self.members[-1]

    @property
    def records(self):
        return sorted(record for member in self.members for record in member.records)

    def wait_to_share(self, wanted):
        """Waits until each wanted partition has one owner, and each live member owns some."""

        def shared():
            shares = [member.owned for member in self.members if not member.ended]
            return all(shares) and sorted(it for share in shares for it in share) == sorted(wanted)

        wait_until(shared, f"{self.name} to share its partitions")

    def wait_to_read(self, records):
        """Waits until the group has printed up to the last of `records` in each partition."""
        wanted = ends(records).items()
        wait_until(lambda: wanted <= ends(self.records).items(), f"{self.name} to read")

    def wait_to_commit(self, records):
        """Takes up to five seconds with kcat, whose interval between commits cannot be set."""
        self.wait_to_read(records)
        wanted = ends(records).items()
        with Connection(self.broker) as client:
            wait_until(lambda: wanted <= commits(client, self.name).items(), "the commits")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for member in self.members:
            member.kill()
            # pytest shows this if the test has failed.
            print(f"{self.name} {member.output.name}:\n{member.output.read_text()}")
