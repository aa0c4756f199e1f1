"""Version negotiation, pipelining, and frames that make no sense."""

import random
import struct
from contextlib import ExitStack

import pytest

from harness import wait_until
from wire import (
    FOR_EVER_MS,
    LATEST,
    MESSAGES,
    Connection,
    Error,
    batch,
    fetch_request,
    frame,
    framed,
    produce_request,
    produced,
    request,
    values,
)

PRODUCE, FETCH, LIST_OFFSETS, METADATA, FIND_COORDINATOR, API_VERSIONS = 0, 1, 2, 3, 10, 18


def header(api_key, version):
    return struct.pack(">hhih", api_key, version, 7, -1)


def test_an_api_versions_request_from_the_future_is_told_what_to_use(client):
    client.socket.sendall(framed(header(API_VERSIONS, 999) + b"\0\2x\2y\0"))
    reply = client.receive_frame()
    assert struct.unpack_from(">ih", reply) == (7, Error.UNSUPPORTED_VERSION)
    ranges = {key: (low, high) for key, low, high in struct.iter_unpack(">hhh", reply[10:])}
    assert len(ranges) == int.from_bytes(reply[6:10])
    assert ranges[API_VERSIONS] == (0, client.versions()[API_VERSIONS][-1])


def test_a_flexible_api_versions_reply_has_the_old_header(client):
    software = dict(client_software_name="test", client_software_version="1")
    client.socket.sendall(frame(request("ApiVersions", 3, **software), 7))
    start = struct.unpack_from(">ihB", client.receive_frame())
    assert start == (7, Error.NONE, len(client.versions()) + 1)


def test_the_versions_that_old_clients_look_for_are_advertised(client):
    versions = client.versions()
    wanted = {PRODUCE: (0, 7), FETCH: (4, 10), METADATA: (0, 1), FIND_COORDINATOR: (0,)}
    assert all(version in versions[key] for key in wanted for version in wanted[key]), versions


@pytest.mark.parametrize("version", [0, 1, 2])
def test_the_oldest_produce_versions_are_refused(client, topic, version):
    client.create(topic)
    reply = client.produce(topic, batch(b"old"), version=version)
    assert (reply.error_code, reply.base_offset) == (Error.UNSUPPORTED_VERSION, -1)
    assert client.offset(topic, LATEST).offset == 0


def test_every_advertised_version_is_answered(client):
    requests = [kind for name, kind in MESSAGES.items() if name.endswith("Request")]
    names = {kind.API_KEY: kind.name.removesuffix("Request") for kind in requests}
    needed = {"Produce": dict(acks=1), "InitProducerId": dict(transactional_id=None)}
    for key, versions in client.versions().items():
        api = names[key]
        for version in versions[: MESSAGES[f"{api}Request"].max_version + 1 - versions[0]]:
            reply = client.ask(api, version, **needed.get(api, {}))
            assert getattr(reply, "error_code", 0) != Error.UNSUPPORTED_VERSION, (api, version)


def test_every_version_of_produce_fetch_and_list_offsets_does_its_work(client, topic):
    topic_id = client.create(topic).topic_id
    versions, sent = client.versions(), []
    for version in versions[PRODUCE][3:]:
        reply = client.produce(topic, batch(b"%d" % version), version=version, topic_id=topic_id)
        assert (reply.error_code, reply.base_offset) == (Error.NONE, len(sent)), version
        sent.append(b"%d" % version)
    for version in range(4, versions[FETCH].stop):
        assert values(client.fetch(topic, version=version, topic_id=topic_id).records) == sent
    for version in range(1, versions[LIST_OFFSETS].stop):
        assert client.offset(topic, LATEST, version=version).offset == len(sent)


def test_pipelined_requests_keep_their_order(client, topic):
    client.create(topic, 4)
    for number in range(200):
        # Small and large batches take different ways to the disk.
        value = b"%d " % number * (50_000 if number % 20 == 7 else 1)
        client.send(produce_request(topic, dict.fromkeys(range(4), batch(value))))
        client.send(request("ApiVersions", 0))
    for number in range(200):
        assert [each.base_offset for each in produced(client.receive()).values()] == [number] * 4
        assert client.receive().error_code == Error.NONE
    for partition in range(4):
        assert [int(it.value.split()[0]) for it in client.read(topic, partition)] == [*range(200)]


