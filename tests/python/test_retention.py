"""The life of a log: rolling, retention, DeleteRecords and compaction."""

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient

from harness import PATIENCE_S, Broker, corelog, wait_until
from wire import (
    CODECS,
    EARLIEST,
    LATEST,
    MAX_TIMESTAMP,
    Connection,
    Error,
    batch,
    batches,
    fetch_request,
    fetched,
    values,
)

KILOBYTE = bytes(1000)
COMPACTED = {"cleanup.policy": "compact", "segment.ms": 50, "min.cleanable.dirty.ratio": 0}


@pytest.fixture
def eager(new_broker):
    """A broker that looks for work often, with room for 1,792 keys a shard or fewer."""
    settings = {"log.retention.check.interval.ms": 20, "log.cleaner.backoff.ms": 20}
    return new_broker({**settings, "log.cleaner.dedupe.buffer.size": 100_000}).start()


def ends(client, topic):
    return client.offset(topic, EARLIEST).offset, client.offset(topic, LATEST).offset


def delete_records(client, topic, offset, partition=0):
    topics = [dict(name=topic, partitions=[dict(partition_index=partition, offset=offset)])]
    reply = client.ask("DeleteRecords", 2, topics=topics, timeout_ms=30_000).topics[0].partitions[0]
    return reply.error_code, reply.low_watermark


def contents(broker, topic):
    """Each record's offset, key and value, as kcat reads them to the end."""
    lines = broker.kcat("-C", "-t", topic, "-eZ", "-Xcheck.crcs=true", "-f", r"%o %k %s\n").stdout
    return [(int(offset), key, value) for offset, key, value in map(str.split, lines.splitlines())]


def bases(broker, topic):
    return [int(segment.stem) for segment in broker.segments(topic)]


def test_an_idle_segment_rolls_by_time(eager, topic):
    with Connection(eager) as client:
        client.create(topic, settings={"segment.ms": 50})
        client.append(topic, batch(b"a", b"b"))
        wait_until(lambda: bases(eager, topic) == [0, 2], "the roll")
        assert values(client.fetch(topic).records) == [b"a", b"b"]


def test_retention_by_time_empties_a_log_that_then_goes_on_at_its_offset(eager, topic):
    with Connection(eager) as client:
        client.create(topic, settings={"retention.ms": 100})
        client.append(topic, batch(b"a", b"b", b"c"))
        wait_until(lambda: bases(eager, topic) == [3], "the segment to go")
        assert ends(client, topic) == (3, 3)
        assert client.fetch(topic, 0).error_code == Error.OFFSET_OUT_OF_RANGE
    eager.kill()
    with Connection(eager.start()) as client:
        assert client.append(topic, batch(b"d")) == 3


def test_a_backfill_with_old_timestamps_is_kept(eager, topic):
    with Connection(eager) as client:
        client.create(topic, settings={"retention.ms": 3_600_000, "segment.ms": 50})
        client.append(topic, batch(b"old", timestamps=[1000]))
        # The same check rolls segments and deletes them.
        wait_until(lambda: bases(eager, topic) == [0, 1], "a check")
        assert ends(client, topic) == (0, 1)


def test_retention_by_size_keeps_at_least_that_much(eager, topic):
    with Connection(eager) as client:
        client.create(topic, settings={"retention.bytes": 10_000, "segment.bytes": 4500})
        for _ in range(40):
            client.append(topic, batch(KILOBYTE))
        wait_until(lambda: bases(eager, topic) == [28, 32, 36], "the old segments to go")
        assert ends(client, topic) == (28, 40)


@pytest.mark.parametrize("end", [Broker.stop, Broker.kill])
def test_deleted_records_stay_deleted(new_broker, topic, end):
    broker = new_broker().start()
    with Connection(broker) as client:
        client.create(topic, settings={"segment.bytes": 2500})
        for number in range(5):
            client.append(topic, batch(KILOBYTE, KILOBYTE, timestamps=[10 * number] * 2))
    admin = AdminClient({"bootstrap.servers": broker.address})
    (outcome,) = admin.delete_records([TopicPartition(topic, 0, 5)]).values()
    assert outcome.result(PATIENCE_S).low_watermark == 5
    end(broker)
    with Connection(broker.start()) as client:
        assert ends(client, topic) == (5, 10)
        assert client.fetch(topic, 4).error_code == Error.OFFSET_OUT_OF_RANGE
        assert client.offset(topic, 0).offset == 5
    wait_until(lambda: bases(broker, topic) == [4, 6, 8], "the segments to go")


def test_delete_records_stays_within_the_log(client, topic):
    client.create(topic)
    client.append(topic, batch(b"a", b"b", b"c"))
    assert delete_records(client, topic, 4) == (Error.OFFSET_OUT_OF_RANGE, -1)
    assert delete_records(client, topic, -2) == (Error.OFFSET_OUT_OF_RANGE, -1)
    assert delete_records(client, topic, 0, partition=1) == (Error.UNKNOWN_TOPIC_OR_PARTITION, -1)
    assert delete_records(client, topic, 2) == (Error.NONE, 2)
    assert delete_records(client, topic, 1) == (Error.NONE, 2)
    assert delete_records(client, topic, -1) == (Error.NONE, 3)


