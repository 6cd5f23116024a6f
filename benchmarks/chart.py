"""The chart: a panel per piece of work, with each library's speed at its fastest setting."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import EngFormatter

from benchmarks.libraries.settings import CPPRB_MP, OURS, PEERS, QUEUE, SB3, SB3_EXTRA
from benchmarks.report import QUICK, number
from benchmarks.results import Figure, Results, fastest, speedup

COLUMNS = 3
TITLE_WIDTH = 40
OUR_COLOUR, PEER_COLOUR, TEXT_COLOUR = "#0b6fb8", "#b9c1c9", "#4a525a"
SHORT_NAMES = {CPPRB_MP: "cpprb MP", SB3: "SB3", SB3_EXTRA: "SB3 extra", QUEUE: "mp.Queue"}
LEGEND = (
    "Each library at its best setting. Bars are medians and lines quartiles; labels give the time "
    "per call or the rate.\nMP is the multi-process class. "
)


def draw(results: Results, path: Path) -> bool:
    """Write the chart, if any work was measured beside a peer. Returns whether it did."""
    speeds = [figure for figure in results.figures if figure.is_rate or figure.unit == "µs"]
    # Beside cpprb's multi-process class alone, a panel would show little but the cost of its lock.
    rivals = set(PEERS) - {CPPRB_MP}
    works = dict.fromkeys(figure.work for figure in speeds if figure.library in rivals)
    if not works:
        return False
    panels = [_ranking(results, work) for work in works]
    rows = [panels[start : start + COLUMNS] for start in range(0, len(panels), COLUMNS)]
    bars = [max(map(len, row)) for row in rows]
    height = 1 + 0.75 * len(rows) + 0.23 * sum(bars)
    canvas = Canvas(figsize=(3.7 * COLUMNS, height), layout="constrained")
    canvas.get_layout_engine().set(h_pad=0.1, w_pad=0.1)
    grid = canvas.add_gridspec(len(rows), COLUMNS, height_ratios=bars)
    for index, ranking in enumerate(panels):
        _panel(canvas.add_subplot(grid[index]), ranking, bars[index // COLUMNS])
    title = QUICK if results.conditions.quick else "Replay buffer speed: longer is faster"
    canvas.suptitle(title, fontsize=14, fontweight="bold")
    canvas.supxlabel(f"{LEGEND}{results.conditions.hardware}.", fontsize=9, color=TEXT_COLOUR)
    canvas.savefig(path, dpi=130, facecolor="white")
    return True


def _ranking(results: Results, work: str) -> list[Figure]:
    """Each library at its best setting, the fastest first."""
    by_library: dict[str, list[Figure]] = {}
    for figure in results.figures:
        if figure.work == work and figure.library in (OURS, *PEERS):
            by_library.setdefault(figure.library, []).append(figure)
    return sorted(map(fastest, by_library.values()), key=lambda figure: -figure.speed.median)


def _panel(axes: Axes, ranking: Sequence[Figure], room: int) -> None:
    for position, figure in enumerate(ranking):
        median, low, high = figure.speed
        colour = OUR_COLOUR if figure.library == OURS else PEER_COLOUR
        axes.barh(position, median, height=0.72, color=colour)
        axes.hlines(position, low, high, color="#222222", linewidth=1)
        value = figure.spread.median
        text = EngFormatter(places=1, sep="")(value) if figure.is_rate else number(value)
        axes.text(high, position, f"  {text} {figure.unit}", va="center", fontsize=9)
    names = [SHORT_NAMES.get(figure.library, figure.library) for figure in ranking]
    axes.set_yticks(range(len(ranking)), names, fontsize=9)
    axes.set_ylim(room - 0.5, -0.5)  # So that bars are equally thick in every panel.
    axes.set_xlim(0, 1.55 * max(figure.speed.high for figure in ranking))
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    _heading(axes, ranking)


def _heading(axes: Axes, ranking: Sequence[Figure]) -> None:
    ours = next(figure for figure in ranking if figure.library == OURS)
    rival = next(figure for figure in ranking if figure.library != OURS)
    times = speedup(ours, rival).median
    factor = f"{times:,.0f}" if times >= 10 else f"{times:.2f}" if times < 2 else f"{times:.1f}"
    verdict = f"{factor} times as fast as {SHORT_NAMES.get(rival.library, rival.library)}"
    lines = [
        (
            textwrap.fill(ours.work[0].upper() + ours.work[1:], TITLE_WIDTH),
            19,
            {"fontweight": "bold"},
        ),
        (verdict, 6, {"color": OUR_COLOUR if times >= 1 else TEXT_COLOUR}),
    ]
    for text, rise, style in lines:  # Flush with the left edge of the libraries' names.
        axes.annotate(
            text, (0, 1), (-54, rise), "axes fraction", "offset points", fontsize=9.5, **style
        )
