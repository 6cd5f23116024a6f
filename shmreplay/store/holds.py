"""Holds on rows that a copy or a reader still needs.

A hold is a control word with the oldest such id, and a file lock that goes when its process dies.
"""

import os
import threading
import weakref
from time import monotonic

import numpy as np

from shmreplay.errors import ReplayError
from shmreplay.kernels.layout import HEAD, HOLD_BITS, HOLD_NUMBERS, HOLDS, NOT_HELD
from shmreplay.kernels.walk import set_hold
from shmreplay.memory.files import LockFile
from shmreplay.store.seats import HOLD_LOCKS
from shmreplay.store.store import Store

HANDOVER_SECONDS = 3.0  # How long a thread waits for another to use a reader that was its own.


class Hold:
    """It holds nothing until `begin`. `release` may be called at any time, and more than once.

    A reader sets `loosen`, a method that lets go of what it can. Its hold may change threads.
    """

    def __init__(self, store: Store) -> None:
        self._control = np.asarray(store.control)
        self._locks = LockFile(store.block.locks.file)
        self._set = set_hold.run
        self._number: int | None = None
        self._blocks_since: float | None = None
        self.oldest = NOT_HELD
        self.token, self.pid, self.thread = store.token, os.getpid(), threading.get_ident()
        self.loosen: weakref.WeakMethod | None = None
        self.is_waiting = False  # Its reader is waiting for rows, and so moves it as it can.

    def begin(self) -> None:
        """Hold every row, until `advance` says which."""
        free = (number for number in HOLD_NUMBERS if self._locks.try_lock(HOLD_LOCKS + number))
        self._number = next(free, None)
        if self._number is None:
            raise ReplayError(
                f"{len(HOLD_NUMBERS)} saves, copies and readers hold rows of this buffer, which is "
                "the limit. Close a reader, wait for a save, or pass hold=False."
            )
        _begun.add(weakref.ref(self, _begun.discard))
        self.advance(0)

    def advance(self, row_id: int) -> None:
        """Let go of the rows below this id."""
        if self._number is not None:
            self.oldest, self._blocks_since = row_id, None
            self._set(self._control, self._number, row_id)

    def release(self) -> None:
        # A forked child has a copy of this object, but not the lock.
        if self.pid == os.getpid() and self._number is not None:
            self.advance(NOT_HELD)
            self._control[HOLDS + self._number] = 0  # A writer that still sees it just tries again.
        self._number = None
        self._locks.close()

    def is_stuck(self) -> bool:
        """For the thread of a reader that stops the writers: whether no other thread will take."""
        oldest, since = self.oldest, self._blocks_since or monotonic()
        if loosen := self.loosen and self.loosen():
            loosen()
        if self.oldest != oldest:
            return False
        is_stuck = threading.active_count() == 1 or monotonic() - since > HANDOVER_SECONDS
        self._blocks_since = None if is_stuck else since
        return is_stuck


_begun: "set[weakref.ref[Hold]]" = set()  # Unlike a WeakSet, it is copied in one step.


def _in_force(store: Store) -> dict[int, int]:
    control, bits = store.control, store.control[HOLD_BITS]
    return {number: control[HOLDS + number] for number in HOLD_NUMBERS if bits >> number & 1}


def first_held(store: Store) -> int | None:
    """The oldest id that a hold needs."""
    return min(_in_force(store).values(), default=None)


def blocking(store: Store) -> int | None:
    """The same, if the next write would overwrite that row."""
    held = first_held(store)
    return held if held is not None and held <= store.control[HEAD] - store.capacity else None


def refuse_own_write(store: Store, held: int) -> None:
    """For a writer that a hold has stopped: raise if it would wait for its own thread."""
    for hold in _own(store, held):
        if not hold.loosen:
            raise ReplayError(
                "this write would overwrite a row that its own thread is still saving or copying, "
                "so it could never go on. In a signal handler, set a flag and write from your loop."
            )
        if hold.is_stuck():
            raise ReplayError(
                "this write would overwrite a row that a reader of this same thread has not "
                "taken, so it would wait for ever. Take rows first, close the reader, raise "
                "the capacity, or pass hold=False to reader(). The call's earlier rows are in."
            )


def own_reader_stops_writers(store: Store) -> bool:
    """For a thread that waits for rows: whether it is thereby waiting for itself."""
    own = _own(store, blocking(store))
    return any(hold.loosen and not hold.is_waiting and hold.is_stuck() for hold in own)


def _own(store: Store, oldest: int | None) -> list[Hold]:
    """This thread's holds that start at this id."""
    here = store.token, os.getpid(), threading.get_ident(), oldest
    begun = filter(None, [reference() for reference in _begun.copy()])
    return [hold for hold in begun if (hold.token, hold.pid, hold.thread, hold.oldest) == here]


def drop_dead(store: Store) -> None:
    """End the holds whose process has died."""
    with LockFile(store.block.locks.file) as locks:
        for number in _in_force(store):
            if locks.try_lock(HOLD_LOCKS + number):
                set_hold.run(np.asarray(store.control), number, NOT_HELD)