def test_the_largest_timestamp_is_that_of_a_record_that_is_left(client, topic):
    client.create(topic)
    client.append(topic, batch(b"a", b"b", b"c", b"d", timestamps=[900, 100, 800, 200]))
    client.append(topic, batch(b"e", b"f", timestamps=[700, 300]))
    found = []
    for start in range(7):
        delete_records(client, topic, start)
        found.append(client.offset(topic, MAX_TIMESTAMP).offset)
    assert found == [0, 2, 2, 4, 4, 5, -1]


def test_delete_records_is_refused_where_the_policy_only_compacts(client, topic):
    client.create(topic, settings={"cleanup.policy": "compact"})
    assert delete_records(client, topic, -1) == (Error.POLICY_VIOLATION, -1)


def test_a_session_reports_a_log_start_that_alone_has_changed(client, topic):
    client.create(topic)
    client.append(topic, batch(b"a", b"b"))
    session = client.call(fetch_request(topic, {0: 2}, session_epoch=0)).session_id
    delete_records(client, topic, 1)
    reply = client.call(fetch_request(topic, {}, session_id=session, session_epoch=1))
    assert fetched(reply)[0].log_start_offset == 1


@pytest.mark.parametrize("codec", CODECS)
def test_compaction_keeps_the_last_values_of_more_keys_than_fit(eager, topic, codec):
    written = [(f"key{number * 7 % 5000}", f"value{number}") for number in range(12_000)]
    last = {key: (offset, key, value) for offset, (key, value) in enumerate(written)}
    with Connection(eager) as client:
        client.create(
            topic, settings={**COMPACTED, "compression.type": codec.replace("none", "uncompressed")}
        )
        eager.kcat("-P", "-t", topic, "-K:", input="".join(f"{k}:{v}\n" for k, v in written))
        wait_until(lambda: contents(eager, topic) == sorted(last.values()), "compaction")
        stored = batches(client.fetch(topic).records)
        assert {CODECS[each.compression_type] for each in stored} == {codec}
    eager.kill()
    # The last pass is repeated unless a checkpoint had recorded it.
    assert {record[1]: record for record in contents(eager.start(), topic)} == last
    wait_until(lambda: contents(eager, topic) == sorted(last.values()), "compaction")
    eager.stop()
    corelog("dump-log", "--deep-iteration", "--files", ",".join(map(str, eager.segments(topic))))


def test_a_segment_that_compaction_empties_keeps_no_index_entries(eager, topic):
    with Connection(eager) as client:
        client.create(topic, settings={"segment.bytes": 10_000})
        for _ in range(18):
            client.append(topic, batch(KILOBYTE, key=b"k"))
        # This one has no room in the second segment, which so rolls.
        client.append(topic, batch(KILOBYTE, key=b"k"))
        directory = eager.data / f"{topic}-0"
        wait_until(lambda: any(directory.glob(f"{0:020}.timeindex")), "the index to be saved")
    settings = "cleanup.policy=compact"
    address = ["--bootstrap-server", eager.address]
    corelog("configs", *address, "--alter", "--topic", topic, "--add-config", settings)
    wait_until(lambda: len(contents(eager, topic)) == 2, "compaction")
    eager.stop()
    corelog("dump-log", "--files", ",".join(map(str, directory.glob("0*"))))


def test_a_tombstone_stays_for_its_retention(eager, topic):
    with Connection(eager) as client:
        client.create(topic, settings=COMPACTED)
        client.append(topic, batch(b"a", None, key=b"k"))
    wait_until(lambda: contents(eager, topic) == [(1, "k", "NULL")], "the value to go")


def test_a_reader_reaches_the_end_of_a_log_whose_last_record_is_gone(eager, topic):
    with Connection(eager) as client:
        client.create(topic, settings={**COMPACTED, "delete.retention.ms": 0})
        client.append(topic, batch(b"a", key=b"stays"))
        client.append(topic, batch(b"b", key=b"goes"))
        client.append(topic, batch(None, key=b"goes"))
        wait_until(lambda: contents(eager, topic) == [(0, "stays", "a")], "the tombstone to go")
        (last,) = batches(client.fetch(topic, 1).records)
        assert (last.base_offset, last.records_count) == (2, 0)


def test_a_producers_last_batch_stays_when_its_records_have_gone(eager, topic):
    with Connection(eager) as client:
        client.create(topic, settings=COMPACTED)
        first = batch(b"a", key=b"k", writer=client.new_writer(), sequence=0)
        for data in (first, batch(b"b", key=b"k"), batch(b"c", key=b"k")):
            client.append(topic, data)
        wait_until(lambda: contents(eager, topic) == [(2, "k", "c")], "compaction")
        stored = batches(client.fetch(topic).records)
        assert [(each.base_offset, each.records_count) for each in stored] == [(0, 0), (2, 1)]
        assert client.append(topic, first) == 0


def test_the_lag_settings_hold_compaction_back_and_bring_it_about(eager, topic):
    held, forced = f"{topic}-held", f"{topic}-forced"
    with Connection(eager) as client:
        client.create(held, settings={**COMPACTED, "min.compaction.lag.ms": 3_600_000})
        client.create(forced, settings={"cleanup.policy": "compact", "max.compaction.lag.ms": 500})
        for name in (held, forced):
            client.append(name, batch(b"a", b"b", key=b"k"))
    wait_until(lambda: contents(eager, forced) == [(1, "k", "b")], "compaction")
    assert contents(eager, held) == [(0, "k", "a"), (1, "k", "b")]
