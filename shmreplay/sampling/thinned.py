"""Another selector's draws, of which only some are kept."""

from collections.abc import Callable

import numpy as np

from shmreplay.kernels.tables import LOST
from shmreplay.sampling.dice import Dice
from shmreplay.sampling.selector import Masses, Selector

_ROUNDS = 6  # Each draws twice as many. What is rarer than that is left to the exact draw.


class Thinned(Selector):
    """`chances` gives, for each id, how likely it is to be kept; 0 for one that has no row."""

    def __init__(
        self, inner: Selector, chances: Callable[[np.ndarray], np.ndarray], noun: str, advice: str
    ) -> None:
        super().__init__(inner.context)
        self.noun = noun
        self._inner, self._chances, self._advice = inner, chances, advice

    def size(self) -> int:
        return self._inner.size()

    def advice(self) -> str:
        if len(self._inner.candidates()[0]):
            return self._advice
        return f"It has no {self._inner.noun}. {self._inner.advice()}"

    def draw(self, dice: Dice, ids: np.ndarray) -> Masses:
        ids.fill(LOST)
        masses, filled = np.ones(len(ids)), 0
        for attempt in range(_ROUNDS):
            drawn = np.empty((len(ids) + 8) * 2 << attempt, np.int64)
            drawn_masses = self._inner.draw(dice, drawn)
            kept = self._chances(drawn)
            if kept.dtype != bool:
                kept = dice.rng.random(len(drawn)) < kept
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
