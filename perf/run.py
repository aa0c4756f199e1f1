#!/usr/bin/env python3
"""Measures one corelog broker and the disk under it in the same run, and prints their ratios.

Exits with 1 if a goal is missed. Needs fio, and about 10 GB free in the data directory.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from brokers import Figure, parse_options, scratch, serving

MIB = 1 << 20
BULK_RECORDS = 6_000_000
SECONDS = 4


def fio(directory: Path, direction: str, *flags: str) -> Any:
    common = ["--name=disk", "--direct=1", "--ioengine=io_uring", "--output-format=json"]
    command = ["fio", *common, f"--directory={directory}", f"--rw={direction}", *flags]
    return json.loads(subprocess.check_output(command))["jobs"][0][direction]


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


def groups(directory: Path, binary: Path) -> dict[str, Figure]:
    with serving(binary, directory) as broker:
        broker.run("produce", "--topic=first")
        began = time.monotonic()
        broker.run("consume", "--topic=first", "--group=g", "--from-beginning", "--max-messages=1")
        first_ms = (time.monotonic() - began) * 1000
        stable_ms = broker.report("--workload=rebalance")["stable_ms"]
    return {"first record": Figure(first_ms, "ms"), "rebalance": Figure(stable_ms, "ms")}


MEASUREMENTS: dict[str, Measurement] = {
    "sequential": disk_sequential,
    "appends": disk_appends,
    "bulk": bulk_and_cold_read,
    "keyed": workload("keyed", "records/s"),
    "tiny": workload("tiny", "records/s"),
    "lone": workload("lone", "µs"),
    "commits": workload("commits", "commits/s"),
    "groups": groups,
}

Medians = dict[str, float]

# Each goal's text, and the quotient that meets it from 1 up.
GOALS: dict[str, Callable[[Medians], float]] = {
    "bulk reaches 40% of the disk's sequential writes": lambda it: (
        it["bulk"] / (0.4 * it["disk, sequential write"])
    ),
    "keyed reaches 5 times the disk's flushed appends": lambda it: (
        it["keyed"] / (5 * it["disk, flushed appends"])
    ),
    "commits reach 100,000 a second, or 80% of tiny if that is less": lambda it: (
        it["commits"] / min(100_000, 0.8 * it["tiny"])
    ),
    "a lone consumer has its first record within 200 ms": lambda it: 200 / it["first record"],
    "500 members are stable within 1 s of the last join": lambda it: 1000 / it["rebalance"],
}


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
    medians = {
        name: statistics.median(it.value for it in rounds) for name, rounds in figures.items()
    }
    print("\n| Goal | Margin | |\n|---|---|---|")
    all_met = True
    for text, quotient in GOALS.items():
        # A goal whose figures were left out by --only has no verdict.
        with suppress(KeyError):
            margin = quotient(medians)
            all_met &= margin >= 1
            print(f"| {text} | {margin:.2f}x | {'met' if margin >= 1 else 'missed'} |")
    return all_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parse_options(parser)
    if not shutil.which("fio"):
        sys.exit("fio is not installed; on Debian, run: sudo apt-get install fio")

    figures: dict[str, list[Figure]] = {}
    for _ in range(args.rounds):
        for choice in args.only:
            with scratch(args.directory) as directory:
                for name, figure in MEASUREMENTS[choice](directory, args.binary).items():
                    print(f"{name}: {figure.value:,.0f} {figure.unit}", file=sys.stderr)
                    figures.setdefault(name, []).append(figure)
    print_figures(figures)
    return 0 if print_goals(figures) else 1


if __name__ == "__main__":
    sys.exit(main())
