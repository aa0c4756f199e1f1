"""ListOffsets: the ends of a log, and lookups by time."""

import random

import pytest

from wire import CODECS, EARLIEST, LATEST, MAX_TIMESTAMP, Connection, Error, batch, now_ms


def lookup(client, topic, timestamp, **options):
    reply = client.offset(topic, timestamp, **options)
    assert reply.error_code == Error.NONE
    return reply.offset, reply.timestamp


def test_an_empty_log_has_ends_but_no_times(client, topic):
    client.create(topic)
    assert lookup(client, topic, EARLIEST) == lookup(client, topic, LATEST) == (0, -1)
    assert lookup(client, topic, 0) == lookup(client, topic, MAX_TIMESTAMP) == (-1, -1)


@pytest.mark.parametrize("isolation_level", [0, 1])
def test_the_ends_follow_the_log(client, topic, isolation_level):
    client.create(topic)
    client.append(topic, batch(b"a", b"b", b"c"))
    assert lookup(client, topic, EARLIEST, isolation_level=isolation_level) == (0, -1)
    assert lookup(client, topic, LATEST, isolation_level=isolation_level) == (3, -1)


def test_an_unknown_partition_has_no_offset(client, topic):
    reply = client.offset(topic, LATEST)
    assert (reply.error_code, reply.offset) == (Error.UNKNOWN_TOPIC_OR_PARTITION, -1)


@pytest.mark.parametrize("codec", CODECS)
def test_a_lookup_by_time_finds_the_record_inside_its_batch(client, topic, codec):
    client.create(topic)
    now = now_ms()
    times = [now, now + 20, now + 10, now + 30, now + 30]
    client.append(topic, batch(*[bytes(100)] * 5, codec=codec, timestamps=times))
    assert lookup(client, topic, now + 5) == (1, now + 20)
    assert lookup(client, topic, now + 21) == lookup(client, topic, MAX_TIMESTAMP) == (3, now + 30)
    assert lookup(client, topic, now + 31) == (-1, -1)


def test_lookups_cope_with_times_that_go_backwards_over_segments_and_restarts(new_broker, topic):
    broker, dice, now = new_broker().start(), random.Random(1), now_ms()
    times = [now + 5 * index + dice.randrange(-400, 400) for index in range(600)]
    largest = max(times)

    def check():
        with Connection(broker) as client:
            assert lookup(client, topic, MAX_TIMESTAMP) == (times.index(largest), largest)
            for wanted in range(min(times) - 1, largest + 50, 23):
                later = ((offset, time) for offset, time in enumerate(times) if time >= wanted)
                assert lookup(client, topic, wanted) == next(later, (-1, -1))

    with Connection(broker) as client:
        client.create(topic, settings={"segment.bytes": 10_000, "index.interval.bytes": 1000})
        for start in range(0, 600, 3):
            client.append(topic, batch(*[bytes(100)] * 3, timestamps=times[start : start + 3]))
    check()
    for end in (broker.kill, broker.stop):
        end()
        broker.start()
        check()


def test_version_0_lists_one_offset_or_none(client, topic):
    client.create(topic, 4)
    now = now_ms()
    for index in range(4):
        client.append(topic, batch(b"a", b"b", b"c", timestamps=[now, now + 1, now + 2]), index)
    times = enumerate([EARLIEST, LATEST, now + 1, now + 3, LATEST])
    wanted = [dict(partition_index=i, timestamp=time, max_num_offsets=1) for i, time in times]
    reply = client.ask(
        "ListOffsets", 0, replica_id=-1, topics=[dict(name=topic, partitions=wanted)]
    )
    assert [(it.error_code, it.old_style_offsets) for it in reply.topics[0].partitions] == [
        *[(Error.NONE, offsets) for offsets in ([0], [3], [1], [])],
        (Error.UNKNOWN_TOPIC_OR_PARTITION, []),
    ]


def test_an_epoch_ends_where_the_next_one_with_records_begins(new_broker, topic):
    broker = new_broker().start()
    with Connection(broker) as client:
        client.create(topic)
    # Each start begins an epoch. Of 0 to 4, only 1 and 3 get records.
    for count in (2, 0, 3, 0):
        broker.kill()
        with Connection(broker.start()) as client:
            for _ in range(count):
                client.append(topic, batch(b"a"))

    def end(epoch, known=4, partition=0):
        wanted = dict(partition=partition, current_leader_epoch=known, leader_epoch=epoch)
        topics = [dict(topic=topic, partitions=[wanted])]
        [found] = client.ask("OffsetForLeaderEpoch", 4, topics=topics).topics[0].partitions
        return found.error_code or (found.leader_epoch, found.end_offset)

    with Connection(broker) as client:
        assert [end(epoch) for epoch in range(5)] == [(0, 0), (1, 2), (1, 2), (3, 5), (4, 5)]
        assert end(-1) == end(5) == (-1, -1)
        assert end(1, known=3) == Error.FENCED_LEADER_EPOCH
        assert end(1, known=5) == Error.UNKNOWN_LEADER_EPOCH
        assert end(1, partition=1) == Error.UNKNOWN_TOPIC_OR_PARTITION
