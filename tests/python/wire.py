"""Single requests on a plain socket, for what real clients hide or never send.

The encoding is kafka-python's, and so shares nothing with the broker's.
"""

import socket
import struct
import time
from collections import deque
from enum import IntEnum

from crc32c import crc32c
from kafka.protocol import admin, consumer, metadata, producer
from kafka.record import MemoryRecords
from kafka.record.default_records import DefaultRecordBatchBuilder

from harness import PATIENCE_S, wait_until

MESSAGES = vars(admin) | vars(consumer) | vars(metadata) | vars(producer)
CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
LATEST, EARLIEST, MAX_TIMESTAMP = -1, -2, -3
# A fetch that waits this long fails its test.
FOR_EVER_MS = 10_000 * PATIENCE_S
BATCH_HEADER_BYTES = 61
BATCH_FIELDS = {
    "length": (8, ">i"),
    "magic": (16, ">b"),
    "attributes": (21, ">h"),
    "last_offset_delta": (23, ">i"),
    "max_timestamp": (35, ">q"),
    "count": (57, ">i"),
}


class Error(IntEnum):
    NONE = 0
    OFFSET_OUT_OF_RANGE = 1
    CORRUPT_MESSAGE = 2
    UNKNOWN_TOPIC_OR_PARTITION = 3
    LEADER_NOT_AVAILABLE = 5
    NOT_LEADER_OR_FOLLOWER = 6
    MESSAGE_TOO_LARGE = 10
    OFFSET_METADATA_TOO_LARGE = 12
    COORDINATOR_LOAD_IN_PROGRESS = 14
    INVALID_TOPIC_EXCEPTION = 17
    RECORD_LIST_TOO_LARGE = 18
    NOT_ENOUGH_REPLICAS = 19
    INVALID_REQUIRED_ACKS = 21
    ILLEGAL_GENERATION = 22
    UNKNOWN_MEMBER_ID = 25
    REBALANCE_IN_PROGRESS = 27
    INVALID_TIMESTAMP = 32
    UNSUPPORTED_VERSION = 35
    TOPIC_ALREADY_EXISTS = 36
    INVALID_PARTITIONS = 37
    INVALID_REPLICATION_FACTOR = 38
    INVALID_REPLICA_ASSIGNMENT = 39
    INVALID_CONFIG = 40
    INVALID_REQUEST = 42
    POLICY_VIOLATION = 44
    KAFKA_STORAGE_ERROR = 56
    OUT_OF_ORDER_SEQUENCE_NUMBER = 45
    INVALID_PRODUCER_EPOCH = 47
    NON_EMPTY_GROUP = 68
    GROUP_ID_NOT_FOUND = 69
    FETCH_SESSION_ID_NOT_FOUND = 70
    INVALID_FETCH_SESSION_EPOCH = 71
    TOPIC_DELETION_DISABLED = 73
    FENCED_LEADER_EPOCH = 74
    UNKNOWN_LEADER_EPOCH = 75
    UNSUPPORTED_COMPRESSION_TYPE = 76
    OFFSET_NOT_AVAILABLE = 78
    MEMBER_ID_REQUIRED = 79
    FENCED_INSTANCE_ID = 82
    INVALID_RECORD = 87
    UNKNOWN_TOPIC_ID = 100


RETRIABLE = {
    Error.UNKNOWN_TOPIC_OR_PARTITION,
    Error.LEADER_NOT_AVAILABLE,
    Error.NOT_LEADER_OR_FOLLOWER,
    Error.OFFSET_NOT_AVAILABLE,
}


def now_ms():
    return time.time_ns() // 1_000_000


def batch(*values, codec="none", timestamps=None, key=None, writer=(-1, -1), sequence=-1):
    """One record batch. `writer` is a producer's id and epoch."""
    builder = DefaultRecordBatchBuilder(2, CODECS.index(codec), False, *writer, sequence, 2**31)
    for index, value in enumerate(values):
        builder.append(index, timestamps[index] if timestamps else now_ms(), key, value, [])
    return bytes(builder.build())


def altered(original, body=None, **fields):
    """A batch with other header fields or another body, and a checksum that fits them."""
    data = bytearray(original)
    if body is not None:
        data[BATCH_HEADER_BYTES:] = body
    for name, value in {"length": len(data) - 12, **fields}.items():
        position, layout = BATCH_FIELDS[name]
        struct.pack_into(layout, data, position, value)
    struct.pack_into(">I", data, 17, crc32c(data[21:]))
    return bytes(data)


def batches(data):
    """The whole batches in `data`, whose checksums must hold."""
    found = list(MemoryRecords(bytes(data)))
    assert all(each.validate_crc() for each in found)
    return found


def records(data):
    return [record for each in batches(data) for record in each]


def values(data):
    return [record.value for record in records(data)]


def request(api, version, **fields):
    """A request, whose nested structures are given as dicts."""

    def build(kind, fields, **options):
        for name, value in fields.items():
            if isinstance(value, list) and value and isinstance(value[0], dict):
                inner = kind.fields[name].data_class
                fields = {**fields, name: [build(inner, item) for item in value]}
        return kind(**fields, **options)

    return build(MESSAGES[f"{api}Request"], fields, version=version)


def frame(message, correlation_id=0):
    message.with_header(correlation_id, "test")
    return framed(message.encode(header=True))


