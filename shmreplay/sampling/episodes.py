"""What a sampler knows of episodes. Each use goes on from where the last one ended."""

import numpy as np

from shmreplay.kernels import episodes as kernels
from shmreplay.kernels.layout import EPISODES, MAX_ID, REPAIRS
from shmreplay.kernels.tables import ENDED, FIRST, PADDING, fill
from shmreplay.store import scan
from shmreplay.store.context import KernelContext
from shmreplay.support.arrays import NO_INTS, address_of
from shmreplay.support.rng import Rng

_SPARE_WORDS = 4096


class Index:
    """Where each row is in its episode, or with `crosses` in its stream."""

    def __init__(self, context: KernelContext, crosses: bool) -> None:
        self._context = context
        self._slots = np.zeros(2 * context.store.capacity, np.int64)
        self._arenas: list[np.ndarray] = []
        self._record = np.zeros(1, kernels.INDEX)
        self._address = address_of(self._record)
        self._seen = (context.store.live_range()[0],) * 2
        self._waiting = NO_INTS  # Ids that had no row yet.
        fill(self._record, 0, context=context.address, crosses=crosses, lowest=self._seen[0])
        fill(self._record, 0, slots=address_of(self._slots), used_words=kernels.FIRST_BLOCK)

    def measure(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many rows are stored before and after each one; -1 for a row that is not there."""
        self._update()
        before, after = np.empty((2, len(ids)), np.int64)
        kernels.measure.run(self._address, ids, before, after)
        return before, after

    def aim(
        self,
        rng: Rng,
        ids: np.ndarray,
        chosen: np.ndarray,
        way: int,
        found: np.ndarray,
        offsets: np.ndarray,
        discount: float = 0.0,
    ) -> None:
        """Fill in `found` and `offsets` at the positions `chosen`, as `kernels.aim` describes."""
        self._update()
        kernels.aim.run(self._address, rng.state, ids, chosen, way, discount, found, offsets)

    def moved(self, ids: np.ndarray, offsets: np.ndarray | int) -> np.ndarray:
        """The rows so many steps on or back, or as far as any are stored."""
        found, offsets = np.empty(len(ids), np.int64), np.full(len(ids), offsets)
        self.aim(_UNUSED, ids, np.arange(len(ids)), kernels.GIVEN, found, offsets)
        return found

    def oldest(self, ids: np.ndarray) -> np.ndarray:
        return self.moved(ids, -MAX_ID)

    def _update(self) -> None:
        """Adding a row twice does no harm, so it may be interrupted anywhere."""
        lowest, head = self._context.store.live_range()
        if (lowest, head) == self._seen and not len(self._waiting):
            return
        start = max(self._seen[1], lowest)
        while True:
            end = min(start + scan.PIECE_ROWS, head)
            ids = np.concatenate([self._waiting, np.arange(start, end)])
            while (waiting := kernels.add_rows.run(self._address, lowest, ids)) < 0:
                self._compact(head - start)
            self._waiting, self._seen = ids[:waiting], (lowest, end)
            if (start := end) >= head:
                return

    def _compact(self, rows_to_come: int) -> None:
        words = kernels.compact.run(self._address, NO_INTS)
        # Both are kept meanwhile, so that Ctrl-C cannot leave the record pointing to freed memory.
        self._arenas.append(np.empty(words * 3 // 2 + rows_to_come + _SPARE_WORDS, np.int64))
        kernels.compact.run(self._address, self._arenas[-1])
        del self._arenas[:-1]


class Boundaries:
    """The ids of the rows that have one mark: `FIRST`, or `ENDED`."""

    def __init__(self, context: KernelContext, mark: int) -> None:
        self._context, self._mark = context, mark
        self._is_updating = True

    def ids(self, exact: bool = False) -> np.ndarray:
        """Rising. It is a view, valid until the next call. `exact` also updates `_open_ends`."""
        if self._is_updating:  # This is the first call, or the last was interrupted.
            self._cursor, self._ends_seen = scan.Cursor(self._context), -1
            self._room, self._start, self._end = NO_INTS, 0, 0
            self._open_ends = NO_INTS  # For `ENDED`, the newest rows of unfinished episodes.
        self._is_updating = True
        # Writers count an end after they have marked it, and before their call returns. For one
        # that never returns, the repair is counted instead.
        store = self._context.store
        ends = store.control[EPISODES] + store.control[REPAIRS]
        if exact or self._mark == FIRST or ends != self._ends_seen:
            earlier, self._open_ends, self._ends_seen = self._open_ends, NO_INTS, ends
            if len(earlier):
                self._note(earlier, scan.links_of(self._context, earlier))
            for ids, links in self._cursor.new_rows():
                self._note(ids, links)
        lowest, _ = store.live_range()
        if self._start < self._end and self._room[self._start] < lowest:
            self._start += int(self._room[self._start : self._end].searchsorted(lowest))
        self._is_updating = False
        return self._room[self._start : self._end]

    def with_open_ends(self) -> np.ndarray:
        """For `ENDED`: the newest row of every episode, finished or not."""
        return np.concatenate([self.ids(exact=True), self._open_ends])

    def _note(self, ids: np.ndarray, links: np.ndarray) -> None:
        is_marked = links["marks"] & self._mark != 0
        if self._mark == ENDED:  # Only a row without a successor can get that mark later.
            is_open = (links["marks"] != 0) & (links["next"] == PADDING) & ~is_marked
            self._open_ends = np.concatenate([self._open_ends, ids[is_open]])
        if len(marked := ids[is_marked]):
            self._insert(marked)

    def _insert(self, ids: np.ndarray) -> None:
        """It costs by the distance from the end, near which nearly all ids come."""
        listed = self._room[self._start : self._end]
        kept = int(listed.searchsorted(ids.min()))
        tail = np.sort(np.concatenate([listed[kept:], ids]))
        if self._start + kept + len(tail) > len(self._room):
            self._room, self._start = np.empty(2 * (kept + len(tail)), np.int64), 0
            self._room[:kept] = listed[:kept]
        self._end = self._start + kept + len(tail)
        self._room[self._start + kept : self._end] = tail


_UNUSED = Rng()
