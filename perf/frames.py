"""A few of Kafka's requests in their oldest forms, for loads that no client library would make."""

import socket
import struct
import zlib
from collections.abc import Iterable

MIB = 2**20
CODECS = {"none": 0, "gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}


def crc_table_entry(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value


CRC_TABLE = [crc_table_entry(byte) for byte in range(256)]


def crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def string(text: str) -> bytes:
    return struct.pack(">h", len(text)) + text.encode()


def sized(data: bytes) -> bytes:
    return struct.pack(">i", len(data)) + data


def array(items: Iterable[bytes]) -> bytes:
    listed = list(items)
    return struct.pack(">i", len(listed)) + b"".join(listed)


def record(size: int) -> bytes:
    body = b"\0\0\0\1" + varint(2 * size) + bytes(size) + b"\0"
    return varint(2 * len(body)) + body


def batch(records: bytes, codec: str = "none", producer: int = -1) -> bytes:
    """It claims one record, and is its producer's first."""
    first = min(producer, 0)
    body = struct.pack(">hiqqqhii", CODECS[codec], 0, -1, -1, producer, first, first, 1) + records
    return struct.pack(">qiibI", 0, len(body) + 9, -1, 2, crc32c(body)) + body


def bomb(codec: str) -> bytes:
    """A batch of under 1 MiB that decompresses to 200 MiB of zeros, or 20 MiB with snappy."""
    if codec == "gzip":
        stream = zlib.compress(bytes(200 * MIB), wbits=31)
    elif codec == "snappy":
        copies = 20 * MIB // 64
        stream = varint(1 + 64 * copies) + b"\0\0" + b"\xfe\1\0" * copies
    elif codec == "lz4":
        block = b"\x1f\0\1\0" + b"\xff" * 16_000 + b"\0\xc0" + bytes(12)
        blocks = (struct.pack("<I", len(block)) + block) * 52
        stream = bytes.fromhex("04224d18607073") + blocks + bytes(4)
    else:
        run = (128 << 10 << 3 | 2).to_bytes(3, "little") + b"\0"
        stream = bytes.fromhex("28b52ffd0088") + run * 1600 + b"\1\0\0"
    return batch(stream, codec)


def request(api: int, version: int, body: bytes) -> bytes:
    return sized(struct.pack(">hhih", api, version, 0, -1) + body)


def one_topic(topic: str, partitions: Iterable[bytes]) -> bytes:
    return array([string(topic) + array(partitions)])


def produce(topic: str, batches: Iterable[tuple[int, bytes]]) -> bytes:
    partitions = (struct.pack(">i", index) + sized(data) for index, data in batches)
    return request(0, 7, struct.pack(">hhi", -1, -1, 30_000) + one_topic(topic, partitions))


def fetch(topic: str, partitions: Iterable[int], offset: int, wait_ms: int = 0) -> bytes:
    """It opens a session."""
    head = struct.pack(">iiiibii", -1, wait_ms, 1, 50 * MIB, 0, 0, 0)
    wishes = (struct.pack(">iqqi", index, offset, -1, MIB) for index in partitions)
    return request(1, 7, head + one_topic(topic, wishes) + array([]))


def metadata(topic: str | None) -> bytes:
    return request(3, 1, array([string(topic)]) if topic else struct.pack(">i", -1))


def create(topic: str, partitions: int) -> bytes:
    wish = string(topic) + struct.pack(">ih", partitions, 1) + array([]) + array([])
    return request(19, 2, array([wish]) + struct.pack(">i?", 60_000, False))


def commit(group: str, topic: str, note: str) -> bytes:
    entry = struct.pack(">iq", 0, 0) + string(note)
    member = struct.pack(">i", -1) + string("") + struct.pack(">q", -1)
    return request(8, 2, string(group) + member + one_topic(topic, [entry]))


def join(group: str, subscription: bytes) -> bytes:
    member = struct.pack(">i", 600_000) + string("") + string("consumer")
    return request(11, 0, string(group) + member + array([string("range") + sized(subscription)]))


def list_groups() -> bytes:
    return request(16, 0, b"")


def receive(connection: socket.socket) -> bytes:
    def exactly(count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            if not (part := connection.recv(count - len(data))):
                raise ConnectionError("the broker has closed the connection")
            data += part
        return bytes(data)

    return exactly(int.from_bytes(exactly(4)))
