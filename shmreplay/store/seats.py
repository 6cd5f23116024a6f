"""The table of open handles.

A seat is its owner's while that holds the seat's file lock, so death shows without trusting a pid.
"""

import contextlib
import itertools
import os
import secrets
import time
import weakref
from typing import NamedTuple

import numpy as np

from shmreplay.errors import ReplayError
from shmreplay.kernels.layout import (
    ENTERED,
    LAST_ACTIVE,
    LEFT,
    PID,
    ROWS_IN,
    ROWS_OUT,
    SEATS,
)
from shmreplay.memory.block import Block
from shmreplay.memory.files import LockFile
from shmreplay.memory.names import FIRST_FREE_LOCK

CLOSED = -1  # In place of a pid. Other threads of that handle may still be inside a call.

# The file locks: one for each seat's owner, one for whoever repairs behind it, then the holds'.
OWNER_LOCKS = FIRST_FREE_LOCK
REPAIR_LOCKS = OWNER_LOCKS + SEATS
HOLD_LOCKS = REPAIR_LOCKS + SEATS
_STREAM_LOCKS = 2**60  # Those of streams lie at random above this, so that none is used twice.


class Occupant(NamedTuple):
    """An open handle, and what it has done since it was opened."""

    seat: int
    pid: int
    added: int
    sampled: int
    idle_seconds: float  # Since it wrote, drew or waited, to a quarter of a second.


def claim_of(seat: int) -> int:
    """The stamp with which a seat's owner claims slots."""
    return -1 - seat


class Seats:
    """One process's view of the table."""

    def __init__(self, block: Block, table: np.ndarray, control: memoryview) -> None:
        self.table = table
        self._locks = block.locks
        self._control = control
        self.start_unseated()

    def start_unseated(self) -> None:
        """Also for a forked child, whose parent keeps the seat."""
        self.own: int | None = None
        self.next_probe = 0.0
        self.stuck: dict[int, tuple[tuple[int, int], float]] = {}  # Counts of calls, since when.
        self.probes = itertools.count()
        self._stream_numbers = itertools.count(_STREAM_LOCKS + secrets.randbits(60))
        self._stream_locks: dict[weakref.ref[object], int] = {}
        self._dropped_streams: list[weakref.ref[object]] = []

    def take(self) -> int:
        """Sit down, if possible where nobody died inside a call."""
        for seat in np.argsort(2 * self.busy() + (self.table[:, PID] > 0), kind="stable").tolist():
            if self._locks.try_lock(OWNER_LOCKS + seat):
                words = time.monotonic_ns(), 0, 0, os.getpid()
                self.table[seat, [LAST_ACTIVE, ROWS_IN, ROWS_OUT, PID]] = words
                self.own = seat
                return seat
        raise ReplayError(
            f"this buffer already has {SEATS:,} open handles, which is the limit. Close some; "
            "the threads of a process can share one."
        )

    def leave(self) -> None:
        if self.own is not None:
            self.table[self.own, PID] = CLOSED

    def mark_active(self) -> None:
        if self.own is not None:
            self.table[self.own, LAST_ACTIVE] = time.monotonic_ns()

    def is_held(self, seat: int) -> bool:
        return seat == self.own or self._locks.held_by_another(OWNER_LOCKS + seat)

    def lock_streams(self, streams: object) -> int:
        """The number of a lock that is held while these streams can go on.

        It goes with the handle, or at the next call once they are dropped: in a finalizer, Python
        code could swallow a Ctrl-C.
        """
        with contextlib.suppress(IndexError):  # Unlike a test before each pop, safe among threads.
            while True:
                self._locks.unlock(self._stream_locks.pop(self._dropped_streams.pop()))
        self._locks.try_lock(number := next(self._stream_numbers))
        self._stream_locks[weakref.ref(streams, self._dropped_streams.append)] = number
        return number

    def unlocked(self, numbers: np.ndarray) -> list[int]:
        """Those of these locks that nobody holds, this handle included."""
        with LockFile(self._locks.file) as locks:
            return [number for number in numbers.tolist() if not locks.held_by_another(number)]

    def occupants(self) -> list[Occupant]:
        words, active = self.table[:, [PID, ROWS_IN, ROWS_OUT]], self.table[:, LAST_ACTIVE]
        idle = np.maximum(time.monotonic_ns() - active, 0) / 1e9
        return [
            Occupant._make([seat, *words[seat].tolist(), float(idle[seat])])
            for seat in np.flatnonzero(words[:, 0] > 0).tolist()
            if self.is_held(seat)
        ]

    def busy(self) -> np.ndarray:
        return self.table[:, ENTERED] != self.table[:, LEFT]

    def any_busy(self) -> bool:
        return bool(self.busy().any())
