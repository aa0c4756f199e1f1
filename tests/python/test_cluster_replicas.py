"""Where replicas go, who may lead, and how a broker that was away or is new catches up."""

from collections import Counter

import pytest

from cluster import verified_load
from harness import CPUS, wait_until
from wire import EARLIEST, Connection, Error, batch

NUMBERS = [str(number) for number in range(300)]


def test_a_wiped_disk_is_refilled_under_load(cluster, topic):
    cluster.create(topic, 4, {"segment.bytes": 10_000})
    with verified_load(cluster, topic):
        victim = cluster.leader(topic)
        victim.kill()
        victim.wipe()
        cluster.start()
    cluster.stop_and_compare(topic)


def test_nothing_is_lost_if_the_last_replica_to_die_returns_first_and_empty(cluster, topic):
    cluster.create(topic, "3:2:1")
    cluster.write(topic, NUMBERS[:100])
    cluster[1].kill()
    cluster.write(topic, NUMBERS[100:])
    cluster[2].kill()
    cluster.partitions(topic, lambda it: 2 not in it.isr_nodes)
    cluster[3].kill()
    cluster[3].wipe()
    for number in (3, 1):
        cluster[number].start()
        assert cluster.partitions(topic)[0].leader_id == -1
    assert cluster.start().read(topic) == NUMBERS
    cluster.stop_and_compare(topic)


def test_a_follower_catches_up_after_the_logs_start_has_passed_it(cluster, topic):
    def delete(client):
        topics = [dict(name=topic, partitions=[dict(partition_index=0, offset=200)])]
        return (
            client.ask("DeleteRecords", 1, topics=topics, timeout_ms=30_000).topics[0].partitions[0]
        )

    cluster.create(topic, "3:1:2", {"segment.bytes": 1000})
    cluster.write(topic, NUMBERS[:100])
    cluster[3].kill()
    for first in (100, 200):
        cluster.write(topic, NUMBERS[first : first + 100])
    assert cluster.at_leader(topic, delete).error_code == Error.NONE
    cluster.start().partitions(topic, lambda it: it.leader_id == 3)
    assert cluster.at_leader(topic, lambda it: it.offset(topic, EARLIEST)).offset == 200
    assert cluster.read(topic) == NUMBERS[200:]


def test_a_topic_that_was_deleted_while_a_replica_was_away_stays_deleted(cluster, topic):
    for name in (topic, "gone"):
        cluster.create(name, "3:1:2")
        cluster.write(name, ["old"])
    cluster.wait_until_healthy()
    cluster[3].stop()
    assert cluster[3].files("gone")
    cluster.tool("topics", "--delete", "--topic", f"{topic},gone")
    cluster.create(topic, "1:2")
    cluster.write(topic, ["new"])
    cluster.start()
    for node in cluster.nodes:
        wait_until(lambda node=node: not list(node.data.glob("gone-*")), "the files to go")
    wait_until(lambda: not list(cluster[3].data.glob(f"{topic}-*")), "the old files to go")
    assert cluster.read(topic) == ["new"]
    assert cluster.tool("topics", "--list").stdout.split() == [topic]


def test_a_single_node_becomes_a_cluster_whose_default_topics_grow_to_three_copies(new_cluster):
    def read_in_group(count):
        words = ["--topic", "default", "--group", "g", "--from-beginning", "--max-messages", count]
        return cluster.tool("consume", *words).stdout.split()

    cluster = new_cluster(size=1)
    cluster[1].settings["zookeeper.connect"] = None
    cluster[1].start()
    cluster.write("default", NUMBERS)
    cluster.tool(
        "topics",
        "--create",
        "--topic",
        "lone",
        "--replication-factor",
        1,
        "--config",
        "retention.ms=-1",
    )
    assert read_in_group(100) == NUMBERS[:100]
    cluster[1].stop()

    cluster[1].settings |= cluster.settings
    cluster.start()
    assert read_in_group(100) == NUMBERS[100:200]
    for size in (2, 3):
        cluster.add().start()
        for name in ("default", "__consumer_offsets"):
            cluster.wait_for_in_sync(name, *range(1, size + 1))
    assert cluster.partitions("lone")[0].replica_nodes == [1]
    assert "retention.ms=-1" in cluster.tool("topics", "--describe", "--topic", "lone").stdout
    cluster[1].kill()
    assert read_in_group(100) == NUMBERS[200:]


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
def test_brokers_may_differ_in_core_count_and_change_it(new_cluster, topic):
    cluster = new_cluster()
    cluster[1].settings["cpu.set"] = CPUS[0]
    cluster.start().create(topic, 7)
    with verified_load(cluster, topic):
        cluster[2].kill()
        cluster[2].settings["cpu.set"] = CPUS[1]
        cluster.start().wait_for_writes(topic)
    cluster.stop_and_compare(topic)


