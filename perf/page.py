"""Rewrites the marked regions of docs/performance.md, and its charts."""

import sys
from pathlib import Path

import charts
import tables
from results import Results


def replace(page: str, region: str, text: str) -> str:
    opening, closing = f"<!-- perf/run.py: {region} -->\n", "<!-- end -->"
    before, found, rest = page.partition(opening)
    if not found or closing not in rest:
        sys.exit(f"the page lacks a region from {opening.strip()} to {closing}; put it back")
    return f"{before}{opening}\n{text}\n\n{rest[rest.index(closing) :]}"


def write(results: Results, file: Path) -> None:
    """The region of a part without results stays as it is."""
    page = replace(file.read_text(), "goals", tables.verdicts(results))
    for name, part in results.items():
        links = charts.draw(name, part, file.with_name("charts"))
        page = replace(page, name, "\n\n".join([*links, tables.figures(name, part)]))
    file.write_text(page)
