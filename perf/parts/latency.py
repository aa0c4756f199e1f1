"""End-to-end latency in an open loop, at shares of the highest rates."""

from functools import partial

from lab import Lab, Rows
from parts.throughput import PARTITIONS, bounded, prepare
from results import CORELOG, FLUSHING, KAFKA, OFFERED, P99, RECORDS_S, TITLES
from target import Target

LOADS = ("keyed", "bulk")
SHARES = (0.25, 0.5, 0.75)


def latency_row(load: str, share: float, system: str) -> str:
    return f"{load} at {share:.0%} of the highest of {TITLES[system]}"


def curve(lab: Lab, load: str, highest: dict[str, float], target: Target) -> Rows:
    flags = [f"--workload={load}", "--mode=end-to-end", bounded(target), *lab.timed()]
    prepare(lab, load, PARTITIONS[load], target)
    if not (reached := target.report(load, *flags)["records_per_s"]):
        raise RuntimeError("no record reached a consumer in time; is the machine busy?")
    highest[target.system] = reached
    yield f"{load}, highest end to end", {RECORDS_S: reached}
    also_kafkas = target.system == CORELOG and KAFKA in highest
    for system in [KAFKA] * also_kafkas + [target.system]:
        for share in SHARES:
            if target.stored_mib(load) > 5000:
                target.clear()
                prepare(lab, load, PARTITIONS[load], target)
            rate = round(share * highest[system])
            p99 = target.bench(P99, load, *flags, f"--rate={rate}")[P99]
            yield latency_row(load, share, system), {P99: p99, OFFERED: rate}


def latency(lab: Lab) -> None:
    for load in LOADS:
        # Kafka is first, since it sets rates for corelog.
        lab.compare(load, partial(curve, lab, load, {}), (KAFKA, CORELOG, FLUSHING))
