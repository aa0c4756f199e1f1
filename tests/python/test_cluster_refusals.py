"""A slip in a broker's settings stops its start, and deletes nothing."""

import pytest

from cluster import Node
from harness import free_port
from test_process import refusal


def contents(node):
    return {file: file.read_bytes() for file in node.data.rglob("*") if file.is_file()}


@pytest.fixture
def stopped(new_cluster):
    """A stopped cluster of one, whose topic `kept` must have outlived the test."""
    cluster = new_cluster(size=1).start()
    cluster.write("kept", ["precious"])
    cluster[1].stop()
    before, settings = contents(cluster[1]), dict(cluster[1].settings)
    yield cluster
    assert contents(cluster[1]) == before
    cluster[1].settings = settings
    assert cluster.start().read("kept") == ["precious"]


def test_a_broker_id_that_is_in_use_is_refused(new_cluster, scratch, topic):
    cluster = new_cluster(size=1).start()
    cluster.write(topic, ["before"])
    message = refusal(Node(scratch / "twin", 1, cluster.settings))
    assert "broker.id" in message and cluster[1].address in message
    cluster.write(topic, ["after"])
    assert cluster.read(topic) == ["before", "after"]


def test_a_directory_of_another_cluster_is_refused(stopped, new_cluster):
    other = new_cluster(size=2)
    other[2].start()
    stopped[1].settings |= other.settings
    message = refusal(stopped[1])
    assert str(stopped[1].data) in message and "cluster" in message
    assert [it["id"] for it in other.status()["brokers"]] == [2]


def test_an_empty_zookeeper_is_refused_and_stays_empty(stopped):
    stopped[1].settings["zookeeper.connect"] += "-mistyped"
    for _ in range(2):
        assert "-mistyped" in refusal(stopped[1])


def test_a_zookeeper_that_does_not_answer_is_named(stopped):
    address = f"127.0.0.1:{free_port()}"
    stopped[1].settings |= {"zookeeper.connect": address, "zookeeper.connection.timeout.ms": 500}
    assert address in refusal(stopped[1])


def test_a_clusters_directory_does_not_start_as_a_single_node(stopped):
    stopped[1].settings["zookeeper.connect"] = None
    assert "zookeeper.connect" in refusal(stopped[1])


def test_a_single_nodes_data_cannot_join_a_cluster_that_exists(new_cluster):
    cluster = new_cluster(size=2)
    cluster[1].start()
    cluster[2].settings["zookeeper.connect"] = None
    cluster[2].start().kcat("-P", "-t", "kept", input="precious\n")
    cluster[2].stop()
    before = contents(cluster[2])
    cluster[2].settings |= cluster.settings
    assert str(cluster[2].data) in refusal(cluster[2])
    assert contents(cluster[2]) == before
