"""Draws by rank, from a private order of the rows that is sorted again now and then.

The order is the rows that came since the last sort, newest first, and then the sorted ones. A
sorted row that has gone keeps its rank until the next sort, and a draw of it is rejected.
"""

import math

import numpy as np

from shmreplay.kernels import draw
from shmreplay.kernels.tables import LOST
from shmreplay.sampling.dice import Dice
from shmreplay.sampling.id_table import IdTable
from shmreplay.sampling.selector import Masses, Selector
from shmreplay.settings import Rank
from shmreplay.store import scan
from shmreplay.store.context import KernelContext
from shmreplay.support.arrays import NO_FLOATS, NO_INTS

_LOOK_BACK = 64


class ByRank(Selector):
    def __init__(self, context: KernelContext, priority: Rank) -> None:
        super().__init__(context)
        self._priority = priority
        self._cumulative = NO_FLOATS
        self._cursor = scan.Cursor(context)
        self._unranked = IdTable()
        self._ranked = NO_INTS
        self._lowest_ranked = 0
        self._batches_left = 0
        self._count = 0

    def draw(self, dice: Dice, ids: np.ndarray) -> np.ndarray:
        self._update()
        if not self._count:
            ids.fill(LOST)
            return np.ones(len(ids))
        cumulative = self._cumulative[: self._count]
        places = cumulative.searchsorted(dice.rng.random(len(ids)) * cumulative[-1])
        unranked = self._unranked.columns[0][::-1]
        is_new = places < len(unranked)
        ids[is_new] = unranked[places[is_new]]
        ids[~is_new] = self._ranked[places[~is_new] - len(unranked)]
        return self._masses(places)

    def candidates(self) -> tuple[np.ndarray, np.ndarray]:
        self._drop_gone(self.context.store.live_range()[0])
        self._update()
        ids = np.concatenate([self._unranked.columns[0][::-1], self._ranked])
        return ids, self._masses(np.arange(len(ids)))

    def finish(self, masses: Masses, weights: np.ndarray, beta: float) -> tuple[int, float]:
        assert masses is not None
        count = max(self._count, 1)
        rarest = count**-self._priority.alpha if self._priority.normalize == "buffer" else math.inf
        population, _ = draw.finish.run(self.context.address, masses, weights, beta, rarest)
        masses /= self._cumulative[count - 1]
        self._batches_left -= 1
        return population, 0.0

    def _masses(self, places: np.ndarray) -> np.ndarray:
        return (places + 1.0) ** -self._priority.alpha

    def _update(self) -> None:
        lowest, _ = self.context.store.live_range()
        # Until the end, so that after an interruption the next draw starts over.
        batches_left, self._batches_left = self._batches_left, 0
        if batches_left <= 0:
            self._sort(lowest)
            batches_left = self._priority.refresh_every
        elif 2 * (lowest - self._lowest_ranked) > len(self._ranked):  # Most draws would miss.
            self._drop_gone(lowest)
        self._drop_gone_from_end(lowest)
        for ids, _ in self._cursor.new_rows():
            self._unranked.insert(ids)
        self._unranked.drop_below(lowest)
        self._count = len(self._ranked) + len(self._unranked.columns[0])
        if self._count > len(self._cumulative):
            self._cumulative = np.cumsum(self._masses(np.arange(self._count * 3 // 2)))
        self._batches_left = batches_left

    def _drop_gone(self, lowest: int) -> None:
        self._ranked, self._lowest_ranked = self._ranked[self._ranked >= lowest], lowest

    def _drop_gone_from_end(self, lowest: int) -> None:
        """Weights are scaled by the last rank, so a stored row must have it."""
        span = _LOOK_BACK
        while len(self._ranked) and self._ranked[-1] < lowest:
            tail = self._ranked[-span:]
            kept = np.flatnonzero(tail >= lowest).max(initial=-1) + 1
            self._ranked, span = self._ranked[: len(self._ranked) - len(tail) + kept], 2 * span

    def _sort(self, lowest: int) -> None:
        self._cursor, self._unranked = scan.Cursor(self.context), IdTable()
        ids, priorities = scan.priorities_of(self._cursor.new_rows())
        # One key: the priority's bits, then the position, so that of equals the newer comes first.
        keys = priorities.astype(np.float32).view(np.int32).astype(np.int64) << 32
        if len(ids) < 2**32:
            order = np.sort(keys | np.arange(len(ids))) & 0xFFFFFFFF
        else:
            order = keys.argsort(kind="stable")
        self._ranked, self._lowest_ranked = ids[order[::-1]], lowest
