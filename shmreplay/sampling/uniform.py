"""Uniform draws: from all rows, from the newest, or from a list."""

from collections.abc import Callable

import numpy as np

from shmreplay.kernels import draw
from shmreplay.sampling.dice import Dice
from shmreplay.sampling.selector import Selector, fill_untaken
from shmreplay.store import scan
from shmreplay.store.context import KernelContext

# Up to this many newest rows are counted one by one. Beyond it they are taken to be the newest
# ids, which are a few rows fewer while a write is in flight or after a writer was killed.
_COUNTED_ROWS = 1024


class Uniform(Selector):
    def __init__(self, context: KernelContext, latest: int | None) -> None:
        super().__init__(context)
        self._latest = latest

    def size(self) -> int:
        return min(super().size(), self._latest or self.context.store.capacity)

    def draw(self, dice: Dice, ids: np.ndarray) -> None:
        draw.draw_uniform.run(
            self.context.address, dice.state, ids, self._range()[0] if self._latest else 0
        )

    def draw_distinct(self, dice: Dice, ids: np.ndarray, taken: np.ndarray) -> None:
        lowest, head = self._range()
        fill_untaken(ids, lowest + _distinct(dice.rng, head - lowest, len(ids) + len(taken)), taken)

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
        self,
        context: KernelContext,
        noun: str,
        listing: Callable[[], np.ndarray],
        explain: Callable[[], str] = str,
    ) -> None:
        super().__init__(context)
        self.noun = noun
        self._listing = listing
        self._explain = explain

    def advice(self) -> str:
        return self._explain() or super().advice()

    def size(self) -> int:
        return len(self._listing())

    def draw(self, dice: Dice, ids: np.ndarray) -> None:
        draw.draw_listed.run(dice.state, ids, self._listing())

    def draw_distinct(self, dice: Dice, ids: np.ndarray, taken: np.ndarray) -> None:
        listed = self._listing()
        fill_untaken(ids, listed[_distinct(dice.rng, len(listed), len(ids) + len(taken))], taken)

    def candidates(self) -> tuple[np.ndarray, None]:
        return self._listing(), None


def _distinct(rng: np.random.Generator, population: int, count: int) -> np.ndarray:
    return rng.choice(population, min(count, population), replace=False)
