"""Ending collectors, with every process that they started.

The supervisor does that while the parent lives, and the watcher once it has been killed. So this
module imports only the standard library.
"""

import contextlib
import math
import os
import signal
import time
from collections.abc import Iterable

from shmreplay.memory import linux

GRACE = 5.0  # Seconds for a collector's `finally` clauses.
# It has a process look at what is due. Programs rarely use it, and without a handler it is ignored.
NUDGE = signal.SIGURG

_LEFTOVER_GRACE = 1.0  # Seconds for the processes that a collector leaves behind.
_NUDGE_EVERY = 0.2
_KILL_PATIENCE = 5.0  # A process inside a stuck driver does not die of SIGKILL.
_TICK = 0.01


class ProcessTree:
    """A collector, the process group that it leads, and the descendants seen so far."""

    def __init__(self, collector: int, started: int | None) -> None:
        self.label = f"{collector} {started or 0}"  # What the watcher is told.
        self._collector = collector
        self._members = {collector: started} if started else {}
        self._deadline = math.inf
        self._next_nudge = math.inf
        self._is_orphaned = False

    def look(self) -> None:
        """Find the members. One outside the group can be found only while its parent lives."""
        members = {pid: at for pid, at in self._members.items() if linux.start_time(pid) == at}
        unseen = [child for pid in members for child in linux.children_of(pid)]
        if self._collector not in members:
            unseen += linux.members_of(self._collector)
        for pid in unseen:
            if pid not in members and (started := linux.start_time(pid)):
                members[pid] = started
                unseen += linux.children_of(pid)
        self._members = members

    def step_to_end(self) -> bool:
        """Send what is due, without waiting, and return whether any process is left.

        The collector gets SIGTERM, and those that it leaves behind get theirs once it has ended.
        Whatever outlasts the grace gets SIGKILL.
        """
        self.look()
        now = time.monotonic()
        if self._collector not in self._members:
            if not self._is_orphaned:
                self._is_orphaned = True
                self._deadline = min(self._deadline, now + _LEFTOVER_GRACE)
                send(self._members, signal.SIGTERM, signal.SIGCONT)
        elif self._deadline == math.inf:
            # The collector alone, whose `finally` clauses may still need its children.
            self._deadline, self._next_nudge = now + GRACE, now + _NUDGE_EVERY
            send([self._collector], signal.SIGTERM)
            send(self._members, signal.SIGCONT)
        elif now >= self._next_nudge:
            self._next_nudge = now + _NUDGE_EVERY
            send([self._collector], NUDGE)
        if now >= self._deadline:
            send(self._members, signal.SIGKILL)
        return bool(self._members) and now < self._deadline + _KILL_PATIENCE


def end(trees: list[ProcessTree]) -> None:
    while trees := [tree for tree in trees if tree.step_to_end()]:
        time.sleep(_TICK)


def end_left_behind(labels: list[str]) -> None:
    """The watcher's call."""
    end([ProcessTree(*map(int, label.split())) for label in labels])


def send(pids: Iterable[int], *signals: int) -> None:
    for pid in pids:
        for number in signals:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
