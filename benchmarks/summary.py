"""The README's chart: what a learner gets, beside peers. Each bar is as long as its label says."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from benchmarks.chart import OUR_COLOUR, PEER_COLOUR, TEXT_COLOUR
from benchmarks.libraries.settings import OURS, PEERS
from benchmarks.report import QUICK, number
from benchmarks.results import Results

PEERS_SHOWN = 3
# Row by row: the work, its unit and its title.
PANELS = (
    ("small, 32 rows as tensors", "µs", "32 small rows as tensors"),
    ("small, time added to a gradient step of 32", "µs", "Added to a gradient step of 32"),
    ("Atari, prioritized sample and update 32", "µs", "32 Atari rows by priority"),
    ("small, 256 rows as tensors", "µs", "256 small rows as tensors"),
    ("small, time added to a gradient step of 256", "µs", "Added to a gradient step of 256"),
    ("compressed pong, memory", "bytes per row", "A compressed Pong row"),
)
LEGEND = "Shorter is better. Each library at its best setting, with the CPU as the device."


def draw(results: Results, path: Path) -> bool:
    """Write the chart, if all its work was measured beside peers. Returns whether it did."""
    panels = [(title, _best(results, work, unit), unit.split()[0]) for work, unit, title in PANELS]
    if any(len(bars) < 2 for _, bars, _ in panels):
        return False
    canvas = Canvas(figsize=(10, 3.6), layout="constrained")
    for axes, panel in zip(canvas.subplots(2, 3).flat, panels, strict=True):
        _panel(axes, *panel)
    canvas.supxlabel(QUICK if results.conditions.quick else LEGEND, fontsize=9, color=TEXT_COLOUR)
    canvas.savefig(path, dpi=130, facecolor="white")
    return True


def _best(results: Results, work: str, unit: str) -> list[tuple[str, float]]:
    """shmreplay's figure, then those of the best peers."""
    least: dict[str, float] = {}
    for figure in results.figures:
        if (figure.work, figure.unit) == (work, unit) and figure.library in (OURS, *PEERS):
            value = figure.spread.median
            least[figure.library] = min(value, least.get(figure.library, value))
    return sorted(least.items(), key=lambda bar: (bar[0] != OURS, bar[1]))[: 1 + PEERS_SHOWN]


def _panel(axes: Axes, title: str, bars: list[tuple[str, float]], unit: str) -> None:
    names, values = zip(*bars, strict=True)
    colours = [OUR_COLOUR if name == OURS else PEER_COLOUR for name in names]
    labels = [f"{number(value)} {unit}" for value in values]
    axes.bar_label(axes.barh(names, values, 0.7, color=colours), labels, padding=4, fontsize=9)
    axes.set(xlim=(0, 1.6 * max(values)), ylim=(PEERS_SHOWN + 0.5, -0.5), xticks=[])
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.tick_params(length=0, labelsize=9)
    axes.spines[:].set_visible(False)
