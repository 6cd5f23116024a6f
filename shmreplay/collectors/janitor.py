"""A small process that ends the collectors and their descendants, however the parent ends.

No process can clean up after its own SIGKILL, and a collector may be stopped or stuck in native
code, so the job needs a process of its own. This file is also its script, and so imports only the
standard library.

The parent writes one line per order: a collector's pid, or `stop`.
"""

import contextlib
import glob
import math
import os
import resource
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator

GRACE = 5.0  # Seconds for a collector's `finally` clauses.
_LEFTOVER_GRACE = 1.0  # Seconds for the processes that a collector leaves behind.
# Python does not handle a signal that came just before a sleep, or to another thread, until the
# sleep ends. So this one follows it, which a process ignores unless it has a handler.
WAKE_UP = signal.SIGURG
_WAKE_UP_AFTER = 0.2
_KILL_PATIENCE = 5.0  # A process inside a stuck driver does not die of SIGKILL.
_WATCHING_TICK = 0.1
_STOPPING_TICK = 0.01
# Linux enforces neither. gVisor lets a process set only the second.
_UNUSED_LIMITS = (10, resource.RLIMIT_RSS)  # The first is RLIMIT_LOCKS.
_PID_BITS = 22


class Janitor:
    """The parent's end."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, *map(str, identity())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def watch(self, collector: int) -> None:
        self._order(str(collector))

    def exit_code(self) -> int | None:
        return self._process.poll()

    def stop(self) -> None:
        """End every watched process, and wait for that."""
        self._order("stop")
        self._process.send_signal(signal.SIGCONT)
        with self._process:
            try:
                self._process.wait(GRACE + 2 * _KILL_PATIENCE)
            except subprocess.TimeoutExpired:
                self._process.kill()

    def _order(self, line: str) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError, ValueError):  # It was killed, or has stopped.
            self._process.stdin.write(f"{line}\n".encode())


def _stat(pid: int) -> list[bytes]:
    """The kernel's facts on a process from its state on, or none if it is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []


def start_time(pid: int) -> int | None:
    """What tells a process from a later one with its pid; `None` once it has died."""
    if not (facts := _stat(pid)):
        return None
    state, threads, started = facts[0], int(facts[17]), int(facts[19])
    return None if state in b"ZX" and threads <= 1 else started


def is_paused(pid: int) -> bool:
    return _stat(pid)[:1] in ([b"T"], [b"t"])


def identity() -> tuple[int, int]:
    """This process's pid and start time."""
    return os.getpid(), start_time(os.getpid()) or 0


def mark_family(parent_start: int) -> None:
    """Mark this collector and its future descendants, with a limit that Linux does not use.

    Unlike a parent or a process group, the mark stays with a daemon or an orphan.
    """
    for limit in _UNUSED_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            _, hard = resource.getrlimit(limit)
            return resource.setrlimit(limit, (_mark(parent_start, os.getpid()), hard))


def _mark(parent_start: int, collector: int) -> int:
    return 1 << 62 | parent_start << _PID_BITS | collector  # As a limit, it is as good as none.


def _bearers(mark: int) -> Iterator[int]:
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if any(resource.prlimit(pid, limit)[0] == mark for limit in _UNUSED_LIMITS):
                yield pid


def descendants(pids: Iterable[int]) -> set[int]:
    found: set[int] = set()
    parents = list(pids)
    while parents:
        for listing in glob.glob(f"/proc/{parents.pop()}/task/*/children"):
            with contextlib.suppress(OSError), open(listing) as file:
                children = set(map(int, file.read().split())) - found
                found |= children
                parents += children
    return found


class _Family:
    """A collector, any group that it leads, its descendants so far, and what bears its mark."""

    def __init__(self, collector: int, parent_start: int) -> None:
        self._collector = collector
        self._mark = _mark(parent_start, collector)
        self._members: dict[int, int] = {}
        self._deadline = math.inf
        self._wake_up_at = math.inf
        self._orphaned = False
        self._adopt([collector])

    def _adopt(self, pids: Iterable[int]) -> None:
        for pid in pids:
            if (started := start_time(pid)) is not None:
                self._members.setdefault(pid, started)

    def advance(self, stopping: bool) -> bool:
        """Take the next step towards the family's end, if one is due; return whether it lives."""
        self._members = {pid: at for pid, at in self._members.items() if start_time(pid) == at}
        if self._collector not in self._members:
            self._adopt(_bearers(self._mark))
        self._adopt(descendants(self._members))
        now = time.monotonic()
        if self._collector not in self._members and not self._orphaned:
            self._orphaned = True
            self._deadline = min(self._deadline, now + _LEFTOVER_GRACE)
            send([-self._collector, *self._members], signal.SIGTERM, signal.SIGCONT)
        elif stopping and self._deadline == math.inf:
            # The collector alone, whose `finally` clauses may still need its children.
            self._deadline, self._wake_up_at = now + GRACE, now + _WAKE_UP_AFTER
            send([self._collector], signal.SIGTERM)
            send(self._members, signal.SIGCONT)
        elif now >= self._wake_up_at and not self._orphaned:
            self._wake_up_at = math.inf
            send([self._collector], WAKE_UP)
        if now >= self._deadline or not self._members:
            send([-self._collector, *self._members], signal.SIGKILL)
        return bool(self._members) and now < self._deadline + _KILL_PATIENCE


def send(pids: Iterable[int], *signals: int) -> None:
    """Signal processes; a negative pid names a group."""
    for pid in pids:
        for number in signals:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)


def _serve(parent: int, parent_start: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    os.set_blocking(0, False)
    families: list[_Family] = []
    stopping = False
    unread = b""
    while families or not stopping:
        if stopping:
            time.sleep(_STOPPING_TICK)
        else:
            select.select([0], [], [], _WATCHING_TICK)
        # The pipe cannot tell of the parent's death, since its forked children keep that open.
        stopping |= os.getppid() != parent
        *orders, unread = (unread + (sys.stdin.buffer.read() or b"")).split(b"\n")
        for order in orders:
            if order == b"stop":
                stopping = True
            else:
                families.append(_Family(int(order), parent_start))
        families = [family for family in families if family.advance(stopping)]


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
