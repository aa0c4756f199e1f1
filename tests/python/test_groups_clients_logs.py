"""Every client writes a log, and reads one that compaction or deletion has changed."""

import itertools
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from kafka.record.default_records import DefaultRecordBatchBuilder

from applications import APPLICATIONS, Record, commit, fill, partitions
from harness import PATIENCE_S, wait_until
from wire import CODECS, EARLIEST, LATEST, Connection, Error, batches, now_ms

every_client = pytest.mark.parametrize("application", APPLICATIONS)


@every_client
def test_a_producer_keeps_each_key_in_order_on_one_partition(broker, client, topic, application):
    client.create(topic, 3)
    sent = [(f"key-{number % 20}", str(number)) for number in range(1000)]
    lines = "".join(f"{key} {value}\n" for key, value in sent)
    APPLICATIONS[application].run(broker, "produce", topic, input=lines)

    for index in range(3):
        stored = [(it.key.decode(), it.value.decode()) for it in client.read(topic, index)]
        keys = {key for key, _ in stored}
        assert stored and stored == [pair for pair in sent if pair[0] in keys]
        sent = [pair for pair in sent if pair[0] not in keys]
    assert sent == []


@pytest.mark.parametrize(
    ("application", "settings"),
    [("java", {}), ("confluent-kafka", {"enable.idempotence": "true"})],
    ids=["java", "confluent-kafka"],
)
def test_an_idempotent_producer_writes_each_record_once_through_broker_kills(
    new_broker, topic, application, settings
):
    broker, enough = new_broker().start(), threading.Event()
    with Connection(broker) as client:
        client.create(topic)

    def feed(pipe):
        """Keeps requests in flight, at a rate that the producer can queue during a restart."""
        with pipe:
            for number in itertools.count():
                if enough.wait(0.001):
                    return number
                pipe.write(b"key %d\n" % number)

    def wait_for_more():
        with Connection(broker) as client:
            wanted = client.offset(topic, LATEST).offset + 200
            wait_until(lambda: client.offset(topic, LATEST).offset > wanted, "more records")

    arguments, environment = APPLICATIONS[application].invocation(
        broker, "produce", topic, settings
    )
    with ThreadPoolExecutor() as threads:
        producer = subprocess.Popen(arguments, env=environment, stdin=subprocess.PIPE, bufsize=0)
        try:
            fed = threads.submit(feed, producer.stdin)
            for _ in range(3):
                wait_for_more()
                broker.kill()
                broker.start()
            enough.set()
            assert producer.wait(PATIENCE_S) == 0
        finally:
            enough.set()
            producer.kill()

    with Connection(broker) as client:
        assert [int(record.value) for record in client.read(topic)] == list(range(fed.result()))
        assert all(each.producer_id >= 0 for each in batches(client.fetch(topic).records))


def keyed_batch(pairs, codec="none", writer=(-1, -1), sequence=-1):
    builder = DefaultRecordBatchBuilder(2, CODECS.index(codec), False, *writer, sequence, 2**31)
    for index, (key, value) in enumerate(pairs):
        builder.append(index, now_ms(), key.encode(), value and value.encode(), [])
    return bytes(builder.build())


def stored_offsets(client, topic):
    offsets, position = [], 0
    while found := batches(client.fetch(topic, position).records):
        offsets += [record.offset for each in found for record in each]
        position = found[-1].next_offset
    return offsets


@every_client
def test_a_compacted_topic_is_read_to_its_end(new_broker, topic, new_group, application):
    broker = new_broker({"log.cleaner.backoff.ms": 50}).start()
    filler = "x" * 900
    settings = {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": 0, "segment.bytes": 1000}
    with Connection(broker) as client:
        client.create(topic, settings=settings)
        for data in [
            # Offsets 0 and 1 go with their batch.
            keyed_batch([("a", "1"), ("b", "1")]),
            # This one loses its first, middle and last record.
            keyed_batch([(key, "2" * 50) for key in "acbdg"], codec="gzip"),
            keyed_batch([("a", "3"), ("b", None)]),
            # A producer's last batch stays when it is empty.
            keyed_batch([("e", "4"), ("g", "4")], writer=client.new_writer(), sequence=0),
            keyed_batch([("e", "5"), ("g", "5")]),
            # This rolls the segment.
            keyed_batch([("f", filler)]),
        ]:
            client.append(topic, data)
        kept = [(3, "c", "2" * 50), (5, "d", "2" * 50), (7, "a", "3"), (8, "b", "NULL")]
        kept += [(11, "e", "5"), (12, "g", "5"), (13, "f", filler)]
        expected = [Record(f"{topic}:0", *each) for each in kept]
        offsets = [record.offset for record in expected]
        wait_until(lambda: stored_offsets(client, topic) == offsets, "compaction")

    group = new_group(broker, topic)
    member = group.join(application)
    group.wait_to_commit(expected)
    assert member.records == expected


@every_client
def test_a_group_whose_commit_was_deleted_goes_on_from_the_log_start(
    new_broker, topic, new_group, application
):
    broker = new_broker({"log.retention.check.interval.ms": 50}).start()
    expired, cut = f"{topic}-expired", f"{topic}-cut"
    group = new_group(broker, f"^{topic}-.*")
    with Connection(broker) as client:
        # Each batch fills a segment, and retention keeps one.
        client.create(expired, settings={"segment.bytes": 300, "retention.bytes": 1})
        *_, kept = [fill(broker, partitions(expired, 1)) for _ in range(3)]
        wait_until(lambda: client.offset(expired, EARLIEST).offset == 10, "retention")

        # This log starts in the middle of a batch.
        client.create(cut)
        kept += fill(broker, partitions(cut, 1), 10)[6:]
        wanted = [dict(name=cut, partitions=[dict(partition_index=0, offset=6)])]
        reply = client.ask("DeleteRecords", 2, topics=wanted, timeout_ms=30_000)
        assert reply.topics[0].partitions[0].error_code == Error.NONE
        commit(client, group.name, {f"{expired}:0": 2, f"{cut}:0": 2})

    group.join(application)
    group.wait_to_read(kept)
    assert group.records == sorted(kept)
