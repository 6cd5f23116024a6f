"""What ids are drawn from. To add a way of drawing, implement `Selector`."""

import abc
import math
from collections.abc import Callable

import numpy as np

from shmreplay.kernels import draw
from shmreplay.kernels.layout import FAN_OUT, WORD
from shmreplay.kernels.sumtree import NODE, SMALLEST_MASS
from shmreplay.kernels.tables import LOST
from shmreplay.settings import Proportional
from shmreplay.store import scan
from shmreplay.store.context import KernelContext
from shmreplay.support.arrays import NO_FLOATS
from shmreplay.support.rng import Rng

Masses = np.ndarray | None  # A row's chance is proportional to its mass. None if all are equal.

_OVERDRAW = 4  # Draws with replacement for each one that is wanted without.
# Up to this many newest rows are counted one by one. Beyond it they are taken to be the newest
# ids, which are a few rows fewer while a write is in flight or after a writer was killed.
_COUNTED_ROWS = 1024
_ROUNDS = 6  # Of thinning. Each draws twice as many, and what is rarer is left to the exact draw.


class Selector(abc.ABC):
    """Draws fill `ids` in place, with `LOST` where they found nothing.

    They may give a row that is gone or half written, which the gather finds out. One call uses a
    selector at a time, beside any number of writers, and no method waits.
    """

    noun = "rows"

    def __init__(self, context: KernelContext) -> None:
        self.context = context

    def size(self) -> int:
        """A quick upper bound on the number of candidates."""
        return self.context.store.size()

    def advice(self) -> str:
        """What to do if there is nothing to draw."""
        return "Add some first, or wait for the writers."

    @abc.abstractmethod
    def draw(self, rng: Rng, ids: np.ndarray) -> Masses:
        """Draw with replacement."""

    def draw_distinct(self, rng: Rng, ids: np.ndarray, taken: np.ndarray) -> Masses:
        """Make successive draws that leave out `taken` and each other."""
        drawn = np.empty(_OVERDRAW * (len(ids) + len(taken)), np.int64)
        drawn_masses = self.draw(rng, drawn)
        firsts = np.sort(np.unique(drawn, return_index=True)[1])
        firsts = firsts[drawn[firsts] != LOST]
        kept = firsts[_fill_untaken(ids, drawn[firsts], taken)]
        if drawn_masses is None:
            return None
        masses = np.ones(len(ids))
        masses[: len(kept)] = drawn_masses[kept]
        return masses

    @abc.abstractmethod
    def candidates(self) -> tuple[np.ndarray, Masses]:
        """Everything that can be drawn. This is exact, and may cost a scan of the buffer."""

    def finish(self, masses: Masses, weights: np.ndarray, beta: float) -> tuple[int, float]:
        """Count a batch and write its weights. Return the population and total of its `Odds`."""
        masses = NO_FLOATS if masses is None else masses
        return draw.finish.run(self.context.address, masses, weights, beta, math.inf)

    def count(self, rows: int) -> tuple[int, float]:
        """Count a part of a batch. Return the number of rows, and the sum of their masses."""
        return draw.count_rows.run(self.context.address, rows)


class Uniform(Selector):
    """Draws from all rows, or from the `latest`."""

    def __init__(self, context: KernelContext, latest: int | None) -> None:
        super().__init__(context)
        self._latest = latest

    def size(self) -> int:
        return min(super().size(), self._latest or self.context.store.capacity)

    def draw(self, rng: Rng, ids: np.ndarray) -> None:
        draw.draw_uniform.run(
            self.context.address, rng.state, ids, self._range()[0] if self._latest else 0
        )

    def draw_distinct(self, rng: Rng, ids: np.ndarray, taken: np.ndarray) -> None:
        lowest, head = self._range()
        _fill_untaken(
            ids, lowest + _distinct(rng.generator, head - lowest, len(ids) + len(taken)), taken
        )

    def candidates(self) -> tuple[np.ndarray, None]:
        return scan.newest(self.context, self._latest), None

    def _range(self) -> tuple[int, int]:
        lowest, head = self.context.store.live_range()
        if self._latest is None:
            return lowest, head
        if self._latest > _COUNTED_ROWS:
            return max(lowest, head - self._latest), head
        ids = scan.newest(self.context, self._latest)
        return (int(ids[0]), int(ids[-1]) + 1) if len(ids) else (head, head)


