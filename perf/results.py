"""What each part has measured, and the file that keeps it."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

CORELOG, KAFKA, FLUSHING, MACHINE = "corelog", "kafka", "kafka-flush", "machine"
TITLES = {CORELOG: "corelog", KAFKA: "Kafka", FLUSHING: "Kafka, flushing", MACHINE: "The machine"}

MIB_S, RECORDS_S, P50, P99 = "MiB/s", "records/s", "median µs", "p99 µs"
BROKER_CPU, CLIENT_CPU, RESIDENT = "broker CPU µs", "client CPU µs", "resident MiB"
OFFERED = "offered records/s"

# Values by their units. The first is the one that its row is about.
Sample = dict[str, float]


@dataclass
class Part:
    """The figures of one run of one part."""

    taken_on: str
    # By row and by system, a sample of each round.
    rows: dict[str, dict[str, list[Sample]]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def add(self, row: str, system: str, sample: Sample) -> None:
        self.rows.setdefault(row, {}).setdefault(system, []).append(sample)

    def unit(self, row: str) -> str:
        first_rounds = next(iter(self.rows[row].values()))
        return next(iter(first_rounds[0]))

    def values(self, row: str, system: str, unit: str | None = None) -> list[float]:
        samples = self.rows.get(row, {}).get(system, [])
        return [it[key] for it in samples if (key := unit or self.unit(row)) in it]

    def median(self, row: str, system: str = CORELOG, unit: str | None = None) -> float:
        if not (values := self.values(row, system, unit)):
            raise NotMeasured(f"{row} was not measured on {system}")
        return statistics.median(values)


class NotMeasured(Exception):
    pass


Results = dict[str, Part]


def load(file: Path) -> Results:
    stored = json.loads(file.read_text()) if file.exists() else {}
    return {name: Part(**part) for name, part in stored.items()}


def store(file: Path, name: str, part: Part) -> None:
    parts = {key: asdict(it) for key, it in (load(file) | {name: part}).items()}
    draft = file.with_suffix(".new")
    draft.write_text(json.dumps(parts, indent=1, ensure_ascii=False))
    draft.replace(file)
