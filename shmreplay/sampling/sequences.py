"""Batches of windows along streams, around anchors that are drawn by step or by episode."""

from typing import Any

import numpy as np

from shmreplay.batch import Batch
from shmreplay.kernels.draw import count_sampled
from shmreplay.kernels.gather import gather
from shmreplay.kernels.links import trace_windows
from shmreplay.kernels.tables import LOST
from shmreplay.sampling.plan import WINDOWS
from shmreplay.sampling.sampler import Keys, Sampler, names_in
from shmreplay.sampling.selector import Selector, draw_whole
from shmreplay.sampling.uniform import Listed
from shmreplay.support import checks
from shmreplay.support.arrays import NO_INTS


def sample(
    sampler: Sampler,
    batch_size: Any,
    length: Any,
    burn_in: Any,
    by: str,
    cross_episodes: bool,
    beta: Any,
    replace: bool,
    latest: Any,
    keys: Keys,
) -> Batch:
    batch_size = checks.integer("batch_size", batch_size, 1)
    burn_in = checks.integer("burn_in", burn_in, 0)
    beta = checks.number("beta", beta, 0, 1)
    checks.choice("by", by, "step", "episode")
    if length is not None:
        length = checks.integer("length", length, 1)
    elif by == "step" or cross_episodes:
        raise ValueError(
            "length=None means whole episodes, so it needs by='episode' and cross_episodes=False; "
            f"got by={by!r} and cross_episodes={cross_episodes}"
        )
    if latest is not None:
        latest = checks.integer("latest", latest, 1)
    windows = _Windows(sampler, batch_size, length, burn_in, cross_episodes, keys)
    sampler.admit()
    sampler.warn_if_mostly_breaks()

    selector: Selector
    if by == "step":
        selector = sampler.selector if latest is None else sampler.newest_rows(latest)
        _, masses = draw_whole(selector, batch_size, replace, windows.fetch_around)
    else:
        index = sampler.episodes
        selector = Listed(
            sampler.context, sampler.rng, "finished episodes", lambda: index.finished(latest)
        )
        _, masses = draw_whole(selector, batch_size, replace, windows.fetch_episodes)
    plan, arrays = windows.plan, windows.arrays
    np.greater_equal(windows.ids, 0, out=arrays[plan.weights_index + 1])
    weights = arrays[plan.weights_index]
    total = selector.finish(masses, weights, windows.slab + plan.weights_offset, beta)
    population = count_sampled.run(sampler.address, batch_size)
    odds = (beta, population, masses, total) if selector is sampler.selector else None
    return plan.batch(arrays, windows.ids, odds)


class _Windows:
    """The batch being filled. Its width can change only while whole episodes are drawn."""

    def __init__(
        self,
        sampler: Sampler,
        count: int,
        length: int | None,
        burn_in: int,
        cross: bool,
        keys: Keys,
    ) -> None:
        self._sampler = sampler
        self._length = length
        self._burn_in = burn_in
        self._cross = int(bool(cross))
        self._keys = names_in(keys)
        self.plan = sampler.plan((count, burn_in + (length or 1)), self._keys, WINDOWS)
        self.ids = NO_INTS
        self._episode_lengths = np.zeros(count, np.int64)

    def fetch_around(self, anchors: np.ndarray, chosen: np.ndarray) -> int:
        """Fill the `chosen` windows. The anchor of one that is not whole becomes `LOST`."""
        sampler, plan = self._sampler, self.plan
        if self.ids.shape != plan.shape:
            self.ids = np.empty(plan.shape, np.int64)
            self.slab, self.arrays = plan.take(sampler.allocate)
        (count, width), ids = plan.shape, self.ids.ravel()
        firsts = self.slab + plan.first_offset
        trace_windows.run(
            sampler.address, anchors, chosen, ids, firsts, self._burn_in, width, self._cross
        )
        cells = NO_INTS
        if len(chosen) < count:
            cells = (width * chosen[:, None] + np.arange(width)).ravel()
        lost = gather.run(sampler.address, plan.address, self.slab, ids, cells, 1, 1.0)
        if lost:
            anchors[(self.ids == LOST).any(axis=1)] = LOST
        return lost

    def fetch_episodes(self, starts: np.ndarray, chosen: np.ndarray) -> int:
        """The same for the episodes with these `starts`."""
        sampler, lengths, anchors = self._sampler, self._episode_lengths, starts.copy()
        if self._length is None:
            found = chosen[starts[chosen] >= 0]
            lengths[found] = sampler.episodes.lengths(starts[found])
            shape = len(starts), self._burn_in + max(int(lengths.max()), 1)
            if shape != self.plan.shape:
                self.plan, chosen = sampler.plan(shape, self._keys, WINDOWS), np.arange(len(starts))
        else:
            moved = starts[chosen]
            sampler.episodes.move_to_anchors(moved, self._length)
            anchors[chosen] = moved
        lost = self.fetch_around(anchors, chosen)
        if lost:
            starts[anchors == LOST] = LOST
        return lost
