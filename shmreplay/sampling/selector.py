"""What ids are drawn from, and drawing again until every id has a whole row behind it.

A draw may hit a row that is gone or half written. It is rejected and made anew, which leaves the
distribution over the other rows as it was.
"""

import abc
import itertools
import time
from collections.abc import Callable

import numpy as np

from shmreplay.errors import EmptyError
from shmreplay.kernels.tables import LOST
from shmreplay.store.context import KernelContext
from shmreplay.support.arrays import NO_INTS

Masses = np.ndarray | None  # None if all are equal.
# Reads the ids at the given positions. Failures become `LOST`, and it returns whether any did.
Fetch = Callable[[np.ndarray, np.ndarray], int]

_ROUNDS_PER_SCAN = 8
# Beside writers, too few rows must be seen this often and this long: a write in flight can empty
# a tiny ring for a moment, and a scan that is lapped finds nothing.
_SHORTAGES, _SHORTAGE_SECONDS = 4, 0.05
_GIVE_UP_ROUNDS, _GIVE_UP_SECONDS = 64, 2.0


class Selector(abc.ABC):
    """Draws fill `ids` in place, with `LOST` where they found nothing."""

    noun = "rows"

    def __init__(self, context: KernelContext, rng: np.random.Generator) -> None:
        self.context = context
        self.rng = rng

    def size(self) -> int:
        """A quick upper bound on the number of candidates."""
        return self.context.store.size()

    @abc.abstractmethod
    def draw(self, ids: np.ndarray) -> Masses:
        """Draw with replacement."""

    @abc.abstractmethod
    def draw_distinct(self, ids: np.ndarray, taken: np.ndarray) -> Masses:
        """Make successive draws that leave out `taken` and each other."""

    @abc.abstractmethod
    def candidates(self) -> tuple[np.ndarray, Masses]:
        """Everything that can be drawn. This is exact, and may cost a scan of the buffer."""

    def finish(
        self, masses: Masses, weights: np.ndarray, address: int, beta: float
    ) -> float | None:
        """Write a batch's `weights`, which lie at `address`. Return the total of all masses."""
        weights.fill(1.0)
        return None


def fill_untaken(ids: np.ndarray, drawn: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """Fill `ids` with the first of `drawn` that are not `taken`; return their positions."""
    kept = np.flatnonzero(~np.isin(drawn, taken)) if len(taken) else np.arange(len(drawn))
    kept = kept[: len(ids)]
    ids[: len(kept)], ids[len(kept) :] = drawn[kept], LOST
    return kept


def draw_whole(
    selector: Selector, count: int, replace: bool, fetch: Fetch
) -> tuple[np.ndarray, Masses]:
    ids = np.empty(count, np.int64)
    masses = selector.draw(ids) if replace else selector.draw_distinct(ids, NO_INTS)
    if fetch(ids, np.arange(count)):
        replace_lost(selector, ids, masses, replace, fetch)
    return ids, masses


def replace_lost(
    selector: Selector,
    ids: np.ndarray,
    masses: Masses,
    replace: bool,
    fetch: Fetch,
) -> None:
    """Draw and fetch anew for each `LOST` id, until none is left."""
    store = selector.context.store
    needed = 1 if replace else len(ids)
    before = store.live_range()
    if (size := selector.size()) < needed and before[0] == store.live_range()[0]:
        raise _too_few(selector, size, needed)
    started, shortages = time.monotonic(), 0
    for attempt in itertools.count(1):
        missing = np.flatnonzero(ids == LOST)
        if not len(missing):
            return
        taken = NO_INTS if replace else ids[ids != LOST]
        drawn = np.full(len(missing), LOST, np.int64)
        if attempt % _ROUNDS_PER_SCAN:
            new_masses = selector.draw(drawn) if replace else selector.draw_distinct(drawn, taken)
        else:
            before = store.live_range()
            available, new_masses = _draw_exactly(selector, drawn, taken, replace)
            waited = time.monotonic() - started
            if available < needed:
                settled = before == store.live_range() and not store.seats.any_busy()
                shortages += 1
                if settled or (shortages >= _SHORTAGES and waited > _SHORTAGE_SECONDS):
                    raise _too_few(selector, available, needed)
            elif attempt > _GIVE_UP_ROUNDS and waited > _GIVE_UP_SECONDS:
                raise EmptyError(
                    "writers overwrite the rows faster than they can be read. Raise the capacity "
                    f"of {store.capacity:,}, or pace the writers with a RateLimit."
                )
        ids[missing] = drawn
        if masses is not None and new_masses is not None:
            masses[missing] = new_masses
        fetch(ids, missing)


def _draw_exactly(
    selector: Selector, ids: np.ndarray, taken: np.ndarray, replace: bool
) -> tuple[int, Masses]:
    """Draw from a full list of the candidates, if they are enough. Return how many there were."""
    candidates, masses = selector.candidates()
    free = np.flatnonzero(~np.isin(candidates, taken))
    if len(free) < (1 if replace else len(ids)):
        return len(free) + len(taken), None
    odds = np.ones(len(free)) if masses is None else masses[free]
    if replace:
        chosen = selector.rng.choice(free, len(ids), p=odds / odds.sum())
    else:  # The order in which exponential clocks ring is that of successive draws.
        chosen = free[np.argsort(selector.rng.exponential(size=len(free)) / odds)[: len(ids)]]
    ids[:] = candidates[chosen]
    return len(free) + len(taken), None if masses is None else masses[chosen]


def _too_few(selector: Selector, available: int, needed: int) -> EmptyError:
    if available:
        return EmptyError(
            f"replace=False needs {needed:,} {selector.noun}, and {available:,} can be drawn. "
            "Wait for more, lower batch_size, or draw with replacement."
        )
    return EmptyError(
        f"the buffer has no {selector.noun} to draw. Add some first, or wait for the writers."
    )
