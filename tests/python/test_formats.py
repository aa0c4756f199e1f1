"""A data directory of each stored format opens whole.

The archives in tests/data never change. For a new format, run this file to add one.
"""

import sys
import tempfile
from pathlib import Path

import pytest

from harness import ROOT, TARGET, Broker, corelog, run, wait_until
from wire import EARLIEST, Connection, batch, records

ARCHIVES = ROOT / "tests/data"
FORMATS = [1, 2]
# Nothing may expire, however old an archive is.
SETTINGS = {
    "log.retention.ms": -1,
    "offsets.retention.minutes": 2**31 - 1,
    "offsets.topic.num.partitions": 2,
    "log.cleaner.backoff.ms": 20,
}


def event(number, writer=(0, 0)):
    return batch(b"event %d" % number, timestamps=[1000 + number], writer=writer, sequence=number)


def stored(client, topic, offset):
    return [(each.offset, each.value) for each in records(client.fetch(topic, offset).records)]


def tool(broker, *args):
    return corelog(*args, "--bootstrap-server", broker.address).stdout


@pytest.mark.parametrize("version", FORMATS)
def test_a_directory_that_a_killed_broker_left_opens_whole(new_broker, version):
    broker = new_broker(SETTINGS)
    broker.data.mkdir()
    run("tar", "-xf", ARCHIVES / f"format-{version}.tar.gz", "-m", "-C", broker.data)
    with Connection(broker.start()) as client:
        assert client.offset("events", EARLIEST).offset == 3
        assert stored(client, "events", 3) == [(at, b"event %d" % at) for at in range(3, 30)]
        assert client.offset("events", 1012).offset == 12
        assert client.append("events", event(29)) == 29
        assert client.new_writer()[0] > 0
        assert stored(client, "table", 0) == [(1, b"new")]
    assert "segment.bytes=600" in tool(broker, "topics", "--describe", "--topic", "events")
    row = tool(broker, "groups", "--describe", "--group", "readers").splitlines()[-1]
    assert row.split()[:5] == ["readers", "events", "0", "8", "30"]
    with Connection(broker) as client:
        # Format 1 does not say which producers it has forgotten.
        is_taken = client.produce("events", event(7, writer=(1, 0))).error_code == 0
        assert is_taken == (version == 1)
    assert " WARN " not in broker.log and " ERROR " not in broker.log


def fill(broker):
    """Leaves rolled, trimmed and compacted segments, and records that only the journal holds."""
    with Connection(broker.start()) as client:
        client.create("events", settings={"segment.bytes": 600, "index.interval.bytes": 100})
        client.create("table", settings={"cleanup.policy": "compact", "segment.ms": 50})
        writer = client.new_writer()
        for number in range(20):
            client.append("events", event(number, writer))
        client.append("table", batch(b"old", b"new", key=b"key"))
        wait_until(lambda: len(stored(client, "table", 0)) == 1, "compaction")
        trimmed = [dict(name="events", partitions=[dict(partition_index=0, offset=3)])]
        client.ask("DeleteRecords", 2, topics=trimmed, timeout_ms=30_000)
    reader = ["--topic", "events", "--group", "readers", "--from-beginning", "--max-messages", 5]
    tool(broker, "consume", *reader)
    broker.stop()
    with Connection(broker.start()) as client:
        for number in range(20, 30):
            client.append("events", event(number, writer))
    broker.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=TARGET) as directory:
        broker = Broker(Path(directory), SETTINGS)
        fill(broker)
        archive = ARCHIVES / f"format-{int(sys.argv[1])}.tar.gz"
        assert not archive.exists()
        anonymous = ["--owner=0", "--group=0", "--numeric-owner"]
        run("tar", "-czf", archive, *anonymous, "-C", broker.data, ".")
