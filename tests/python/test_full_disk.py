"""A broker on a real file system of 64 MiB, which only its own mount namespace sees."""

import os
from pathlib import Path

import pytest

from harness import wait_until
from wire import LATEST, Connection, Error, batch

MIB = 2**20


@pytest.fixture
def small(new_broker):
    """A running broker, and the way to its disk from outside."""
    broker = new_broker()
    broker.data.mkdir()
    mount = f'mount -t tmpfs -o size={64 * MIB} corelog "$0" && exec "$@"'
    under = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, broker.data]
    broker.start(under=under)
    return broker, Path(f"/proc/{broker.process.pid}/root{broker.data}")


def test_a_small_disk_fills_up_and_takes_records_again_after_a_deletion(small, topic):
    broker, _ = small
    data = batch(bytes(MIB // 2))
    with Connection(broker) as client:
        client.create(topic)
        wait_until(lambda: client.produce(topic, data) and "nearly full" in broker.log, "the end")
        refusal = client.produce(topic, data)
        assert refusal.error_code == Error.KAFKA_STORAGE_ERROR
        assert "disk is full" in refusal.error_message
        assert client.offset(topic, LATEST).offset * len(data) > 40 * MIB
        assert client.fetch(topic).records
        everything = [dict(name=topic, partitions=[dict(partition_index=0, offset=-1)])]
        client.ask("DeleteRecords", 2, topics=everything, timeout_ms=30_000)
        wait_until(lambda: not client.produce(topic, data).error_code, "room")
    assert "Writes wait" not in broker.log and " ERROR " not in broker.log


def test_writes_go_on_after_another_program_has_taken_the_last_byte(small, topic):
    broker, disk = small
    with Connection(broker) as client, open(disk / "ballast", "wb", buffering=0) as ballast:
        client.create(topic)

        def is_held():
            """Leaves the broker a record to write back, and no room for that."""
            ballast.truncate(0)
            wait_until(lambda: not client.produce(topic, batch(bytes(9000))).error_code, "room")
            space = os.statvfs(disk)
            ballast.seek(0)
            ballast.write(bytes(space.f_blocks * space.f_frsize))
            wait_until(lambda: client.produce(topic, batch(b"x")).error_code, "a refusal")
            return "Writes wait" in broker.log

        wait_until(is_held, "a write to meet the disk's end")
        end = client.offset(topic, LATEST).offset
        ballast.truncate(0)
        wait_until(lambda: not client.produce(topic, batch(b"last")).error_code, "room")
        assert len(client.read(topic)) == end + 1
    assert " ERROR " not in broker.log
