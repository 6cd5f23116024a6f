"""Drawing from one buffer, again and again until every id has a whole row behind it.

A draw may hit a row that is gone or half written. It is rejected and made anew, which leaves the
distribution over the other rows as it was.
"""

import itertools
import time
from collections.abc import Callable

import numpy as np

from shmreplay.errors import EmptyError
from shmreplay.kernels.tables import LOST
from shmreplay.sampling.dice import Dice
from shmreplay.sampling.selector import Masses, Selector
from shmreplay.store import pacing
from shmreplay.support.arrays import NO_INTS

# Reads the ids at the given positions. Failures become `LOST`, and it returns whether any did.
Fetch = Callable[[np.ndarray], int]

_ROUNDS_PER_SCAN = 8
# Beside writers, too few rows must be seen this often and this long: a write in flight can empty
# a tiny ring for a moment.
_SHORTAGES, _SHORTAGE_SECONDS = 4, 0.05
_GIVE_UP_ROUNDS, _GIVE_UP_SECONDS = 64, 2.0


class Drawing:
    """The draws of one selector, which fill the `places` of a batch's `ids`."""

    def __init__(
        self,
        selector: Selector,
        dice: Dice,
        ids: np.ndarray,
        places: np.ndarray,
        replace: bool,
        subject: str = "the buffer",
    ) -> None:
        self.selector = selector
        self.masses: Masses = None
        self._dice, self._ids, self._places = dice, ids, places
        self._replace = replace
        self._needed = 1 if replace else len(places)
        self._subject = subject

    def start(self) -> None:
        if not self._replace:
            self._check_enough()
        drawn = np.empty(len(self._places), np.int64)
        self.masses = self._draw(drawn, NO_INTS)
        self._ids[self._places] = drawn

    def replace_lost(self, fetch: Fetch) -> None:
        """Draw and fetch anew for each `LOST` id, until none is left."""
        store = self.selector.context.store
        started, shortages = time.monotonic(), 0
        for attempt in itertools.count(1):
            own = self._ids[self._places]
            missing = np.flatnonzero(own == LOST)
            if not len(missing):
                return
            if attempt == 1:
                self._check_enough()
            taken = NO_INTS if self._replace else own[own != LOST]
            drawn = np.full(len(missing), LOST, np.int64)
            if attempt % _ROUNDS_PER_SCAN:
                masses = self._draw(drawn, taken)
            else:
                before = store.live_range()
                available, masses = self._draw_exactly(drawn, taken)
                waited = time.monotonic() - started
                was_lapped = 2 * (store.live_range()[0] - before[0]) > store.capacity
                if available < self._needed and not was_lapped:
                    settled = before == store.live_range() and not store.seats.any_busy()
                    shortages += 1
                    if settled or (shortages >= _SHORTAGES and waited > _SHORTAGE_SECONDS):
                        raise self._too_few(available)
                elif attempt > _GIVE_UP_ROUNDS and waited > _GIVE_UP_SECONDS:
                    raise EmptyError(
                        "writers overwrite the rows faster than they can be read. Raise the "
                        f"capacity of {store.capacity:,}, or pace the writers with a RateLimit."
                    )
            self._ids[self._places[missing]] = drawn
            if self.masses is not None and masses is not None:
                self.masses[missing] = masses
            fetch(self._places[missing])

    def _draw(self, ids: np.ndarray, taken: np.ndarray) -> Masses:
        if self._replace:
            return self.selector.draw(self._dice, ids)
        return self.selector.draw_distinct(self._dice, ids, taken)

    def _check_enough(self) -> None:
        store = self.selector.context.store
        lowest, size = store.live_range()[0], self.selector.size()
        if size < self._needed and (
            self._needed > store.capacity or lowest == store.live_range()[0]
        ):
            raise self._too_few(size)

    def _draw_exactly(self, ids: np.ndarray, taken: np.ndarray) -> tuple[int, Masses]:
        """Draw from a list of all candidates, if they are enough. Return how many there were."""
        candidates, masses = self.selector.candidates()
        free = np.flatnonzero(~np.isin(candidates, taken))
        if len(free) < (1 if self._replace else len(ids)):
            return len(free) + len(taken), None
        odds, rng = np.ones(len(free)) if masses is None else masses[free], self._dice.rng
        if self._replace:
            chosen = rng.choice(free, len(ids), p=odds / odds.sum())
        else:  # The order in which exponential clocks ring is that of successive draws.
            chosen = free[np.argsort(rng.exponential(size=len(free)) / odds)[: len(ids)]]
        ids[:] = candidates[chosen]
        return len(free) + len(taken), None if masses is None else masses[chosen]

    def _too_few(self, available: int) -> EmptyError:
        store, noun = self.selector.context.store, self.selector.noun
        can_come = self._needed <= store.capacity
        if can_come:
            pacing.feed_starved_draw(store, self._needed - available)
        if not available:
            return EmptyError(f"{self._subject} has no {noun} to draw. {self.selector.advice()}")
        remedy = "Wait for more," if can_come else f"Raise the capacity of {store.capacity:,},"
        return EmptyError(
            f"replace=False needs {self._needed:,} {noun}, and {available:,} can be drawn from "
            f"{self._subject}. {remedy} lower batch_size, or draw with replacement."
        )
