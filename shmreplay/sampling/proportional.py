"""Draws in proportion to priority, down the shared sum tree."""

import numpy as np

from shmreplay.kernels import draw
from shmreplay.kernels.layout import FAN_OUT, WORD
from shmreplay.kernels.sumtree import NODE, SMALLEST_MASS
from shmreplay.sampling.dice import Dice
from shmreplay.sampling.selector import Selector
from shmreplay.settings import Proportional
from shmreplay.store import scan
from shmreplay.store.context import KernelContext


class ByMass(Selector):
    def __init__(self, context: KernelContext, priority: Proportional) -> None:
        super().__init__(context)
        self._priority = priority
        if not priority.eps:
            self.noun = "rows with a priority above 0"

    def draw(self, dice: Dice, ids: np.ndarray) -> np.ndarray:
        masses = np.empty(len(ids))
        draw.draw_proportional.run(self.context.address, dice.state, ids, masses)
        return masses

    def draw_distinct(self, dice: Dice, ids: np.ndarray, taken: np.ndarray) -> np.ndarray:
        levels = self.context.store.layout.levels
        paths = len(ids) + len(taken) + draw.SPARE_DESCENTS
        room = 2 * min(paths * (len(levels) - 1), levels[-1] // FAN_OUT)
        keys, copies = np.zeros(room, np.int64), np.empty(room * NODE // WORD, np.int64)
        masses = np.empty(len(ids))
        draw.draw_distinct.run(self.context.address, dice.state, ids, masses, taken, keys, copies)
        return masses

    def candidates(self) -> tuple[np.ndarray, np.ndarray]:
        ids, priorities = scan.all_priorities(self.context)
        bases = priorities + self._priority.eps
        drawable = (bases > 0) & np.isfinite(bases)
        masses = np.maximum(bases[drawable], SMALLEST_MASS) ** self._priority.alpha
        return ids[drawable], np.maximum(masses, SMALLEST_MASS)
