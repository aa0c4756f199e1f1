"""Other features, each at a size and at ten times that."""

import os
import random
import signal
import socket
import statistics
import struct
import time
from functools import partial

import frames
from brokers import scratch
from kraft import PROMPT_CLEANER
from lab import BOTH_MAKES, Lab, Rows
from parts.clients import feed, kcat, kcat_reading, read
from parts.disturbances import compactable
from parts.start import restart
from results import CORELOG, MIB_S, P50, RESIDENT
from target import MIB, OneCorelog, Target, ThreeCorelogs, seconds_of, three_corelogs
from text import write_lines


def pipes(lab: Lab, megabytes: int, target: Target) -> Rows:
    count = lab.size(megabytes) * 5000
    tools = {
        "corelog produce": target.brokers.words("produce", "--topic=piped"),
        "corelog consume": target.brokers.words(
            "consume", "--topic=piped", "--from-beginning", f"--max-messages={count}"
        ),
        "kcat -P": kcat(target, "piped", "-P"),
        "kcat -C": kcat_reading(target, "piped", count),
    }
    with scratch(lab.directory) as directory:
        file = write_lines(directory / "lines", count, 200)
        os.sync()
        for tool, command in tools.items():
            if tool in ("corelog produce", "kcat -P"):
                target.clear()
                target.create("piped", 1)
                seconds = seconds_of(partial(feed, command, file))
            else:
                seconds = seconds_of(partial(read, command, count))
            yield f"{megabytes:,} MB through `{tool}`", {MIB_S: count * 200 / MIB / seconds}


def topics(lab: Lab, count: int, target: Target) -> Rows:
    partitions = lab.size(count)
    seconds = seconds_of(partial(target.create, "wide", partitions))
    yield f"creating {count:,} partitions", {"ms": 1000 * seconds}
    target.write_to_all("wide", partitions)
    target.make_cold()
    yield f"deleting {count:,} written partitions", {"ms": 1000 * seconds_of(target.clear)}


def lookups(lab: Lab, mib: int, target: Target) -> Rows:
    def look_up(partition: int, time_ms: int) -> None:
        wish = frames.one_topic("timed", [struct.pack(">iq", partition, time_ms)])
        connection.sendall(frames.request(2, 1, struct.pack(">i", -1) + wish))
        error, _, offset = struct.unpack(">hqq", frames.receive(connection)[-18:])
        if error:
            raise RuntimeError(f"a lookup by time failed with error {error}")
        found.add(offset)

    target.create("timed", 1, "message.timestamp.type=LogAppendTime")
    began = time.time()
    target.report("timed", "--workload=bulk", f"--records={lab.size(mib) << 10}")
    dice, ended, found = random.Random(1), time.time(), set[int]()
    times = [int(1000 * dice.uniform(began, ended)) for _ in range(50)]
    target.make_cold()
    host, port = target.brokers.address.split(":")
    with socket.create_connection((host, int(port)), 60) as connection:
        seconds = [seconds_of(partial(look_up, 0, it)) for it in times]
    if len(found) < 2:
        raise RuntimeError("all lookups by time gave the same answer")
    yield f"a cold lookup by time in {mib:,} MiB", {P50: 1e6 * statistics.median(seconds)}


def compaction(lab: Lab, mib: int, target: Target) -> Rows:
    size = max(lab.size(mib), 20)
    rate = size / compactable(lab, target, size)()["s"]
    yield f"compacting {mib:,} MiB", {MIB_S: rate, RESIDENT: target.brokers.resident_mib()}


def recovery(lab: Lab, mib: int, target: OneCorelog) -> Rows:
    target.fill("crashed", lab.size(mib))
    sample = restart(target, "crashed") | {RESIDENT: target.brokers.resident_mib()}
    yield f"start after kill -9 with {mib:,} MiB just written", sample


def catch_up(lab: Lab, mib: int, target: ThreeCorelogs) -> Rows:
    cluster, size = target.cluster, lab.size(mib)
    target.create("missed", 18)
    cluster.brokers[3].end(signal.SIGTERM)
    flags = ["--topic=missed", "--write-existing", "--workload=bulk", f"--records={size << 10}"]
    cluster.clients(without=3).report(*flags)
    cluster.brokers[3].start()
    rate = size / seconds_of(cluster.until_whole)
    sample = {MIB_S: rate, RESIDENT: target.brokers.resident_mib()}
    yield f"a follower's start and catch-up on {mib:,} MiB", sample


def wide(lab: Lab) -> None:
    compare = partial(lab.compare, systems=BOTH_MAKES)
    cluster = partial(three_corelogs, lab.binary, lab.directory)
    for megabytes in (100, 1000):
        compare("pipes", partial(pipes, lab, megabytes))
    compare("topics", partial(topics, lab, 1000))
    # Kafka would take minutes.
    lab.on_corelog("topics", partial(topics, lab, 10_000))
    for mib in (300, 3000):
        compare("lookups", partial(lookups, lab, mib))
    for mib in (100, 1000):
        compare("compaction", partial(compaction, lab, mib), settings=[PROMPT_CLEANER])
    for mib in (300, 3000):
        lab.on_corelog("recovery", partial(recovery, lab, mib))
    for mib in (300, 3000):
        lab.attempt("catch-up", CORELOG, cluster, partial(catch_up, lab, mib))
