"""Changing topics and brokers while they run, and describing partitions page by page."""

import kafka
import pytest
from confluent_kafka import KafkaException
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
)

from harness import PATIENCE_S
from test_topics import BROKER, FROM_BROKER, FROM_DEFAULT, FROM_TOPIC, TOPIC, describe, settings
from wire import CODECS, MESSAGES, Connection, Error, batch, batches, values

SET, DELETE, APPEND, SUBTRACT = range(4)
FOR_THIS_BROKER, FOR_ALL_BROKERS = 2, 3
THIS_BROKER, ALL_BROKERS = "1", ""
TEXT = b"compressible " * 100


def resource(kind, name, *edits):
    """Each edit is a setting's name, an operation and a value."""
    configs = [dict(name=key, config_operation=how, value=value) for key, how, value in edits]
    return dict(resource_type=kind, resource_name=name, configs=configs)


def edit(client, kind, name, *edits, **options):
    wanted = [resource(kind, name, *edits)]
    return client.ask("IncrementalAlterConfigs", 1, resources=wanted, **options).responses[0]


def change(client, kind, name, key, value):
    """Sets a setting, or with None deletes it."""
    reply = edit(client, kind, name, (key, DELETE if value is None else SET, value))
    assert reply.error_code == Error.NONE, reply


def replace(client, kind, name, overrides, **options):
    configs = [dict(name=key, value=value) for key, value in overrides.items()]
    wanted = [dict(resource_type=kind, resource_name=name, configs=configs)]
    return client.ask("AlterConfigs", 2, resources=wanted, **options).responses[0]


def overrides(client, topic):
    found = settings(describe(client, TOPIC, topic))
    return {key: value for key, (value, source) in found.items() if source == FROM_TOPIC}


def grow(client, topic, count, assigned=None, **options):
    assignments = assigned and [dict(broker_ids=ids) for ids in assigned]
    wanted = [dict(name=topic, count=count, assignments=assignments)]
    return client.ask("CreatePartitions", 3, topics=wanted, **options).results[0]


def page(client, names, limit, cursor=None):
    if cursor:
        kind = MESSAGES["DescribeTopicPartitionsRequest"].fields["cursor"].data_class
        cursor = kind(topic_name=cursor[0], partition_index=cursor[1])
    wanted = dict(topics=[dict(name=name) for name in names], response_partition_limit=limit)
    reply = client.ask("DescribeTopicPartitions", 0, cursor=cursor, **wanted)
    found = [
        (each.name, each.error_code or [it.partition_index for it in each.partitions])
        for each in reply.topics
    ]
    cursor = reply.next_cursor
    return found, cursor and (cursor.topic_name, cursor.partition_index)


def test_new_partitions_take_records_at_once_and_old_ones_keep_theirs(client, topic):
    client.create(topic)
    client.append(topic, batch(b"old"))
    assert grow(client, topic, 9, validate_only=True).error_code == Error.NONE
    assert grow(client, topic, 3).error_code == Error.NONE
    assert grow(client, topic, 5, [[1], [1]]).error_code == Error.NONE
    assert len(client.metadata(topic).partitions) == 5
    assert [client.append(topic, batch(b"new"), index) for index in range(5)] == [1, 0, 0, 0, 0]


@pytest.mark.parametrize("validate_only", [False, True])
@pytest.mark.parametrize(
    ("count", "assigned", "error"),
    [
        (2, None, Error.INVALID_PARTITIONS),
        (-1, None, Error.INVALID_PARTITIONS),
        (2**31 - 1, None, Error.INVALID_PARTITIONS),
        (3, [], Error.INVALID_REPLICA_ASSIGNMENT),
        (4, [[1]], Error.INVALID_REPLICA_ASSIGNMENT),
        (3, [[7]], Error.INVALID_REPLICA_ASSIGNMENT),
        (3, [[]], Error.INVALID_REPLICA_ASSIGNMENT),
    ],
)
def test_a_bad_growth_is_refused(client, topic, count, assigned, error, validate_only):
    client.create(topic, 2)
    reply = grow(client, topic, count, assigned, validate_only=validate_only)
    assert reply.error_code == error and reply.error_message
    assert len(client.metadata(topic).partitions) == 2


def test_each_entry_of_a_request_has_its_own_outcome(client, topic):
    client.create(topic)
    names = ["twice", topic, "twice", "absent"]
    expected = [Error.INVALID_REQUEST, Error.NONE, Error.UNKNOWN_TOPIC_OR_PARTITION]
    growths = [dict(name=name, count=2, assignments=None) for name in names]
    grown = client.ask("CreatePartitions", 3, topics=growths).results
    edits = [resource(TOPIC, name, ("segment.ms", SET, "5")) for name in names]
    edited = client.ask("IncrementalAlterConfigs", 1, resources=edits).responses
    assert [it.error_code for it in grown] == [it.error_code for it in edited] == expected
    assert overrides(client, topic) == {"segment.ms": "5"}


