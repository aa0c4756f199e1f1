"""The commands against brokers that are absent, old, restarted, or behind a bad network."""

import socket
import socketserver
import struct
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest

from harness import PATIENCE_S, corelog, free_port
from test_tools import consume, create, next_line, numbered, produce, running, stored, tool

PRODUCE, API_VERSIONS, UNSUPPORTED_VERSION = 0, 18, 35
# The newest version of each API, by its key, that the commands use and Kafka 2.1 has.
KAFKA_2_1 = {0: 7, 1: 10, 2: 4, 3: 7, 18: 2, 19: 3, 20: 3, 21: 1, 22: 1, 32: 2, 37: 1}
KAFKA_2_1 |= {8: 6, 9: 5, 10: 2, 11: 3, 12: 2, 13: 2, 14: 2, 15: 2, 16: 2, 42: 1}
IMPATIENT = ["--command-property", "default.api.timeout.ms=0"]


@contextmanager
def serving(handle):
    """Listens on a loopback port, which it yields, and calls `handle` with each connection."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(ConnectionError):
                handle(self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def read_frame(connection):
    length = connection.recv(4, socket.MSG_WAITALL)
    if not length:
        raise ConnectionResetError
    return length + connection.recv(int.from_bytes(length), socket.MSG_WAITALL)


@contextmanager
def behind_proxy(new_broker, answer):
    """A broker whose clients get `answer(key, version, request, forward)` for each request."""

    def relay(client):
        with socket.create_connection(("127.0.0.1", broker.port)) as upstream:

            def forward(request):
                upstream.sendall(request)
                return read_frame(upstream)

            while request := read_frame(client):
                client.sendall(answer(*struct.unpack_from(">hh", request, 4), request, forward))

    with serving(relay) as port:
        broker = new_broker({"advertised.listeners": f"PLAINTEXT://127.0.0.1:{port}"}).start()
        yield SimpleNamespace(address=f"127.0.0.1:{port}")


def test_an_absent_broker_is_named_in_one_line():
    address = f"127.0.0.1:{free_port()}"
    failed = corelog("topics", "--list", "--bootstrap-server", address, *IMPATIENT, check=False)
    assert (failed.returncode, failed.stdout) == (1, "")
    assert failed.stderr == (
        f"corelog: cannot reach {address}: connection refused; is a broker running there?\n"
    )


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", 'its reply begins with "HTTP"'),
        (b"\0\0\0\1x", "does not answer in Kafka's protocol"),
        (b"", "no answer within 200ms"),
    ],
)
def test_a_server_that_is_no_broker_gets_a_clear_error(reply, message):
    def answer(client):
        while read_frame(client):
            client.sendall(reply)

    with serving(answer) as port:
        soon = ["--command-property", "socket.connection.setup.timeout.ms=200"] * (not reply)
        server = ["--bootstrap-server", f"127.0.0.1:{port}"]
        failed = corelog("offsets", *server, *IMPATIENT, *soon, check=False)
    assert failed.returncode == 1 and message in failed.stderr


def test_one_live_bootstrap_server_is_enough(broker, topic):
    servers = f"127.0.0.1:{free_port()},{broker.address}"
    created = corelog("topics", "--create", "--topic", topic, "--bootstrap-server", servers)
    assert created.stdout == f"Created topic {topic}.\n"


def test_a_missing_topic_is_named_when_the_broker_creates_none(new_broker, topic):
    broker = new_broker({"auto.create.topics.enable": "false"}).start()
    for words in [["produce"], ["consume", "--timeout-ms", 1000]]:
        failed = tool(broker, *words, "--topic", topic, check=False)
        assert failed.returncode == 1 and f'topic "{topic}" does not exist' in failed.stderr


def test_the_commands_work_with_the_versions_of_kafka_2_1(new_broker, topic):
    def as_kafka_2_1(key, version, request, forward):
        if key != API_VERSIONS:
            assert version <= KAFKA_2_1[key]
            return forward(request)
        error, apis = (UNSUPPORTED_VERSION, {}) if version > 2 else (0, KAFKA_2_1)
        body = request[8:12] + struct.pack(">hi", error, len(apis))
        body += b"".join(struct.pack(">hhh", key, 0, newest) for key, newest in apis.items())
        return len(body).to_bytes(4) + body

    with behind_proxy(new_broker, as_kafka_2_1) as old:
        create(old, topic, "--partitions", 1, "--replication-factor", 1)
        produce(old, topic, "a\nb\n")
        assert consume(old, topic, 2) == "a\nb\n"
        assert tool(old, "offsets").stdout == f"{topic}:0:2\n"
        assert "too old" in tool(old, "offsets", "--time", "max-timestamp", check=False).stderr
        described = tool(old, "topics", "--describe").stdout
        assert described.startswith(f"Topic: {topic}\tPartitionCount: 1\t")
        assert consume(old, topic, 1, "--group", "billing") == "a\n"
        lag = tool(old, "groups", "--describe", "--all-groups").stdout.splitlines()[-1]
        assert lag.split() == ["billing", topic, "0", "1", "2", "1", "-", "-", "-"]
        tool(old, "groups", "--delete", "--group", "billing")
        tool(old, "topics", "--delete", "--topic", topic)
        assert tool(old, "topics", "--list", "--exclude-internal").stdout == "\n"


def test_lost_acknowledgements_double_and_reorder_nothing(new_broker, topic):
    produced = []

    def lose_every_seventh(key, _version, request, forward):
        reply = forward(request)
        if key == PRODUCE:
            produced.append(request)
            if len(produced) % 7 == 0:
                raise ConnectionResetError
        return reply

    with behind_proxy(new_broker, lose_every_seventh) as flaky:
        produce(flaky, topic, numbered(2_000), "--batch-size", 2000, "--retry-backoff-ms", 1)
        assert len(produced) > 100
        assert tool(flaky, "offsets", "--topic", topic).stdout == f"{topic}:0:2000\n"
        assert consume(flaky, topic, 2_000, text=False) == numbered(2_000)


def test_producer_and_consumer_carry_on_after_the_broker_is_killed(new_broker, topic):
    broker = new_broker().start()
    with (
        running(broker, "consume", "--topic", topic, "--from-beginning") as consumer,
        running(broker, "produce", "--topic", topic) as producer,
    ):
        producer.stdin.write(b"before\n")
        assert next_line(consumer.stdout) == b"before\n"
        broker.kill()
        producer.stdin.write(b"during\n")
        producer.stdin.close()
        assert b"still trying: cannot reach" in next_line(consumer.stderr)
        broker.start()
        assert producer.wait(PATIENCE_S) == 0
        assert next_line(consumer.stdout) == b"during\n"
    assert stored(broker, topic) == b"before\nduring\n"


def test_the_producer_fails_once_its_delivery_timeout_has_passed(new_broker, topic):
    broker = new_broker().start()
    soon = ["--producer-property", "delivery.timeout.ms=200"]
    create(broker, topic)
    with running(broker, "produce", "--topic", topic, *soon) as producer:
        producer.stdin.write(b"before\n")
        assert consume(broker, topic, 1) == "before\n"
        broker.kill()
        with suppress(BrokenPipeError):
            producer.stdin.write(b"lost\n")
        assert producer.wait(PATIENCE_S) == 1
        assert b"not every record reached" in producer.stderr.read()
