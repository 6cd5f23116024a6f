"""Filling a batch with rows or n-step transitions, and with their later rows."""

import numpy as np

from shmreplay.kernels.episodes import ANY_AHEAD, GEOMETRIC, GIVEN
from shmreplay.kernels.tables import LOST, PADDING
from shmreplay.sampling.draw import Part, Prepared
from shmreplay.sampling.hindsight import Relabelling
from shmreplay.sampling.options import Future


class Rows:
    """The filler of one batch. What is drawn are the ids of its rows."""

    __slots__ = ("_gamma", "_options", "_relabelling", "layout", "slab")

    def __init__(self, plan: Prepared, parts: list[Part], gamma: float) -> None:
        self.layout, self._options, self._gamma = plan.layout, plan.options, gamma
        self.slab = plan.slab_for(plan.layout)
        self._relabelling = plan.options.hindsight and Relabelling(plan, parts, self.slab, gamma)

    def fetch(self, part: Part, ids: np.ndarray, positions: np.ndarray) -> int:
        """Read for these positions. Ids that fail become `LOST`; return 0 only if none did."""
        options = self._options
        lost = part.gather(self.slab.address, ids, positions, options.n_step, self._gamma)
        if options.future:
            lost += self._fetch_later(part, ids, positions, options.future)
        if self._relabelling:
            lost += self._relabelling.fetch(part, ids, positions)
        return lost

    def finish(self, ids: np.ndarray) -> np.ndarray:
        """Return the batch's ids."""
        if self._relabelling:
            self._relabelling.apply()
        return ids

    def _fetch_later(
        self, part: Part, ids: np.ndarray, positions: np.ndarray, future: Future
    ) -> int:
        later = np.full(len(ids), PADDING)
        offsets = self.slab.arrays[self.layout.attributes["offset"]].ravel()
        way = ANY_AHEAD if future.discount is None else GEOMETRIC
        if future.steps is not None:
            way, offsets[positions] = GIVEN, future.steps
        index = part.source.episodes
        index.aim(part.rng, ids, positions, way, later, offsets, future.discount or 0.0)
        gather = part.source.gather(self.layout, later=True)
        if lost := gather(self.slab.address, later, positions, 1, 1.0):
            ids[later == LOST] = LOST
        return lost
