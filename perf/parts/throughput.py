"""The workloads of `corelog bench` in a closed loop: on one broker, on three, and by partitions."""

from functools import partial

from lab import BOTH_MAKES, BROKERS, Lab, Rows
from parts import machine
from results import CORELOG, MIB_S, P50, RECORDS_S
from target import Target, seconds_of

UNITS = {"bulk": MIB_S, "keyed": RECORDS_S, "tiny": RECORDS_S, "lone": P50, "commits": "commits/s"}
PARTITIONS = {"bulk": 16, "keyed": 1000, "tiny": 16, "lone": 1, "commits": 16}
REPLICATED_PARTITIONS = {"bulk": 18, "keyed": 300, "lone": 1}
PARTITION_COUNTS = (16, 100, 1000, 10_000)
# However fast the disk is, a measurement stores no more of 1 KiB than this.
MOST_RECORDS = 14_000_000


def bounded(target: Target) -> str:
    return f"--records={MOST_RECORDS // len(target.directories)}"


def prepare(lab: Lab, name: str, partitions: int, target: Target) -> None:
    """Creates the topic of a workload, under its name."""
    count = partitions if partitions <= 300 else lab.size(partitions)
    target.create(name, count)
    if name == "keyed":
        # A partition's first write is slow, and a slow broker's warm-up would not reach them all.
        target.write_to_all(name, count)


def workload(
    lab: Lab, name: str, partitions: int, row: str, target: Target, warmup: float = 1
) -> Rows:
    prepare(lab, name, partitions, target)
    flags = [f"--workload={name}", bounded(target), *lab.timed(warmup=warmup)]
    yield row, target.bench(UNITS[name], name, *flags)


def bulk_and_cold_read(lab: Lab, target: Target) -> Rows:
    yield from workload(lab, "bulk", PARTITIONS["bulk"], "bulk", target)
    target.make_cold()
    yield "cold read", target.bench(MIB_S, "bulk", "--workload=cold-read")


def groups(lab: Lab, target: Target) -> Rows:
    target.acknowledge_one("first")
    consume = ["consume", "--topic=first", "--group=g", "--from-beginning", "--max-messages=1"]
    yield "first record", {"ms": 1000 * seconds_of(lambda: target.brokers.run(*consume))}
    report = target.brokers.report("--workload=rebalance", f"--consumers={lab.size(500)}")
    yield "rebalance", {"ms": report["stable_ms"]}


def one(lab: Lab) -> None:
    def compare(name: str, systems: tuple[str, ...] = BROKERS) -> None:
        lab.compare(name, partial(workload, lab, name, PARTITIONS[name], name), systems)

    for _ in range(lab.rounds):
        lab.compare("bulk", partial(bulk_and_cold_read, lab))
        lab.on_machine("bulk", partial(machine.sequential, lab, "bulk", "cold read"))
        compare("keyed")
        lab.on_machine("keyed", partial(machine.appends, lab, "keyed"))
        compare("tiny")
        compare("lone")
        compare("commits", (CORELOG,))
        lab.on_corelog("groups", partial(groups, lab))


def three(lab: Lab) -> None:
    for _ in range(lab.rounds):
        for name, partitions in REPLICATED_PARTITIONS.items():
            measure = partial(workload, lab, name, partitions)
            lab.compare(name, partial(measure, name), brokers=3)
            lab.on_corelog(name, partial(measure, f"{name} on one broker"))
    lab.end_kafka(3)


def partitions_row(count: int) -> str:
    return f"keyed on {count:,} partitions"


def partitions(lab: Lab) -> None:
    for count in PARTITION_COUNTS:
        # Either make creates some of a partition's files only once it has records.
        row, warmup = partitions_row(count), 1 + count / 2500
        # Kafka takes minutes to create and delete the most, so it does that only once.
        systems = BROKERS if count < max(PARTITION_COUNTS) else BOTH_MAKES
        lab.compare(row, partial(workload, lab, "keyed", count, row, warmup=warmup), systems)
