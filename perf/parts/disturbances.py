"""A steady producer beside other work, many readers of the same data, and a second core."""

import os
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from brokers import scratch
from kraft import PROMPT_CLEANER
from lab import BOTH_MAKES, Lab, Rows
from parts.throughput import PARTITIONS, workload
from results import BROKER_CPU, MIB_S, P99, Sample
from target import MIB, Target, seconds_of
from testbed import wait_until
from text import write_lines

DISTURBANCES = ("while retention deletes", "while compaction runs", "while a backlog drains")
DRAINS = ("the backlog, beside that producer", "the backlog, beside keyed at full speed")
CORE_LOADS = ("bulk", "keyed", "tiny")
STEADY_RATE = 20_000
STEADY_S = 5


def beside_producer(
    lab: Lab, target: Target, work: Callable[[], Sample], rate: int | None = STEADY_RATE
) -> tuple[Sample, Sample]:
    """Returns the producer's p99, and the result of the work, which begins after the warm-up."""
    target.create("steady", 100)
    flags = ["--workload=keyed", *lab.timed(STEADY_S), *([f"--rate={rate}"] if rate else [])]
    with ThreadPoolExecutor() as threads:
        producer = threads.submit(target.bench, P99, "steady", *flags)
        time.sleep(lab.seconds(1.2))
        outcome = work()
        return {P99: producer.result()[P99]}, outcome


def shrink(target: Target, topic: str, setting: str) -> Sample:
    """Times a change of a setting, until the topic's files have a quarter of their size."""
    goal = target.stored_mib(topic) / 4

    def change_and_wait() -> None:
        target.alter(topic, setting)
        wait_until(lambda: target.stored_mib(topic) <= goal, f"{setting} to take effect", 0.1)

    return {"s": seconds_of(change_and_wait)}


def compactable(lab: Lab, target: Target, mib: int) -> Callable[[], Sample]:
    """Fills a topic with ten values for each key, and returns what compacts it."""
    target.create("dirty", 1, f"segment.bytes={max(mib // 32, 1) * MIB}")
    count = mib * MIB // 250
    with (
        scratch(lab.directory) as directory,
        write_lines(directory / "lines", count, 250, keys=count // 10).open() as lines,
    ):
        keys = ["--property=parse.key=true", "--property=key.separator= "]
        subprocess.check_call(target.brokers.words("produce", "--topic=dirty", *keys), stdin=lines)
    target.make_cold()
    return partial(shrink, target, "dirty", "cleanup.policy=compact")


def expirable(lab: Lab, target: Target) -> Callable[[], Sample]:
    target.fill("old", lab.size(3200), f"segment.bytes={lab.size(32) * MIB}")
    target.make_cold()
    return partial(shrink, target, "old", "retention.ms=1")


def backlog(lab: Lab, target: Target) -> Callable[[], Sample]:
    def drain() -> Sample:
        report = target.report("backlog", "--workload=cold-read", "--connections=1")
        if report["total_records"] != count:
            raise RuntimeError(f"read {report['total_records']} of the backlog's {count} records")
        return {MIB_S: report["mib_per_s"]}

    count = target.fill("backlog", lab.size(3200))
    target.make_cold()
    return drain


def quiet(lab: Lab, target: Target) -> Rows:
    yield "produce when quiet", beside_producer(lab, target, dict)[0]


def disturbed(
    lab: Lab, when: str, row: str, prepare: Callable[[Target], Callable[[], Sample]], target: Target
) -> Rows:
    p99, outcome = beside_producer(lab, target, prepare(target))
    yield f"produce {when}", p99
    yield row, outcome


def drain_at_full_load(lab: Lab, target: Target) -> Rows:
    yield DRAINS[1], beside_producer(lab, target, backlog(lab, target), None)[1]


def many_groups(lab: Lab, target: Target) -> Rows:
    mib = lab.size(1000)
    records = target.fill("shared", mib)
    read = partial(target.report, "shared", "--workload=cold-read", "--group", "--consumers=1")
    for count, who in {1: "one group", 10: "ten groups"}.items():
        target.make_cold()
        began, cpu = time.monotonic(), target.brokers.cpu_seconds()
        with ThreadPoolExecutor(count) as threads:
            for reader in [threads.submit(read) for _ in range(count)]:
                reader.result()
        rate = count * mib / (time.monotonic() - began)
        cpu_us = (target.brokers.cpu_seconds() - cpu) * 1e6 / (count * records)
        yield f"the same data read by {who}", {MIB_S: rate, BROKER_CPU: cpu_us}


def cores_row(load: str, cores: int) -> str:
    return f"{load} on {('one core', 'two cores')[cores - 1]}"


def disturbances(lab: Lab) -> None:
    compare = partial(lab.compare, systems=BOTH_MAKES, settings=[PROMPT_CLEANER])
    compare("quiet", partial(quiet, lab))
    works: dict[str, Callable[[Target], Callable[[], Sample]]] = {
        "retention, until done": partial(expirable, lab),
        "compaction, until done": partial(compactable, lab, mib=lab.size(500)),
        DRAINS[0]: partial(backlog, lab),
    }
    for when, (row, prepare) in zip(DISTURBANCES, works.items(), strict=True):
        compare(when, partial(disturbed, lab, when, row, prepare))
    compare("backlog at full load", partial(drain_at_full_load, lab))
    compare("groups", partial(many_groups, lab))

    cpus = [str(it) for it in sorted(os.sched_getaffinity(0))[:2]]
    for load in CORE_LOADS:
        for cores in range(1, len(cpus) + 1):
            row, cpu_set = cores_row(load, cores), "cpu.set=" + ",".join(cpus[:cores])
            lab.on_corelog(row, partial(workload, lab, load, PARTITIONS[load], row), cpu_set)
