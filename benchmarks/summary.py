"""The README's chart: memory and time beside peers. Each bar is as long as its label says."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from benchmarks.chart import OUR_COLOUR, PEER_COLOUR, TEXT_COLOUR
from benchmarks.libraries.settings import OURS
from benchmarks.report import number
from benchmarks.results import Results

PEERS_SHOWN = 3
TIMES = {
    "small, prioritized sample and update 256": "Prioritized sample and update,\n256 small rows",
    "compressed pong, sample 32": "Sample of 32 compressed\nPong rows",
}
MEMORY = "compressed pong, memory"


def draw(results: Results, path: Path) -> bool:
    """Write the chart, if all its work was measured beside peers. Returns whether it did."""
    panels = [(title, _best(results, work, "µs"), "µs") for work, title in TIMES.items()]
    panels.append(("Memory for one\nPong row", _best(results, MEMORY, "bytes per row"), "bytes"))
    if any(len(bars) < 2 for _, bars, _ in panels):
        return False
    canvas = Canvas(figsize=(10, 2.2), layout="constrained")
    for axes, panel in zip(canvas.subplots(1, len(panels)), panels, strict=True):
        _panel(axes, *panel)
    canvas.supxlabel(
        "Shorter is better. Each library at its best setting.", fontsize=9, color=TEXT_COLOUR
    )
    canvas.savefig(path, dpi=130, facecolor="white")
    return True


def _best(results: Results, work: str, unit: str) -> list[tuple[str, float]]:
    """shmreplay's figure, then those of the best peers."""
    least: dict[str, float] = {}
    for figure in results.figures:
        if (figure.work, figure.unit) == (work, unit):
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
