"""What lies on the disk, and what is left of it after a stop or a kill."""

import itertools
import random
import struct

import pytest
from confluent_kafka import Producer

from harness import BINARY, CPUS, KAFKA_FILES, PATIENCE_S, Broker, wait_until
from wire import LATEST, RETRIABLE, Connection, Error, batch, batches, records, values

SMALL_SEGMENTS = {"segment.bytes": 20_000, "index.interval.bytes": 2000}


def fill(client, topic, count=100):
    """Appends batches of two records in odd sizes, and returns the values."""
    dice = random.Random(1)
    sent = [dice.randbytes(dice.randrange(1000)) for _ in range(2 * count)]
    for start in range(0, len(sent), 2):
        client.append(topic, batch(*sent[start : start + 2]))
    return sent


def stored(client, topic, partition=0):
    return [record.value for record in client.read(topic, partition)]


def test_kcat_gets_real_files_back_byte_for_byte_after_a_kill(new_broker, scratch):
    broker = new_broker().start()
    text = (KAFKA_FILES / "server.properties").read_bytes()
    with open(BINARY, "rb") as program:
        pieces = [program.read(500_000) for _ in range(10)]
    for number, piece in enumerate(pieces):
        (scratch / str(number)).write_bytes(piece)
    broker.kcat("-P", "-t", "lines", input=text, text=False)
    broker.kcat("-P", "-t", "program", *[scratch / str(number) for number in range(10)])
    broker.kill()
    broker.start()
    assert broker.kcat("-C", "-t", "lines", "-e", text=False).stdout == text
    assert broker.kcat("-C", "-t", "program", "-e", "-f%s", text=False).stdout == b"".join(pieces)


