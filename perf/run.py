#!/usr/bin/env python3
"""Measures one corelog broker and the disk under it in the same run, and prints their ratios.

Exits with 1 if a goal is missed. Needs fio, and about 10 GB free in the data directory.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
MIB = 1 << 20
BULK_RECORDS = 6_000_000
SECONDS = 4


@dataclass
class Figure:
    value: float
    unit: str
    broker_cpu_us: float | None = None
    generator_cpu_us: float | None = None


@dataclass
class Broker:
    binary: Path
    address: str
    pid: int

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def bench(self, *flags: object, unit: str) -> Figure:
        before = self.cpu_seconds()
        report = run_json(
            self.binary, "bench", "--json", "--bootstrap-server", self.address, *flags
        )
        values = {
            "MiB/s": report["mib_per_s"],
            "records/s": report["records_per_s"],
            "µs": report["latency_us"]["p50"],
        }
        broker_us = (self.cpu_seconds() - before) * 1e6 / report["total_records"]
        return Figure(
            values[unit], unit, broker_us, report["cpu_seconds"] * 1e6 / report["records"]
        )


def run_json(*command: object) -> Any:
    return json.loads(subprocess.check_output([str(word) for word in command]))


@contextmanager
def serving(binary: Path, data: Path) -> Iterator[Broker]:
    """A broker with default settings, on a free port."""
    settings = [f"log.dirs={data}", "listeners=PLAINTEXT://127.0.0.1:0"]
    command = [str(binary), "serve", *(f"--override={setting}" for setting in settings)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            for line in process.stderr:
                if ready := re.search(r"ready on (\S+)", line):
                    yield Broker(binary, ready[1], process.pid)
                    return
                sys.stderr.write(line)
            sys.exit("the broker did not start")
        finally:
            process.terminate()


def fio(directory: Path, direction: str, *flags: str) -> Any:
    common = ["--name=disk", "--direct=1", "--ioengine=io_uring", "--output-format=json"]
    report = run_json("fio", *common, f"--directory={directory}", f"--rw={direction}", *flags)
    return report["jobs"][0][direction]


def disk_sequential(directory: Path, _: Path) -> dict[str, Figure]:
    flags = ["--bs=1M", "--iodepth=8", "--size=6G"]
    return {
        f"disk, sequential {direction}": Figure(
            fio(directory, direction, *flags)["bw_bytes"] / MIB, "MiB/s"
        )
        for direction in ("write", "read")
    }


def disk_appends(directory: Path, _: Path) -> dict[str, Figure]:
    spread = ["--nrfiles=1000", "--file_service_type=roundrobin", "--size=2G"]
    flushed = ["--bs=4k", "--fdatasync=1", "--iodepth=64", f"--runtime={SECONDS}"]
    rate = fio(directory, "write", *spread, *flushed)["iops"]
    return {"disk, flushed appends": Figure(rate, "appends/s")}


def bulk_and_cold_read(directory: Path, binary: Path) -> dict[str, Figure]:
    once = ["--topic=bulk", "--warmup=0"]
    with serving(binary, directory) as broker:
        amount = f"--records={BULK_RECORDS}"
        bulk = broker.bench("--workload=bulk", *once, "--keep-topic", amount, unit="MiB/s")
    # With direct I/O, a broker that has just started has nothing cached.
    with serving(binary, directory) as broker:
        return {
            "bulk": bulk,
            "cold read": broker.bench("--workload=cold-read", *once, unit="MiB/s"),
        }


Measurement = Callable[[Path, Path], dict[str, Figure]]


def workload(name: str, unit: str) -> Measurement:
    def measure(directory: Path, binary: Path) -> dict[str, Figure]:
        with serving(binary, directory) as broker:
            flags = [f"--workload={name}", "--warmup=1", f"--duration={SECONDS}"]
            return {name: broker.bench(*flags, unit=unit)}

    return measure


MEASUREMENTS: dict[str, Measurement] = {
    "sequential": disk_sequential,
    "appends": disk_appends,
    "bulk": bulk_and_cold_read,
    "keyed": workload("keyed", "records/s"),
    "tiny": workload("tiny", "records/s"),
    "lone": workload("lone", "µs"),
}

# A figure, its baseline, and the least ratio between them.
GOALS = [
    ("bulk", "disk, sequential write", 0.4),
    ("keyed", "disk, flushed appends", 5.0),
]


def print_figures(figures: dict[str, list[Figure]]) -> None:
    def cpu(samples: list[float | None]) -> str:
        known = [sample for sample in samples if sample is not None]
        return f"{statistics.median(known):.2f}" if known else ""

    print("| | Median | Range | Broker, CPU µs a record | Generator, CPU µs a record |")
    print("|---|---|---|---|---|")
    for name, rounds in figures.items():
        values = [figure.value for figure in rounds]
        print(
            f"| {name}, {rounds[0].unit} | {statistics.median(values):,.0f} "
            f"| {min(values):,.0f} to {max(values):,.0f} "
            f"| {cpu([figure.broker_cpu_us for figure in rounds])} "
            f"| {cpu([figure.generator_cpu_us for figure in rounds])} |"
        )


def print_goals(figures: dict[str, list[Figure]]) -> bool:
    print("\n| | Against | Ratio | Goal | |\n|---|---|---|---|---|")
    all_met = True
    for name, baseline, goal in GOALS:
        if name in figures and baseline in figures:
            rounds = zip(figures[name], figures[baseline], strict=True)
            ratio = statistics.median(ours.value / theirs.value for ours, theirs in rounds)
            all_met &= ratio >= goal
            verdict = "met" if ratio >= goal else "missed"
            print(f"| {name} | {baseline} | {ratio:.2f} | {goal} | {verdict} |")
    return all_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--directory", type=Path, default=ROOT / "target", help="on the disk to test"
    )
    parser.add_argument("--binary", type=Path, help="by default, the release build is made")
    args = parser.parse_args()
    if not shutil.which("fio"):
        sys.exit("fio is not installed; on Debian, run: sudo apt-get install fio")
    if not args.binary:
        subprocess.check_call(["cargo", "build", "--release", "--locked"], cwd=ROOT)
    binary = args.binary or ROOT / "target/release/corelog"

    figures: dict[str, list[Figure]] = {}
    for _ in range(args.rounds):
        for choice in args.only:
            with tempfile.TemporaryDirectory(prefix="perf-", dir=args.directory) as directory:
                for name, figure in MEASUREMENTS[choice](Path(directory), binary).items():
                    print(f"{name}: {figure.value:,.0f} {figure.unit}", file=sys.stderr)
                    figures.setdefault(name, []).append(figure)
            # Lets the file system finish freeing what was just deleted.
            os.sync()
    print_figures(figures)
    return 0 if print_goals(figures) else 1


if __name__ == "__main__":
    sys.exit(main())
