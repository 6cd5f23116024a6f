"""The live view of `top`."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar

from shmreplay.buffer.access import observe
from shmreplay.cli import blocks, tables
from shmreplay.memory import names

_MAX_PIDS = 8


class Reading(NamedTuple):
    """The buffers at one moment. No handle is kept, since it would hold a removed one's memory."""

    time: float
    buffers: dict[str, blocks.Found]


def watch(
    wanted: list[str], directory: names.Directory, interval: float, count: int | None
) -> None:
    for name in wanted:
        observe(name, directory).close()  # Says what is wrong with a name.
    before = read(wanted, directory)
    console = tables.new_console()
    with _display(console, view(before, None, console.is_terminal)) as display:
        for _ in itertools.islice(itertools.count(), count):
            time.sleep(interval)
            now = read(wanted, directory)
            display(view(now, before, console.is_terminal))
            before = now


def read(wanted: list[str], directory: names.Directory) -> Reading:
    found = {block.name: block for block in blocks.survey(directory, wanted) if block.stats}
    return Reading(time.monotonic(), found)


@contextlib.contextmanager
def _display(console: Console, first: RenderableType) -> Iterator[Callable[[RenderableType], None]]:
    """A terminal is redrawn in place; a log gets one table after another."""
    if not console.is_terminal:
        yield console.print
        return
    with Live(first, console=console, auto_refresh=False) as live:
        yield lambda table: live.update(table, refresh=True)


def view(now: Reading, before: Reading | None, bars: bool) -> RenderableType:
    if not now.buffers:
        return "no live buffers"
    counts = map(tables.numbers, ("FILL", "ROWS", "IN/s", "OUT/s", "RATIO"))
    table = tables.new_table("NAME", *[""] * bars, *counts, "PROCESSES")
    for name, block in now.buffers.items():
        stats = block.stats
        assert stats
        bar = ProgressBar(stats["capacity"], stats["size"], 10, complete_style="green")
        table.add_row(
            name,
            *[bar] * bars,
            f"{stats['size'] / stats['capacity']:.0%}",
            f"{stats['size']:,}",
            _rate(name, "added", now, before),
            _rate(name, "sampled", now, before),
            f"{stats['sampled'] / stats['added']:,.2f}" if stats["added"] else "-",
            _processes(stats["pids"]),
        )
    return table


def _rate(name: str, counter: str, now: Reading, before: Reading | None) -> str:
    if before is None or name not in before.buffers:
        return "-"
    new, old = now.buffers[name], before.buffers[name]
    assert new.stats
    assert old.stats
    growth = new.stats[counter] - old.stats[counter]
    if growth < 0 or not os.path.samestat(new.file, old.file):  # The name has a new buffer.
        return "-"
    return f"{growth / (now.time - before.time):,.0f}"


def _processes(pids: list[int]) -> str:
    listed = " ".join(map(str, pids[:_MAX_PIDS])) or "none"
    return listed if len(pids) <= _MAX_PIDS else f"{listed} and {len(pids) - _MAX_PIDS} more"
