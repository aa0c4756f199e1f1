#!/usr/bin/env python3
"""Measures corelog, the Kafka that KAFKA_HOME names and the machine in turn, and judges the goals.

Exits with 1 if a goal is missed or a step fails. Needs fio, what tests/install provides, and
20 GB free in the data directory. docs/performance.md has the method.
"""

import argparse
import importlib.util
import os
import platform
import re
import resource
import shutil
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

import goals
import results
import tables
from brokers import ROOT, parse_options, release_build
from lab import Lab
from parts.clients import clients
from parts.disturbances import disturbances
from parts.latency import latency
from parts.machine import machine
from parts.soak import soak
from parts.start import start
from parts.throughput import one, partitions, three
from parts.wide import wide
from results import CORELOG, FLUSHING, KAFKA, MACHINE, TITLES, Part

USUAL = (machine, one, three, latency, partitions, disturbances, start, clients, wide)
PARTS = {part.__name__: part for part in (*USUAL, soak)}


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, help="the parts to run; by default all but soak")
    add("--systems", nargs="+", choices=TITLES, help="by default all that there are")
    add("--steps", default="", metavar="REGEX", help="run only the steps that match, as in keyed")
    add("--rounds", type=int, help="of the parts one and three (3)")
    add("--quick", action="store_true", help="check that it all runs; the figures mean nothing")
    add("--report", action="store_true", help="measure nothing, and use the stored results")
    add("--write", action="store_true", help="rewrite docs/performance.md and docs/charts")
    add(
        "--results",
        type=Path,
        help="by default target/perf.json; with --systems or --steps, perf-trial.json; "
        "with --quick, perf-quick.json",
    )
    options = parse_options(parser, build=False)
    if options.write and options.quick:
        parser.error("the figures of --quick mean nothing; leave out --write")
    if options.write and not importlib.util.find_spec("matplotlib"):
        parser.error("--write needs matplotlib; run tests/install, and use target/venv/bin/python")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    # A trial must not replace figures that took long to get.
    kind = "-quick" if options.quick else "-trial" if options.systems or options.steps else ""
    options.results = options.results or ROOT / f"target/perf{kind}.json"
    return options


def new_lab(options: argparse.Namespace) -> Lab:
    home = Path(named).resolve() if (named := os.environ.get("KAFKA_HOME")) else None
    systems = options.systems or (list(TITLES) if home else [CORELOG, MACHINE])
    if {KAFKA, FLUSHING} & set(systems) and not (home and (home / "bin/kafka-storage.sh").exists()):
        sys.exit("KAFKA_HOME does not name a directory with bin/kafka-storage.sh; set or unset it")
    if MACHINE in systems and not shutil.which("fio"):
        sys.exit("fio is not installed; on Debian, run: sudo apt-get install fio")
    binary, directory = (options.binary or release_build()).resolve(), options.directory.resolve()
    rounds = options.rounds or (1 if options.quick else 3)
    return Lab(binary, directory, home, systems, options.steps, rounds, options.quick)


def circumstances(lab: Lab) -> str:
    model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["a CPU"]
    facts = [f"{len(os.sched_getaffinity(0))} cores of {model[0]}"]
    facts.append("Linux " + ".".join(platform.release().split(".")[:2]))
    if lab.kafka_home and {KAFKA, FLUSHING} & set(lab.systems):
        jars = " ".join(it.name for it in lab.kafka_home.glob("libs/kafka*.jar"))
        facts += [f"Kafka {it}" for it in re.findall(r"-(\d+\.\d+\.\d+)\.jar", jars)[:1]]
    return f"Taken with {'; '.join(facts)}."


def measure(options: argparse.Namespace, names: list[str]) -> None:
    # So that the servers end and the data is deleted, as after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    with closing(new_lab(options)) as lab:
        for name in names:
            lab.part, began = Part(circumstances(lab)), time.monotonic()
            PARTS[name](lab)
            if lab.part.rows or lab.part.failures:
                results.store(options.results, name, lab.part)
            print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)


def main() -> int:
    options = read_options()
    if not options.report:
        measure(options, options.only or [it.__name__ for it in USUAL])
    stored = results.load(options.results)
    shown = {name: stored[name] for name in options.only or PARTS if name in stored}
    if not shown:
        sys.exit(f"{options.results} has no results of these parts; run them first")
    for name, part in shown.items():
        print(f"## {name}\n\n{tables.figures(name, part)}\n")
    print(f"## goals\n\n{tables.verdicts(shown)}")
    if options.write:
        # Only this needs matplotlib.
        import page

        page.write(stored, ROOT / "docs/performance.md")
    return int(goals.any_missed(shown) or any(it.failures for it in shown.values()))


if __name__ == "__main__":
    sys.exit(main())
