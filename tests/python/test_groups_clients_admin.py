"""Groups as others see them: through the clients' admin calls, and through Burrow."""

import json
import socket
import subprocess
from contextlib import contextmanager
from http.client import HTTPConnection

import pytest

from applications import APPLICATIONS, all_but, commit, commits, ends, fill, partitions
from harness import PATIENCE_S, free_port, wait_until
from wire import Connection

BURROW_SETTINGS = """
[zookeeper]
servers = ["127.0.0.1:{zookeeper_port}"]
# With no path to create, Burrow starts without an answer from ZooKeeper.
root-path = "/"

[client-profile.current]
kafka-version = "2.1.0"

[cluster.local]
class-name = "kafka"
client-profile = "current"
servers = ["{broker}"]
offset-refresh = 1

[consumer.local]
class-name = "kafka"
client-profile = "current"
cluster = "local"
servers = ["{broker}"]

[httpserver.default]
address = "127.0.0.1:{port}"
"""


def inspect(application, broker, group):
    """What `inspect` prints: the listed groups, the state, the members' shares and the commits."""
    lines = APPLICATIONS[application].run(broker, "inspect", group).stdout.splitlines()

    def events(wanted):
        return [rest for kind, *rest in map(str.split, lines) if kind == wanted]

    [[state]] = events("state")
    return {
        "listed": [group] in events("group"),
        "state": state,
        "members": {client_id: set(owned) for client_id, *owned in events("member")},
        "commits": {partition: int(offset) for partition, offset in events("offset")},
    }


@pytest.mark.parametrize("application", all_but("kcat"))
def test_a_group_is_listed_and_described_with_its_commits(
    broker, client, topic, new_group, application
):
    client.create(topic, 3)
    everything, group = partitions(topic, 3), new_group(broker, topic)
    group.start_at_zero(everything)
    first, second = group.join("confluent-kafka"), group.join("confluent-kafka")
    group.wait_to_share(everything)
    written = fill(broker, everything) + fill(broker, {f"{topic}:1"})
    group.wait_to_commit(written)

    shares = {"member-0": first.owned, "member-1": second.owned}
    expected = {"listed": True, "state": "Stable", "members": shares, "commits": ends(written)}
    assert inspect(application, broker, group.name) == expected
    first.close()
    second.close()
    assert inspect(application, broker, group.name) == expected | {"state": "Empty", "members": {}}


@pytest.mark.parametrize("application", all_but("kcat", "aiokafka"))
def test_a_group_can_be_deleted_once_it_is_empty(broker, client, topic, new_group, application):
    client.create(topic)
    group = new_group(broker, topic)
    member = group.join("confluent-kafka")
    written = fill(broker, partitions(topic, 1))
    group.wait_to_commit(written)

    refusal = APPLICATIONS[application].run(broker, "delete", group.name, check=False)
    assert refusal.returncode != 0 and "empty" in refusal.stderr.lower(), refusal.stderr
    assert commits(client, group.name) == ends(written)

    member.close()
    APPLICATIONS[application].run(broker, "delete", group.name)
    assert commits(client, group.name) == {}
    assert group.name not in [listed.group_id for listed in client.ask("ListGroups", 4).groups]


@contextmanager
def burrow(broker, directory):
    """Runs Burrow, and yields a function that gives a group's lag by partition."""
    port = free_port()

    def lags(group):
        assert process.poll() is None, "Burrow has ended"
        connection = HTTPConnection("127.0.0.1", port, PATIENCE_S)
        try:
            connection.request("GET", f"/v3/kafka/local/consumer/{group}")
            topics = json.load(connection.getresponse()).get("topics", {})
        except ConnectionRefusedError:
            return {}
        finally:
            connection.close()
        return {
            f"{topic}:{index}": partition["current-lag"]
            for topic, by_index in topics.items()
            for index, partition in enumerate(by_index)
        }

    # Only notifiers need ZooKeeper. Its port is held here, and refuses connections.
    with socket.socket() as zookeeper:
        zookeeper.bind(("127.0.0.1", 0))
        ports = dict(port=port, zookeeper_port=zookeeper.getsockname()[1])
        (directory / "burrow.toml").write_text(
            BURROW_SETTINGS.format(broker=broker.address, **ports)
        )
        with subprocess.Popen(["Burrow", "--config-dir", directory], cwd=directory) as process:
            try:
                yield lags
            finally:
                process.kill()


def test_burrow_reports_each_groups_lag(new_broker, topic, new_group, scratch):
    # Burrow takes half a second to open each partition.
    broker = new_broker({"offsets.topic.num.partitions": 3}).start()
    everything, group = partitions(topic, 2), new_group(broker, topic)
    first, second = sorted(everything)
    with Connection(broker) as client:
        client.create(topic, 2)
        member = group.join("java")
        group.wait_to_commit(fill(broker, everything, 10))
        member.close()
        commit(client, "behind", {first: 1, second: 4})
    fill(broker, {first}, 7)

    with burrow(broker, scratch) as lags:
        wait_until(lambda: lags(group.name) == {first: 7, second: 0}, "the lag of the group")
        wait_until(lambda: lags("behind") == {first: 16, second: 6}, "the lag of plain commits")

        written = fill(broker, {second}, 3)
        wait_until(lambda: lags(group.name) == {first: 7, second: 3}, "the lag to grow")
        group.join("confluent-kafka")
        group.wait_to_commit(written)
        wait_until(lambda: lags(group.name) == {first: 0, second: 0}, "the lag to vanish")
