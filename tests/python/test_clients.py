"""Real clients, as applications use them."""

import json
import os
import sys
from pathlib import Path

import pytest
from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic, OffsetSpec

from harness import PATIENCE_S, run, wait_until
from wire import CODECS, LATEST, Error, batches, now_ms, values

LINES = "".join(f"key {number}:{'value ' * 50}{number}\n" for number in range(500))
KAFKA_PYTHONS = {"2.0.2": str(Path(sys.prefix) / "old-kafka-python"), "3.0.13": ""}


def stored_codecs(client, topic, partition=0):
    data = client.fetch(topic, partition=partition).records
    return {CODECS[each.compression_type] for each in batches(data)}


@pytest.mark.parametrize("codec", CODECS)
def test_kcat_writes_and_reads_in_every_codec(broker, client, topic, codec):
    broker.kcat("-P", "-t", topic, "-K:", "-X", f"compression.codec={codec}", input=LINES)
    assert broker.kcat("-C", "-t", topic, "-K:", "-c500", "-X", "check.crcs=true").stdout == LINES
    assert stored_codecs(client, topic) == {codec}


@pytest.mark.parametrize("setting", ["acks=0", "acks=1", "enable.idempotence=true"])
def test_kcat_writes_with_any_acknowledgement(broker, client, topic, setting):
    client.create(topic)
    broker.kcat("-P", "-t", topic, "-X", setting, input=LINES)
    wait_until(lambda: client.offset(topic, LATEST).offset == 500, "the records")
    assert broker.kcat("-C", "-t", topic, "-e").stdout == LINES


def test_kcat_lists_queries_and_seeks(broker, client, topic):
    client.create(topic, 3)
    broker.kcat("-P", "-t", topic, "-p2", input="a\nb\nc\n")
    listing = json.loads(broker.kcat("-L", "-J", "-t", topic).stdout)
    assert [node["name"] for node in listing["brokers"]] == [broker.address]
    assert len(listing["topics"][0]["partitions"]) == 3
    assert broker.kcat("-Q", "-t", f"{topic}:2:-1").stdout == f"{topic} [2] offset 3\n"
    assert broker.kcat("-C", "-t", topic, "-p2", "-o-2", "-c2").stdout == "b\nc\n"


@pytest.mark.parametrize("codec", CODECS)
def test_confluent_kafka_writes_and_reads_in_every_codec(broker, client, topic, codec):
    client.create(topic, 3)
    servers, now = {"bootstrap.servers": broker.address}, now_ms()
    sent = [
        (n % 3, n // 3, b"%d" % n, b"value " * 50, [("name", b"%d" % n)], (1, now + n))
        for n in range(900)
    ]
    producer = Producer(servers | {"compression.type": codec, "enable.idempotence": True})
    producer.list_topics(topic, PATIENCE_S)
    for partition, _, key, value, headers, (_, time) in sent:
        producer.produce(topic, value, key, partition, timestamp=time, headers=headers)
    assert producer.flush(PATIENCE_S) == 0

    alone = {"group.id": topic, "enable.auto.commit": False, "fetch.wait.max.ms": 50}
    consumer = Consumer(servers | alone | {"check.crcs": True})
    try:
        consumer.assign([TopicPartition(topic, partition, 0) for partition in range(3)])
        received = [
            (it.partition(), it.offset(), it.key(), it.value(), it.headers(), it.timestamp())
            for it in consumer.consume(len(sent), PATIENCE_S)
        ]
        assert sorted(received) == sorted(sent)
        assert consumer.get_watermark_offsets(TopicPartition(topic, 1), PATIENCE_S) == (0, 300)
        [found] = consumer.offsets_for_times([TopicPartition(topic, 1, now + 30)], PATIENCE_S)
        assert found.offset == 10
    finally:
        consumer.close()
    assert stored_codecs(client, topic) == {codec}


def test_confluent_kafka_administers_topics(broker, client, topic):
    admin = AdminClient({"bootstrap.servers": broker.address})
    wanted = [NewTopic(topic, 2, config={"cleanup.policy": "compact"})]
    admin.create_topics(wanted)[topic].result(PATIENCE_S)
    with pytest.raises(KafkaException) as refusal:
        admin.create_topics(wanted)[topic].result(PATIENCE_S)
    assert refusal.value.args[0].code() == KafkaError.TOPIC_ALREADY_EXISTS

    assert len(admin.list_topics(timeout=PATIENCE_S).topics[topic].partitions) == 2
    [settings] = admin.describe_configs([ConfigResource("topic", topic)]).values()
    assert settings.result(PATIENCE_S)["cleanup.policy"].value == "compact"
    [end] = admin.list_offsets({TopicPartition(topic, 1): OffsetSpec.latest()}).values()
    assert end.result(PATIENCE_S).offset == 0
    assert admin.describe_cluster().result(PATIENCE_S).controller.port == broker.port

    admin.delete_topics([topic])[topic].result(PATIENCE_S)
    gone = Error.UNKNOWN_TOPIC_OR_PARTITION
    wait_until(lambda: client.metadata(topic).error_code == gone, "the topic to go")


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("release", KAFKA_PYTHONS)
def test_kafka_python_creates_writes_and_reads(broker, client, topic, release, codec):
    script = Path(__file__).with_name("kafka_python_client.py")
    environment = os.environ | {"PYTHONPATH": KAFKA_PYTHONS[release]}
    output = run(sys.executable, script, broker.address, topic, codec, env=environment).stdout
    assert json.loads(output) == {
        "version": release,
        "offsets": list(range(100)),
        "records": [["key", str(n) * 200, str(n), n] for n in range(100)],
        "end": 100,
        "by_time": 42,
        "listed": True,
        "described": True,
    }
    assert stored_codecs(client, topic, 1) == {codec}


def test_an_idempotent_producer_outlives_its_topic(broker, client, topic):
    producer = Producer({"bootstrap.servers": broker.address, "enable.idempotence": True})
    outcomes = []
    for value in (b"old", b"new"):
        client.create(topic)
        producer.produce(topic, value, on_delivery=lambda error, _: outcomes.append(error))
        assert producer.flush(PATIENCE_S) == 0
        assert values(client.fetch(topic).records) == [value]
        client.delete(name=topic)
    assert outcomes == [None, None]