def test_a_reply_waits_for_the_long_poll_before_it(client, topic):
    client.create(topic)
    client.send(fetch_request(topic, {0: 0}, min_bytes=1, max_wait_ms=200))
    client.send(request("ApiVersions", 0))
    assert [client.receive().name, client.receive().name] == [
        "FetchResponse",
        "ApiVersionsResponse",
    ]


def test_a_request_may_arrive_a_byte_at_a_time(broker, client):
    with Connection(broker) as other:
        for byte in frame(request("ApiVersions", 0), 7):
            client.socket.sendall(bytes([byte]))
            other.versions()
    assert struct.unpack_from(">ih", client.receive_frame()) == (7, Error.NONE)


MALFORMED = {
    "negative size": struct.pack(">i", -5),
    "size beyond the limit": struct.pack(">i", 2**31 - 1),
    "no header": framed(b""),
    "half a header": framed(b"\0\3\0"),
    "unknown api": framed(header(9999, 0)),
    "unknown version": framed(header(METADATA, 999)),
    "negative version": framed(header(METADATA, -1)),
    "no body": framed(header(METADATA, 1)),
    "endless array": framed(header(METADATA, 1) + struct.pack(">i", 2**31 - 1)),
    "string past the end": framed(header(METADATA, 1) + struct.pack(">ih", 1, 500) + b"abc"),
    "http": b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
    "tls": bytes.fromhex("1603010200010001fc0303"),
}


@pytest.mark.parametrize("kind", MALFORMED)
def test_a_malformed_frame_closes_only_its_own_connection(broker, client, kind):
    before = client.versions()
    with Connection(broker) as confused:
        confused.socket.sendall(MALFORMED[kind])
        assert confused.is_closed()
    assert client.versions() == before


def test_damaged_requests_leave_the_broker_running(new_broker, topic):
    broker, dice = new_broker().start(), random.Random(1)
    with Connection(broker) as client:
        client.create(topic, 2)
        offsets = [dict(name=topic, partitions=[dict(partition_index=0, timestamp=5)])]
        intact = [
            produce_request(topic, {0: batch(b"a" * 99, codec="lz4", timestamps=[5])}),
            fetch_request(topic, {0: 0, 1: 0}, session_epoch=0),
            request("ListOffsets", 7, replica_id=-1, topics=offsets),
            request("Metadata", 12, topics=[dict(name=topic)], allow_auto_topic_creation=False),
            request("DescribeConfigs", 4, resources=[dict(resource_type=2, resource_name=topic)]),
            request("InitProducerId", 4, transactional_id=None),
        ]
        for _ in range(1000):
            damaged = bytearray(frame(dice.choice(intact)))
            for _ in range(dice.randint(1, 3)):
                damaged[dice.randrange(6, len(damaged))] = dice.choice([0, 1, 0x7F, 0x80, 0xFF])
            with Connection(broker) as confused:
                confused.socket.sendall(damaged)
                client.versions()
        assert client.append(topic, batch(b"still here"), partition=1) == 0


def test_a_client_may_leave_during_a_long_poll(broker, client, topic):
    client.create(topic)
    with Connection(broker) as leaving:
        leaving.send(fetch_request(topic, {0: 0}, min_bytes=1, max_wait_ms=FOR_EVER_MS))
        client.versions()
    assert client.append(topic, batch(b"a")) == 0
    assert values(client.fetch(topic).records) == [b"a"]


def test_the_limits_on_request_size_and_idleness_close_a_connection(new_broker, topic):
    broker = new_broker({"socket.request.max.bytes": 2000, "connections.max.idle.ms": 1000}).start()
    with Connection(broker) as large, Connection(broker) as idle:
        large.send(produce_request(topic, {0: batch(bytes(2000))}))
        assert large.is_closed()
        assert idle.is_closed()


def test_connections_leave_the_logs_their_descriptors(new_broker, topic):
    broker = new_broker().start(under=["prlimit", "--nofile=256"])
    with Connection(broker) as client, ExitStack() as stack:
        crowd = [stack.enter_context(Connection(broker)) for _ in range(260)]
        assert crowd[-1].is_closed()
        client.create(topic, 100)
        assert [client.append(topic, batch(b"a"), index) for index in range(100)] == [0] * 100
        wait_until(lambda: broker.segments(topic, 99), "a checkpoint")
        assert client.append(topic, batch(b"b")) == 1
    assert "ulimit -n" in broker.log
