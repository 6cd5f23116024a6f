"""A table sorted by id, which grows near its end and expires at its start, like the ring."""

import numpy as np


class IdTable:
    """Columns of int64, stably sorted by the first. A change costs by its distance from the end."""

    def __init__(self, columns: int = 1) -> None:
        self._room = np.empty((columns, 64), np.int64)
        self._start = self._end = 0

    @property
    def columns(self) -> np.ndarray:
        """A view, valid until the next change."""
        return self._room[:, self._start : self._end]

    def drop_below(self, lowest: int) -> None:
        if self._start < self._end and self._room[0, self._start] < lowest:
            self._start += int(self.columns[0].searchsorted(lowest))

    def insert(self, *columns: np.ndarray) -> None:
        if not len(columns[0]):
            return
        kept = int(self.columns[0].searchsorted(columns[0].min()))
        tail = np.concatenate([self.columns[:, kept:], columns], axis=1)
        size = kept + tail.shape[1]
        if self._start + size > self._room.shape[1]:
            room = np.empty((len(self._room), 2 * size), np.int64)
            room[:, :kept] = self.columns[:, :kept]
            self._room, self._start = room, 0
        self._end = self._start + size
        self.columns[:, kept:] = tail[:, tail[0].argsort(kind="stable")]
