"""Produce: acknowledgements, the checks on a batch, codecs and timestamps."""

import pytest
from kafka.codec import snappy_encode

from harness import wait_until
from wire import (
    BATCH_HEADER_BYTES,
    CODECS,
    LATEST,
    MAX_TIMESTAMP,
    Error,
    altered,
    batch,
    batches,
    now_ms,
    produce_request,
    produced,
    records,
    values,
)

TEXT = b"compresses well " * 50
GOOD = batch(TEXT, TEXT)


@pytest.mark.parametrize("acks", [1, -1])
def test_a_batch_is_acknowledged_with_its_first_offset(client, topic, acks):
    client.create(topic)
    replies = [client.produce(topic, GOOD, acks=acks) for _ in range(3)]
    assert [reply.base_offset for reply in replies] == [0, 2, 4]
    assert {(it.log_start_offset, it.log_append_time_ms) for it in replies} == {(0, -1)}


def test_acks_0_gets_no_reply(client, topic):
    client.create(topic)
    client.send(produce_request(topic, {0: GOOD}, acks=0))
    wait_until(lambda: client.offset(topic, LATEST).offset == 2, "the records")


@pytest.mark.parametrize("data", [{0: GOOD[:-1] + b"!"}, {9: GOOD}], ids=["corrupt", "unknown"])
def test_an_error_under_acks_0_closes_the_connection(client, topic, data):
    client.create(topic)
    client.send(produce_request(topic, data, acks=0))
    assert client.is_closed()


def test_other_acks_are_refused(client, topic):
    client.create(topic)
    assert client.produce(topic, GOOD, acks=2).error_code == Error.INVALID_REQUIRED_ACKS


