#!/usr/bin/env python3
"""Measures a broker's peak memory under hostile loads, and how long a well-behaved client waits."""

import argparse
import itertools
import multiprocessing
import re
import resource
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import frames
from brokers import Brokers, parse_options, scratch, serving
from frames import MIB

LIMIT_BYTES = 256 * MIB
GOAL = 1.25
CONNECTIONS = 10_000
PARTITIONS = 10_000
# Of each kind of client that misbehaves.
CROWD = 200
PATIENCE_S = 120
# In the reply to a write to the topic "probe".
WRITE_ERROR_POSITION = 23


def connect(address: str) -> socket.socket:
    host, port = address.rsplit(":", 1)
    return socket.create_connection((host, int(port)), PATIENCE_S)


class Stage:
    """A broker, and the connections and threads that load it until the stage is closed."""

    def __init__(self, broker: Brokers) -> None:
        self.broker, self.ended = broker, threading.Event()
        self.threads = ThreadPoolExecutor(64)
        self.connections: list[socket.socket] = []
        self.tasks: list[Future[None]] = []

    def create(self, topic: str, partitions: int) -> None:
        with connect(self.broker.address) as connection:
            connection.sendall(frames.create(topic, partitions))
            if error := struct.unpack_from(">h", frames.receive(connection), 14 + len(topic))[0]:
                sys.exit(f"cannot create {topic}: error {error}")

    def connect(self) -> socket.socket:
        self.connections.append(connect(self.broker.address))
        return self.connections[-1]

    def keep_asking(self, rounds: Iterable[list[bytes]]) -> None:
        """Sends each round's requests at once, and reads their replies."""

        connection = self.connect()

        def ask() -> None:
            for requests in rounds:
                connection.sendall(b"".join(requests))
                for _ in requests:
                    frames.receive(connection)

        self.tasks.append(self.threads.submit(ask))

    def keep_pushing(self, data: bytes, count: int) -> None:
        """Has `count` connections send `data` as far as the broker takes it, and read nothing."""
        unsent = {self.connect(): memoryview(data) for _ in range(count)}
        for connection in unsent:
            connection.setblocking(False)

        def push() -> None:
            while not self.ended.wait(0.05):
                for connection, rest in unsent.items():
                    with suppress(BlockingIOError, ConnectionError):
                        unsent[connection] = rest and rest[connection.send(rest) :]

        self.tasks.append(self.threads.submit(push))

    def check(self) -> None:
        """Fails if a part of the load has stopped."""
        for task in self.tasks:
            if task.done():
                task.result()

    def close(self) -> None:
        self.ended.set()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.threads.shutdown()
        for connection in self.connections:
            connection.close()


def connections(stage: Stage) -> None:
    """Each opens a fetch session, and waits in it."""
    stage.create("quiet", 4)
    for number in range(CONNECTIONS):
        stage.connect().sendall(frames.fetch("quiet", [number % 4], 0, wait_ms=600_000))


def partitions(stage: Stage) -> None:
    stage.create("wide", PARTITIONS)
    data = frames.batch(frames.record(1000))
    slices = [range(start, start + 500) for start in range(0, PARTITIONS, 500)]
    requests = [[frames.produce("wide", ((index, data) for index in it))] for it in slices]
    with connect(stage.broker.address) as connection:
        for [request] in requests:
            connection.sendall(request)
            frames.receive(connection)
    for _ in range(4):
        stage.keep_asking(itertools.cycle(requests))


