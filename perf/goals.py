"""The goals. Each is judged from the medians of one run of one part."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from kraft import CODECS
from parts import clients, disturbances, latency, soak
from parts.throughput import partitions_row
from results import BROKER_CPU, CORELOG, FLUSHING, KAFKA, MACHINE, NotMeasured, Part, Results

Measure = Callable[[Part], float]
AGAINST = {KAFKA: "Kafka", FLUSHING: "a flushing Kafka"}
DISK_SHARE = 0.85


@dataclass
class Goal:
    part: str
    text: str
    measure: Measure
    least: float | None = None
    most: float | None = None
    unit: str = "x"
    # The goal also counts as met if this share of the disk's rate reaches DISK_SHARE.
    of_disk: Measure | None = None

    def bound(self) -> str:
        if self.least is not None:
            return f"at least {self.least:,g}{self.unit}"
        return f"at most {self.most:,g}{self.unit}"

    def judge(self, results: Results) -> tuple[float, str] | None:
        """The figure and the verdict, unless it was not measured."""
        part = results.get(self.part, Part(""))
        if (value := attempt(self.measure, part)) is None:
            return None
        if (self.least or 0) <= value and (self.most is None or value <= self.most):
            return value, "met"
        if self.of_disk and (share := attempt(self.of_disk, part) or 0) >= DISK_SHARE:
            return value, f"met, at {share:.0%} of the disk's rate"
        return value, MISSED


MISSED = "**missed**"


def attempt(measure: Measure, part: Part) -> float | None:
    try:
        return measure(part)
    except (NotMeasured, ZeroDivisionError):
        return None


def figure(row: str) -> Measure:
    return lambda it: it.median(row)


def over_system(row: str, system: str, unit: str | None = None) -> Measure:
    return lambda it: it.median(row, CORELOG, unit) / it.median(row, system, unit)


def over_row(row: str, other: str, unit: str | None = None) -> Measure:
    return lambda it: it.median(row, CORELOG, unit) / it.median(other, CORELOG, unit)


def lone(part: str, text: str, least: float) -> Goal:
    ratio = over_system("lone", FLUSHING)
    return Goal(
        part, f"{text}: times as quick as a flushing Kafka", lambda it: 1 / ratio(it), least
    )


def one_broker() -> Iterator[Goal]:
    ratios = {"bulk": (2, 3), "keyed": (5, 40), "tiny": (3, 15), "cold read": (2, 2)}
    for row, bounds in ratios.items():
        of_disk = over_system(row, MACHINE) if row in ("bulk", "cold read") else None
        for (system, name), least in zip(AGAINST.items(), bounds, strict=True):
            measure = over_system(row, system)
            yield Goal("one", f"{row} against {name}", measure, least, of_disk=of_disk)
    yield lone("one", "lone", 1.3)
    yield Goal("one", "bulk against the disk's writes", over_system("bulk", MACHINE), 0.4)
    yield Goal("one", "keyed against the disk's flushed appends", over_system("keyed", MACHINE), 5)
    yield Goal(
        "one",
        "commits against 100,000 a second, or 80% of tiny if that is less",
        lambda it: it.median("commits") / min(100_000, 0.8 * it.median("tiny")),
        1,
    )
    yield Goal("one", "a consumer's first record", figure("first record"), most=200, unit=" ms")
    yield Goal("one", "a rebalance of 500 members", figure("rebalance"), most=1000, unit=" ms")


def three_brokers() -> Iterator[Goal]:
    for row, (share, *bounds) in {"bulk": (0.28, 2, 3), "keyed": (0.2, 4, 30)}.items():
        text = f"three brokers, {row} against"
        yield Goal("three", f"{text} one broker", over_row(row, f"{row} on one broker"), share)
        for (system, name), least in zip(AGAINST.items(), bounds, strict=True):
            yield Goal("three", f"{text} {name}", over_system(row, system), least)
    yield lone("three", "three brokers, lone", 2)


def under_load() -> Iterator[Goal]:
    for load in latency.LOADS:
        ratio = over_system(latency.latency_row(load, 0.5, KAFKA), KAFKA)
        text = f"{load}, p99 end to end at half of Kafka's highest rate, against Kafka's"
        yield Goal("latency", text, ratio, most=0.5)
    ratio = over_row(partitions_row(10_000), partitions_row(1000))
    yield Goal("partitions", "keyed on 10,000 partitions against 1,000", ratio, 0.7)
    for when in disturbances.DISTURBANCES:
        ratio = over_row(f"produce {when}", "produce when quiet")
        yield Goal("disturbances", f"p99 {when}, against quiet", ratio, most=2)
    for row in disturbances.DRAINS:
        # A backlog that is not read to its end has no figure.
        yield Goal("disturbances", f"{row}, drains", figure(row), 1, unit=" MiB/s")
    for load in disturbances.CORE_LOADS:
        one, two = (disturbances.cores_row(load, it) for it in (1, 2))
        text = f"{load}, CPU time a record on two cores against one"
        yield Goal("disturbances", text, over_row(two, one, BROKER_CPU), most=1.25)


def real_clients() -> Iterator[Goal]:
    for row in clients.client_rows():
        if row.endswith(tuple(CODECS)):
            ratio = over_system(row, KAFKA, BROKER_CPU)
            yield Goal("clients", f"{row}: CPU time against Kafka's", ratio, most=0.5)


def at_rest() -> Iterator[Goal]:
    for row, most, unit in (
        ("start, empty", 300, " ms"),
        ("start after kill -9, 10,000 partitions that are new", 3000, " ms"),
        ("start after kill -9, 10,000 partitions", 3000, " ms"),
        ("idle memory, empty", 40, " MiB"),
        ("idle CPU, empty", 1, "%"),
        ("idle memory, 10,000 partitions", 200, " MiB"),
        ("idle CPU, 10,000 partitions", 2, "%"),
    ):
        yield Goal("start", row, figure(row), most=most, unit=unit)


def drift(what: str, part: Part) -> float:
    """The first quarter is left out, since caches fill and retention begins in it."""
    values = [part.median(soak.soak_row(what, it + 1)) for it in range(soak.MINUTES)]
    quarter = soak.MINUTES // 4
    return statistics.median(values[-quarter:]) / statistics.median(values[quarter : 2 * quarter])


def flatness() -> Iterator[Goal]:
    for what, most in (dict.fromkeys(soak.LOADS, 1.5) | {"memory": 1.1}).items():
        text = f"soak, {what}{' p99' * (what in soak.LOADS)}: last quarter against second"
        yield Goal("soak", text, partial(drift, what), most=most)


GOALS = [*one_broker(), *three_brokers(), *under_load(), *real_clients(), *at_rest(), *flatness()]


def any_missed(results: Results) -> bool:
    return any((judged := goal.judge(results)) and judged[1] == MISSED for goal in GOALS)
