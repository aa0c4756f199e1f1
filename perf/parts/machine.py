"""The limits of the disk and of loopback."""

import json
import multiprocessing
import socket
import statistics
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from lab import Lab, Rows
from results import MIB_S, P50, RECORDS_S
from target import MIB, seconds_of


def fio(directory: Path, direction: str, *flags: str) -> Any:
    common = ["--name=disk", "--direct=1", "--ioengine=io_uring", "--output-format=json"]
    command = ["fio", *common, f"--directory={directory}", f"--rw={direction}", *flags]
    return json.loads(subprocess.check_output(command))["jobs"][0][direction]


def sequential(lab: Lab, write_row: str, read_row: str, directory: Path) -> Rows:
    flags = ["--bs=1M", "--iodepth=8", f"--size={lab.size(6144)}M"]
    for direction, row in {"write": write_row, "read": read_row}.items():
        yield row, {MIB_S: fio(directory, direction, *flags)["bw_bytes"] / MIB}


def appends(lab: Lab, row: str, directory: Path) -> Rows:
    spread = ["--nrfiles=1000", "--file_service_type=roundrobin", f"--size={lab.size(2048)}M"]
    flushed = ["--bs=4k", "--fdatasync=1", "--iodepth=64", f"--runtime={lab.seconds(3000):.0f}ms"]
    yield row, {RECORDS_S: fio(directory, "write", *spread, *flushed)["iops"]}


def answer(listener: socket.socket, echoes: bool) -> None:
    connection, buffer = listener.accept()[0], memoryview(bytearray(MIB))
    with suppress(ConnectionError):
        while count := connection.recv_into(buffer):
            if echoes:
                connection.sendall(buffer[:count])


@contextmanager
def connected_to_peer(*, echoes: bool) -> Iterator[socket.socket]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        peer = multiprocessing.get_context("fork").Process(target=answer, args=(listener, echoes))
        peer.start()
        try:
            with socket.create_connection(listener.getsockname()) as connection:
                yield connection
        finally:
            peer.kill()
            peer.join()


def loopback(lab: Lab, _: Path) -> Rows:
    def round_trip() -> None:
        connection.sendall(block[:1024])
        connection.recv(1024, socket.MSG_WAITALL)

    block = memoryview(bytes(MIB))
    with connected_to_peer(echoes=True) as connection:
        times = [seconds_of(round_trip) for _ in range(lab.size(20_000))]
    yield "loopback, round trip", {P50: statistics.median(times) * 1e6}
    with connected_to_peer(echoes=False) as connection:
        times = [seconds_of(partial(connection.sendall, block)) for _ in range(lab.size(6144))]
    yield "loopback, stream", {MIB_S: len(times) / sum(times)}


def machine(lab: Lab) -> None:
    rows = "disk, sequential write", "disk, sequential read"
    lab.on_machine("sequential", partial(sequential, lab, *rows))
    lab.on_machine("appends", partial(appends, lab, "disk, flushed appends"))
    lab.on_machine("loopback", partial(loopback, lab))
