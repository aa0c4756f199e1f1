"""Past each limit of docs/limits.md comes a refusal, and other clients go on being served."""

import itertools
import resource
import struct
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress

import pytest

from harness import CPUS, wait_until
from test_admin import ALL_BROKERS, APPEND, SET, THIS_BROKER, edit
from test_group_protocol import commit, committed, delete, form, heartbeat, join_request
from test_topics import BROKER, TOPIC
from wire import (
    CODECS,
    Connection,
    Error,
    batch,
    fetch_request,
    frame,
    produce_request,
    produced,
    request,
    values,
)

MIB = 2**20
LEAST_MEMORY = {"memory.limit.bytes": 16 * MIB, "cpu.set": CPUS[0]}
MEGABYTE = batch(bytes(1_000_000))
REQUEST_TIMED_OUT = 7
INVALID_COMMIT_OFFSET_SIZE, KAFKA_STORAGE_ERROR, GROUP_MAX_SIZE_REACHED = 28, 56, 81


@pytest.fixture
def small(new_broker):
    return new_broker({**LEAST_MEMORY, "offsets.topic.num.partitions": 2}).start()


@pytest.fixture
def client(small, topic):
    with Connection(small) as connection:
        connection.create(topic, 2)
        yield connection


@contextmanager
def crowd(broker, count, data=b""):
    """Connections that send as much of `data` as their sockets take at once."""
    with ExitStack() as stack:
        members = [stack.enter_context(Connection(broker)) for _ in range(count)]
        for member in members:
            with suppress(ConnectionError):
                member.socket.send(data)
        yield members


def first_refusal(attempt):
    """Repeats `attempt(number)` until it gives an error, and returns the number and the error."""
    errors = ((number, attempt(number)) for number in range(5000))
    return next(it for it in errors if it[1] != Error.NONE)


@contextmanager
def no_descriptors(broker):
    pid = broker.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


def test_a_request_with_too_many_bytes_or_fields_closes_its_connection(small, client, topic):
    header = struct.pack(">hhih", 3, 1, 0, -1)
    names = header + struct.pack(">i", 20_000) + b"\0\1a" * 20_000
    for data in [struct.pack(">i", 3 * MIB), struct.pack(">i", len(names)) + names]:
        with crowd(small, 1, data) as [greedy]:
            assert greedy.is_closed()
    assert "the limit is 2097152" in small.log and "over 16384 fields" in small.log
    assert client.append(topic, MEGABYTE) == 0


@pytest.mark.parametrize("codec", CODECS[1:])
def test_a_bomb_is_refused_but_a_stored_one_is_read(new_broker, topic, codec):
    bomb = batch(bytes(9 * MIB), codec=codec, timestamps=[5])
    broker = new_broker({**LEAST_MEMORY, "memory.limit.bytes": 256 * MIB}).start()
    with Connection(broker) as client:
        client.create(topic, 2)
        client.append(topic, bomb)
    broker.stop()
    broker.settings |= LEAST_MEMORY
    with Connection(broker.start()) as client:
        refusal = client.produce(topic, bomb)
        assert refusal.error_code == Error.MESSAGE_TOO_LARGE
        assert "decompress to more than 8388608" in refusal.error_message
        both = produced(client.call(produce_request(topic, {0: bomb, 1: bomb})))
        assert [it.error_code for it in both.values()] == [refusal.error_code, REQUEST_TIMED_OUT]
        assert client.offset(topic, 5).timestamp == 5
        assert client.append(topic, batch(bytes(2 * MIB), codec=codec)) == 1


def test_settings_that_do_not_fit_a_reply_are_refused(client, topic):
    resources = [dict(resource_type=2, resource_name=topic, configuration_keys=None)] * 1000
    for version in (3, 4):
        reply = client.ask(
            "DescribeConfigs", version, resources=resources, include_documentation=True
        )
        codes = [code for code, _ in itertools.groupby(it.error_code for it in reply.results)]
        assert (len(reply.results), codes) == (1000, [Error.NONE, Error.POLICY_VIOLATION])


