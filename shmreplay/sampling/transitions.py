"""Filling a batch with rows or n-step transitions, their later rows and their new goals."""

import math

import numpy as np

from shmreplay.batch import Batch
from shmreplay.kernels.positions import ANY_AHEAD, GEOMETRIC, GIVEN
from shmreplay.kernels.tables import LOST, PADDING
from shmreplay.sampling.destination import Destination
from shmreplay.sampling.gathering import Gathering, Part, extras_for
from shmreplay.sampling.hindsight import Relabelling
from shmreplay.sampling.options import Future
from shmreplay.sampling.plan import plan_for
from shmreplay.sampling.request import RETURNS, Request
from shmreplay.sampling.sampler import Sampler
from shmreplay.sampling.selector import Selector
from shmreplay.sampling.uniform import Uniform
from shmreplay.store import doubts


class Transitions:
    """`drawn` are the ids of the rows."""

    def __init__(self, parts: list[Part], request: Request, destination: Destination) -> None:
        first = parts[0].sampler
        extras = extras_for(parts, request, destination)
        blueprint = first.blueprint(request.shape, request.keys, request.kind, extras)
        for part in parts:
            if request.kind == RETURNS:
                plan_for(blueprint, part.sampler.context)  # Refuses before anything waits.
                doubts.check_returns(part.sampler.store, request.n_step)
            if request.future or request.hindsight:
                doubts.check_episodes(part.sampler.store)
        self._request = request
        self.drawn = np.empty(math.prod(request.shape), np.int64)
        self.gathering = Gathering(blueprint, destination)
        self._relabelling = request.hindsight and Relabelling(parts, request, self.gathering)

    def selector(self, sampler: Sampler) -> Selector:
        latest = self._request.latest
        return sampler.selector if latest is None else Uniform(sampler.context, latest)

    def fetch(self, part: Part, places: np.ndarray) -> int:
        request, ids = self._request, self.drawn
        lost = self.gathering.gather(part.sampler, ids, places, request.n_step, request.gamma)
        if request.future:
            lost += self._fetch_later(part, places, request.future)
        if self._relabelling:
            lost += self._relabelling.fetch(part, ids, places)
        return lost

    def batch(self, odds: tuple[object, ...] | None) -> Batch:
        if self._relabelling:
            self._relabelling.apply()
        gathering = self.gathering
        return gathering.blueprint.batch(
            gathering.arrays, self.drawn.reshape(self._request.shape), odds
        )

    def _fetch_later(self, part: Part, places: np.ndarray, future: Future) -> int:
        later, offsets = (
            np.full(len(self.drawn), PADDING),
            self.gathering.attribute("offset").ravel(),
        )
        way = ANY_AHEAD if future.discount is None else GEOMETRIC
        if future.steps is not None:
            way, offsets[places] = GIVEN, future.steps
        index = part.sampler.in_episodes
        index.aim(part.dice, self.drawn, places, way, later, offsets, future.discount or 0.0)
        lost = self.gathering.gather(part.sampler, later, places, later=True)
        if lost:
            self.drawn[later == LOST] = LOST
        return lost
