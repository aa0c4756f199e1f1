"""Metadata and the admin requests: topics, their settings, and the cluster."""

import uuid

import pytest

from harness import wait_until
from wire import LATEST, RETRIABLE, Connection, Error, batch, request

TOPIC, BROKER = 2, 4
FROM_TOPIC, FROM_BROKER, FROM_DEFAULT = 1, 4, 5
BAD_NAMES = ["../x", "/x", "a/b", ".", "..", "", "a b", "é", "a\0", "x" * 250]


def describe(client, kind, name, keys=None, **options):
    wanted = dict(resource_type=kind, resource_name=str(name), configuration_keys=keys)
    return client.ask("DescribeConfigs", 4, resources=[wanted], **options).results[0]


def settings(result):
    return {each.name: (each.value, each.config_source) for each in result.configs}


def test_an_empty_topic_list_means_all_only_in_metadata_0(client, topic):
    def listed(version, topics):
        return [each.name for each in client.ask("Metadata", version, topics=topics).topics]

    client.create(topic)
    assert topic in listed(0, [])
    for version in (1, 12):
        assert listed(version, []) == []
        assert topic in listed(version, None)


@pytest.mark.parametrize("version", [4, 12])
def test_surplus_bytes_after_a_metadata_request_are_ignored(client, topic, version):
    client.create(topic)
    client.send(request("Metadata", version, topics=None), surplus=b"\0\1\0")
    assert topic in [each.name for each in client.receive().topics]


def test_the_broker_describes_itself_alike_everywhere(broker, client):
    metadata, cluster = client.ask("Metadata", 12, topics=[]), client.ask("DescribeCluster", 1)
    itself = (metadata.controller_id, "127.0.0.1", broker.port)
    assert [(it.node_id, it.host, it.port) for it in metadata.brokers] == [itself]
    assert [(it.broker_id, it.host, it.port) for it in cluster.brokers] == [itself]
    assert (cluster.cluster_id, cluster.controller_id) == (metadata.cluster_id, itself[0])
    assert len(cluster.cluster_id) == 22
    old = client.ask("FindCoordinator", 0, key="group")
    [new] = client.ask("FindCoordinator", 4, coordinator_keys=["group"]).coordinators
    for found in (old, new):
        assert (found.error_code, found.node_id, found.host, found.port) == (Error.NONE, *itself)


def test_a_topic_is_found_by_name_and_by_id(client, topic):
    topic_id = client.create(topic, 3).topic_id
    wanted = [dict(name=None, topic_id=each) for each in (topic_id, uuid.uuid4())]
    reply = client.ask("Metadata", 12, topics=wanted)
    by_error, node = {each.error_code: each for each in reply.topics}, reply.brokers[0].node_id
    assert by_error.keys() == {Error.NONE, Error.UNKNOWN_TOPIC_ID}
    for found in (by_error[Error.NONE], client.metadata(topic)):
        assert (found.name, found.topic_id, found.is_internal) == (topic, topic_id, False)
        assert sorted(each.partition_index for each in found.partitions) == [0, 1, 2]
        for each in found.partitions:
            assert (each.leader_id, each.replica_nodes, each.isr_nodes) == (node, [node], [node])


def test_metadata_creates_a_topic_only_if_the_request_allows_it(client, topic):
    assert client.metadata(topic).error_code == Error.UNKNOWN_TOPIC_OR_PARTITION
    assert client.try_create(topic, validate_only=True).error_code == Error.NONE
    assert client.metadata(topic, create=True).error_code in {Error.NONE, *RETRIABLE}

    def accepted():
        error = client.produce(topic, batch(b"a")).error_code
        assert error in {Error.NONE, *RETRIABLE}
        return error == Error.NONE

    wait_until(accepted, "the new topic")
    assert client.offset(topic, LATEST).offset == 1


def test_creating_and_deleting_can_be_turned_off(new_broker, topic):
    broker = new_broker({"auto.create.topics.enable": False, "delete.topic.enable": False})
    with Connection(broker.start()) as client:
        assert client.metadata(topic, create=True).error_code == Error.UNKNOWN_TOPIC_OR_PARTITION
        client.create(topic)
        assert client.delete(name=topic).error_code == Error.TOPIC_DELETION_DISABLED


