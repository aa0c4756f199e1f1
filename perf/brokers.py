"""What the measuring scripts share: their options, and running commands against brokers."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def parse_options(parser: argparse.ArgumentParser, *, build: bool = True) -> argparse.Namespace:
    """Adds `directory` and `binary`, which is built unless it is given."""
    parser.add_argument(
        "--directory", type=Path, default=ROOT / "target", help="on the disk to test"
    )
    parser.add_argument("--binary", type=Path, help="by default, the release build is made")
    options = parser.parse_args()
    if build and not options.binary:
        options.binary = release_build()
    return options


def release_build() -> Path:
    subprocess.check_call(["cargo", "build", "--release", "--locked"], cwd=ROOT)
    return ROOT / "target/release/corelog"


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="perf-", dir=parent) as directory:
        yield Path(directory)
    # Lets the file system finish freeing what was just deleted.
    os.sync()


@dataclass
class Brokers:
    """One broker, or those of a cluster."""

    binary: Path
    address: str
    pids: list[int]

    def cpu_seconds(self) -> float:
        # The clock that clock_getcpuclockid(3) returns; /proc counts only whole ticks.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self.pids)

    def resident_mib(self) -> float:
        pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in self.pids)
        return pages * os.sysconf("SC_PAGE_SIZE") / 2**20

    def words(self, *command: object) -> list[str]:
        return [str(it) for it in (self.binary, *command, "--bootstrap-server", self.address)]

    def run(self, *command: object) -> bytes:
        return subprocess.check_output(self.words(*command), input=b"one record\n", timeout=600)

    def report(self, *flags: object) -> Any:
        return json.loads(self.run("bench", "--json", *flags))


def discard(lines: Iterable[str]) -> None:
    # The pipe may be closed meanwhile.
    with suppress(ValueError):
        for _ in lines:
            pass


@contextmanager
def serving(binary: Path, data: Path, *more: str) -> Iterator[Brokers]:
    """A broker with default settings apart from `more`, on a free port."""
    settings = [f"log.dirs={data}", "listeners=PLAINTEXT://127.0.0.1:0", *more]
    command = [str(binary), "serve", *(f"--override={setting}" for setting in settings)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            for line in process.stderr:
                if ready := re.search(r"ready on (\S+)", line):
                    # A full pipe would stop the broker at its next warning.
                    threading.Thread(target=discard, args=[process.stderr], daemon=True).start()
                    yield Brokers(binary, ready[1], [process.pid])
                    return
                sys.stderr.write(line)
            sys.exit("the broker did not start")
        finally:
            process.terminate()