def test_the_old_request_replaces_all_overrides_and_the_new_one_edits_them(client, topic):
    client.create(topic, settings={"segment.ms": 1, "retention.ms": 2})
    assert not replace(client, TOPIC, topic, {}, validate_only=True).error_code
    assert not edit(client, TOPIC, topic, ("flush.ms", SET, "9"), validate_only=True).error_code
    edits = [("segment.ms", DELETE, None), ("cleanup.policy", APPEND, "compact,delete")]
    assert not edit(client, TOPIC, topic, *edits).error_code
    assert overrides(client, topic) == {"retention.ms": "2", "cleanup.policy": "delete,compact"}
    assert not edit(client, TOPIC, topic, ("cleanup.policy", SUBTRACT, "delete")).error_code
    assert overrides(client, topic)["cleanup.policy"] == "compact"
    assert not replace(client, TOPIC, topic, {"segment.ms": "3"}).error_code
    assert overrides(client, topic) == {"segment.ms": "3"}
    assert len(describe(client, TOPIC, topic).configs) == 36


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (("retention.ms", SET, "soon"), Error.INVALID_CONFIG),
        (("retention.sm", SET, "1"), Error.INVALID_CONFIG),
        (("remote.storage.enable", SET, "true"), Error.INVALID_CONFIG),
        (("message.format.version", SET, "x" * 40_000), Error.INVALID_CONFIG),
        (("cleanup.policy", APPEND, "shred"), Error.INVALID_CONFIG),
        (("retention.ms", APPEND, "1"), Error.INVALID_CONFIG),
        (("retention.ms", SET, None), Error.INVALID_REQUEST),
        (("retention.ms", 9, "1"), Error.INVALID_REQUEST),
        (("segment.ms", DELETE, None), Error.INVALID_REQUEST),
    ],
)
def test_one_bad_edit_refuses_all_of_its_topics(client, topic, bad, error):
    client.create(topic)
    reply = edit(client, TOPIC, topic, ("segment.ms", SET, "5"), bad)
    assert reply.error_code == error and reply.error_message
    assert overrides(client, topic) == {}


@pytest.mark.parametrize(
    ("kind", "name", "key", "value", "advice"),
    [
        (BROKER, THIS_BROKER, "num.partitions", "2", "cannot be updated dynamically"),
        (BROKER, ALL_BROKERS, "num.io.threads", "2", "cannot be updated dynamically"),
        (BROKER, ALL_BROKERS, "log.retention.hours", "2", "set log.retention.ms"),
        (BROKER, THIS_BROKER, "log.retention.ms", "soon", "a whole number"),
        (BROKER, "2", "log.retention.ms", "2", "This is broker 1"),
        (8, THIS_BROKER, "root", "DEBUG", "Only topics and brokers"),
    ],
)
def test_what_a_broker_cannot_take_is_refused(client, kind, name, key, value, advice):
    edited = edit(client, kind, name, (key, SET, value))
    for reply in (edited, replace(client, kind, name, {key: value})):
        assert reply.error_code == Error.INVALID_REQUEST and advice in reply.error_message


def test_the_nearest_value_is_in_effect_on_every_connection_and_after_a_kill(new_broker, topic):
    broker = new_broker({"message.max.bytes": 1000}).start()
    layers = [
        (BROKER, ALL_BROKERS, "message.max.bytes", 2000, FOR_ALL_BROKERS),
        (BROKER, THIS_BROKER, "message.max.bytes", 3000, FOR_THIS_BROKER),
        (TOPIC, topic, "max.message.bytes", 4000, FROM_TOPIC),
    ]
    stack = [("1000", FROM_BROKER), ("1048588", FROM_DEFAULT)]

    def check():
        for partition in range(2):
            with Connection(broker) as client:
                reply = describe(client, TOPIC, topic, ["max.message.bytes"], include_synonyms=True)
                [found] = reply.configs
                assert (found.value, found.config_source) == stack[0]
                assert [(it.value, it.source) for it in found.synonyms] == stack
                client.append(topic, batch(bytes(int(found.value) - 100)), partition)
                refused = client.produce(topic, batch(bytes(int(found.value))), partition)
                assert refused.error_code == Error.MESSAGE_TOO_LARGE

    with Connection(broker) as client:
        client.create(topic, 2)
        for kind, name, key, value, source in layers:
            change(client, kind, name, key, str(value))
            stack.insert(0, (str(value), source))
            check()
        assert grow(client, topic, 3).error_code == Error.NONE
        client.append(topic, batch(b"kept"), 2)
    broker.kill()
    with Connection(broker.start()) as client:
        assert [record.value for record in client.read(topic, 2)] == [b"kept"]
        shared = settings(describe(client, BROKER, ALL_BROKERS))
        assert shared == {"message.max.bytes": ("2000", FOR_ALL_BROKERS)}
        own = {it.name: it for it in describe(client, BROKER, THIS_BROKER).configs}
        assert (own["message.max.bytes"].value, own["message.max.bytes"].read_only) == ("3000", 0)
        assert own["num.partitions"].read_only and own["log.retention.hours"].read_only
        assert settings(client.create("later"))["max.message.bytes"] == ("3000", FOR_THIS_BROKER)
        for kind, name, key, _, _ in reversed(layers):
            check()
            change(client, kind, name, key, None)
            stack.pop(0)
        check()


