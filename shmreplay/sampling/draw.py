"""One buffer's part in a draw, and drawing again until every id has a whole row behind it.

A draw may hit a row that is gone or half written. It is rejected and made anew, which leaves the
distribution over the other rows as it was.
"""

import itertools
import time
from collections.abc import Callable
from typing import Protocol

import numpy as np

from shmreplay.errors import EmptyError
from shmreplay.kernels.tables import LOST
from shmreplay.sampling.gather import Copy
from shmreplay.sampling.options import Options
from shmreplay.sampling.selectors import Masses, Selector
from shmreplay.sampling.slab import Layout, Slab
from shmreplay.sampling.source import Source, Sources
from shmreplay.schema.leaves import Schema
from shmreplay.store import pacing
from shmreplay.store.store import Store
from shmreplay.support.arrays import NO_INTS
from shmreplay.support.rng import Rng

_ROUNDS_PER_SCAN = 8
# Beside writers, too few rows must be seen this often and this long: a write in flight can empty
# a tiny ring for a moment.
_SHORTAGES, _SHORTAGE_SECONDS = 4, 0.05
_GIVE_UP_ROUNDS, _GIVE_UP_SECONDS = 64, 2.0


class Prepared(Protocol):
    """A `Plan`, as far as its fillers use it. They cannot import that, since it imports them."""

    options: Options
    schema: Schema
    layout: Layout
    parts: "list[Part]"
    sources: Sources
    slab_for: Callable[[Layout], Slab]


class Part:
    """What a plan has for each of its buffers."""

    stores: list[Store]  # Those of all parts.

    # These describe the run under way.
    positions: np.ndarray  # Which of the batch's rows or windows are this buffer's.
    rng: Rng
    masses: Masses

    def __init__(
        self, source: Source, selector: Selector, gather: Copy, replace: bool, subject: str
    ) -> None:
        self.source, self.store = source, source.store
        self.selector, self.gather = selector, gather
        self.subject = subject  # What errors call the buffer.
        self.is_whole_buffer = selector is source.selector  # Only then has a batch `Odds`.
        self._replace = replace

    def draw(self, ids: np.ndarray, taken: np.ndarray = NO_INTS) -> Masses:
        if self._replace:
            return self.selector.draw(self.rng, ids)
        self._check_enough()
        return self.selector.draw_distinct(self.rng, ids, taken)

    def replace_lost(self, ids: np.ndarray, fetch: Callable[[np.ndarray], int]) -> None:
        """Draw anew for its `LOST` ids, and fetch at their positions, until none is left."""
        store, started, shortages = self.store, time.monotonic(), 0
        for attempt in itertools.count(1):
            own = ids[self.positions]
            missing = np.flatnonzero(own == LOST)
            if not len(missing):
                return
            if attempt == 1:
                self._check_enough()
            taken = NO_INTS if self._replace else own[own != LOST]
            drawn = np.full(len(missing), LOST, np.int64)
            if attempt % _ROUNDS_PER_SCAN:
                masses = self.draw(drawn, taken)
            else:
                before = store.live_range()
                available, masses = self._draw_exactly(drawn, taken)
                waited = time.monotonic() - started
                was_lapped = 2 * (store.live_range()[0] - before[0]) > store.capacity
                if available < self._needed and not was_lapped:
                    settled = before == store.live_range() and not store.seats.any_busy()
                    shortages += 1
                    if settled or (shortages >= _SHORTAGES and waited > _SHORTAGE_SECONDS):
                        raise self.too_few(available)
                elif attempt > _GIVE_UP_ROUNDS and waited > _GIVE_UP_SECONDS:
                    raise EmptyError(
                        "writers overwrite the rows faster than they can be read. Raise the "
                        f"capacity of {store.capacity:,}, or pace the writers with a RateLimit."
                    )
            ids[self.positions[missing]] = drawn
            if self.masses is not None and masses is not None:
                self.masses[missing] = masses
            fetch(self.positions[missing])

    @property
    def _needed(self) -> int:
        return 1 if self._replace else len(self.positions)

    def _check_enough(self) -> None:
        lowest, size = self.store.live_range()[0], self.selector.size()
        if size < self._needed and (
            self._needed > self.store.capacity or lowest == self.store.live_range()[0]
        ):
            raise self.too_few(size)

    def _draw_exactly(self, ids: np.ndarray, taken: np.ndarray) -> tuple[int, Masses]:
        """Draw from a list of all candidates, if they are enough. Return how many there were."""
        candidates, masses = self.selector.candidates()
        free = np.flatnonzero(~np.isin(candidates, taken))
        if len(free) < (1 if self._replace else len(ids)):
            return len(free) + len(taken), None
        odds, generator = np.ones(len(free)) if masses is None else masses[free], self.rng.generator
        if self._replace:
            chosen = generator.choice(free, len(ids), p=odds / odds.sum())
        else:  # The order in which exponential clocks ring is that of successive draws.
            chosen = free[np.argsort(generator.exponential(size=len(free)) / odds)[: len(ids)]]
        ids[:] = candidates[chosen]
        return len(free) + len(taken), None if masses is None else masses[chosen]

    def too_few(self, available: int) -> EmptyError:
        store, noun = self.store, self.selector.noun
        can_come = self._needed <= store.capacity
        for each in self.stores if can_come else ():  # The loop that has the rows may wait at any.
            pacing.feed_starved_draw(each, self._needed - available if each is store else 1)
        if not available:
            return EmptyError(f"{self.subject} has no {noun} to draw. {self.selector.advice()}")
        remedy = "Wait for more," if can_come else f"Raise the capacity of {store.capacity:,},"
        return EmptyError(
            f"replace=False needs {self._needed:,} {noun}, and {available:,} can be drawn from "
            f"{self.subject}. {remedy} lower batch_size, or draw with replacement."
        )