@pytest.mark.parametrize("name", BAD_NAMES, ids=range(len(BAD_NAMES)))
def test_a_bad_topic_name_is_refused_and_touches_no_file(broker, client, name):
    assert client.try_create(name).error_code == Error.INVALID_TOPIC_EXCEPTION
    assert client.metadata(name, create=True).error_code == Error.INVALID_TOPIC_EXCEPTION
    assert client.produce(name, batch(b"a")).error_code == Error.UNKNOWN_TOPIC_OR_PARTITION
    assert client.delete(name=name).error_code == Error.UNKNOWN_TOPIC_OR_PARTITION
    assert sorted(each.name for each in broker.directory.iterdir()) == ["data", "stderr"]


def test_the_longest_topic_name_works(broker, client, topic):
    name = topic.ljust(249, "x")
    client.create(name, 11)
    assert client.append(name, batch(b"a"), 10) == 0
    wait_until(lambda: broker.segments(name, 10), "the segment")
    assert client.delete(name=name).error_code == Error.NONE
    wait_until(lambda: not broker.segments(name, 10), "the segment to go")


@pytest.mark.parametrize("validate_only", [False, True])
@pytest.mark.parametrize(
    ("wish", "error"),
    [
        (dict(partitions=0), Error.INVALID_PARTITIONS),
        (dict(partitions=-2), Error.INVALID_PARTITIONS),
        (dict(replication_factor=0), Error.INVALID_REPLICATION_FACTOR),
        (dict(replication_factor=2), Error.INVALID_REPLICATION_FACTOR),
        (dict(settings={"retention.sm": 1}), Error.INVALID_CONFIG),
        (dict(settings={"retention.ms": "soon"}), Error.INVALID_CONFIG),
        (dict(configs=[dict(name="retention.ms", value=None)]), Error.INVALID_CONFIG),
        (dict(assignments=[dict(partition_index=0, broker_ids=[99])]), Error.INVALID_REQUEST),
        (
            dict(partitions=-1, assignments=[dict(partition_index=0, broker_ids=[99])]),
            Error.INVALID_REPLICA_ASSIGNMENT,
        ),
    ],
)
def test_a_topic_that_cannot_be_is_refused_with_a_reason(client, topic, wish, error, validate_only):
    reply = client.try_create(topic, validate_only=validate_only, **wish)
    assert reply.error_code == error and reply.error_message
    assert client.metadata(topic).error_code == Error.UNKNOWN_TOPIC_OR_PARTITION


def test_an_absurd_number_of_partitions_is_refused(client, topic):
    reply = client.try_create(topic, 2**31 - 1)
    assert reply.error_code != Error.NONE and reply.error_message


def test_a_name_can_be_taken_only_once(client, topic):
    client.create(f"{topic}.a")
    assert client.try_create(f"{topic}.a").error_code == Error.TOPIC_ALREADY_EXISTS
    assert client.try_create(f"{topic}_a").error_code == Error.INVALID_TOPIC_EXCEPTION
    twice = [dict(name=topic, num_partitions=1, replication_factor=1)] * 2
    reply = client.ask("CreateTopics", 7, topics=twice, timeout_ms=30_000)
    assert {each.error_code for each in reply.topics} == {Error.INVALID_REQUEST}


def test_replicas_can_be_assigned_by_hand(client, topic):
    node = client.ask("Metadata", 12, topics=[]).brokers[0].node_id
    assignments = [dict(partition_index=index, broker_ids=[node]) for index in range(2)]
    reply = client.try_create(topic, -1, assignments=assignments)
    assert (reply.error_code, reply.num_partitions, reply.replication_factor) == (Error.NONE, 2, 1)