def test_each_batch_is_stored_in_the_codec_that_its_topic_had_at_the_time(new_broker, topic):
    broker, expected = new_broker().start(), []
    with Connection(broker) as client:
        client.create(topic)
        for codec in [*CODECS, "producer"]:
            change(client, TOPIC, topic, "compression.type", codec.replace("none", "uncompressed"))
            for sent in CODECS:
                client.append(topic, batch(TEXT, TEXT, codec=sent))
                expected.append(sent if codec == "producer" else codec)
    broker.stop()
    stored = broker.segments(topic)[0].read_bytes()
    assert [CODECS[each.compression_type] for each in batches(stored)] == expected
    assert values(stored) == [TEXT] * 2 * len(expected)


def test_partitions_are_described_a_page_at_a_time(new_broker):
    with Connection(new_broker({"max.request.partition.size.limit": 4}).start()) as client:
        for name, count in [("c", 2), ("a", 3), ("b", 1)]:
            client.create(name, count)
        assert page(client, [], 2) == ([("a", [0, 1])], ("a", 2))
        assert page(client, [], 2, ("a", 2)) == ([("a", [2]), ("b", [0])], ("c", 0))
        assert page(client, [], 2, ("bygone", 1)) == ([("c", [0, 1])], None)
        assert page(client, [], 99) == ([("a", [0, 1, 2]), ("b", [0])], ("c", 0))
        assert page(client, ["c", "a"], -5, ("c", 0)) == ([("c", [0])], ("c", 1))
        assert page(client, ["a"], 9, ("a", 2**31 - 1)) == ([("a", [])], None)
        assert page(client, ["x", "b", "b", "?"], 9)[0] == [
            ("?", Error.INVALID_TOPIC_EXCEPTION),
            ("b", [0]),
            ("x", Error.UNKNOWN_TOPIC_OR_PARTITION),
        ]
        for cursor in [("a", 0), ("b", -1)]:
            assert page(client, ["b"], 9, cursor) == ([("b", Error.INVALID_REQUEST)], None)


@pytest.mark.filterwarnings("ignore:alter_configs has been deprecated")
def test_confluent_kafka_grows_and_alters_a_topic(broker, client, topic):
    def outcome(futures):
        [future] = futures.values()
        return future.result(PATIENCE_S)

    admin = AdminClient({"bootstrap.servers": broker.address})
    client.create(topic, settings={"segment.ms": 5})
    outcome(admin.create_partitions([NewPartitions(topic, 3, [[1], [1]])]))
    with pytest.raises(KafkaException, match="INVALID_PARTITIONS"):
        outcome(admin.create_partitions([NewPartitions(topic, 2)]))
    assert len(admin.list_topics(topic, PATIENCE_S).topics[topic].partitions) == 3

    outcome(admin.alter_configs([ConfigResource("topic", topic, {"retention.ms": "7"})]))
    entry = ConfigEntry("cleanup.policy", "compact", incremental_operation=AlterConfigOpType.APPEND)
    edited = ConfigResource("topic", topic, incremental_configs=[entry])
    outcome(admin.incremental_alter_configs([edited]))
    found = outcome(admin.describe_configs([ConfigResource("topic", topic)]))
    chosen = {name: it.value for name, it in found.items() if not it.is_default}
    assert chosen == {"retention.ms": "7", "cleanup.policy": "delete,compact"} and len(found) == 36


@pytest.mark.parametrize("incremental", [False, True])
def test_kafka_python_grows_alters_and_describes(new_broker, topic, incremental):
    broker = new_broker().start()
    admin = kafka.KafkaAdminClient(bootstrap_servers=broker.address)
    with Connection(broker) as client:
        client.create(topic)
        admin.create_partitions({topic: 2})
        wishes = [
            kafka.admin.ConfigResource("TOPIC", topic, {"segment.ms": "5"}),
            kafka.admin.ConfigResource("BROKER", THIS_BROKER, {"log.retention.ms": "6"}),
        ]
        admin.alter_configs(wishes, incremental=incremental)
        found = settings(describe(client, TOPIC, topic))
    assert (found["segment.ms"], found["retention.ms"]) == (
        ("5", FROM_TOPIC),
        ("6", FOR_THIS_BROKER),
    )
    first = admin.describe_topic_partitions([topic], 1)
    assert first["next_cursor"] == {"topic_name": topic, "partition_index": 1}
    assert str(broker.data) in str(admin.describe_log_dirs())
    admin.close()