class Load:
    """An idempotent producer that keeps its queue full, and notes every acknowledgement."""

    def __init__(self, broker, topic, partitions, value_bytes, queue_length):
        with Connection(broker) as client:
            client.create(topic, partitions, {"segment.bytes": 2_000_000})
        self.topic, self.value_bytes, self.queue_length = topic, value_bytes, queue_length
        self.sent = [0] * partitions
        self.partitions = itertools.cycle(range(partitions))
        self.acknowledged = []
        settings = {
            "bootstrap.servers": broker.address,
            "enable.idempotence": True,
            "linger.ms": 0,
            "batch.num.messages": 20,
            "reconnect.backoff.max.ms": 100,
            "retry.backoff.max.ms": 100,
            "log_level": 0,
        }
        self.producer = Producer(settings)

    def value(self, partition, offset):
        return (b"%3d %11d " % (partition, offset)) * (self.value_bytes // 16)

    def note(self, error, message):
        expected = self.value(message.partition(), message.offset() or 0)
        self.acknowledged.append(error or message.value() == expected)

    def keep_busy(self):
        self.producer.poll(0)
        while sum(self.sent) - len(self.acknowledged) < self.queue_length:
            partition = next(self.partitions)
            value = self.value(partition, self.sent[partition])
            self.producer.produce(self.topic, value, partition=partition, on_delivery=self.note)
            self.sent[partition] += 1
        return len(self.acknowledged)

    def check(self, client):
        assert self.producer.flush(PATIENCE_S) == 0
        assert [outcome for outcome in self.acknowledged if outcome is not True] == []
        for partition, count in enumerate(self.sent):
            found = stored(client, self.topic, partition)
            wrong = [at for at, value in enumerate(found) if value != self.value(partition, at)]
            assert (len(found), wrong) == (count, [])


def test_no_acknowledged_record_is_lost_or_doubled_by_kills_under_load(new_broker):
    broker, dice = new_broker().start(), random.Random(1)
    loads = [Load(broker, "small", 16, 48, 1000), Load(broker, "large", 3, 40_000, 100)]
    for cpus in [CPUS[:1], CPUS[:4], CPUS[:4], CPUS[-1:], CPUS[:2]] * 2:
        goals = [load.keep_busy() + dice.randrange(load.queue_length) + 50 for load in loads]

        def reached(goals=goals):
            counts = [load.keep_busy() for load in loads]
            return all(count >= goal for count, goal in zip(counts, goals, strict=True))

        wait_until(reached, "more acknowledgements")
        broker.kill()
        broker.settings["cpu.set"] = ",".join(map(str, cpus))
        broker.start()
    with Connection(broker) as client:
        for load in loads:
            load.check(client)


@pytest.mark.parametrize("end", [Broker.stop, Broker.kill])
def test_a_restarted_broker_never_reports_a_shorter_log(new_broker, topic, end):
    broker = new_broker().start()
    with Connection(broker) as client:
        client.create(topic, settings=SMALL_SEGMENTS)
        sent = fill(client, topic)
    end(broker)
    with Connection(broker.start()) as client:
        assert client.fetch(topic, len(sent)).error_code in {Error.NONE, *RETRIABLE}
        latest = client.offset(topic, LATEST)
        assert latest.offset == len(sent) or latest.error_code in RETRIABLE
        sent += fill(client, topic, 10)
        assert stored(client, topic) == sent


def test_segments_roll_into_kafkas_files_without_padding(new_broker, topic):
    broker = new_broker().start()
    with Connection(broker) as client:
        client.create(topic, settings=SMALL_SEGMENTS)
        sent = fill(client, topic)
    broker.stop()
    found, segments = [], broker.segments(topic)
    assert len(segments) >= 5
    for segment in segments:
        base, data = len(found), segment.read_bytes()
        assert segment.name == f"{base:020}.log"
        sizes = [each.size_in_bytes for each in batches(data)]
        assert sum(sizes) == len(data) <= SMALL_SEGMENTS["segment.bytes"]
        found += values(data)

        starts = itertools.accumulate(sizes, initial=0)
        last_offsets = dict(zip(starts, range(1, 2 * len(sizes), 2), strict=False))
        index = list(struct.iter_unpack(">ii", segment.with_suffix(".index").read_bytes()))
        assert all(last_offsets[position] == offset for offset, position in index)
        assert index == sorted(set(index)) and len(index) >= len(data) // 5000

        times = list(struct.iter_unpack(">qi", segment.with_suffix(".timeindex").read_bytes()))
        assert times == sorted(set(times))
        assert times[-1][0] == max(record.timestamp for record in records(data))
    assert found == sent


def test_every_offset_is_found_after_the_indexes_are_lost(new_broker, topic):
    broker = new_broker().start()
    with Connection(broker) as client:
        client.create(topic, settings=SMALL_SEGMENTS)
        sent = fill(client, topic)
    broker.stop()
    for segment in broker.segments(topic):
        segment.with_suffix(".index").unlink()
        segment.with_suffix(".timeindex").unlink()
    with Connection(broker.start()) as client:
        for offset, value in enumerate(sent):
            assert values(client.fetch(topic, offset, limit=1).records)[offset % 2] == value
        assert client.offset(topic, 0).offset == 0


def test_a_torn_tail_is_cut(new_broker, topic):
    broker = new_broker().start()
    with Connection(broker) as client:
        client.create(topic)
        sent = fill(client, topic, 10)
    wait_until(lambda: any(it.stat().st_size for it in broker.segments(topic)), "the segment")
    broker.kill()
    with open(broker.segments(topic)[-1], "ab") as segment:
        segment.write(batch(bytes(1000))[:500])
    with Connection(broker.start()) as client:
        sent += fill(client, topic, 10)
        assert stored(client, topic) == sent


def test_partitions_spread_over_several_directories(new_broker, scratch, topic):
    directories = [scratch / "a", scratch / "b"]
    broker = new_broker({"log.dirs": ",".join(map(str, directories))}).start()
    with Connection(broker) as client:
        client.create(topic, 8)
        for partition in range(8):
            client.append(topic, batch(b"%d" % partition), partition)
    broker.kill()
    with Connection(broker.start()) as client:
        assert [stored(client, topic, index) for index in range(8)] == [
            [b"%d" % n] for n in range(8)
        ]
    broker.stop()
    assert all(list(directory.glob(f"{topic}-*/*.log")) for directory in directories)
