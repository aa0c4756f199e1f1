"""Brokers and ZooKeeper fail under load, and nothing acknowledged is lost, doubled or reordered."""

import itertools
import signal
import subprocess
import threading
from contextlib import contextmanager

import pytest

from applications import APPLICATIONS, commits, ends, partitions
from cluster import Cluster, Node, ZooKeeper, verified_load
from harness import PATIENCE_S, wait_until
from wire import Connection, Error, batch

FAULTS = pytest.mark.parametrize("fault", [Node.kill, Node.freeze])
CLIENTS = pytest.mark.parametrize("application", ["confluent-kafka", "java"])
# These let a client notice a frozen broker soon.
IMPATIENT = {"request.timeout.ms": 3000, "socket.connection.setup.timeout.ms": 1000}
PRODUCERS = {
    "java": IMPATIENT | {"metadata.max.age.ms": 1000},
    "confluent-kafka": IMPATIENT
    | {
        "enable.idempotence": "true",
        "socket.timeout.ms": 3000,
        "topic.metadata.refresh.interval.ms": 1000,
    },
}
VICTIMS = {"leader": Cluster.plain_leader, "controller": lambda cluster, _: cluster.controller()}


def fail_and_recover(cluster, topic, victim, fault):
    fault(victim)
    cluster.wait_for_writes(topic)
    victim.revive()
    cluster.wait_until_healthy()


@FAULTS
@pytest.mark.parametrize("victim", VICTIMS)
def test_a_failover_under_load_violates_nothing_and_leaves_equal_logs(
    cluster, topic, victim, fault
):
    cluster.create(topic, 6, {"segment.bytes": 10_000})
    with verified_load(cluster, topic):
        fail_and_recover(cluster, topic, VICTIMS[victim](cluster, topic), fault)
    cluster.stop_and_compare(topic)


@contextmanager
def counting_producer(cluster, topic, application):
    """Sends 0, 1, 2 and so on meanwhile, and yields the list of them. All must be acknowledged."""
    invocation = APPLICATIONS[application].invocation
    words, environment = invocation(cluster, "produce", topic, PRODUCERS[application])
    sent, done = [], threading.Event()

    def feed():
        with process.stdin:
            while not done.wait(0.005):
                print(len(sent), len(sent), file=process.stdin, flush=True)
                sent.append(len(sent))

    with subprocess.Popen(words, env=environment, stdin=subprocess.PIPE, text=True) as process:
        threading.Thread(target=feed).start()
        try:
            yield sent
            done.set()
            assert process.wait(2 * PATIENCE_S) == 0
        finally:
            done.set()
            process.kill()


@FAULTS
@CLIENTS
def test_real_clients_ride_through_the_failure_of_a_leader_and_the_controller(
    cluster, topic, new_group, application, fault
):
    cluster.create(topic, 3)
    member = new_group(cluster, topic).join(application)
    with counting_producer(cluster, topic, application) as sent:
        cluster.wait_for_writes(topic)
        for choose in VICTIMS.values():
            fail_and_recover(cluster, topic, choose(cluster, topic), fault)
    stored = [list(map(int, cluster.read(topic, "-p", index))) for index in range(3)]
    assert all(values == sorted(values) for values in stored)
    assert sorted(itertools.chain(*stored)) == sent
    wanted = {(f"{topic}:{i}", *pair) for i, it in enumerate(stored) for pair in enumerate(it)}
    wait_until(lambda: len(set(member.records)) >= len(sent), "the group to read all")
    assert {(it.partition, it.offset, int(it.value)) for it in member.records} == wanted


def coordinator(cluster, group):
    def found():
        with Connection(cluster.running[0]) as client:
            return cluster.running_one(
                client.ask("FindCoordinator", 3, key=group, key_type=0).node_id
            )

    return wait_until(found, f"a coordinator of {group}")


def committed(cluster, group):
    """Nothing, until the coordinator has loaded the group."""
    with Connection(coordinator(cluster, group)) as client:
        return commits(client, group)


@CLIENTS
def test_a_group_and_its_commits_fail_over(cluster, topic, new_group, application):
    def write_and_commit(values):
        cluster.write(topic, values)
        wait_until(lambda: {it.value for it in group.records} >= set(values), "the group to read")
        wait_until(lambda: committed(cluster, group.name) == ends(group.records), "the commits")

    cluster.create(topic, 1)
    group = new_group(cluster, topic)
    first = group.join(
        application, {"default.api.timeout.ms": 5000} if application == "java" else {}
    )
    group.wait_to_share(partitions(topic, 1))
    write_and_commit(["a", "b"])
    cluster.wait_until_healthy()
    (victim := coordinator(cluster, group.name)).kill()
    write_and_commit(["c"])
    first.close()

    victim.start()
    cluster.wait_until_healthy()
    coordinator(cluster, group.name).kill()
    assert wait_until(lambda: committed(cluster, group.name), "the commits") == {f"{topic}:0": 3}
    second = group.join(application)
    write_and_commit(["d"])
    assert [record.value for record in second.records] == ["d"]


