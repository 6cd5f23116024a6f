"""Where each row is in its episode or stream, and which row lies any number of steps on."""

import numpy as np

from shmreplay.kernels import positions as kernels
from shmreplay.kernels.tables import fill
from shmreplay.sampling.dice import Dice
from shmreplay.store import scan
from shmreplay.store.context import KernelContext
from shmreplay.support.arrays import NO_INTS, address_of

_FIRST_ARENA_WORDS = 4096


class Positions:
    """A private index, which each use brings up to date from where it left off."""

    def __init__(self, context: KernelContext, crosses: bool) -> None:
        self._store = context.store
        self._context = context
        self._slots = np.zeros(2 * context.store.capacity, np.int64)
        self._free = np.zeros(kernels.SIZES, np.int64)
        self._arena = np.zeros(1, np.int64)  # Its first word is no block, so that 0 means none.
        self._record = np.zeros(1, kernels.INDEX)
        self._address = address_of(self._record)
        self._seen = (context.store.live_range()[0],) * 2
        self._waiting = NO_INTS  # Ids that had no row yet.
        fill(self._record, 0, context=context.address, crosses=crosses, lowest=self._seen[0])
        fill(
            self._record,
            0,
            slots=address_of(self._slots),
            free=address_of(self._free),
            used_words=1,
        )
        self._grow(_FIRST_ARENA_WORDS)

    def measure(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many rows are stored before and after each one; -1 for a row that is not there."""
        self._update()
        before, after = np.empty((2, len(ids)), np.int64)
        kernels.measure.run(self._address, ids, before, after)
        return before, after

    def aim(
        self,
        dice: Dice,
        ids: np.ndarray,
        chosen: np.ndarray,
        way: int,
        found: np.ndarray,
        offsets: np.ndarray,
        discount: float = 0.0,
    ) -> None:
        """Fill in `found` and `offsets` at the positions `chosen`, as `kernels.aim` describes."""
        self._update()
        kernels.aim.run(self._address, dice.state, ids, chosen, way, discount, found, offsets)

    def _update(self) -> None:
        """Adding a row twice does no harm, so it may be interrupted anywhere."""
        lowest, head = self._store.live_range()
        if (lowest, head) == self._seen and not len(self._waiting):
            return
        start = max(self._seen[1], lowest)
        while True:
            end = min(start + scan.PIECE_ROWS, head)
            ids = np.concatenate([self._waiting, np.arange(start, end)])
            while (waiting := kernels.add_rows.run(self._address, lowest, ids)) < 0:
                self._grow(2 * len(self._arena))
            self._waiting, self._seen = ids[:waiting], (lowest, end)
            if (start := end) >= head:
                return

    def _grow(self, words: int) -> None:
        arena = np.empty(words, np.int64)
        arena[: len(self._arena)] = self._arena
        # One statement, so that Ctrl-C cannot leave the record pointing to freed memory.
        self._arena, self._record[["arena", "arena_words"]] = arena, (address_of(arena), words)
