"""A save's hold on the rows that it has not copied yet, and the writers' wait for it.

The hold is a control word with the oldest such row. A thread of the save shows that it still runs,
and a writer that finds it silent for too long drops the hold.
"""

import contextlib
import os
import threading
import time
import weakref

import numpy as np

from shmreplay.errors import ReplayError
from shmreplay.kernels.ring import HOLD_BEATS, HOLDS, MAX_HOLDS
from shmreplay.kernels.words import fence, store_word
from shmreplay.memory.locks import LockFile
from shmreplay.store import pacing
from shmreplay.store.seats import HOLD_LOCKS
from shmreplay.store.store import Store

LAPSE_SECONDS = 1.5
_BEATS_PER_LAPSE = 15


class Hold:
    """It holds nothing until `begin`. `release` may be called at any time, and more than once."""

    def __init__(self, store: Store) -> None:
        self._control = np.asarray(store.control)
        self._locks = LockFile(store.block.locks.file)
        self._store_word, self._fence = store_word.run, fence.run
        self._number: int | None = None
        self.owner = os.getpid(), threading.get_ident(), store.token

    def begin(self) -> None:
        """Hold every row, until `advance` says which."""
        free = (number for number in range(MAX_HOLDS) if self._locks.try_lock(HOLD_LOCKS + number))
        self._number = next(free, None)
        if self._number is None:
            raise ReplayError(
                f"{MAX_HOLDS} saves with hold=True are running on this buffer, which is the "
                "limit. Wait for one of them, or save without it."
            )
        self._beat()
        with contextlib.suppress(RuntimeError):  # At exit. Then only `advance` beats.
            threading.Thread(target=self._keep_beating, name="shmreplay-hold", daemon=True).start()
        _running.add(self)
        self.advance(0)

    def advance(self, row_id: int) -> None:
        """Let go of the rows below this one."""
        if self._beat():
            assert self._number is not None
            self._store_word(self._control, HOLDS + self._number, row_id + 1)
            self._fence()  # Pairs with the load in first_held().

    def is_in_force(self) -> bool:
        return self._number is not None and bool(self._control[HOLDS + self._number])

    def release(self) -> None:
        self.advance(-1)
        self._number = None
        self._locks.close()

    def _beat(self) -> bool:
        if (number := self._number) is not None:
            self._control[HOLD_BEATS + number] = time.monotonic_ns()
        return number is not None

    def _keep_beating(self) -> None:
        while self._beat():
            time.sleep(LAPSE_SECONDS / _BEATS_PER_LAPSE)


_running: weakref.WeakSet[Hold] = weakref.WeakSet()


def first_held(store: Store) -> int | None:
    """The oldest row that a running save still needs. Holds that have lapsed are dropped."""
    control, held = store.control, []
    for number in range(MAX_HOLDS):
        if word := control[HOLDS + number]:
            if abs(control[HOLD_BEATS + number] - time.monotonic_ns()) > LAPSE_SECONDS * 1e9:
                control[HOLDS + number] = 0
            else:
                held.append(word - 1)
    return min(held, default=None)


def wait_for_progress(store: Store) -> None:
    """Wait until the hold moves or ends. Or only briefly, for it may have done so just now."""
    for hold in list(_running):
        if hold.owner == (os.getpid(), threading.get_ident(), store.token):
            hold.advance(-1)  # A signal handler would wait for the save that it has interrupted.
    before = first_held(store)
    pacing.wait_for_turn(store, lambda: before is None or first_held(store) != before, 0.05)
