#!/usr/bin/env python3
"""Runs `corelog bench verify` against three brokers and three ZooKeepers while they fail.

Each server has a network namespace of its own. After each fault, or pair of faults, the cluster
must become whole and take writes by itself. Exits with 1 if it does not, or if a record is harmed.
Needs root, ZooKeeper, iproute2 and nftables.
"""

import argparse
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from brokers import parse_options, scratch
from faults import cut_off, frozen, killed, stopped, wiped
from network import CLIENTS, Network, private_network
from testbed import VIOLATIONS, Cluster, Server, running_cluster

Fault = AbstractContextManager[None]

TOPIC = "chaos"
# Around the broker's timeouts as well as below and above them.
SECONDS = [0.05, 0.2, 0.5, 1, 2.5, 3, 5, 7]


class Chaos:
    def __init__(self, cluster: Cluster, network: Network, seed: int) -> None:
        self.cluster, self.network, self.dice = cluster, network, random.Random(seed)
        self.brokers, self.zookeepers = list(cluster.brokers.values()), cluster.zookeepers
        self.counts: Counter[str] = Counter()

    def faults_of_one(self, server: Server) -> dict[str, Callable[[], Fault]]:
        def cut(servers: list[Server], *ips: str, one_way: bool = False) -> Fault:
            others = [*(it.host.ip for it in servers), *ips]
            return cut_off(self.network, others, server, one_way=one_way)

        everyone = [*self.brokers, *self.zookeepers]
        faults = {
            "killed": lambda: killed(server),
            "frozen": lambda: frozen(server),
            "cut off": lambda: cut(everyone, CLIENTS),
            "deaf": lambda: cut(everyone, one_way=True),
        }
        if server in self.zookeepers:
            return {f"ZooKeeper {name}": fault for name, fault in faults.items()}
        other = self.dice.choice([it for it in self.brokers if it != server])
        faults |= {
            "stopped": lambda: stopped(server),
            "cut from the brokers": lambda: cut(self.brokers),
            "cut from one broker": lambda: cut([other]),
            "cut from ZooKeeper": lambda: cut(self.zookeepers),
        }
        return {f"broker {name}": fault for name, fault in faults.items()}

    def draw(self) -> list[tuple[str, Fault]]:
        """Two faults hit different servers. A disk is wiped only while nothing else is wrong."""
        dice = self.dice
        if dice.random() < 0.15:
            rare = {
                "all brokers killed": killed(*self.brokers),
                "all servers killed": killed(*self.zookeepers, *self.brokers),
                "two ZooKeepers killed": killed(*dice.sample(self.zookeepers, 2)),
                "broker wiped": wiped(dice.choice(self.brokers)),
            }
            return [dice.choice(list(rare.items()))]
        servers = [*self.brokers, *self.zookeepers]
        victims = dict.fromkeys(dice.choices(servers, [3, 3, 3, 1, 1, 1], k=dice.choice([1, 2, 2])))
        drawn = [dice.choice(list(self.faults_of_one(server).items())) for server in victims]
        return [(name, fault()) for name, fault in drawn]

    def strike(self) -> float:
        """Returns how long the cluster took to recover."""
        story = []
        with ExitStack() as faults:
            for name, fault in self.draw():
                faults.enter_context(fault)
                seconds = self.dice.choice(SECONDS)
                time.sleep(seconds)
                self.counts[name] += 1
                story.append(f"{name}, {seconds} s")
        print(f"{self.counts.total()}: {'; then '.join(story)}", end="", flush=True)
        began = time.monotonic()
        self.cluster.until_whole()
        self.cluster.until_written(TOPIC, self.cluster.ends(TOPIC))
        recovery = time.monotonic() - began
        print(f"; whole after {recovery:.1f} s", flush=True)
        return recovery


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--partitions", type=int, default=12)
    parser.add_argument("--rate", type=int, default=1000, help="records a second")
    options = parse_options(parser)
    # So that the servers end and the data is deleted, as after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    print(f"seed {options.seed}")
    with (
        private_network(6) as network,
        scratch(options.directory) as directory,
        running_cluster(options.binary, directory, network.hosts[:3], network.hosts[3:]) as cluster,
    ):
        cluster.create(TOPIC, options.partitions, "segment.bytes=1048576")
        chaos, recoveries = Chaos(cluster, network, options.seed), []
        with cluster.verifying(TOPIC, options.rate) as report:
            while chaos.counts.total() < options.faults:
                recoveries.append(chaos.strike())

    print("\n| | |\n|---|---|")
    rows = {
        **dict(sorted(chaos.counts.items())),
        **{f"records {key}": report[key] for key in ["acknowledged", "failed", *VIOLATIONS]},
        "slowest recovery, ms": round(1000 * max(recoveries)),
    }
    for name, count in rows.items():
        print(f"| {name} | {count:,} |")
    return 1 if any(report[key] for key in VIOLATIONS) else 0


if __name__ == "__main__":
    sys.exit(main())