def test_replicas_and_leaders_are_spread_over_brokers_and_racks(new_cluster, topic):
    # A broker that is suspected just then would get no replicas.
    cluster = new_cluster({"broker.session.timeout.ms": 60_000}, size=4)
    for node, rack in zip(cluster.nodes, "aabb", strict=True):
        node.settings["broker.rack"] = rack
    cluster.start().tool(
        "topics", "--create", "--topic", topic, "--partitions", 12, "--replication-factor", 2
    )
    placed = [it.replica_nodes for it in cluster.partitions(topic)]
    racks = {it.node_id: it.rack for it in next(cluster.views([])).brokers}
    assert all({racks[number] for number in replicas} == {"a", "b"} for replicas in placed)
    assert set(Counter(number for replicas in placed for number in replicas).values()) == {6}
    assert set(Counter(replicas[0] for replicas in placed).values()) == {3}


def elect(cluster, topic, kind):
    with Connection(cluster.running[-1]) as client:
        wanted = [dict(topic=topic, partitions=[0])]
        reply = client.ask(
            "ElectLeaders", 2, election_type=kind, topic_partitions=wanted, timeout_ms=30_000
        )
    results = [it for each in reply.replica_election_results for it in each.partition_result]
    return reply.error_code or results[0].error_code


def test_elect_leaders_brings_back_the_preferred_one(new_cluster, topic):
    preferred, not_available, not_needed = 0, 80, 84
    cluster = new_cluster({"auto.leader.rebalance.enable": "false"}).start()
    cluster.create(topic, "2:1:3")
    cluster[2].stop()
    wait_until(lambda: elect(cluster, topic, preferred) == not_available, "a refusal")
    assert cluster.start().leader(topic).id != 2
    wait_until(lambda: elect(cluster, topic, preferred) == Error.NONE, "the election")
    cluster.partitions(topic, lambda it: it.leader_id == 2)
    wait_until(lambda: elect(cluster, topic, preferred) == not_needed, "nothing to do")


def test_a_write_needs_min_insync_replicas(cluster, topic):
    def outcome(name):
        return cluster.at_leader(name, lambda it: it.produce(name, batch(b"refused"))).error_code

    cluster.create(topic, "1:2:3")
    cluster.create("pair", "1:2")
    cluster.create("strict", "1:2:3", {"min.insync.replicas": 3})
    cluster[3].kill()
    cluster.wait_for_in_sync("strict", 1, 2)
    assert outcome("strict") == Error.NOT_ENOUGH_REPLICAS
    cluster.write(topic, ["two"])
    cluster[2].kill()
    cluster.wait_for_in_sync(topic, 1)
    assert outcome(topic) == Error.NOT_ENOUGH_REPLICAS
    problems = {it["topic"]: it["problem"] for it in cluster.status()["unhealthy_partitions"]}
    assert (problems[topic], problems["pair"]) == ("under_min_in_sync", "under_replicated")
    cluster.write("pair", ["one"])
    cluster.start().write(topic, ["three"])
    assert (cluster.read(topic), cluster.read("strict")) == (["two", "three"], [])


def test_a_replica_that_lacks_records_leads_only_when_the_operator_says_so(cluster):
    names, unclean = ["waiting", "by-setting", "by-election"], 1
    for name in names:
        cluster.create(name, "1:2")
        cluster.write(name, ["both"])
    cluster.wait_until_healthy()
    cluster[2].kill()
    for name in names:
        cluster.write(name, ["only-first"])
    cluster[1].kill()
    cluster[2].start()
    for name in names:
        cluster.partitions(name, lambda it: it.leader_id == -1)

    setting = "unclean.leader.election.enable=true"
    cluster.tool("configs", "--alter", "--topic", "by-setting", "--add-config", setting)
    wait_until(lambda: elect(cluster, "by-election", unclean) == Error.NONE, "the election")
    for name in names[1:]:
        cluster.write(name, ["after"])
    assert cluster.partitions("waiting")[0].leader_id == -1
    assert cluster.start().read("waiting") == ["both", "only-first"]
    for name in names[1:]:
        cluster.partitions(name, lambda it: it.leader_id == 1)
        assert cluster.read(name) == ["both", "after"]
