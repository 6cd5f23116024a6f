"""Filling a batch with windows along streams, around rows that are drawn by step or by episode."""

import numpy as np

from shmreplay.batch import Batch
from shmreplay.kernels.links import trace_windows
from shmreplay.kernels.positions import GIVEN
from shmreplay.kernels.tables import LOST, PADDING
from shmreplay.sampling.blueprint import Blueprint
from shmreplay.sampling.destination import Destination
from shmreplay.sampling.gathering import Gathering, Part, extras_for
from shmreplay.sampling.positions import Positions
from shmreplay.sampling.request import WINDOWS, Request
from shmreplay.sampling.sampler import Sampler
from shmreplay.sampling.selector import Selector
from shmreplay.sampling.thinned import Thinned
from shmreplay.sampling.uniform import Listed, Uniform
from shmreplay.store import doubts
from shmreplay.support.arrays import NO_INTS


class Windows:
    """`drawn` are the ids of the anchors, which go in column `burn_in`, or of episodes' first rows.

    The width can change only while whole episodes are drawn.
    """

    gathering: Gathering

    def __init__(self, parts: list[Part], request: Request, destination: Destination) -> None:
        self._parts, self._request, self._destination = parts, request, destination
        self._extras = extras_for(parts, request, destination)
        self._ids = NO_INTS
        self._blueprint = self._blueprint_for(request.length or 1)
        self.drawn = np.empty(request.shape, np.int64)
        self._anchors = np.full(request.shape, PADDING) if request.by_episode else self.drawn
        self._lengths = np.zeros(request.shape, np.int64)
        for part in parts:
            doubts.check_episodes(part.sampler.store)

    def selector(self, sampler: Sampler) -> Selector:
        request, context = self._request, sampler.context
        inner = sampler.selector if request.latest is None else Uniform(context, request.latest)
        if request.by_episode:
            index = sampler.episodes
            if len(index.finished(request.latest)):
                index.warn_if_too_long()
            inner = Listed(
                context, "finished episodes", lambda: index.finished(request.latest), index.too_long
            )
        if request.pad:
            return inner
        noun = f"stored runs of {request.burn_in + (request.length or 0):,} steps"
        remedy = "Wait for longer episodes or, if the buffer is full, raise its capacity"
        remedy = remedy if request.latest is None else "Raise latest"
        advice = f"{remedy}. Or lower length or burn_in, or pass pad=True."
        if request.by_episode:
            return Thinned(inner, lambda starts: self._whole_share(sampler, starts), noun, advice)
        return Thinned(inner, lambda anchors: self._is_whole(sampler, anchors), noun, advice)

    def fetch(self, part: Part, places: np.ndarray) -> int:
        if not self._request.by_episode:
            return self._fetch_around(part, places)
        starts = self.drawn[places]
        self._anchors[places] = self._anchors_in(part, starts, places)
        if self._blueprint.shape == self._ids.shape:
            lost = self._fetch_around(part, places)
        else:
            lost = sum(self._fetch_around(each, each.places) for each in self._parts)
        if lost:
            self.drawn[self._anchors == LOST] = LOST
        return lost

    def batch(self, odds: tuple[object, ...] | None) -> Batch:
        return self._blueprint.batch(self.gathering.arrays, self._ids, odds)

    def _blueprint_for(self, length: int) -> Blueprint:
        shape = *self._request.shape, self._request.burn_in + length
        return self._parts[0].sampler.blueprint(shape, self._request.keys, WINDOWS, self._extras)

    def _anchors_in(self, part: Part, starts: np.ndarray, places: np.ndarray) -> np.ndarray:
        request, sampler = self._request, part.sampler
        if request.length is None:
            self._lengths[places[starts >= 0]] = sampler.episodes.lengths(starts[starts >= 0])
            self._blueprint = self._blueprint_for(max(int(self._lengths.max()), 1))
        elif request.pad:
            sampler.episodes.move_to_anchors(part.dice, starts, request.length)
        else:
            low, high, _ = self._whole_range(sampler, starts)
            offsets = part.dice.rng.integers(low, np.maximum(low, high) + 1)
            self._positions(sampler).aim(
                part.dice, starts.copy(), np.arange(len(starts)), GIVEN, starts, offsets
            )
        return starts

    def _fetch_around(self, part: Part, places: np.ndarray) -> int:
        """Fill these windows. The anchor of one that is not whole becomes `LOST`."""
        request, blueprint, sampler = self._request, self._blueprint, part.sampler
        if self._ids.shape != blueprint.shape:
            self._ids = np.empty(blueprint.shape, np.int64)
            self.gathering = Gathering(blueprint, self._destination)
        (count, width), ids = blueprint.shape, self._ids.ravel()
        marks = [self.gathering.slab + blueprint.offset_of(name) for name in ("mask", "first")]
        shape = request.burn_in, width, int(request.cross_episodes)
        trace_windows.run(sampler.context.address, self._anchors, places, ids, *marks, *shape)
        if not request.pad:
            # A window's first steps may have gone since it was drawn, or a link is not yet set.
            self._ids[places[(self._ids[places] == PADDING).any(axis=1)]] = LOST
        cells = (
            (width * places[:, None] + np.arange(width)).ravel() if len(places) < count else NO_INTS
        )
        lost = self.gathering.gather(sampler, ids, cells)
        if lost:
            self._anchors[places[(self._ids[places] == LOST).any(axis=1)]] = LOST
        return lost

    def _positions(self, sampler: Sampler) -> Positions:
        return sampler.in_streams if self._request.cross_episodes else sampler.in_episodes

    def _is_whole(self, sampler: Sampler, anchors: np.ndarray) -> np.ndarray:
        before, after = self._positions(sampler).measure(anchors)
        return (before >= self._request.burn_in) & (after + 1 >= (self._request.length or 0))

    def _whole_range(self, sampler: Sampler, starts: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each episode, its first and last anchor with a whole window, and its last of all."""
        length = self._request.length or 0
        before, after = self._positions(sampler).measure(starts)
        last = np.maximum(sampler.episodes.lengths(starts) - length, 0)
        return (
            np.maximum(self._request.burn_in - before, 0),
            np.minimum(last, after + 1 - length),
            last,
        )

    def _whole_share(self, sampler: Sampler, starts: np.ndarray) -> np.ndarray:
        low, high, last = self._whole_range(sampler, starts)
        return np.maximum(high - low + 1, 0) / (last + 1)