def test_the_values_of_settings_are_limited_by_partitions(client, topic):
    throttled = "leader.replication.throttled.replicas"
    replicas = ",".join(f"{index}:{broker}" for index in range(100) for broker in (1, 2, 3))
    padded = " " * 2000 + "1"
    for refusal, limit in [
        (client.try_create("other", 1, {throttled: replicas}), 1152),
        (edit(client, TOPIC, topic, (throttled, APPEND, replicas)), 1280),
        (edit(client, TOPIC, topic, ("retention.ms", SET, padded)), 1280),
        (edit(client, BROKER, THIS_BROKER, ("log.retention.ms", SET, padded)), 1024),
        (edit(client, BROKER, ALL_BROKERS, ("log.retention.ms", SET, padded)), 1024),
    ]:
        assert refusal.error_code == Error.INVALID_CONFIG
        assert f"the limit is {limit}." in refusal.error_message
    client.create("other", 100, {throttled: replicas})


def test_partitions_are_limited_by_memory(client):
    refusal = client.try_create("wide", 1023)
    assert refusal.error_code == Error.POLICY_VIOLATION
    assert "memory.limit.bytes" in refusal.error_message
    assert client.try_create("wide", 1022, validate_only=True).error_code == Error.NONE


def test_fetches_beyond_the_room_for_sessions_get_none(small, client, topic):
    wide = fetch_request(topic, dict.fromkeys(range(1000), 0), session_epoch=0)
    with crowd(small, 4) as readers:
        assert [it.call(wide).session_id != 0 for it in readers] == [True, True, False, False]
        assert client.call(fetch_request(topic, {0: 0}, session_epoch=0)).session_id
    wait_until(lambda: client.call(wide).session_id, "the sessions' memory to be freed")


def test_requests_that_wait_leave_room_for_others(small, client, topic):
    waiting = fetch_request(topic, {0: 0}, min_bytes=1, max_wait_ms=2**31 - 1)
    padded = frame(waiting)[4:] + bytes(100_000)
    with crowd(small, 30, struct.pack(">i", len(padded)) + padded):
        assert [client.append(topic, MEGABYTE, 1) for _ in range(3)] == [0, 1, 2]
    assert "closing" not in small.log
    with crowd(small, 30, frame(waiting) * 500):
        assert [client.append(topic, MEGABYTE, 1) for _ in range(3)] == [3, 4, 5]


def test_stalled_requests_make_way(small, client, topic):
    with crowd(small, 2, struct.pack(">i", 1_000_000) + bytes(900_000)):
        wait_until(
            lambda: client.append(topic, MEGABYTE) >= 0 and "too slowly" in small.log, "an eviction"
        )


def test_clients_that_do_not_read_make_way(small, client, topic):
    client.append(topic, MEGABYTE)
    with crowd(small, 4, frame(fetch_request(topic, {0: 0})) * 50):
        wait_until(
            lambda: values(client.fetch(topic).records) and "holds up its replies" in small.log,
            "an eviction",
        )


def test_a_flood_of_groups_is_refused_and_spares_those_that_exist(small, client, topic):
    joined = form(client, "old")
    assert commit(client, "old", topic, 1, joined) == Error.NONE
    count, error = first_refusal(lambda it: commit(client, f"g{it}", topic, 7, None, "m" * 4000))
    assert error == INVALID_COMMIT_OFFSET_SIZE and 100 < count < MIB / 4000
    large = join_request("new", version=3, subscription=bytes(10_000))
    assert client.call(large).error_code == GROUP_MAX_SIZE_REACHED
    assert "raise memory.limit.bytes" in small.log
    assert commit(client, "old", topic, 2, joined, "m" * 4000) == Error.NONE
    assert heartbeat(client, "old", joined) == Error.NONE
    assert [delete(client, f"g{number}") for number in range(5)] == [Error.NONE] * 5
    assert client.call(large).error_code == Error.NONE


