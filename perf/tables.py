"""The figures and the goals as Markdown."""

import statistics
from collections.abc import Callable, Iterable

from goals import GOALS
from parts import soak
from results import BROKER_CPU, CLIENT_CPU, CORELOG, OFFERED, RESIDENT, TITLES, Part, Results


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def spread(values: list[float]) -> str:
    if len(values) < 2:
        return "".join(map(number, values))
    return f"{number(statistics.median(values))} ({number(min(values))} to {number(max(values))})"


def table(head: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def by_system(
    part: Part, title: str, cell: Callable[[str, str], str], label: Callable[[str], str] = str
) -> str:
    """Leaves out the rows and the systems whose cells are all empty."""
    systems = [it for it in TITLES if any(cell(row, it) for row in part.rows)]
    rows = [[label(row), *(cell(row, it) for it in systems)] for row in part.rows]
    head = [title, *(TITLES[it] for it in systems)]
    return table(head, (it for it in rows if any(it[1:]))) if systems else ""


def by_minute(part: Part) -> str:
    columns = {it: f"{it}, p99 µs" for it in soak.LOADS} | {"memory": RESIDENT}
    rows = (
        [str(minute), *(spread(part.values(soak.soak_row(it, minute), CORELOG)) for it in columns)]
        for minute in range(1, soak.MINUTES + 1)
    )
    return table(["Minute", *columns.values()], rows)


def figures(name: str, part: Part) -> str:
    def label(row: str) -> str:
        rates = [rate for system in TITLES for rate in part.values(row, system, OFFERED)]
        return f"{row}{f' ({rates[0]:,.0f} records/s)' if rates else ''}, {part.unit(row)}"

    def medians(*units: str) -> Callable[[str, str], str]:
        return lambda row, system: " + ".join(
            number(part.median(row, system, it)) for it in units if part.values(row, system, it)
        )

    cpu = "CPU µs a record: brokers" + " + generator" * any(
        part.values(row, system, CLIENT_CPU) for row in part.rows for system in TITLES
    )
    tables = [
        by_system(part, "", lambda row, system: spread(part.values(row, system)), label),
        by_system(part, cpu, medians(BROKER_CPU, CLIENT_CPU)),
        by_system(part, "Resident MiB afterwards", medians(RESIDENT)),
    ]
    failures = f"Failed: {'; '.join(part.failures)}." * bool(part.failures)
    blocks = [*([by_minute(part)] if name == "soak" else tables), failures, part.taken_on]
    return "\n\n".join(filter(None, blocks))


def verdicts(results: Results) -> str:
    """Has the goals of the parts in `results`."""
    rows = []
    for goal in GOALS:
        if goal.part in results:
            judged = goal.judge(results)
            outcome = [number(judged[0]) + goal.unit, judged[1]] if judged else ["", "not measured"]
            rows.append([goal.text, goal.bound(), *outcome])
    if "clients" in results:
        rows.append(["TLS and transactions: CPU time", "at most 0.5x", "", "not supported"])
    return table(["", "Goal", "Measured", ""], rows)