def test_a_topic_reports_every_setting_when_created_and_when_asked(client, topic):
    created = client.create(topic, -1, {"retention.ms": 5_000_000})
    assert (created.num_partitions, created.replication_factor) == (1, 1)
    described = settings(describe(client, TOPIC, topic))
    assert settings(created) == described and len(described) == 36
    assert described["retention.ms"] == ("5000000", FROM_TOPIC)
    assert described["max.message.bytes"] == ("1048588", FROM_DEFAULT)


def test_chosen_settings_come_with_synonyms_and_documentation(client, topic):
    client.create(topic, settings={"segment.bytes": 5000})
    options = dict(include_synonyms=True, include_documentation=True)
    [setting] = describe(client, TOPIC, topic, ["segment.bytes", "nonsense"], **options).configs
    assert [(each.name, each.value, each.source) for each in setting.synonyms] == [
        ("segment.bytes", "5000", FROM_TOPIC),
        ("log.segment.bytes", "1073741824", FROM_DEFAULT),
    ]
    assert setting.documentation and setting.config_type == 3 and not setting.read_only
    assert describe(client, TOPIC, topic, ["segment.bytes"]).configs[0].synonyms == []


def test_describing_what_is_not_there_is_an_error(client, topic):
    assert describe(client, TOPIC, topic).error_code == Error.UNKNOWN_TOPIC_OR_PARTITION
    assert describe(client, TOPIC, "../x").error_code == Error.INVALID_TOPIC_EXCEPTION
    assert describe(client, BROKER, 99).error_code == Error.INVALID_REQUEST
    assert describe(client, BROKER, "one").error_code == Error.INVALID_REQUEST


def test_the_brokers_settings_reach_clients_and_topics(new_broker, topic):
    given = {"broker.id": 7, "broker.rack": "r1", "num.partitions": 3, "log.retention.hours": 2}
    with Connection(new_broker(given).start()) as client:
        [node] = client.ask("Metadata", 12, topics=[]).brokers
        assert (node.node_id, node.rack) == (7, "r1")
        assert settings(describe(client, BROKER, 7))["num.partitions"] == ("3", FROM_BROKER)
        assert len(wait_until(lambda: client.metadata(topic, create=True).partitions, topic)) == 3
        assert settings(describe(client, TOPIC, topic))["retention.ms"] == ("7200000", FROM_BROKER)


@pytest.mark.parametrize("by", ["name", "topic_id"])
def test_a_deleted_topic_is_gone_and_its_successor_is_empty(broker, client, topic, by):
    old = client.create(topic)
    client.append(topic, batch(b"old"))
    wait_until(lambda: broker.segments(topic), "the segment")
    assert client.delete(**{"name": None, by: getattr(old, by)}).error_code == Error.NONE
    wait_until(lambda: client.metadata(topic).error_code, "the topic to go")
    wait_until(lambda: not broker.segments(topic), "the segment to go")
    assert client.delete(name=topic).error_code == Error.UNKNOWN_TOPIC_OR_PARTITION
    assert client.create(topic).topic_id != old.topic_id
    assert client.read(topic) == []
    assert client.delete(name=None, topic_id=old.topic_id).error_code == Error.UNKNOWN_TOPIC_ID
    stale = client.fetch(topic, version=13, topic_id=old.topic_id)
    assert stale.error_code == Error.UNKNOWN_TOPIC_ID


def test_topics_their_settings_and_their_deletion_survive_a_kill(new_broker):
    def state():
        metadata = client.ask("Metadata", 12, topics=None)
        topics = {each.name: (each.topic_id, len(each.partitions)) for each in metadata.topics}
        return metadata.cluster_id, topics, settings(describe(client, TOPIC, "again"))

    broker = new_broker().start()
    with Connection(broker) as client:
        for name in ("gone", "again"):
            client.create(name, 2)
            client.append(name, batch(b"old", b"old"))
            client.delete(name=name)
        client.create("again", 3, {"segment.bytes": 5000})
        client.append("again", batch(b"new"))
        before = state()
    broker.kill()
    with Connection(broker.start()) as client:
        assert state() == before and before[1].keys() == {"again"}
        assert [record.value for record in client.read("again")] == [b"new"]
