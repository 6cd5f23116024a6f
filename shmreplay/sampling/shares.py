"""Which positions of a batch each buffer of a `Mix` fills."""

import bisect
import functools
from typing import NamedTuple

import numpy as np

from shmreplay.kernels.layout import MAX_ID
from shmreplay.support.arrays import evenly


class Arrangement(NamedTuple):
    positions: list[np.ndarray]  # For each buffer.
    sources: np.ndarray  # For each position, its buffer's number,
    tags: np.ndarray  # and what is added to its id.


class Split:
    """Rounds the shares by systematic sampling: each is right on average, and off by under a row.

    Laid end to end, the remainders fill some whole rows. One random fraction picks a point in each
    of those, and a buffer whose remainder has a point gets one row more.
    """

    def __init__(self, shares: tuple[float, ...], size: int) -> None:
        exact = np.round(np.multiply(shares, size), 9)
        self._counts = exact.astype(np.int64)
        self._ends = np.cumsum(exact - self._counts).round(7)
        self._cuts = sorted({0.0, *(self._ends % 1).round(7).tolist(), 1.0})
        self._arrangements: dict[int, Arrangement] = {}
        self.has_remainders = len(self._cuts) > 2

    def arrangement(self, fraction: float) -> Arrangement:
        stretch = bisect.bisect(self._cuts, fraction)  # All fractions in one give the same counts.
        if stretch not in self._arrangements:
            middle = (self._cuts[stretch - 1] + self._cuts[stretch]) / 2
            extra = np.diff(np.ceil(self._ends - middle), prepend=0).astype(np.int64)
            self._arrangements[stretch] = _arranged(tuple((self._counts + extra).tolist()))
        return self._arrangements[stretch]


split = functools.lru_cache(16)(Split)


@functools.lru_cache(16)
def _arranged(counts: tuple[int, ...]) -> Arrangement:
    free, sources = np.arange(sum(counts)), np.empty(sum(counts), np.int64)
    for number in np.argsort(np.negative(counts), kind="stable"):
        taken = evenly(counts[number], len(free))  # Each spreads over what the larger ones left.
        sources[free[taken]], free = number, np.delete(free, taken)
    positions = [np.flatnonzero(sources == number) for number in range(len(counts))]
    return Arrangement(positions, sources, (sources + 1) * MAX_ID)
