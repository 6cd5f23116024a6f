"""The table of open handles, and cleaning up after those that died or stopped inside a call.

A seat is its owner's while that holds the seat's file lock, so death shows without trusting a
pid. Only the lock's holder frees a seat's claims.
"""

import itertools
import os
import threading
import time
import weakref

import numpy as np

from shmreplay.errors import ReplayError
from shmreplay.kernels import upkeep
from shmreplay.kernels.layout import (
    ENTERED,
    LEFT,
    PID,
    REPAIRED,
    REPAIRS,
    SEAT_STREAMS,
    SEATS,
    STREAMS,
)
from shmreplay.memory.block import Block
from shmreplay.memory.names import FIRST_FREE_LOCK

PROBE_INTERVAL = 0.25
CLOSED = -1  # In place of a pid. Other threads of that handle may still be inside a call.

_IDLE_SEATS_PER_PROBE = 16
_SLOTS_PER_REBUILD = 1 << 18  # Short calls, so that a rebuild is not itself taken for a pause.


def claim_of(seat: int) -> int:
    """The stamp with which a seat's owner claims slots."""
    return -1 - seat


class Seats:
    """One process's view of the table."""

    def __init__(
        self, block: Block, table: np.ndarray, control: memoryview, tree_slots: int
    ) -> None:
        self.table = table
        self._locks = block.locks
        self._control = control
        self._tree_slots = tree_slots
        self.start_unseated()

    def start_unseated(self) -> None:
        """Also for a forked child, whose parent keeps the seat."""
        self.own: int | None = None
        self.next_probe = 0.0
        self._probing = threading.Lock()  # Threads share the file locks, so they take turns.
        self._stuck: dict[int, tuple[tuple[int, int], float]] = {}
        self._turn = itertools.count(step=_IDLE_SEATS_PER_PROBE)
        self._streams: dict[int, int] = {}

    def take(self) -> bool:
        """Sit down; return whether the last owner died in a call, so that `mend` is due."""
        for seat in np.argsort(2 * self._busy() + (self.table[:, PID] > 0), kind="stable").tolist():
            if self._locks.try_lock(FIRST_FREE_LOCK + seat):
                self.own = seat
                self.table[seat, [PID, SEAT_STREAMS]] = os.getpid(), 0
                return bool(self._busy()[seat])
        raise ReplayError(
            f"this buffer already has {SEATS:,} open handles, which is the limit. Close some; "
            "the threads of a process can share one."
        )

    def leave(self) -> None:
        if self.own is not None:
            self.table[self.own, [PID, SEAT_STREAMS]] = CLOSED, 0

    def pids(self) -> list[int]:
        """The process of each open handle."""
        pids = self.table[:, PID].copy()
        return [
            int(pids[seat])
            for seat in np.flatnonzero(pids > 0).tolist()
            if seat == self.own or self._locks.held_by_another(FIRST_FREE_LOCK + seat)
        ]

    def any_busy(self) -> bool:
        return bool(self._busy().any())

    def count_streams(self, owner: object, count: int) -> None:
        """Note that `owner` writes `count` streams for as long as it lives."""
        if id(owner) not in self._streams:
            weakref.finalize(owner, self._streams.pop, id(owner), None).atexit = False
        self._streams[id(owner)] = count
        self._publish_streams()

    def probe(self, context: int) -> None:
        """Look at every busy seat, and at a few idle ones in turn."""
        if self.own is None or not self._probing.acquire(blocking=False):
            return
        try:
            self.next_probe = time.monotonic() + PROBE_INTERVAL
            busy = np.flatnonzero(self._busy()).tolist()
            taken = np.flatnonzero(self.table[:, PID])
            idle = np.roll(taken, -next(self._turn))[:_IDLE_SEATS_PER_PROBE].tolist()
            for seat in {*busy, *idle} - {self.own}:
                if not self._vacate_if_dead(context, seat) and seat in busy:
                    self._mend_if_paused(context, seat)
            self._publish_streams()
        finally:
            self._probing.release()

    def mend(self, context: int, seat: int) -> None:
        """Undo what a death inside a call left. The mark goes last, in case we die too."""
        upkeep.free_claims.run(context, claim_of(seat))
        self.rebuild_derived(context)
        self.table[seat, LEFT] = self.table[seat, ENTERED]

    def rebuild_derived(self, context: int) -> None:
        """Rebuild the trees, and have every private index of episodes look again."""
        self._control[REPAIRS] += 1  # Only a change matters, so a lost race does no harm.
        for start in range(0, self._tree_slots, _SLOTS_PER_REBUILD):
            end = min(start + _SLOTS_PER_REBUILD, self._tree_slots)
            upkeep.rebuild_trees.run(context, start, end)

    def _busy(self) -> np.ndarray:
        return self.table[:, ENTERED] != self.table[:, LEFT]

    def _vacate_if_dead(self, context: int, seat: int) -> bool:
        try:
            if not self._locks.try_lock(FIRST_FREE_LOCK + seat):
                return False
            if self._busy()[seat]:
                self.mend(context, seat)
            self.table[seat, [PID, SEAT_STREAMS]] = 0
            return True
        finally:
            self._locks.unlock(FIRST_FREE_LOCK + seat)

    def _mend_if_paused(self, context: int, seat: int) -> None:
        """A paused owner keeps its claims, but the trees must not stay half refreshed for it."""
        entered, left, repaired = self.table[seat, [ENTERED, LEFT, REPAIRED]].tolist()
        calls, since = self._stuck.get(seat, (None, 0.0))
        if calls != (entered, left):
            self._stuck[seat] = (entered, left), time.monotonic()
        elif repaired != entered and time.monotonic() - since > PROBE_INTERVAL / 2:
            self.rebuild_derived(context)
            self.table[seat, REPAIRED] = entered

    def _publish_streams(self) -> None:
        """The total only tunes frame reuse, so a lost race is mended by the next probe."""
        if self.own is not None:
            self.table[self.own, SEAT_STREAMS] = sum(self._streams.copy().values())
            self._control[STREAMS] = int(self.table[:, SEAT_STREAMS].sum())
