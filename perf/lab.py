"""Gives each system its turn at a step, and records what comes of it."""

import re
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from brokers import scratch
from kraft import Kafka, running_kafka
from results import CORELOG, FLUSHING, KAFKA, MACHINE, Part, Sample
from target import OneCorelog, Target, one_corelog, three_corelogs

BROKERS = (CORELOG, KAFKA, FLUSHING)
# Where flushing is not the point, Kafka's defaults are the harder comparison.
BOTH_MAKES = (CORELOG, KAFKA)

Subject = TypeVar("Subject")
Rows = Iterable[tuple[str, Sample]]


@dataclass
class Lab:
    binary: Path
    directory: Path
    kafka_home: Path | None
    systems: list[str]
    steps: str
    rounds: int
    is_quick: bool
    part: Part = field(default_factory=lambda: Part(""))
    # By their count of brokers, each with what ends it.
    kafkas: dict[int, tuple[Kafka, ExitStack]] = field(default_factory=dict)

    def size(self, full: int) -> int:
        return max(1, full // 20) if self.is_quick else full

    def seconds(self, full: float) -> float:
        return full / 10 if self.is_quick else full

    def timed(self, seconds: float = 3, warmup: float = 1) -> list[str]:
        if self.is_quick:
            seconds, warmup = 1, 0
        return [f"--duration={seconds}", f"--warmup={warmup}"]

    def attempt(
        self,
        step: str,
        system: str,
        subject: Callable[[], AbstractContextManager[Subject]],
        measure: Callable[[Subject], Rows],
    ) -> None:
        """A failure is recorded, and costs only what is left of this turn."""
        if system not in self.systems or not re.search(self.steps, step):
            return
        try:
            with subject() as entered:
                for row, sample in measure(entered):
                    self.part.add(row, system, sample)
                    figures = ", ".join(f"{value:,.2f} {unit}" for unit, value in sample.items())
                    print(f"{time.strftime('%T')} {row}, {system}: {figures}", file=sys.stderr)
        except (Exception, SystemExit):
            traceback.print_exc()
            self.part.failures.append(f"{step} on {system}")

    def compare(
        self,
        step: str,
        measure: Callable[[Target], Rows],
        systems: Iterable[str] = BROKERS,
        *,
        brokers: int = 1,
        settings: Iterable[str] = (),
    ) -> None:
        """`settings` are corelog's."""
        for system in systems:
            self.attempt(step, system, partial(self.target, system, brokers, *settings), measure)

    def on_corelog(self, step: str, measure: Callable[[OneCorelog], Rows], *settings: str) -> None:
        subject = partial(one_corelog, self.binary, self.directory, *settings)
        self.attempt(step, CORELOG, subject, measure)

    def on_machine(self, step: str, measure: Callable[[Path], Rows]) -> None:
        self.attempt(step, MACHINE, partial(scratch, self.directory), measure)

    def target(self, system: str, brokers: int, *settings: str) -> AbstractContextManager[Target]:
        if system != CORELOG:
            return self.warm_kafka(system, brokers)
        if brokers == 1:
            return one_corelog(self.binary, self.directory, *settings)
        return three_corelogs(self.binary, self.directory)

    def new_kafka(self, brokers: int = 1) -> AbstractContextManager[Kafka]:
        assert self.kafka_home
        return running_kafka(self.kafka_home, self.binary, self.directory, brokers)

    @contextmanager
    def warm_kafka(self, system: str, brokers: int) -> Iterator[Target]:
        try:
            if brokers not in self.kafkas:
                print(f"starting and warming Kafka, {brokers} broker(s)", file=sys.stderr)
                running = ExitStack()
                self.kafkas[brokers] = running.enter_context(self.new_kafka(brokers)), running
                if not self.is_quick:
                    self.kafkas[brokers][0].warm_up()
            with self.kafkas[brokers][0].thawed(system) as target:
                yield target
        except BaseException:
            # Its state is unknown, so the next turn gets a new one.
            self.end_kafka(brokers)
            raise

    def end_kafka(self, brokers: int) -> None:
        if brokers in self.kafkas:
            self.kafkas.pop(brokers)[1].close()

    def close(self) -> None:
        for brokers in list(self.kafkas):
            self.end_kafka(brokers)
