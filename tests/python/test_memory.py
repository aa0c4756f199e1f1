"""Back-pressure: under a small `memory.limit.bytes`, clients are slowed and none is shut out."""

import re
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from harness import CPUS
from wire import (
    LATEST,
    Connection,
    Error,
    batch,
    fetch_request,
    fetched,
    frame,
    produce_request,
    produced,
)

LIMIT_BYTES = 16 * 2**20 * len(CPUS[:2])
# The limit does not cover what the allocator keeps in hand.
TOLERATED_GROWTH_BYTES = LIMIT_BYTES + 96 * 2**20
MEGABYTE = batch(bytes(1_000_000))


def peak_bytes(broker):
    status = Path(f"/proc/{broker.process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


@pytest.fixture
def small(new_broker, topic):
    broker = new_broker({"memory.limit.bytes": LIMIT_BYTES}).start()
    with Connection(broker) as client:
        client.create(topic, 8)
    return broker


def test_a_flood_of_writes_is_stored_within_the_limit(small, topic):
    def flood(number):
        data = frame(produce_request(topic, {number % 8: MEGABYTE}))
        with Connection(small) as client:
            for _ in range(12):
                client.socket.sendall(data)
            for _ in range(12):
                client.receive_frame()

    before = peak_bytes(small)
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(flood, range(32)))
    with Connection(small) as client:
        assert [client.offset(topic, LATEST, index).offset for index in range(8)] == [48] * 8
    assert peak_bytes(small) - before < TOLERATED_GROWTH_BYTES


def test_a_client_that_does_not_read_holds_up_only_itself(small, topic):
    with Connection(small) as client, Connection(small) as slow:
        for _ in range(100):
            client.append(topic, MEGABYTE)
        before = peak_bytes(small)
        offsets = [*range(100)] * 4
        for offset in offsets:
            slow.send(fetch_request(topic, {0: offset}))
        for number in range(80):
            assert client.append(topic, MEGABYTE, 1 + number % 4) == number // 4
        for offset in offsets:
            assert int.from_bytes(fetched(slow.receive())[0].records[:8]) == offset
    assert peak_bytes(small) - before < TOLERATED_GROWTH_BYTES


def test_a_fetch_that_allows_more_than_the_limit_gets_less(small, topic):
    with Connection(small) as client:
        for _ in range(100):
            client.append(topic, MEGABYTE)
        assert len(MEGABYTE) <= len(client.fetch(topic, limit=2**31 - 1).records) <= LIMIT_BYTES


def test_requests_that_are_announced_but_never_sent_hold_up_nobody(small, topic):
    with ExitStack() as stack:
        for _ in range(16):
            silent = stack.enter_context(Connection(small))
            silent.socket.sendall(struct.pack(">ihhih", 8 * 2**20, 0, 7, 1, -1))
        with Connection(small) as client:
            assert [client.append(topic, MEGABYTE, index) for index in range(8)] == [0] * 8


def test_a_request_larger_than_the_limit_is_not_left_waiting(small, topic):
    with Connection(small) as client, suppress(ConnectionError):
        client.send(produce_request(topic, {0: batch(bytes(LIMIT_BYTES + 1))}))
        if client.reader.peek(1):
            assert produced(client.receive())[0].error_code == Error.MESSAGE_TOO_LARGE
    with Connection(small) as client:
        assert client.append(topic, MEGABYTE) == 0


def test_many_large_fetches_from_disk_stay_within_the_limit(small, topic):
    with Connection(small) as client:
        for number in range(320):
            client.append(topic, MEGABYTE, number % 8)
    before = peak_bytes(small)
    with ExitStack() as stack:
        readers = [stack.enter_context(Connection(small)) for _ in range(40)]
        for number, reader in enumerate(readers):
            reader.send(fetch_request(topic, {number % 8: number // 8 * 8}, limit=8 * 2**20))
        for number, reader in enumerate(readers):
            assert fetched(reader.receive())[number % 8].records
    assert peak_bytes(small) - before < TOLERATED_GROWTH_BYTES


def test_a_client_that_does_not_read_leaves_others_more_than_a_batch(small, topic):
    data = batch(bytes(16_000))
    with Connection(small) as client, ExitStack() as stack:
        for _ in range(500):
            client.append(topic, data)
        for _ in range(8):
            stalled = stack.enter_context(Connection(small))
            for _ in range(50):
                stalled.send(fetch_request(topic, {0: 0}, limit=2**31 - 1))
        assert all(len(client.fetch(topic).records) > 10 * len(data) for _ in range(50))
