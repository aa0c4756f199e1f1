"""A steady mixed load under retention, a minute at a time on the same broker."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from lab import Lab, Rows
from results import P99, RESIDENT
from target import MIB, Target

MINUTES = 20
# Each one's partitions, records a second, and MiB in a segment, of which retention keeps one.
LOADS = {"bulk": (16, 100_000, 128), "keyed": (300, 50_000, 8)}


def soak_row(load: str, minute: int) -> str:
    return f"{load}, minute {minute}"


def minutes(lab: Lab, target: Target) -> Rows:
    def run(load: str) -> float:
        flags = [f"--workload={load}", "--mode=end-to-end", f"--rate={lab.size(LOADS[load][1])}"]
        return target.bench(P99, load, *flags, *lab.timed(59))[P99]

    for load, (partitions, _, mib) in LOADS.items():
        sizes = (f"{setting}.bytes={mib * MIB}" for setting in ("segment", "retention"))
        target.create(load, partitions, *sizes)
    with ThreadPoolExecutor() as threads:
        for minute in range(1, MINUTES + 1):
            for load, p99 in zip(LOADS, list(threads.map(run, LOADS)), strict=True):
                yield soak_row(load, minute), {P99: p99}
            yield soak_row("memory", minute), {RESIDENT: target.brokers.resident_mib()}


def soak(lab: Lab) -> None:
    lab.on_corelog("soak", partial(minutes, lab))
