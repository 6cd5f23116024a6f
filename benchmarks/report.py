"""A run's results as tables on the terminal, as Markdown and as JSON."""

import itertools
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from benchmarks.libraries.settings import OURS
from benchmarks.reasons import why_missed
from benchmarks.results import Figure, Results, Spread, Target, speedup

if TYPE_CHECKING:
    from rich.console import Console

VERDICTS = {True: "met", False: "MISSED", None: "not measured"}
SPEEDUP = "shmreplay is … times as fast"
QUICK = "A quick run at tiny sizes: its figures mean nothing."


class Table(NamedTuple):
    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def show(results: Results, console: "Console") -> None:
    from rich import box  # Not at the top, since `make gpu` does without it.
    from rich.table import Table as RichTable

    for title, header, rows in _tables(results):
        table = RichTable(*header, title=title, box=box.SIMPLE_HEAD, title_justify="left")
        for row in rows:
            table.add_row(*row, style="bold red" if row[-1] == VERDICTS[False] else None)
        console.print(table)
    for line in _footnotes(results):
        console.print(line)


def write_markdown(results: Results, path: Path) -> None:
    path.write_text(markdown(results), encoding="utf-8")


def markdown(results: Results) -> str:
    blocks = []
    for title, header, rows in _tables(results):
        lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
        blocks += [f"## {title}", "\n".join(lines)]
    return "\n\n".join([*blocks, *_footnotes(results)]) + "\n"


def write_json(results: Results, path: Path) -> None:
    document = asdict(results)
    document["figures"] = [asdict(figure) | figure.spread._asdict() for figure in results.figures]
    document["targets"] = [
        asdict(target) | {"value": target.value and target.value._asdict(), "met": target.met}
        for target in results.targets
    ]
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def _tables(results: Results) -> list[Table]:
    works = itertools.groupby(results.figures, key=lambda figure: figure.work)
    figures = [row for _, group in works for row in _figure_rows(list(group))]
    visits = [
        (name, visit.finished[:16], f"{visit.seconds:.0f}")
        for name, visit in results.sections.items()
    ]
    targets = [_target_row(target) for target in results.targets]
    missed = [
        (work, measure, median, bound, why_missed(target))
        for target, (work, measure, median, _, bound, _) in zip(
            results.targets, targets, strict=True
        )
        if target.met is False
    ]
    not_run = [(what, " ".join(why.split())) for what, why in results.not_run.items()]
    tables = [
        Table("Sections", ("Section", "Finished (UTC)", "Seconds"), visits),
        Table("Figures", ("Work", "Contender", "Median", "Quartiles", SPEEDUP), figures),
        Table("Targets", ("Work", "Measure", "Median", "Quartiles", "Target", "Verdict"), targets),
        Table("Missed targets", ("Work", "Measure", "Median", "Target", "Why"), missed),
        Table("Could not run", ("What", "Why"), not_run),
    ]
    return [table for table in tables if table.rows]


def _figure_rows(figures: Sequence[Figure]) -> list[tuple[str, ...]]:
    """The rows of one piece of work. Its first figure is shmreplay's."""
    ours, rows = figures[0], []
    for figure in figures:
        median, quartiles = _cells(figure.spread)
        times = "" if figure.library == OURS else number(speedup(ours, figure).median)
        work = figure.work if figure is ours else ""
        rows.append((work, figure.contender, f"{median} {figure.unit}", quartiles, times))
    return rows


def _target_row(target: Target) -> tuple[str, ...]:
    measure = target.measure
    if target.against and measure.endswith(library := target.against.partition(" (")[0]):
        measure += target.against.removeprefix(library)
    elif target.against:
        measure += f": {target.against}"
    bound = f"≥ {target.floor:,g}" if target.limit is None else f"≤ {target.limit:,g}"
    return (target.work, measure, *_cells(target.value), bound, VERDICTS[target.met])


def _cells(spread: Spread | None) -> tuple[str, str]:
    if spread is None:
        return "", ""
    quartiles = f"{number(spread.low)} to {number(spread.high)}"
    return number(spread.median), quartiles if spread.low < spread.high else ""


def _footnotes(results: Results) -> list[str]:
    counts = Counter(target.met for target in results.targets)
    conditions = results.conditions
    versions = ", ".join(f"{name} {version}" for name, version in conditions.versions.items())
    return [
        f"{conditions.hardware}. {versions}.",
        *[QUICK] * conditions.quick,
        *results.notes,
        f"Targets: {counts[True]} met, {counts[False]} missed, {counts[None]} not measured.",
    ]
