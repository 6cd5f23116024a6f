"""The live view of `top`."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar

from shmreplay.cli import blocks, tables
from shmreplay.memory import names
from shmreplay.store.seats import Occupant

_MAX_PIDS = 8


class Survey(NamedTuple):
    """The buffers at one moment. No handle is kept, since it would hold a removed one's memory."""

    time: float
    buffers: dict[str, blocks.Found]


@dataclass
class Work:
    """What one process has done with one buffer since the last survey."""

    pid: int
    idle_seconds: int
    added: int = 0
    sampled: int = 0


def watch(
    wanted: list[str], directory: names.Directory, interval: float, count: int | None
) -> None:
    for name in wanted:
        blocks.observe(name, directory).close()  # Says what is wrong with a name.
    before = read(wanted, directory)
    console = tables.new_console()
    with _display(console, view(before, None, console.is_terminal)) as display:
        for _ in itertools.islice(itertools.count(), count):
            time.sleep(interval)
            now = read(wanted, directory)
            display(view(now, before, console.is_terminal))
            before = now


def read(wanted: list[str], directory: names.Directory) -> Survey:
    found = {block.name: block for block in blocks.survey(directory, wanted) if block.stats}
    return Survey(time.monotonic(), found)


@contextlib.contextmanager
def _display(console: Console, first: RenderableType) -> Iterator[Callable[[RenderableType], None]]:
    """A terminal is redrawn in place; a log gets one table after another."""
    if not console.is_terminal:
        yield console.print
        return
    with Live(first, console=console, auto_refresh=False) as live:
        yield lambda table: live.update(table, refresh=True)


def view(now: Survey, before: Survey | None, bars: bool) -> RenderableType:
    if not now.buffers:
        return "no live buffers"
    counts = map(tables.numbers, ("FILL", "ROWS", "IN/s", "OUT/s", "RATIO"))
    buffers = tables.new_table("NAME", *[""] * bars, *counts, "PROCESSES")
    processes = tables.new_table("NAME", *map(tables.numbers, ("PID", "IN/s", "OUT/s", "IDLE")))
    for name, block in now.buffers.items():
        stats, old = block.stats, _earlier(block, before)
        assert stats
        seconds = now.time - before.time if before and old else None
        earlier = old.stats if old and old.stats else stats
        bar = ProgressBar(stats["capacity"], stats["size"], 10, complete_style="green")
        buffers.add_row(
            name,
            *[bar] * bars,
            f"{stats['size'] / stats['capacity']:.0%}",
            f"{stats['size']:,}",
            *(_rate(stats[key] - earlier[key], seconds) for key in ("added", "sampled")),
            f"{stats['sampled'] / stats['added']:,.2f}" if stats["added"] else "-",
            _processes(sorted(set(stats["pids"]))),
        )
        for work in _work(block.occupants, old.occupants if old else ()):
            rates = _rate(work.added, seconds), _rate(work.sampled, seconds)
            processes.add_row(name, str(work.pid), *rates, f"{work.idle_seconds:,} s")
    return Group(buffers, "", processes) if processes.rows else buffers


def _earlier(block: blocks.Found, before: Survey | None) -> blocks.Found | None:
    """The same buffer in the last survey, unless its name has gone to a new one since."""
    old = before.buffers.get(block.name) if before else None
    return old if old and old.token == block.token else None


def _work(handles: Sequence[Occupant], earlier: Sequence[Occupant]) -> list[Work]:
    """Each process's work through all its handles. The longest idle, which may be stuck, lead."""
    known = {(handle.seat, handle.pid): handle for handle in earlier}
    processes: dict[int, Work] = {}
    for seat, pid, added, sampled, idle_seconds in handles:
        old = known.get((seat, pid))
        if old and added >= old.added and sampled >= old.sampled:  # Else it was opened since.
            added, sampled = added - old.added, sampled - old.sampled
        work = processes.setdefault(pid, Work(pid, int(idle_seconds)))
        work.idle_seconds = min(work.idle_seconds, int(idle_seconds))
        work.added += added
        work.sampled += sampled
    return sorted(processes.values(), key=lambda work: (-work.idle_seconds, work.pid))


def _rate(rows: int, seconds: float | None) -> str:
    """A slow process must not look like one that has stopped."""
    if seconds is None:
        return "-"
    return f"{rows / seconds:.1g}" if 0 < rows < seconds else f"{rows / seconds:,.0f}"


def _processes(pids: list[int]) -> str:
    listed = " ".join(map(str, pids[:_MAX_PIDS])) or "none"
    return listed if len(pids) <= _MAX_PIDS else f"{listed} and {len(pids) - _MAX_PIDS} more"
