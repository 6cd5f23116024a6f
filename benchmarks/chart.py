"""The chart: a panel per piece of work, with each library's speed at its fastest setting."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import EngFormatter

from benchmarks import machine
from benchmarks.libraries.settings import OURS, PEERS
from benchmarks.report import number
from benchmarks.results import Figure, Results, Spread

COLUMNS = 3
OUR_COLOUR, PEER_COLOUR = "#0b6fb8", "#b4bcc4"
SHORT_NAMES = {"cpprb multi-process": "cpprb MP", "Stable-Baselines3": "SB3"}


def draw(results: Results, path: Path) -> bool:
    """Write the chart, if any work was measured beside a peer. Returns whether it did."""
    works = dict.fromkeys(figure.work for figure in results.figures if figure.library in PEERS)
    if not works:
        return False
    columns = min(COLUMNS, len(works))
    rows = math.ceil(len(works) / columns)
    canvas = Canvas(figsize=(max(7, 3.7 * columns), 0.8 + 1.75 * rows), layout="constrained")
    for index, work in enumerate(works, start=1):
        figures = [figure for figure in results.figures if figure.work == work]
        _panel(canvas.add_subplot(rows, columns, index), work, figures)
    canvas.suptitle("Speed at each library's best setting (longer is faster)", fontweight="bold")
    caption = f"Time per call or rows per second; medians and quartiles. {machine.hardware()}."
    canvas.supxlabel(caption, fontsize=9, color="#555555")
    canvas.savefig(path, dpi=130, facecolor="white")
    return True


def _speed(figure: Figure) -> Spread:
    if figure.is_rate:
        return figure.spread
    return Spread.of([1 / time for time in figure.rounds])


def _panel(axes: Axes, work: str, figures: Sequence[Figure]) -> None:
    best: dict[str, Figure] = {}
    for figure in sorted(figures, key=lambda figure: -_speed(figure).median):
        if figure.library in (OURS, *PEERS):
            best.setdefault(figure.library, figure)
    for position, (library, figure) in enumerate(best.items()):
        median, low, high = _speed(figure)
        axes.barh(position, median, color=OUR_COLOUR if library == OURS else PEER_COLOUR)
        axes.hlines(position, low, high, color="#222222", linewidth=1)
        value = figure.spread.median
        text = EngFormatter(places=1, sep="")(value) if figure.is_rate else number(value)
        axes.text(high, position, f"  {text} {figure.unit}", va="center", fontsize=9)
    axes.set_yticks(range(len(best)), [SHORT_NAMES.get(library, library) for library in best])
    axes.set_ylim(len(PEERS) + 0.5, -0.6)  # The same in every panel, so bars are equally thick.
    axes.set_xlim(0, 1.6 * max(_speed(figure).high for figure in best.values()))
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    subject, _, detail = work.partition(", ")
    title = f"{subject[0].upper()}{subject[1:]}\n{detail}"
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
