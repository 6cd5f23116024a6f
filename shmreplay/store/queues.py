"""What a `Reader` gives next: the rows of a walk, or the windows of their streams.

Some rows can be given only after later ones have come: those of a slow env's window, for one. If
the hold waited for them, those would never come. So the reader *keeps* them, in private memory.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from shmreplay.kernels import walk as kernels
from shmreplay.kernels.layout import NOT_HELD
from shmreplay.kernels.tables import PADDING
from shmreplay.store.walk import StreamNumbers, Walk
from shmreplay.support.arrays import NO_INTS, address_of

_ROWS_AT_ONCE = 4096

Keep = Callable[[np.ndarray], bool]  # Copies the rows with these ids, unless one is gone.


class RowQueue:
    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._kept = NO_INTS  # They come first.

    def count(self, enough: int | None) -> int:
        """How many could be given now. It may stop counting at `enough`."""
        return len(self._kept) + self._walk.peek(np.empty(enough or 0, np.int64))

    def peek(self, ids: np.ndarray) -> bool:
        """Fill in the next ids, if there are so many. A kept row's is `PADDING`."""
        if kept := len(self._kept):
            ids[:kept], ids = PADDING, ids[kept:]
        return not len(ids) or self._walk.peek(ids) == len(ids)

    def next_kept(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The flat positions of the kept rows among the next, and their ids."""
        return np.arange(len(ids := self._kept[:count])), ids

    def pop(self, ids: np.ndarray) -> None:
        """Move past what `peek` gave."""
        if kept := len(self._kept):
            self._kept, ids = self._kept[len(ids) :], ids[kept:]
        self._walk.passed(ids)

    def all_kept(self) -> np.ndarray:
        return self._kept

    def oldest(self) -> int:
        """The first row that the walk has passed and that is still needed in the buffer."""
        return NOT_HELD

    def make_room(self, keep: Keep, awaited: int = 0, for_a_write: bool = False) -> None:
        """Ids without a row can leave a full buffer short of the `awaited` rows."""
        if awaited > 1 and self._walk.stops_writers() and (count := self.count(awaited)) < awaited:
            ids, _ = self._walk.peek_links(awaited - count)
            if len(ids) and keep(ids):
                self._walk.passed(ids)
                self._kept = np.append(self._kept, ids)

    def miss_below(self, row_id: int) -> None:
        gone = self._kept < row_id
        self._walk.missed, self._kept = self._walk.missed + int(gone.sum()), self._kept[~gone]
        self._walk.miss_below(row_id)


class WindowQueue:
    """A window is a line of cells: `PADDING`, or `id << 1 | first`, flipped for a kept row."""

    def __init__(self, walk: Walk, burn_in: int, length: int) -> None:
        self._walk, self._burn_in, self._length = walk, burn_in, length
        self._numbers = StreamNumbers()
        self._open = np.empty((0, burn_in + length), np.int64)  # By stream, the one being filled,
        self._steps = NO_INTS  # how far it is,
        self._locks = NO_INTS  # the lock that shows it to go on, or 0,
        self._ends = NO_INTS  # and once that has gone, an id above all of its rows.
        self._full = self._open.copy()
        self._oldest_from: np.ndarray
        self._note_oldest()

    def count(self, enough: int | None) -> int:
        while enough is None or len(self._full) < enough:
            ids, links = self._walk.peek_links(_ROWS_AT_ONCE)
            if len(ids):
                self._sort_in(ids, links)
            if len(ids) < _ROWS_AT_ONCE:
                break
        return len(self._full)

    def peek(self, ids: np.ndarray) -> bool:
        if self.count(len(ids)) < len(ids):
            return False
        np.maximum(self._full[: len(ids)] >> 1, PADDING, out=ids)
        return True

    def next_kept(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        cells = self._full[:count].ravel()
        positions = np.flatnonzero(cells < PADDING)
        return positions, _flipped(cells[positions]) >> 1

    def describe(self, mask: np.ndarray, first: np.ndarray) -> None:
        """Fill in these attributes of the next windows."""
        cells = self._full[: len(mask)]
        np.not_equal(cells, PADDING, out=mask)
        np.logical_and(cells & 1, mask, out=first)  # Flipping keeps the lowest bit.

    def pop(self, ids: np.ndarray) -> None:
        self._full, self._oldest_from = self._full[len(ids) :], self._oldest_from[len(ids) :]

    def all_kept(self) -> np.ndarray:
        cells = np.concatenate([self._open, self._full])
        return _flipped(cells[cells < PADDING]) >> 1

    def oldest(self) -> int:
        return int(self._oldest_from[0])

    def make_room(self, keep: Keep, awaited: int = 0, for_a_write: bool = False) -> None:
        """Keep the rows that lag by half a lap and cannot be given yet, or have been given."""
        if for_a_write:
            self.count(None)
        lagging = self._walk.next - self._walk.capacity // 2
        if awaited > len(self._full):
            parts = [self._open, self._full]
        elif for_a_write:
            parts = [self._open, self._full[:, : self._burn_in]]
        else:
            parts = [self._open]
        if (self._oldest_from[0] if len(parts) > 1 else self._oldest_from[-1]) >= lagging:
            return
        chosen = [(cells, (cells >= 0) & (cells >> 1 < lagging)) for cells in parts]
        ids = np.unique(np.concatenate([cells[where] for cells, where in chosen]) >> 1)
        if len(ids) and keep(ids):
            for cells, where in chosen:
                cells[where] = _flipped(cells[where])
            self._note_oldest()

    def miss_below(self, row_id: int) -> None:
        """A window that loses a step is given up. One that loses burn-in is padded.

        Kept rows outlast the overwriting, unless their streams may have lost later rows unseen.
        """
        broken, kept_below = [], row_id if row_id > self._walk.oldest() else self._walk.floor()
        for cells in (self._open, self._full):
            limits = np.where(cells < PADDING, kept_below, row_id)
            gone = (cells != PADDING) & (np.maximum(cells, _flipped(cells)) >> 1 < limits)
            gone = np.logical_or.accumulate(gone[:, ::-1], axis=1)[:, ::-1]  # And all before it.
            cells[gone] = PADDING
            broken.append(gone[:, self._burn_in :].any(axis=1))
        self._walk.missed += int(self._steps[broken[0]].sum() + self._length * broken[1].sum())
        self._open[broken[0]], self._steps[broken[0]] = PADDING, 0
        self._full = self._full[~broken[1]]
        self._forget(self._numbers.lasts < kept_below)
        self._note_oldest()
        self._walk.miss_below(row_id)

    def _sort_in(self, ids: np.ndarray, links: np.ndarray) -> None:
        streams, width = self._numbers.of(ids, links), self._open.shape[1]
        if new := len(self._numbers.lasts) - len(self._steps):
            self._open = np.concatenate([self._open, np.full((new, width), PADDING)])
            self._steps = np.append(self._steps, np.full(new, 0))
            self._locks = np.append(self._locks, np.full(new, 0))
            self._ends = np.append(self._ends, np.full(new, NOT_HELD))
        most = min(len(ids), len(ids) // self._length + len(self._steps))
        full = np.empty((most, width), np.int64)
        arrays = streams, self._steps, self._open.ravel(), self._burn_in, self._length, full.ravel()
        count = kernels.fill_windows.run(ids, address_of(links), *arrays)
        self._full = np.concatenate([self._full, full[:count]])
        self._walk.passed(ids)
        # These had ended before `ids` were listed, so none of their rows is still to come.
        if (ended := self._ends <= ids[-1] + 1).any():
            self._forget(ended)
        # Only new streams make this grow, so they are the time to look for those that have ended.
        if (starts := links["previous"] == PADDING).any():
            self._locks[streams[starts]] = self._walk.stream_locks(ids[starts])
            going = (self._locks > 0) & (self._ends == NOT_HELD)
            self._ends[going] = self._walk.find_ends(self._locks[going])
        self._note_oldest()

    def _forget(self, streams: np.ndarray) -> None:
        """Free these streams' numbers, and drop their unfinished windows."""
        self._numbers.lasts[streams], self._open[streams], self._steps[streams] = -1, PADDING, 0
        self._locks[streams], self._ends[streams] = 0, NOT_HELD

    def _note_oldest(self) -> None:
        """For each full window, the oldest row in the buffer that it or anything later needs."""
        oldest = np.empty(len(self._full) + 1, np.uint64)  # So that negative cells are the largest.
        self._full.view(np.uint64).min(axis=1, out=oldest[:-1])
        oldest[-1] = self._open.view(np.uint64).min(initial=2 * NOT_HELD)
        self._oldest_from = np.minimum.accumulate(oldest[::-1])[::-1].view(np.int64) >> 1


def _flipped(cells: Any) -> Any:
    return -2 - cells
