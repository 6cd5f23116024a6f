"""A private index of episodes, which each use brings up to date from where it left off."""

import numpy as np

from shmreplay.context import Context
from shmreplay.kernels import links as link_kernels
from shmreplay.kernels.tables import FIRST
from shmreplay.memory.layout import MAX_ID
from shmreplay.sampling import scan
from shmreplay.sampling.id_table import IdTable


class Episodes:
    """An episode goes by the id of its first row, and leaves the index with that row."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._reset()

    def starts(self) -> np.ndarray:
        """The first rows of all episodes, finished or not."""
        self._update(follow=False)
        return self._starts.columns[0]

    def finished(self, latest: int | None) -> np.ndarray:
        """All finished episodes, or the `latest` that finished last."""
        lowest = self._update(follow=True)
        if latest is None:
            return self._by_start.columns[0]
        _, starts = self._by_end.columns
        span = latest
        while len(whole := starts[-span:][starts[-span:] >= lowest]) < latest and span < len(
            starts
        ):
            span *= 2
        return whole[-latest:]

    def lengths(self, starts: np.ndarray) -> np.ndarray:
        """The lengths of episodes that `finished` has just listed."""
        known, lengths = self._by_start.columns
        if not len(known):
            return np.zeros_like(starts)
        return np.where(starts < 0, 0, lengths[known.searchsorted(starts)])

    def _reset(self) -> None:
        self._cursor = scan.Cursor(self._context)
        self._starts = IdTable()
        self._by_start = IdTable(2)  # And the length.
        self._by_end = IdTable(2)  # And the start.
        self._unfinished = IdTable(3)  # Start, the last row reached, rows so far.
        self._updating = False

    def _update(self, follow: bool) -> int:
        if self._updating:  # The last update was interrupted.
            self._reset()
        self._updating = True
        for ids, links in self._cursor.new_rows():
            starts = ids[links["marks"] & FIRST != 0]
            self._starts.insert(starts)
            self._unfinished.insert(starts, starts, np.ones_like(starts))
        if follow:
            self._follow_unfinished()
        lowest, _ = self._context.store.live_range()
        for table in (self._starts, self._by_start, self._by_end, self._unfinished):
            table.drop_below(lowest)
        self._updating = False
        return lowest

    def _follow_unfinished(self) -> None:
        starts, reached, lengths = self._unfinished.columns
        hops = np.full(len(starts), MAX_ID, np.int64)
        ended = advance(self._context, reached, hops)
        lengths += MAX_ID - hops
        present = reached >= 0
        if ended.any() or not present.all():
            done, going = present & ended, present & ~ended
            self._by_start.insert(starts[done], lengths[done])
            self._by_end.insert(reached[done], starts[done])
            self._unfinished = IdTable(3)
            self._unfinished.insert(starts[going], reached[going], lengths[going])


def advance(context: Context, ids: np.ndarray, hops: np.ndarray) -> np.ndarray:
    """Move ids along their episodes, in place; return which of them reached the end."""
    ended = np.zeros(len(ids), np.int64)
    link_kernels.advance.run(context.address, ids, hops, ended)
    return ended != 0