def test_a_flood_of_member_ids_is_refused(client):
    def join(_):
        error = client.call(join_request("crowded")).error_code
        return Error.NONE if error == Error.MEMBER_ID_REQUIRED else error

    count, error = first_refusal(join)
    assert error == GROUP_MAX_SIZE_REACHED and count > 1000


def test_groups_load_though_the_limit_has_been_lowered(new_broker, topic):
    broker = new_broker({"offset.metadata.max.bytes": 30_000}).start()
    with Connection(broker) as client:
        client.create(topic)
        assert not any(commit(client, f"g{it}", topic, it, None, "m" * 30_000) for it in range(60))
    broker.stop()
    broker.settings |= LEAST_MEMORY
    with Connection(broker.start()) as client:
        assert [committed(client, f"g{it}", topic) for it in range(60)] == [*range(60)]
        assert commit(client, "g0", topic, 1) == Error.NONE
        assert commit(client, "new", topic, 1) == INVALID_COMMIT_OFFSET_SIZE


def test_a_flood_of_producers_spares_known_ones_and_other_partitions(client, topic):
    def first_batch(producer):
        return batch(b"a", writer=(producer, 0), sequence=0)

    flood = [dict(index=0, records=first_batch(producer)) for producer in range(4100)]
    topics = [dict(name=topic, partition_data=flood)]
    reply = client.call(request("Produce", 9, acks=-1, timeout_ms=30_000, topic_data=topics))
    outcomes = reply.responses[0].partition_responses
    assert [it.error_code for it in outcomes] == [Error.NONE] * 4096 + [KAFKA_STORAGE_ERROR] * 4
    assert "memory.limit.bytes" in outcomes[-1].error_message
    assert client.append(topic, first_batch(0)) == 0
    assert client.append(topic, first_batch(9999), partition=1) == 0


def test_a_lack_of_descriptors_only_delays_new_files(small, client, topic):
    # A large batch needs its segment, a small one a checkpoint, and many a new journal file.
    sizes = [1_000_000, 100] + [100_000] * 100

    def write():
        for size in sizes:
            client.append(topic, batch(bytes(size)))

    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        for _ in range(2):
            with no_descriptors(small):
                late = stack.enter_context(Connection(small))
                writing = pool.submit(write)
                wait_until(lambda: "lack of descriptors" in small.log, "a file to be needed")
                wait_until(lambda: "cannot accept" in small.log, "a connection to wait")
                assert not wait([writing], timeout=0.5).done
            writing.result()
            assert late.versions()
    small.kill()
    with Connection(small.start()) as client:
        assert [len(it.value) for it in client.read(topic)] == sizes * 2


def test_a_broker_that_is_full_of_clients_or_files_stays_in_its_cluster(new_cluster, topic):
    cluster = new_cluster({"cpu.set": CPUS[0]}, size=2)
    full, other = cluster.nodes
    full.start(under=["prlimit", "--nofile=256"])
    cluster.start()
    cluster.create(topic, "2:1", {"min.insync.replicas": 2})

    def replicated(data):
        def attempt():
            leader = watcher.metadata(topic).partitions[0].leader_id
            return (watcher if leader == 1 else writer).produce(topic, data).error_code == 0

        with Connection(other) as writer:
            wait_until(attempt, "a write to both brokers")

    with Connection(full) as watcher, crowd(full, 200) as clients:
        assert clients[-1].is_closed()
        other.kill()
        # Clients take the places that the other broker has left.
        with crowd(full, 50) as more:
            assert more[-1].is_closed()
            other.start()
            replicated(batch(b"small"))
        with no_descriptors(full), Connection(other) as writer:
            for connection in (watcher, writer):
                connection.socket.sendall(frame(produce_request(topic, {0: MEGABYTE}, acks=1)))
            wait_until(lambda: "lack of descriptors" in full.log, "a file to be needed")
        watcher.receive_frame()
        replicated(MEGABYTE)
    cluster.wait_until_healthy()
