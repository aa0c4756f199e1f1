#!/usr/bin/env python3
"""Measures three corelog brokers on this machine: failovers, restarts and stability.

Exits with 1 if a goal is missed. Needs ZooKeeper, and about 15 GB free in the data directory.
The part `cut` also needs root, iproute2 and nftables; it keeps to network namespaces of its own.
"""

import argparse
import json
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from brokers import parse_options, scratch
from faults import cut_off, frozen, killed
from network import CLIENTS, private_network
from testbed import VIOLATIONS, Cluster, Server, running_cluster

Options = argparse.Namespace
# It lasts while it is entered.
Fault = Callable[[Server], AbstractContextManager[None]]

TOPIC = "perf"
# From this many partitions, a failover may take a second longer.
MANY_PARTITIONS = 10_000


@dataclass
class Row:
    """A figure of each round. The worst must be at most `most`."""

    name: str
    values: list[float]
    most: float | None = None

    def is_met(self) -> bool:
        return self.most is None or max(self.values) <= self.most

    def __str__(self) -> str:
        goal = "" if self.most is None else f"at most {self.most:,.0f}"
        verdict = goal and ("met" if self.is_met() else "missed")
        spread = f"{min(self.values):,.0f} to {max(self.values):,.0f}" * (len(self.values) > 1)
        median = f"{statistics.median(self.values):,.0f}"
        return f"| {self.name} | {median} | {spread} | {goal} | {verdict} |"


def await_leaders(cluster: Cluster, victim: int) -> None:
    """Returns once each partition's leader has answered a ListOffsets."""
    times = {
        "retry.backoff": 10,
        "socket.connection.setup.timeout": 100,
        "default.api.timeout": 60_000,
    }
    properties = [f"--command-property={name}.ms={ms}" for name, ms in times.items()]
    cluster.clients(without=victim).run("offsets", f"--topic={TOPIC}", *properties)


def fail_once(
    cluster: Cluster, options: Options, fault: Fault, is_controller: bool
) -> dict[str, Any]:
    with cluster.verifying(TOPIC, options.rate) as report:
        controller = cluster.status()["controller"]
        victim = next(it for it in cluster.brokers if (it == controller) == is_controller)
        with fault(cluster.brokers[victim]):
            began = time.monotonic()
            await_leaders(cluster, victim)
            report["leaders_ms"] = (time.monotonic() - began) * 1000
            # The fault must outlast the goal, or its end would pass for a failover.
            time.sleep(max(0, began + options.fault_seconds - time.monotonic()))
        # A return that stalls the writes counts as well.
        cluster.settle()
    return report


def harm(name: str, reports: list[dict[str, Any]]) -> Iterator[Row]:
    yield Row(f"{name}: failed sends", [sum(it["failed"] for it in reports)], most=0)
    violations = sum(it[key] for it in reports for key in VIOLATIONS)
    yield Row(f"{name}: records lost, doubled, reordered or changed", [violations], most=0)


def failovers(
    cluster: Cluster,
    options: Options,
    name: str,
    fault: Fault,
    leaders_ms: int | None,
    silence_ms: int,
) -> Iterator[Row]:
    """Without a goal for `leaders_ms` it is not shown, since the victim itself answers."""
    partitions, everything = cluster.status()["partitions"], []
    extra_ms = 1000 * (partitions >= MANY_PARTITIONS)
    for victim, is_controller in {"a broker": False, "the controller": True}.items():
        reports = [fail_once(cluster, options, fault, is_controller) for _ in range(options.rounds)]
        everything += reports
        case = f"{victim} {name}, {partitions:,} partitions"
        if leaders_ms:
            times = [it["leaders_ms"] for it in reports]
            yield Row(f"{case}: ms until all have a leader", times, most=leaders_ms + extra_ms)
        times = [it["longest_partition_silence_ms"] for it in reports]
        yield Row(f"{case}: ms without acknowledgements", times, most=silence_ms + extra_ms)
    yield from harm(f"{name}, {partitions:,} partitions", everything)


@contextmanager
def cluster_with_topic(options: Options, partitions: int, *hosts: Any) -> Iterator[Cluster]:
    with (
        scratch(options.directory) as directory,
        running_cluster(options.binary, directory, *hosts) as cluster,
    ):
        cluster.create(TOPIC, partitions)
        yield cluster


