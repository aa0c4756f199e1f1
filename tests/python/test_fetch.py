"""Fetch: limits, long polls, sessions and errors."""

import time
import uuid

import pytest

from wire import (
    FOR_EVER_MS,
    LATEST,
    Connection,
    Error,
    batch,
    fetch_request,
    fetched,
    records,
    values,
)

KILOBYTE = bytes(1000)


def counts(reply):
    """How many records a reply has for each partition that it names."""
    return {index: len(records(each.records)) for index, each in fetched(reply).items()}


def test_a_fetch_starts_with_the_batch_that_holds_its_offset(client, topic):
    client.create(topic)
    for data in (batch(b"a", b"b"), batch(b"c", b"d"), batch(b"e")):
        client.append(topic, data)
    reply = client.fetch(topic, 3)
    assert values(reply.records) == [b"c", b"d", b"e"]
    assert (reply.log_start_offset, reply.last_stable_offset, reply.high_watermark) == (0, 5, 5)


@pytest.mark.parametrize("version", [4, 12])
@pytest.mark.parametrize(
    ("partition", "offset", "error"),
    [
        (0, 1, Error.NONE),
        (0, 2, Error.OFFSET_OUT_OF_RANGE),
        (0, -1, Error.OFFSET_OUT_OF_RANGE),
        (1, 0, Error.UNKNOWN_TOPIC_OR_PARTITION),
    ],
)
def test_records_are_never_null(client, topic, version, partition, offset, error):
    client.create(topic)
    client.append(topic, batch(b"a"))
    reply = client.fetch(topic, offset, partition, version=version)
    assert (reply.error_code, reply.records) == (error, b"")


def test_an_unknown_topic_is_reported_at_once(client, topic):
    patient = dict(min_bytes=1, max_wait_ms=FOR_EVER_MS)
    by_name = client.fetch(topic, **patient)
    assert (by_name.error_code, by_name.records) == (Error.UNKNOWN_TOPIC_OR_PARTITION, b"")
    by_id = client.fetch(topic, version=13, topic_id=uuid.uuid4(), **patient)
    assert (by_id.error_code, by_id.records) == (Error.UNKNOWN_TOPIC_ID, b"")


@pytest.mark.parametrize("limits", [dict(limit=10), dict(max_bytes=10), dict(max_bytes=1500)])
def test_only_the_first_partition_with_data_may_exceed_the_limits(client, topic, limits):
    client.create(topic, 4)
    for partition in (0, 1, 3) * 2:
        client.append(topic, batch(KILOBYTE), partition)
    reply = client.call(fetch_request(topic, {2: 0, 3: 0, 0: 0, 1: 0}, **limits))
    assert counts(reply) == {2: 0, 3: 1, 0: 0, 1: 0}


def test_a_reply_fills_its_limits_and_keeps_within_them(client, topic):
    client.create(topic, 3)
    data = batch(KILOBYTE)
    for partition in (0, 1, 2) * 4:
        client.append(topic, data, partition)
    limits = dict(limit=3 * len(data), max_bytes=5 * len(data))
    reply = client.call(fetch_request(topic, {0: 0, 1: 0, 2: 0}, **limits))
    assert counts(reply) == {0: 3, 1: 2, 2: 0}


def test_the_brokers_limit_bounds_a_reply(new_broker, topic):
    with Connection(new_broker({"fetch.max.bytes": 2500}).start()) as client:
        client.create(topic)
        for _ in range(5):
            client.append(topic, batch(KILOBYTE))
        assert len(records(client.fetch(topic).records)) == 2


@pytest.mark.parametrize("stored", [[], [b"too little"]])
def test_a_long_poll_ends_after_max_wait_with_what_there_is(client, topic, stored):
    client.create(topic)
    for value in stored:
        client.append(topic, batch(value))
    started = time.monotonic()
    reply = client.fetch(topic, min_bytes=1000, max_wait_ms=300)
    assert time.monotonic() - started >= 0.29
    assert (reply.error_code, values(reply.records)) == (Error.NONE, stored)


@pytest.mark.parametrize("partition", range(4))
def test_a_long_poll_is_woken_by_any_of_its_partitions(broker, client, topic, partition):
    client.create(topic, 4)
    client.send(
        fetch_request(topic, {0: 0, 1: 0, 2: 0, 3: 0}, min_bytes=1, max_wait_ms=FOR_EVER_MS)
    )
    with Connection(broker) as producer:
        producer.append(topic, batch(b"a"), partition)
    assert counts(client.receive()) == {0: 0, 1: 0, 2: 0, 3: 0, partition: 1}


def test_min_bytes_counts_all_partitions_together(broker, client, topic):
    client.create(topic, 3)
    client.send(fetch_request(topic, {0: 0, 1: 0, 2: 0}, min_bytes=3000, max_wait_ms=FOR_EVER_MS))
    with Connection(broker) as producer:
        for partition in range(3):
            producer.append(topic, batch(KILOBYTE), partition)
    assert counts(client.receive()) == {0: 1, 1: 1, 2: 1}


def test_deleting_a_topic_ends_a_long_poll(broker, client, topic):
    client.create(topic)
    client.send(fetch_request(topic, {0: 0}, min_bytes=1, max_wait_ms=FOR_EVER_MS))
    with Connection(broker) as other:
        other.delete(name=topic)
    gone = (Error.UNKNOWN_TOPIC_OR_PARTITION, Error.NOT_LEADER_OR_FOLLOWER)
    assert fetched(client.receive())[0].error_code in gone


