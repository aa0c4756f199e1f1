"""Running brokers of either make, and what a measurement can do with them."""

import os
import re
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from brokers import Brokers, scratch, serving
from results import BROKER_CPU, CLIENT_CPU, CORELOG, MIB_S, P50, P99, RESIDENT, Sample
from testbed import Cluster, running_cluster, wait_until

MIB = 2**20
PATIENT = [
    "--command-property=default.api.timeout.ms=240000",
    "--command-property=request.timeout.ms=240000",
    "--command-property=retry.backoff.ms=20",
]
# In KRaft one request may add at most 10,000 records, and each partition is one.
PARTITIONS_AT_ONCE = 5000


def seconds_of(action: Callable[[], object]) -> float:
    began = time.monotonic()
    action()
    return time.monotonic() - began


class Target(ABC):
    def __init__(self, system: str, directories: list[Path], *topic_settings: str) -> None:
        """Each broker has one of the `directories`, and a replica of every topic."""
        self.system, self.directories = system, directories
        self.topic_settings = [*topic_settings, *["min.insync.replicas=2"] * (len(directories) > 1)]

    @property
    @abstractmethod
    def brokers(self) -> Brokers: ...

    def make_cold(self) -> None:
        """Has the segments written to the disk, and dropped from the page cache."""
        os.sync()
        for segment in self.segments():
            with suppress(FileNotFoundError), segment.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def create(self, topic: str, partitions: int, *settings: str) -> None:
        """Returns once every partition's leader answers."""
        topics = ["topics", f"--topic={topic}", *PATIENT]
        self.brokers.run(
            *topics,
            "--create",
            f"--partitions={min(partitions, PARTITIONS_AT_ONCE)}",
            f"--replication-factor={len(self.directories)}",
            *(f"--config={it}" for it in (*self.topic_settings, *settings)),
        )
        self.until_led(topic, min(partitions, PARTITIONS_AT_ONCE))
        if partitions > PARTITIONS_AT_ONCE:
            self.brokers.run(*topics, "--alter", f"--partitions={partitions}")
            self.until_led(topic, partitions)

    def until_led(self, topic: str, partitions: int) -> None:
        def all_answer() -> bool:
            words = self.brokers.words("offsets", f"--topic={topic}", *PATIENT)
            return len(subprocess.run(words, capture_output=True).stdout.split()) == partitions

        wait_until(all_answer, f"the leaders of {topic}", 0.02)

    def alter(self, topic: str, setting: str) -> None:
        self.brokers.run("configs", "--alter", f"--topic={topic}", f"--add-config={setting}")

    def clear(self) -> None:
        """Deletes all but the internal topics, and waits until their files have gone."""

        def has_files() -> bool:
            entries = (it for directory in self.directories for it in os.scandir(directory))
            return any(re.match(r"[a-z]+-\d", it.name) and it.is_dir() for it in entries)

        self.brokers.run("topics", "--delete", "--if-exists", "--topic=[a-z]+", *PATIENT)
        wait_until(lambda: not has_files(), "the topics' files to go", 0.05)

    def segments(self, topic: str = "*") -> list[Path]:
        return [it for data in self.directories for it in data.glob(f"{topic}-*/*.log")]

    def stored_mib(self, topic: str) -> float:
        total = 0
        for segment in self.segments(topic):
            with suppress(FileNotFoundError):
                total += segment.stat().st_size
        return total / MIB

    def report(self, topic: str, *flags: object) -> Any:
        """Runs `corelog bench` on a topic that exists."""
        return self.brokers.report(f"--topic={topic}", "--write-existing", *flags)

    def bench(self, unit: str, topic: str, *flags: object) -> Sample:
        """Any `unit` but those of bytes and of latency is taken as a count a second."""
        before = self.brokers.cpu_seconds()
        report = self.report(topic, *flags)
        # A broker may stall for all of a short measurement.
        latency = report["latency_us"] or dict.fromkeys(["p50", "p99"], report["seconds"] * 1e6)
        values = {MIB_S: report["mib_per_s"], P50: latency["p50"], P99: latency["p99"]}
        return {
            unit: values.get(unit, report["records_per_s"]),
            BROKER_CPU: (self.brokers.cpu_seconds() - before) * 1e6 / report["total_records"],
            CLIENT_CPU: report["cpu_seconds"] * 1e6 / max(report["records"], 1),
            RESIDENT: self.brokers.resident_mib(),
        }

    def fill(self, topic: str, mib: int, *settings: str) -> int:
        """Creates a topic with bulk's data, and returns the count of its records."""
        self.create(topic, 16, *settings)
        return int(self.report(topic, "--workload=bulk", f"--records={mib << 10}")["total_records"])

    def write_to_all(self, topic: str, partitions: int) -> None:
        # One connection goes round all the partitions of its broker.
        self.report(topic, "--workload=keyed", "--connections=1", f"--records={3 * partitions}")

    def acknowledge_one(self, topic: str) -> None:
        self.brokers.run("produce", f"--topic={topic}", "--retry-backoff-ms=5")


class OneCorelog(Target):
    def __init__(self, binary: Path, directory: Path, *settings: str) -> None:
        super().__init__(CORELOG, [directory])
        self.binary, self.settings, self.running = binary, settings, ExitStack()
        self.start()

    @property
    def brokers(self) -> Brokers:
        return self.broker

    def start(self) -> None:
        process = serving(self.binary, self.directories[0], *self.settings)
        self.broker = self.running.enter_context(process)
        self.is_running = True

    def close(self, how: signal.Signals = signal.SIGKILL) -> None:
        if self.is_running:
            self.is_running = False
            os.kill(self.broker.pids[0], how)
            # A second signal would cut a clean stop short.
            os.waitid(os.P_PID, self.broker.pids[0], os.WEXITED | os.WNOWAIT)
            self.running.close()

    def make_cold(self) -> None:
        # With direct I/O the cache is the broker's own.
        self.close(signal.SIGTERM)
        self.start()


class ThreeCorelogs(Target):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(CORELOG, [it.log.with_name("data") for it in cluster.brokers.values()])
        self.cluster = cluster

    @property
    def brokers(self) -> Brokers:
        return self.cluster.clients()


@contextmanager
def one_corelog(binary: Path, parent: Path, *settings: str) -> Iterator[OneCorelog]:
    with scratch(parent) as directory, closing(OneCorelog(binary, directory, *settings)) as target:
        yield target


@contextmanager
def three_corelogs(binary: Path, parent: Path) -> Iterator[ThreeCorelogs]:
    with scratch(parent) as directory, running_cluster(binary, directory) as cluster:
        yield ThreeCorelogs(cluster)
