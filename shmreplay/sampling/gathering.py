"""Copying chosen rows into one batch, from any number of buffers."""

from concurrent.futures import wait
from typing import NamedTuple

import numpy as np

from shmreplay.kernels.gather import gather
from shmreplay.kernels.tables import LOST
from shmreplay.sampling.blueprint import NO_EXTRAS, Blueprint, Extras
from shmreplay.sampling.destination import ANYWHERE, Destination
from shmreplay.sampling.dice import Dice
from shmreplay.sampling.plan import plan_for
from shmreplay.sampling.request import Request
from shmreplay.sampling.sampler import Sampler
from shmreplay.schema.fields import Frames
from shmreplay.schema.leaves import Schema
from shmreplay.store.context import KernelContext
from shmreplay.support.arrays import NO_INTS
from shmreplay.support.nested import Path

_SHARED_BYTES = 512 << 10  # Less is copied sooner than another thread wakes.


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
    schemas = [part.sampler.store.settings.schema for part in parts]
    later = tuple(leaf.path for leaf in schemas[0].select(future.keys)) if future else None
    if not destination.frames:
        return Extras(later, bool(hindsight), mixed)
    goals = {hindsight.achieved, hindsight.desired} if hindsight else set()
    alike = frozenset.intersection(*map(_stacks, schemas))
    paths = frozenset(path for path, *_ in alike if not goals & {*path[1:2]})
    return Extras(later, bool(hindsight), mixed, paths)


def _stacks(schema: Schema) -> frozenset[tuple[Path, int, int]]:
    return frozenset(
        (path, field.stack, field.axis % len(field.shape))
        for path, field in schema.leaves
        if isinstance(field, Frames)
    )


class Gathering:
    """The slab of one batch, while it is being filled."""

    def __init__(
        self, blueprint: Blueprint, schema: Schema, destination: Destination = ANYWHERE
    ) -> None:
        self.blueprint = blueprint
        self.slab, self.arrays = blueprint.take(destination.allocate)
        self._destination = destination
        if destination.frames:
            stacks = [*self._stacks(schema, later=False), *self._stacks(schema, later=True)]
            destination.frames.expect([(array, field) for _, array, field in stacks])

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
        blueprint, (_, helpers, helper_count, sink) = self.blueprint, self._destination
        count = len(cells) or len(ids)

        def fetch(context: KernelContext, cells: np.ndarray) -> int:
            plan = plan_for(blueprint, context, later)
            return gather.run(plan, self.slab, ids, cells, n_step, gamma)

        if helpers and count > helper_count and count * blueprint.nbytes > _SHARED_BYTES * len(ids):
            own, *others = np.array_split(
                cells if len(cells) else np.arange(count), helper_count + 1
            )
            contexts = sampler.helpers(helper_count)
            jobs = [helpers.submit(fetch, *job) for job in zip(contexts, others, strict=True)]
            try:
                lost = fetch(sampler.context, own)
            finally:
                wait(jobs)  # A context serves one kernel at a time.
            lost += sum(job.result() for job in jobs)
        else:
            lost = fetch(sampler.context, cells)
        if sink:
            lost += self._hand_over_frames(sampler, ids, cells, later)
        return lost

    def _stacks(self, schema: Schema, later: bool) -> list[tuple[Path, np.ndarray, Frames]]:
        indexes = self.blueprint.later if later else self.blueprint.fields
        return [
            (path, self.arrays[index], field)
            for path, index in indexes.items()
            if path in self.blueprint.extras.frame_ids
            and isinstance(field := schema.by_path[path].field, Frames)
        ]

    def _hand_over_frames(
        self, sampler: Sampler, ids: np.ndarray, cells: np.ndarray, later: bool
    ) -> int:
        """Only for whole rows, since the frame ids of any other may be garbage."""
        schema, context, sink = (
            sampler.store.settings.schema,
            sampler.context,
            self._destination.frames,
        )
        assert sink
        whole = cells[ids[cells] >= 0] if len(cells) else np.flatnonzero(ids >= 0)
        lost = 0
        for path, array, field in self._stacks(schema, later):
            stacks = array.reshape(len(ids), field.stack)
            frames = stacks[whole]
            sink.take(context, context.rings.numbers[schema.by_path[path]], field, frames.ravel())
            stacks[whole] = frames
            if len(whole) and frames.min() == LOST:
                gone = whole[(frames == LOST).any(axis=1)]
                ids[gone], lost = LOST, lost + len(gone)
        return lost
