"""How soon a broker acknowledges after its start, and what it uses when idle."""

import shutil
import time
from functools import partial

from kraft import Kafka
from lab import Lab, Rows
from results import KAFKA, Sample
from target import OneCorelog, Target, seconds_of

MANY = 10_000
IDLE_MIB, IDLE_CPU = "MiB", "% of a core"


def restart(target: OneCorelog, topic: str) -> Sample:
    """Kills the broker, and times its start until the first acknowledgement."""
    target.close()
    began = time.monotonic()
    target.start()
    target.acknowledge_one(topic)
    return {"ms": 1000 * (time.monotonic() - began)}


def idle(lab: Lab, case: str, target: Target, settling_s: float = 1) -> Rows:
    time.sleep(lab.seconds(settling_s))
    before = target.brokers.cpu_seconds()
    seconds = seconds_of(partial(time.sleep, lab.seconds(5)))
    yield f"idle CPU, {case}", {IDLE_CPU: 100 * (target.brokers.cpu_seconds() - before) / seconds}
    yield f"idle memory, {case}", {IDLE_MIB: target.brokers.resident_mib()}


def empty(lab: Lab, target: OneCorelog) -> Rows:
    yield from idle(lab, "empty", target)
    for _ in range(lab.rounds):
        target.close()
        shutil.rmtree(target.directories[0])
        yield "start, empty", restart(target, "first")


def empty_kafka(lab: Lab, kafka: Kafka) -> Rows:
    kafka.target().acknowledge_one("first")
    yield "start, empty", {"ms": 1000 * (time.monotonic() - kafka.started)}
    yield from idle(lab, "empty", kafka.target(), 5)


def crowded(lab: Lab, target: OneCorelog) -> Rows:
    case, partitions = f"{MANY:,} partitions", lab.size(MANY)
    target.create("wide", partitions)
    target.write_to_all("wide", partitions)
    yield f"start after kill -9, {case} that are new", restart(target, "wide")
    # So each has its files, and then records that are only in the journal.
    target.make_cold()
    target.write_to_all("wide", partitions)
    yield f"start after kill -9, {case}", restart(target, "wide")
    # The checkpoint that follows a write is not idleness.
    yield from idle(lab, case, target, 15)


def start(lab: Lab) -> None:
    lab.on_corelog("empty", partial(empty, lab))
    lab.attempt("empty", KAFKA, lab.new_kafka, partial(empty_kafka, lab))
    lab.on_corelog("partitions", partial(crowded, lab))