def framed(payload):
    return struct.pack(">i", len(payload)) + payload


def produce_request(topic, by_partition, acks=-1, version=9, topic_id=None):
    partitions = [dict(index=index, records=data) for index, data in by_partition.items()]
    topics = [dict(name=topic, topic_id=topic_id, partition_data=partitions)]
    return request("Produce", version, acks=acks, timeout_ms=30_000, topic_data=topics)


def fetch_request(topic, offsets, version=12, topic_id=None, limit=2**20, epoch=-1, **fields):
    """`offsets` is by partition; `limit` and the leader's `epoch` apply to each."""
    common = dict(partition_max_bytes=limit, current_leader_epoch=epoch)
    partitions = [dict(common, partition=index, fetch_offset=at) for index, at in offsets.items()]
    topics = [dict(topic=topic, topic_id=topic_id, partitions=partitions)] if offsets else []
    return request("Fetch", version, topics=topics, **fields)


def fetched(reply):
    """A Fetch reply's partitions by index."""
    return {each.partition_index: each for topic in reply.responses for each in topic.partitions}


def produced(reply):
    """A Produce reply's partitions by index."""
    return {each.index: each for topic in reply.responses for each in topic.partition_responses}


class Connection:
    def __init__(self, broker):
        self.socket = socket.create_connection(("127.0.0.1", broker.port), PATIENCE_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.reader = self.socket.makefile("rb")
        self.sent = 0
        self.unanswered = deque()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.reader.close()
        self.socket.close()

    def send(self, message, surplus=b""):
        self.sent += 1
        if message.expect_response():
            self.unanswered.append((self.sent, message))
        self.socket.sendall(framed(frame(message, self.sent)[4:] + surplus))

    def receive_frame(self):
        size = self.reader.read(4)
        assert size, "the broker closed the connection"
        return self.reader.read(int.from_bytes(size))

    def receive(self):
        """The next reply, which must answer the oldest unanswered request."""
        correlation_id, message = self.unanswered.popleft()
        kind = MESSAGES[message.name.replace("Request", "Response")][message.version]
        reply = kind.decode(self.receive_frame(), header=True)
        assert reply.header.correlation_id == correlation_id
        return reply

    def call(self, message):
        self.send(message)
        return self.receive()

    def ask(self, api, version, **fields):
        return self.call(request(api, version, **fields))

    def is_closed(self):
        """Waits for the broker's next move, and tells whether that is to hang up."""
        try:
            return self.reader.read(1) == b""
        except ConnectionResetError:
            return True

    def versions(self):
        """The advertised versions by API key."""
        apis = self.ask("ApiVersions", 0).api_keys
        return {api.api_key: range(api.min_version, api.max_version + 1) for api in apis}

    def metadata(self, topic, create=False):
        topics = [dict(name=topic)]
        return self.ask("Metadata", 12, topics=topics, allow_auto_topic_creation=create).topics[0]

    def try_create(self, topic, partitions=1, settings=None, validate_only=False, **fields):
        configs = [dict(name=name, value=str(value)) for name, value in (settings or {}).items()]
        wanted = dict(name=topic, num_partitions=partitions, replication_factor=-1, configs=configs)
        options = dict(timeout_ms=30_000, validate_only=validate_only)
        return self.ask("CreateTopics", 7, topics=[wanted | fields], **options).topics[0]

    def create(self, topic, partitions=1, settings=None):
        """Creates a topic, and waits until it is served."""
        created = self.try_create(topic, partitions, settings)
        assert created.error_code == Error.NONE, created
        indexes = range(created.num_partitions)
        wait_until(
            lambda: not any(self.offset(topic, LATEST, i).error_code for i in indexes), topic
        )
        return created

    def delete(self, **name_or_id):
        return self.ask("DeleteTopics", 6, topics=[name_or_id], timeout_ms=30_000).responses[0]

    def new_writer(self):
        """An idempotent producer's id and epoch."""
        reply = self.ask("InitProducerId", 4, transactional_id=None, transaction_timeout_ms=60_000)
        assert reply.error_code == Error.NONE
        return reply.producer_id, reply.producer_epoch

    def produce(self, topic, data, partition=0, **options):
        return produced(self.call(produce_request(topic, {partition: data}, **options)))[partition]

    def append(self, topic, data, partition=0):
        """Produces a batch that must be accepted, and returns its offset."""
        reply = self.produce(topic, data, partition)
        assert reply.error_code == Error.NONE, reply
        return reply.base_offset

    def fetch(self, topic, offset=0, partition=0, **options):
        return fetched(self.call(fetch_request(topic, {partition: offset}, **options)))[partition]

    def read(self, topic, partition=0):
        """All of a partition's records, whose offsets must count up from 0."""
        found = []
        while True:
            reply = self.fetch(topic, len(found), partition)
            assert reply.error_code == Error.NONE, reply
            if len(found) == reply.high_watermark:
                assert [record.offset for record in found] == list(range(len(found)))
                return found
            found += records(reply.records)

    def offset(self, topic, timestamp, partition=0, epoch=-1, version=7, **fields):
        wanted = dict(partition_index=partition, timestamp=timestamp, current_leader_epoch=epoch)
        topics = [dict(name=topic, partitions=[wanted])]
        reply = self.ask("ListOffsets", version, replica_id=-1, topics=topics, **fields)
        return reply.topics[0].partitions[0]