class Session:
    def __init__(self, client, topic, partitions):
        client.create(topic, partitions)
        self.client, self.topic, self.epoch = client, topic, 0
        reply = client.call(
            fetch_request(topic, dict.fromkeys(range(partitions), 0), session_epoch=0)
        )
        self.id = reply.session_id
        assert self.id != 0 and len(fetched(reply)) == partitions

    def send(self, moved=None, **options):
        self.epoch += 1
        session = dict(session_id=self.id, session_epoch=self.epoch)
        self.client.send(fetch_request(self.topic, moved or {}, **session | options))

    def fetch(self, moved=None, **options):
        self.send(moved, **options)
        return self.client.receive()


def test_a_session_reports_only_what_has_changed(client, topic):
    session = Session(client, topic, 3)
    assert counts(session.fetch()) == {}
    client.append(topic, batch(b"a"), 1)
    assert counts(session.fetch()) == {1: 1}
    assert counts(session.fetch()) == {1: 1}
    reply = session.fetch({1: 1})
    assert (reply.error_code, reply.session_id, counts(reply)) == (Error.NONE, session.id, {})


def test_a_session_reports_a_watermark_that_alone_has_changed(client, topic):
    session = Session(client, topic, 2)
    for partition in range(2):
        client.append(topic, batch(KILOBYTE), partition)
    reply = session.fetch(max_bytes=10)
    assert counts(reply) == {0: 1, 1: 0}
    assert fetched(reply)[1].high_watermark == 1


def test_no_partition_of_a_session_starves(client, topic):
    session = Session(client, topic, 4)
    for partition in (0, 1, 2, 3) * 5:
        client.append(topic, batch(KILOBYTE), partition)
    served, moved = [], {}
    for _ in range(4):
        reply = session.fetch(moved, max_bytes=10)
        moved = {index: 1 for index, count in counts(reply).items() if count}
        served += moved
    assert sorted(served) == [0, 1, 2, 3]


def test_a_sessions_long_poll_is_woken_by_a_partition_that_it_does_not_name(broker, client, topic):
    session = Session(client, topic, 3)
    session.send(min_bytes=1, max_wait_ms=FOR_EVER_MS)
    with Connection(broker) as producer:
        producer.append(topic, batch(b"a"), 2)
    assert counts(client.receive()) == {2: 1}


def test_a_session_forgets_and_adds_partitions(client, topic):
    session = Session(client, topic, 2)
    for partition in range(2):
        client.append(topic, batch(b"a"), partition)
    forgotten = [dict(topic=topic, partitions=[0])]
    assert counts(session.fetch(forgotten_topics_data=forgotten)) == {1: 1}
    assert counts(session.fetch({0: 0, 1: 1})) == {0: 1}


def test_a_partition_that_has_rested_is_served_again_and_again(broker, client, topic):
    session = Session(client, topic, 5)
    for offset in range(3):
        assert counts(session.fetch({3: offset})) == counts(session.fetch()) == {}
        session.send(min_bytes=2 * len(KILOBYTE), max_wait_ms=FOR_EVER_MS)
        with Connection(broker) as producer:
            producer.append(topic, batch(KILOBYTE * 2), 3)
        assert counts(client.receive()) == {3: 1}


def test_a_resting_partition_reports_its_new_start_and_its_deletion(client, topic):
    session = Session(client, topic, 2)
    client.append(topic, batch(b"a", b"b"), 1)
    session.fetch({1: 2})
    assert counts(session.fetch()) == {}
    doomed = [dict(name=topic, partitions=[dict(partition_index=1, offset=1)])]
    client.ask("DeleteRecords", 2, topics=doomed, timeout_ms=30_000)
    assert {index: it.log_start_offset for index, it in fetched(session.fetch()).items()} == {1: 1}
    client.delete(name=topic)
    errors = [it.error_code for it in fetched(session.fetch()).values()]
    assert errors == [Error.UNKNOWN_TOPIC_OR_PARTITION] * 2


@pytest.mark.parametrize("forgotten", [[0], [0, 1, 2]], ids=["few", "most"])
def test_a_forgotten_partition_is_silent_until_it_is_added_again(client, topic, forgotten):
    session = Session(client, topic, 4)
    assert not counts(
        session.fetch(forgotten_topics_data=[dict(topic=topic, partitions=forgotten)])
    )
    for partition in (0, 3):
        client.append(topic, batch(b"a"), partition)
    assert counts(session.fetch()) == {3: 1}
    assert counts(session.fetch({0: 0, 3: 1})) == {0: 1}


def test_a_wrong_session_or_epoch_is_refused(client, topic):
    session = Session(client, topic, 1)
    assert session.fetch(session_epoch=5).error_code == Error.INVALID_FETCH_SESSION_EPOCH
    assert (
        session.fetch(session_id=session.id ^ 2**30).error_code == Error.FETCH_SESSION_ID_NOT_FOUND
    )


def test_a_closed_session_is_gone(client, topic):
    session = Session(client, topic, 1)
    closing = session.fetch({0: 0}, session_epoch=-1)
    assert (closing.session_id, counts(closing)) == (0, {0: 0})
    assert session.fetch(session_epoch=1).error_code == Error.FETCH_SESSION_ID_NOT_FOUND


def test_only_the_current_leader_epoch_is_served(new_broker, topic):
    broker = new_broker().start()
    with Connection(broker) as client:
        client.create(topic)
        older = client.metadata(topic).partitions[0].leader_epoch
    broker.kill()
    with Connection(broker.start()) as client:
        current = client.metadata(topic).partitions[0].leader_epoch
        for epoch, error in [
            (current, Error.NONE),
            (older, Error.FENCED_LEADER_EPOCH),
            (current + 1, Error.UNKNOWN_LEADER_EPOCH),
        ]:
            assert client.fetch(topic, epoch=epoch).error_code == error
            assert client.offset(topic, LATEST, epoch=epoch).error_code == error