class Listed(Selector):
    """Draws from the ids that `listing` returns, which it keeps up to date."""

    def __init__(
        self, context: KernelContext, noun: str, listing: Callable[[], np.ndarray]
    ) -> None:
        super().__init__(context)
        self.noun = noun
        self._listing = listing

    def size(self) -> int:
        return len(self._listing())

    def draw(self, rng: Rng, ids: np.ndarray) -> None:
        draw.draw_listed.run(rng.state, ids, self._listing())

    def draw_distinct(self, rng: Rng, ids: np.ndarray, taken: np.ndarray) -> None:
        listed = self._listing()
        _fill_untaken(
            ids, listed[_distinct(rng.generator, len(listed), len(ids) + len(taken))], taken
        )

    def candidates(self) -> tuple[np.ndarray, None]:
        return self._listing(), None


class ByPriority(Selector):
    """Draws in proportion to priority, down the shared sum tree."""

    def __init__(self, context: KernelContext, priority: Proportional) -> None:
        super().__init__(context)
        self._priority = priority
        if not priority.eps:
            self.noun = "rows with a priority above 0"

    def draw(self, rng: Rng, ids: np.ndarray) -> np.ndarray:
        masses = np.empty(len(ids))
        draw.draw_proportional.run(self.context.address, rng.state, ids, masses)
        return masses

    def draw_distinct(self, rng: Rng, ids: np.ndarray, taken: np.ndarray) -> np.ndarray:
        levels = self.context.store.layout.levels
        paths = len(ids) + len(taken) + draw.SPARE_DESCENTS
        room = 2 * min(paths * (len(levels) - 1), levels[-1] // FAN_OUT)
        keys, copies = np.zeros(room, np.int64), np.empty(room * NODE // WORD, np.int64)
        masses = np.empty(len(ids))
        draw.draw_distinct.run(self.context.address, rng.state, ids, masses, taken, keys, copies)
        return masses

    def candidates(self) -> tuple[np.ndarray, np.ndarray]:
        ids, priorities = scan.all_priorities(self.context)
        bases = priorities + self._priority.eps
        drawable = (bases > 0) & np.isfinite(bases)
        masses = np.maximum(bases[drawable], SMALLEST_MASS) ** self._priority.alpha
        return ids[drawable], np.maximum(masses, SMALLEST_MASS)


class Thinned(Selector):
    """Keeps some of another's draws. `chances` gives each id's, and 0 for one that has no row."""

    def __init__(
        self,
        inner: Selector,
        chances: Callable[[np.ndarray], np.ndarray],
        noun: str,
        advice: Callable[[], str],
    ) -> None:
        super().__init__(inner.context)
        self.noun = noun
        self._inner, self._chances, self._advice = inner, chances, advice

    def size(self) -> int:
        return self._inner.size()

    def advice(self) -> str:
        if len(self._inner.candidates()[0]):
            return self._advice()
        return f"It has no {self._inner.noun}. {self._inner.advice()}"

    def draw(self, rng: Rng, ids: np.ndarray) -> Masses:
        ids.fill(LOST)
        masses, filled = np.ones(len(ids)), 0
        for attempt in range(_ROUNDS):
            drawn = np.empty((len(ids) + 8) * 2 << attempt, np.int64)
            drawn_masses = self._inner.draw(rng, drawn)
            kept = self._chances(drawn)
            if kept.dtype != bool:
                kept = rng.generator.random(len(drawn)) < kept
            places = np.flatnonzero(kept)[: len(ids) - filled]
            ids[filled : filled + len(places)] = drawn[places]
            if drawn_masses is not None:
                masses[filled : filled + len(places)] = drawn_masses[places]
            if (filled := filled + len(places)) == len(ids):
                break
        return None if drawn_masses is None else masses

    def candidates(self) -> tuple[np.ndarray, Masses]:
        ids, masses = self._inner.candidates()
        chances = self._chances(np.ascontiguousarray(ids))
        odds = chances.astype(float) if masses is None else chances * masses
        return ids[chances > 0], odds[chances > 0]

    def finish(self, masses: Masses, weights: np.ndarray, beta: float) -> tuple[int, float]:
        return self._inner.finish(masses, weights, beta)

    def count(self, rows: int) -> tuple[int, float]:
        return self._inner.count(rows)


def _fill_untaken(ids: np.ndarray, drawn: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """Fill `ids` with the first of `drawn` that are not `taken`; return their positions."""
    kept = np.flatnonzero(~np.isin(drawn, taken)) if len(taken) else np.arange(len(drawn))
    kept = kept[: len(ids)]
    ids[: len(kept)], ids[len(kept) :] = drawn[kept], LOST
    return kept


def _distinct(rng: np.random.Generator, population: int, count: int) -> np.ndarray:
    return rng.choice(population, min(count, population), replace=False)