def kill(options: Options) -> Iterator[Row]:
    for partitions in options.partitions:
        with cluster_with_topic(options, partitions) as cluster:
            yield from failovers(cluster, options, "killed", killed, 1000, 2000)


def freeze(options: Options) -> Iterator[Row]:
    for partitions in options.partitions:
        with cluster_with_topic(options, partitions) as cluster:
            yield from failovers(cluster, options, "frozen", frozen, 5000, 5000)


def cut(options: Options) -> Iterator[Row]:
    for partitions in options.partitions:
        with (
            private_network(4) as network,
            cluster_with_topic(
                options, partitions, network.hosts[:1], network.hosts[1:]
            ) as cluster,
        ):
            servers = [host.ip for host in network.hosts]
            wholly, partly = (partial(cut_off, network, servers + also) for also in ([CLIENTS], []))
            yield from failovers(cluster, options, "cut off", wholly, 5000, 5000)
            yield from failovers(
                cluster, options, "cut off from all but clients", partly, None, 5000
            )


def restart(options: Options) -> Iterator[Row]:
    for partitions in options.partitions:
        with cluster_with_topic(options, partitions) as cluster:
            reports = []
            for _ in range(options.rounds):
                with cluster.verifying(TOPIC, options.rate) as report:
                    for broker in cluster.brokers.values():
                        broker.end(signal.SIGTERM)
                        broker.start()
                        cluster.settle()
                reports.append(report)
        name = f"rolling restart, {partitions:,} partitions"
        times = [it["longest_partition_silence_ms"] for it in reports]
        yield Row(f"{name}: ms without acknowledgements", times)
        yield from harm(name, reports)


def soak(options: Options) -> Iterator[Row]:
    """Bulk and keyed at once, each as fast as it goes. Retention bounds the disk that they use."""
    loads = {"bulk": (16, 64 << 20), "keyed": (64, 8 << 20)}
    with (
        scratch(options.directory) as directory,
        running_cluster(options.binary, directory) as cluster,
    ):
        for name, (partitions, size) in loads.items():
            cluster.create(name, partitions, f"segment.bytes={size}", f"retention.bytes={size}")
        statuses, generators = [cluster.status()], {}
        common = ["bench", "--json", "--write-existing", f"--duration={options.minutes * 60}"]
        try:
            for name in loads:
                words = cluster.clients().words(*common, f"--workload={name}", f"--topic={name}")
                generators[name] = subprocess.Popen(words, stdout=subprocess.PIPE)
            while any(generator.poll() is None for generator in generators.values()):
                time.sleep(1)
                statuses.append(cluster.status())
        finally:
            for generator in generators.values():
                generator.kill()
    case = f"{options.minutes:g} minutes at full load"
    for name, generator in generators.items():
        yield Row(f"{case}: {name}, MiB/s", [json.loads(generator.communicate()[0])["mib_per_s"]])
    elections = statuses[-1]["leader_changes"] - statuses[0]["leader_changes"]
    yield Row(f"{case}: elections of leaders", [elections], most=0)
    changes = sum(
        a["controller"] != b["controller"] for a, b in zip(statuses, statuses[1:], strict=False)
    )
    yield Row(f"{case}: changes of controller", [changes], most=0)
    yield Row(
        f"{case}: checks that found it unhealthy", [sum(not it["healthy"] for it in statuses)]
    )


# `cut` is last, since the process stays in the namespace that it makes.
PARTS = {part.__name__: part for part in (kill, freeze, restart, soak, cut)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--partitions", nargs="+", type=int, default=[12, MANY_PARTITIONS])
    parser.add_argument("--rate", type=int, default=5000, help="records a second during faults")
    parser.add_argument("--fault-seconds", type=float, default=7, help="how long a fault lasts")
    parser.add_argument("--minutes", type=float, default=10, help="of the soak")
    options = parse_options(parser)
    # So that the servers end and the data is deleted, as after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    print("| | Median | Range | Goal | |\n|---|---|---|---|---|")
    all_met = True
    for name in options.only:
        for row in PARTS[name](options):
            print(row, flush=True)
            all_met &= row.is_met()
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