def test_a_new_leader_knows_a_retry_and_no_producer_id_is_given_twice(cluster, topic):
    def new_writer(node):
        def granted():
            with Connection(node) as client:
                reply = client.ask("InitProducerId", 1, transactional_id=None)
                return reply.error_code == Error.NONE and (reply.producer_id, reply.producer_epoch)

        return wait_until(granted, "a producer id")

    def send(data):
        def stored():
            reply = cluster.at_leader(topic, lambda client: client.produce(topic, data))
            return reply.error_code == Error.NONE and [reply.base_offset]

        return wait_until(stored, "the batch to be stored")[0]

    cluster.create(topic, 1)
    writers = [new_writer(node) for node in cluster.nodes]
    sent = [batch(b"%d" % number, writer=writers[0], sequence=number) for number in range(4)]
    assert [send(data) for data in sent[:3]] == [0, 1, 2]
    for choose in (lambda: cluster.leader(topic), cluster.controller):
        cluster.wait_until_healthy()
        (victim := choose()).kill()
        assert [send(data) for data in sent] == [0, 1, 2, 3]
        writers.append(new_writer(victim.start()))
    assert cluster.read(topic) == ["0", "1", "2", "3"] and len(set(writers)) == 5


def test_a_rolling_restart_fails_no_send_and_leaders_go_back(cluster, topic):
    cluster.create(topic, 6)
    with verified_load(cluster, topic):
        for node in cluster.nodes:
            fail_and_recover(cluster, topic, node, Node.stop)
        cluster.partitions(topic, lambda it: it.leader_id == it.replica_nodes[0])
    cluster.stop_and_compare(topic)


def test_writes_and_reads_go_on_while_zookeeper_is_down(new_cluster, scratch, topic):
    with ZooKeeper(scratch / "zookeeper") as zookeeper:
        # Nobody could replace a broker that a busy machine gets suspected just before the outage.
        settings = {"broker.session.timeout.ms": 10_000, "zookeeper.session.timeout.ms": 1000}
        cluster = new_cluster(settings, zookeeper.start()).start()
        cluster.create(topic, 3)
        cluster.create("other", 1)
        cluster.write("other", ["before"])
        with verified_load(cluster, topic):
            zookeeper.kill()
            # At the load's rate, this lasts longer than a session.
            wanted = sum(cluster.ends(topic)) + 1500
            wait_until(lambda: sum(cluster.ends(topic)) > wanted, "writes without ZooKeeper")
            cluster.write("other", ["during"])
            assert cluster.read("other") == ["before", "during"]
            zookeeper.start()
            cluster.create("later", 1)
            fail_and_recover(cluster, topic, cluster.controller(), Node.kill)


def test_expired_sessions_heal_by_themselves(new_cluster, zookeeper, topic):
    def enrolled():
        return zookeeper.ask("dump").count(f"{cluster.chroot}/corelog/brokers/")

    cluster = new_cluster({"zookeeper.session.timeout.ms": 2000}).start()
    cluster.create(topic, 3)
    with verified_load(cluster, topic):
        wait_until(lambda: enrolled() == 3, "the brokers' nodes")
        for node in cluster.nodes:
            node.freeze()
        wait_until(
            lambda: "Sessions" in (it := zookeeper.ask("dump")) and cluster.chroot not in it,
            "expiry",
        )
        for node in cluster.nodes:
            node.revive()
        wait_until(lambda: enrolled() == 3, "the brokers' new nodes")
        cluster.create("later", 1)
    cluster.stop_and_compare(topic)


@CLIENTS
def test_a_consumer_finds_where_an_unclean_leader_has_diverged(
    cluster, topic, new_group, application
):
    def wait_to_read(values):
        wait_until(lambda: {it.value for it in member.records} >= set(values), f"{values}")

    cluster.create(topic, "1:2", {"unclean.leader.election.enable": "true"})
    member = new_group(cluster, topic).join(application)
    cluster.write(topic, ["kept"])
    wait_to_read(["kept"])
    cluster.wait_until_healthy()
    cluster[2].kill()
    cluster.write(topic, ["lost-1", "lost-2"])
    wait_to_read(["lost-2"])

    # It sleeps until the new log has passed its position, so that only the epochs can tell.
    member.process.send_signal(signal.SIGSTOP)
    cluster[1].kill()
    cluster[2].start()
    cluster.write(topic, new := ["new-1", "new-2", "new-3"])
    member.process.send_signal(signal.SIGCONT)
    wait_to_read(new)
    assert {(it.offset, it.value) for it in member.records} >= set(enumerate(new, 1))