def unread_replies(stage: Stage) -> None:
    stage.create("deep", 2)
    data = frames.batch(frames.record(1_000_000))
    with connect(stage.broker.address) as connection:
        for _ in range(100):
            connection.sendall(frames.produce("deep", [(0, data), (1, data)]))
            frames.receive(connection)
    for start in range(0, 100, 10):
        fetches = (frames.fetch("deep", [0, 1], (start + it) % 100) for it in range(2000))
        stage.keep_pushing(b"".join(fetches), CROWD // 10)
    stage.keep_pushing((frames.metadata(None) + frames.list_groups()) * 20_000, CROWD)


def stalled_requests(stage: Stage) -> None:
    for announced in (MIB, 15 * MIB, 100 * MIB):
        for sent in (0, 60_000, announced - 1):
            stage.keep_pushing(struct.pack(">i", announced) + bytes(sent), CROWD // 9)


def bombs(stage: Stage) -> None:
    stage.create("bombs", 8)
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        request = frames.produce("bombs", enumerate([frames.bomb(codec)] * 8))
        for _ in range(4):
            stage.keep_asking(itertools.repeat([request]))


def groups_and_producers(stage: Stage) -> None:
    def rounds(request: Callable[[int], bytes]) -> Iterator[list[bytes]]:
        for start in itertools.count(0, 100):
            yield [request(number) for number in range(start, start + 100)]

    def first_batches(number: int) -> bytes:
        data = frames.batch(frames.record(1), producer=number)
        return frames.produce("crowded", ((index, data) for index in range(50)))

    stage.create("crowded", 50)
    stage.keep_asking(rounds(lambda it: frames.commit(f"commits-{it}", "crowded", "n" * 4000)))
    stage.keep_asking(rounds(lambda it: frames.join(f"members-{it}", bytes(20_000))))
    stage.keep_asking(rounds(first_batches))


LOADS: dict[str, Callable[[Stage], None]] = {
    "partitions": partitions,
    "connections": connections,
    "unread": unread_replies,
    "stalled": stalled_requests,
    "bombs": bombs,
    "floods": groups_and_producers,
}


def longest_wait(address: str, seconds: float) -> float:
    """Connects, and then writes 100 KB, reads them and asks for metadata, over and over."""
    write = frames.produce("probe", [(0, frames.batch(frames.record(100_000)))])
    deadline, longest = time.monotonic() + seconds, 0.0
    with connect(address) as connection:

        def ask(request: bytes) -> bytes:
            nonlocal longest
            began = time.monotonic()
            connection.sendall(request)
            reply = frames.receive(connection)
            longest = max(longest, time.monotonic() - began)
            return reply

        while time.monotonic() < deadline:
            error, offset = struct.unpack_from(">hq", ask(write), WRITE_ERROR_POSITION)
            if error or len(ask(frames.fetch("probe", [0], offset))) < 100_000:
                raise RuntimeError(f"the well-behaved client was not served (error {error})")
            ask(frames.metadata("probe"))
            time.sleep(0.02)
    return longest


def measure(options: argparse.Namespace, loads: list[str]) -> tuple[float, float]:
    """Returns the peak as a share of the limit, and the longest wait."""
    with ExitStack() as stack:
        data = stack.enter_context(scratch(options.directory))
        limit = f"memory.limit.bytes={LIMIT_BYTES}"
        broker = stack.enter_context(serving(options.binary, data, limit))
        # A process of its own does not wait for the threads that make the load.
        spawn = multiprocessing.get_context("spawn")
        prober = stack.enter_context(ProcessPoolExecutor(1, spawn))
        stage = stack.enter_context(closing(Stage(broker)))
        stage.create("probe", 1)
        for load in loads:
            LOADS[load](stage)
        wait = prober.submit(longest_wait, broker.address, options.seconds).result()
        stage.check()
        status = Path(f"/proc/{broker.pids[0]}/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / LIMIT_BYTES, wait


def main() -> int:
    rows = {name: [name] for name in LOADS} | {"all": list(LOADS)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--seconds", type=float, default=20, help="of each load")
    options = parse_options(parser)
    _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors < 1.6 * CONNECTIONS:
        sys.exit(f"{descriptors} open files are too few; raise `ulimit -Hn` to 20000")
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))

    print(f"| Load | Peak, of {LIMIT_BYTES // MIB} MiB | Goal | | Longest wait, ms |")
    print("|---|---|---|---|---|")
    all_met = True
    for name in options.only:
        share, wait = measure(options, rows[name])
        all_met &= share <= GOAL
        verdict = "met" if share <= GOAL else "missed"
        print(f"| {name} | {share:.0%} | {GOAL:.0%} | {verdict} | {wait * 1000:,.0f} |", flush=True)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
