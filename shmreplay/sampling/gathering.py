"""Copying chosen rows into one batch, from any number of buffers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from shmreplay.kernels.gather import gather
from shmreplay.sampling.blueprint import NO_EXTRAS, Blueprint, Extras
from shmreplay.sampling.destination import ANYWHERE, Destination
from shmreplay.sampling.dice import Dice
from shmreplay.sampling.plan import plan_for, stacks_of_ids
from shmreplay.sampling.request import Request
from shmreplay.sampling.sampler import Sampler
from shmreplay.store.context import KernelContext
from shmreplay.support.arrays import NO_INTS

_SHARED_BYTES = 512 << 10  # For each thread. Less is copied sooner than another one wakes.


class Part(NamedTuple):
    """One buffer's share of a batch."""

    sampler: Sampler
    places: np.ndarray  # Rising positions among the batch's rows or windows.
    dice: Dice
    source: int | None = None  # Its number in a `Mix`.


def extras_for(parts: list[Part], request: Request, destination: Destination) -> Extras:
    future, hindsight, mixed = request.future, request.hindsight, parts[0].source is not None
    if not (future or hindsight or mixed or destination.frames):
        return NO_EXTRAS
    schema = parts[0].sampler.store.settings.schema
    later = tuple(leaf.path for leaf in schema.select(future.keys)) if future else None
    frame_ids = destination.frames.paths if destination.frames else NO_EXTRAS.frame_ids
    return Extras(later, bool(hindsight), mixed, frame_ids)


class Gathering:
    """The slab of one batch, while it is being filled."""

    def __init__(self, blueprint: Blueprint, destination: Destination = ANYWHERE) -> None:
        self.blueprint = blueprint
        self.slab, self.arrays = blueprint.take(destination.allocate)
        self._helpers, self._sink = destination.helpers, destination.frames
        if self._sink:
            self._sink.expect([(path, self.arrays[at]) for path, at in blueprint.stacks_of_ids])

    def attribute(self, name: str) -> np.ndarray:
        return self.arrays[self.blueprint.attributes[name]]

    def gather(
        self,
        sampler: Sampler,
        ids: np.ndarray,
        cells: np.ndarray = NO_INTS,
        n_step: int = 1,
        gamma: float = 1.0,
        later: bool = False,
    ) -> int:
        """Fetch the flat `ids`, or those at the positions `cells`. Return how many are `LOST`."""

        def fetch(context: KernelContext, cells: np.ndarray) -> int:
            plan = plan_for(self.blueprint, context, later)
            return gather.run(plan, self.slab, ids, cells, n_step, gamma)

        if self._helpers:
            chosen = cells if len(cells) else np.arange(len(ids))
            nbytes = self.blueprint.nbytes * len(chosen) // len(ids)
            lost = self._share(sampler, fetch, nbytes, chosen)
        else:
            lost = fetch(sampler.context, cells)
        if self._sink:
            for ring, places in stacks_of_ids(self.blueprint, sampler.context, later).items():
                stacks = [self.arrays[place] for place in places]
                read = partial(self._read_frames, sampler, ring)
                lost += self._sink.take(sampler.context, ring, stacks, ids, cells, read)
        return lost

    def _read_frames(self, sampler: Sampler, ring: int, ids: np.ndarray, rows: np.ndarray) -> int:
        def read(context: KernelContext, ids: np.ndarray, rows: np.ndarray) -> int:
            return context.rings.read_frames(ring, ids, rows.ravel().view(np.uint8), rows[0].nbytes)

        return self._share(sampler, read, rows.nbytes, ids, rows)

    def _share(
        self, sampler: Sampler, copy: Callable[..., int], nbytes: int, *arrays: np.ndarray
    ) -> int:
        """Call `copy(context, *arrays)` for a stretch of the arrays in each thread.

        After a Ctrl-C a helper may still be at it, so `copy` must keep alive what it writes to.
        """
        helpers, length = self._helpers, len(arrays[0])
        count = min(helpers.count + 1, nbytes // _SHARED_BYTES, length) if helpers else 1
        if not helpers or count < 2:
            return copy(sampler.context, *arrays)
        contexts = [sampler.context, *sampler.contexts_for(helpers)]
        cuts = [slice(length * k // count, length * (k + 1) // count) for k in range(count)]
        return helpers.run(
            [
                partial(copy, context, *(array[cut] for array in arrays))
                for context, cut in zip(contexts, cuts, strict=False)
            ]
        )
