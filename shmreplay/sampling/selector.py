"""What ids are drawn from. To add a way of drawing, implement `Selector`."""

import abc
import math

import numpy as np

from shmreplay.kernels import draw
from shmreplay.kernels.tables import LOST
from shmreplay.sampling.dice import Dice
from shmreplay.store.context import KernelContext
from shmreplay.support.arrays import NO_FLOATS

Masses = np.ndarray | None  # A row's chance is proportional to its mass. None if all are equal.

_OVERDRAW = 4  # Draws with replacement for each one that is wanted without.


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
    def draw(self, dice: Dice, ids: np.ndarray) -> Masses:
        """Draw with replacement."""

    def draw_distinct(self, dice: Dice, ids: np.ndarray, taken: np.ndarray) -> Masses:
        """Make successive draws that leave out `taken` and each other."""
        drawn = np.empty(_OVERDRAW * (len(ids) + len(taken)), np.int64)
        drawn_masses = self.draw(dice, drawn)
        firsts = np.sort(np.unique(drawn, return_index=True)[1])
        firsts = firsts[drawn[firsts] != LOST]
        kept = firsts[fill_untaken(ids, drawn[firsts], taken)]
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


def fill_untaken(ids: np.ndarray, drawn: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """Fill `ids` with the first of `drawn` that are not `taken`; return their positions."""
    kept = np.flatnonzero(~np.isin(drawn, taken)) if len(taken) else np.arange(len(drawn))
    kept = kept[: len(ids)]
    ids[: len(kept)], ids[len(kept) :] = drawn[kept], LOST
    return kept