BAD = {
    "wrong checksum": (GOOD[:-5] + b"wrong", Error.CORRUPT_MESSAGE),
    "too large": (batch(bytes(1_048_588)), Error.MESSAGE_TOO_LARGE),
    "cut short": (GOOD[:-10], Error.INVALID_RECORD),
    "empty": (b"", Error.INVALID_RECORD),
    "two batches": (GOOD + GOOD, Error.INVALID_RECORD),
    "old format": (altered(GOOD, magic=1), Error.INVALID_RECORD),
    "control batch": (altered(GOOD, attributes=0x20), Error.INVALID_RECORD),
    "offsets unlike count": (altered(GOOD, last_offset_delta=9), Error.INVALID_RECORD),
    "missing record": (altered(GOOD, count=3, last_offset_delta=2), Error.INVALID_RECORD),
    "surplus record": (altered(GOOD, count=1, last_offset_delta=0), Error.INVALID_RECORD),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_batch_gets_kafkas_error_and_leaves_no_trace(client, topic, kind):
    client.create(topic)
    data, error = BAD[kind]
    reply = client.produce(topic, data)
    assert (reply.error_code, reply.base_offset) == (error, -1)
    assert client.append(topic, GOOD) == 0


@pytest.mark.parametrize("codec", CODECS[1:])
def test_a_batch_that_does_not_decompress_is_refused(client, topic, codec):
    client.create(topic)
    whole = batch(TEXT, codec=codec)
    reply = client.produce(topic, altered(whole, whole[BATCH_HEADER_BYTES:-20]))
    assert reply.error_code in (Error.CORRUPT_MESSAGE, Error.INVALID_RECORD)
    assert client.append(topic, GOOD) == 0


def test_each_partition_of_a_request_has_its_own_outcome(client, topic):
    client.create(topic, 3)
    data = {0: GOOD, 1: BAD["wrong checksum"][0], 2: GOOD, 3: GOOD, -1: GOOD}
    replies = produced(client.call(produce_request(topic, data)))
    assert {index: (it.error_code, it.base_offset) for index, it in replies.items()} == {
        0: (Error.NONE, 0),
        1: (Error.CORRUPT_MESSAGE, -1),
        2: (Error.NONE, 0),
        3: (Error.UNKNOWN_TOPIC_OR_PARTITION, -1),
        -1: (Error.UNKNOWN_TOPIC_OR_PARTITION, -1),
    }


def test_producing_creates_no_topic(client, topic):
    assert client.produce(topic, GOOD).error_code == Error.UNKNOWN_TOPIC_OR_PARTITION
    assert client.metadata(topic).error_code == Error.UNKNOWN_TOPIC_OR_PARTITION


def test_max_message_bytes_is_exact(client, topic):
    client.create(topic, settings={"max.message.bytes": len(GOOD)})
    assert client.append(topic, GOOD) == 0
    assert client.produce(topic, batch(TEXT, TEXT + b"!")).error_code == Error.MESSAGE_TOO_LARGE


def test_a_batch_larger_than_a_segment_is_refused(client, topic):
    client.create(topic, settings={"segment.bytes": len(GOOD) - 1})
    assert client.produce(topic, GOOD).error_code == Error.RECORD_LIST_TOO_LARGE


def test_acks_all_needs_min_insync_replicas(client, topic):
    client.create(topic, settings={"min.insync.replicas": 2})
    assert client.produce(topic, GOOD).error_code == Error.NOT_ENOUGH_REPLICAS
    assert client.produce(topic, GOOD, acks=1).base_offset == 0


def test_a_compacted_topic_needs_keys(client, topic):
    client.create(topic, settings={"cleanup.policy": "compact"})
    reply = client.produce(topic, batch(b"a"))
    assert reply.error_code == Error.INVALID_RECORD
    assert [error.batch_index for error in reply.record_errors] == [0]
    assert client.append(topic, batch(b"a", key=b"k")) == 0


@pytest.mark.parametrize("codec", CODECS)
def test_a_batch_is_served_as_it_was_sent(client, topic, codec):
    client.create(topic)
    sent = batch(TEXT, None, b"", codec=codec)
    client.append(topic, sent)
    # The broker fills in the first 16 bytes: offset, length and leader epoch.
    assert client.fetch(topic).records[16:] == sent[16:]


@pytest.mark.parametrize("xerial", [False, True])
def test_snappy_is_read_raw_and_in_xerial_framing(client, topic, xerial):
    client.create(topic)
    plain = batch(*[TEXT] * 100)
    body = snappy_encode(plain[BATCH_HEADER_BYTES:], xerial_compatible=xerial)
    client.append(topic, altered(plain, body, attributes=CODECS.index("snappy")))
    assert values(client.fetch(topic).records) == [TEXT] * 100


def test_zstd_needs_produce_7(client, topic):
    client.create(topic)
    data = batch(TEXT, codec="zstd")
    assert client.produce(topic, data, version=6).error_code == Error.UNSUPPORTED_COMPRESSION_TYPE
    assert client.produce(topic, data, version=7).error_code == Error.NONE


@pytest.mark.parametrize("codec", CODECS)
def test_a_topics_codec_replaces_the_producers(client, topic, codec):
    client.create(topic, settings={"compression.type": codec.replace("none", "uncompressed")})
    for sent in CODECS:
        client.append(topic, batch(TEXT, codec=sent))
    stored = client.fetch(topic).records
    assert [CODECS[each.compression_type] for each in batches(stored)] == [codec] * 5
    assert values(stored) == [TEXT] * 5


@pytest.mark.parametrize("codec", CODECS)
def test_an_unset_largest_timestamp_is_computed(client, topic, codec):
    client.create(topic)
    now = now_ms()
    sent = batch(TEXT, TEXT, TEXT, codec=codec, timestamps=[now, now + 9, now + 5])
    client.append(topic, altered(sent, max_timestamp=-1))
    assert batches(client.fetch(topic).records)[0].max_timestamp == now + 9
    assert client.offset(topic, MAX_TIMESTAMP).offset == 1


@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_log_append_time_replaces_the_producers_time(client, topic, codec):
    client.create(topic, settings={"message.timestamp.type": "LogAppendTime"})
    before = now_ms()
    appended = client.produce(topic, batch(TEXT, TEXT, codec=codec, timestamps=[1, 2]))
    time = appended.log_append_time_ms
    assert before <= time <= now_ms()
    stored = records(client.fetch(topic).records)
    assert [(record.timestamp_type, record.timestamp) for record in stored] == [(1, time)] * 2
    found = client.offset(topic, before)
    assert (found.offset, found.timestamp) == (0, time)


def test_a_timestamp_outside_the_topics_limits_is_refused(client, topic):
    hour = 3_600_000
    limits = {"message.timestamp.before.max.ms": hour, "message.timestamp.after.max.ms": hour}
    client.create(topic, settings=limits)
    shifted = [batch(b"a", timestamps=[now_ms() + shift]) for shift in (-2 * hour, 0, 2 * hour)]
    errors = [client.produce(topic, data).error_code for data in shifted]
    assert errors == [Error.INVALID_TIMESTAMP, Error.NONE, Error.INVALID_TIMESTAMP]
