"""Which places of a batch each buffer of a `Mix` fills."""

import functools
from typing import NamedTuple

import numpy as np

from shmreplay.kernels.layout import MAX_ID
from shmreplay.support.arrays import evenly


class Arrangement(NamedTuple):
    places: dict[int, np.ndarray]  # By the number of each buffer that has any.
    sources: np.ndarray  # For each place, its buffer's number,
    tags: np.ndarray  # and what is added to its id.


@functools.lru_cache(16)
def arrange(shares: tuple[float, ...], size: int) -> Arrangement:
    exact = np.round(np.multiply(shares, size), 9)
    counts = exact.astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: size - counts.sum()]] += 1
    free, sources = np.arange(size), np.empty(size, np.int64)
    for number in np.argsort(-counts, kind="stable"):  # Each spreads over what the larger left.
        taken = evenly(counts[number], len(free))
        sources[free[taken]], free = number, np.delete(free, taken)
    places = {n: np.flatnonzero(sources == n) for n, count in enumerate(counts) if count}
    return Arrangement(places, sources, (sources + 1) * MAX_ID)
