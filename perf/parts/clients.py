"""What librdkafka and the Java client cost a broker, with their default settings."""

import subprocess
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from brokers import ROOT, scratch
from kraft import CODECS
from lab import BOTH_MAKES, Lab, Rows
from results import BROKER_CPU, KAFKA, RECORDS_S, Sample
from target import Target, seconds_of
from testbed import PATIENCE_S
from text import write_lines

# tests/install provides it.
JAVA_CLIENT = ROOT / "target/java"
CLIENTS = ("librdkafka", "Java")
# Each one's codec, count of records and their size. Clients refuse a whole 1,000,000 bytes.
CASES = {codec: (codec, 100_000 if codec == "gzip" else 200_000, 500) for codec in CODECS}
CASES["1 MB records"] = ("none", 300, 990_000)


def client_rows() -> Iterator[str]:
    for client in CLIENTS:
        for case in CASES:
            yield from (f"{client} {verb}, {case}" for verb in ("produces", "consumes"))


def kcat(target: Target, topic: str, *flags: str) -> list[str]:
    return ["kcat", "-q", "-b", target.brokers.address, "-t", topic, *flags]


def kcat_reading(target: Target, topic: str, count: int) -> list[str]:
    # With -e in place of -c, it would wait out a last fetch.
    return kcat(target, topic, "-C", "-o", "beginning", "-c", str(count))


def java(target: Target, command: str, *settings: str) -> list[str]:
    # Only the client's own compiler is held back, which leaves the broker more of the cores.
    program = ["java", "-XX:TieredStopAtLevel=1", "-Dslf4j.internal.verbosity=ERROR", "-cp"]
    program += [f"{JAVA_CLIENT}:{JAVA_CLIENT}/*", "JavaClient", command, "lines"]
    return [*program, f"bootstrap.servers={target.brokers.address}", *settings]


def feed(command: list[str], file: Path) -> None:
    with file.open() as lines:
        subprocess.run(command, stdin=lines, check=True, timeout=PATIENCE_S)


def read(command: list[str], count: int, prefix: str = "") -> None:
    """Runs a consumer until it has printed `count` records."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as consumer:
        try:
            counter = ["grep", "--text", "--count", f"--max-count={count}", f"^{prefix}"]
            printed = subprocess.check_output(counter, stdin=consumer.stdout, timeout=PATIENCE_S)
        finally:
            consumer.kill()
    if int(printed) != count:
        raise RuntimeError(f"{command[0]} printed {int(printed)} of {count} records")


def cost(target: Target, count: int, action: Callable[[], None]) -> Sample:
    before = target.brokers.cpu_seconds()
    rate = count / seconds_of(action)
    return {RECORDS_S: rate, BROKER_CPU: (target.brokers.cpu_seconds() - before) * 1e6 / count}


def round_trip(client: str, case: str, file: Path, count: int, target: Target) -> Rows:
    codec = CASES[case][0]
    if client == "Java":
        group = [f"group.id={uuid.uuid4()}", "auto.offset.reset=earliest"]
        producer = java(target, "produce", f"compression.type={codec}")
        consume = partial(read, java(target, "consume", *group), count, "record")
    else:
        producer = kcat(target, "lines", "-P", "-K", " ", "-X", f"compression.codec={codec}")
        consume = partial(read, kcat_reading(target, "lines", count), count)
    target.create("lines", 16)
    # A broker's first group creates the topic of the offsets, which is no cost of a record.
    target.brokers.report("--workload=commits", "--connections=1", "--records=1")
    yield f"{client} produces, {case}", cost(target, count, partial(feed, producer, file))
    yield f"{client} consumes, {case}", cost(target, count, consume)


def unrecorded(measure: Callable[[Target], Rows], target: Target) -> Rows:
    list(measure(target))
    return []


def clients(lab: Lab) -> None:
    for case, (_, full_count, size) in CASES.items():
        with scratch(lab.directory) as directory:
            count = lab.size(full_count)
            file = write_lines(directory / "lines", count, size)
            for client in CLIENTS:
                step, measure = f"{client}, {case}", partial(round_trip, client, case, file, count)
                if case == CODECS[0] and not lab.is_quick:
                    # These clients take paths that the warm-up does not, such as idempotence.
                    lab.compare(step, partial(unrecorded, measure), [KAFKA])
                lab.compare(step, measure, BOTH_MAKES)
