"""Draws the parts' charts, in colours that can be read on a light page and on a dark one."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from parts.latency import LOADS
from parts.throughput import PARTITION_COUNTS, partitions_row
from results import BROKER_CPU, CORELOG, FLUSHING, KAFKA, OFFERED, P99, RESIDENT, TITLES, Part
from tables import number

INK = "#7a828c"
COLOURS = {CORELOG: "#2f81f7", KAFKA: "#d9730d", FLUSHING: "#a371f7"}
MARKERS = {CORELOG: "o", KAFKA: "s", FLUSHING: "^"}
WORKLOADS = ["bulk", "keyed", "tiny", "cold read"]

matplotlib.rcParams.update(
    {
        "text.color": INK,
        "axes.edgecolor": INK,
        "axes.labelcolor": INK,
        "xtick.color": INK,
        "ytick.color": INK,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": 11,
        "legend.frameon": False,
        "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
        # Text stays text, and the same figures give the same file.
        "svg.fonttype": "none",
        "svg.hashsalt": "corelog",
    }
)


def bars(figure: Figure, part: Part, unit: str | None, caption: str) -> None:
    """A panel for each workload, with the medians and their ranges."""
    for index, row in enumerate(it for it in WORKLOADS if it in part.rows):
        axes = figure.add_subplot(2, 2, index + 1)
        for system in COLOURS:
            if values := part.values(row, system, unit):
                median, title = part.median(row, system, unit), TITLES[system]
                errors = [[median - min(values)], [max(values) - median]]
                axes.barh(title, median, xerr=errors, color=COLOURS[system], ecolor=INK)
                axes.annotate(
                    f"  {number(median)}", (max(values), len(axes.patches) - 1), va="center"
                )
        axes.set_title(f"{row}, {caption or part.unit(row)}", loc="left")
        axes.invert_yaxis()
        axes.margins(x=0.3)
        axes.set_xticks([])
        axes.spines["bottom"].set_visible(False)


def lines(axes: Axes, points: dict[str, list[tuple[float, float]]], x: str, y: str) -> None:
    if not any(points.values()):
        axes.set_axis_off()
        return
    for system, pairs in points.items():
        if pairs:
            xs, ys = zip(*sorted(pairs), strict=True)
            axes.loglog(xs, ys, color=COLOURS[system], marker=MARKERS[system], label=TITLES[system])
    for axis, label in ((axes.xaxis, x), (axes.yaxis, y)):
        axis.set_label_text(label)
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
        axis.set_major_formatter(EngFormatter(sep=""))
        axis.set_minor_formatter(NullFormatter())
    axes.grid(color=INK, alpha=0.2)


def legend(figure: Figure) -> None:
    drawn = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(handles=list(drawn.values()), loc="outside upper center", ncols=3)


def latency(figure: Figure, part: Part) -> None:
    for index, load in enumerate(LOADS, 1):
        points = {
            system: [
                (part.median(row, system, OFFERED), part.median(row, system, P99) / 1000)
                for row in part.rows
                if row.startswith(load) and part.values(row, system, OFFERED)
            ]
            for system in COLOURS
        }
        axes = figure.add_subplot(1, len(LOADS), index)
        lines(axes, points, f"{load}, records/s", "p99 end to end, ms")
        axes.yaxis.set_major_formatter("{x:,g}")
    legend(figure)


def partitions(figure: Figure, part: Part) -> None:
    points = {
        system: [
            (float(count), part.median(partitions_row(count), system))
            for count in PARTITION_COUNTS
            if part.values(partitions_row(count), system)
        ]
        for system in COLOURS
    }
    lines(figure.add_subplot(), points, "partitions", "keyed, records/s")
    legend(figure)


# By part and by file, each chart's description and what draws it.
CHARTS: dict[str, dict[str, tuple[str, Callable[[Figure, Part], None]]]] = {
    "one": {
        "throughput": ("Throughput", partial(bars, unit=None, caption="")),
        "cpu": ("CPU time a record", partial(bars, unit=BROKER_CPU, caption="CPU µs a record")),
        "memory": ("Resident memory", partial(bars, unit=RESIDENT, caption=RESIDENT)),
    },
    "latency": {"latency": ("Latency against load", latency)},
    "partitions": {"partitions": ("Throughput against partition count", partitions)},
}


def draw(name: str, part: Part, directory: Path) -> list[str]:
    """Returns the Markdown that shows them, on a page beside `directory`."""
    links = []
    for stem, (description, drawing) in CHARTS.get(name, {}).items():
        figure = Figure((8, 3.2), layout="constrained")
        drawing(figure, part)
        directory.mkdir(exist_ok=True)
        figure.savefig(directory / f"{stem}.svg", transparent=True, metadata={"Date": None})
        links.append(f"![{description}]({directory.name}/{stem}.svg)")
    return links
