"""Where a loader's draws put their batches, and the threads and the cache that take part in it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shmreplay.kernels.layout import align
from shmreplay.kernels.raw import CACHE_LINE
from shmreplay.learn.runners import Crew
from shmreplay.sampling.gather import Copy, Gather
from shmreplay.sampling.slab import Layout, Slab
from shmreplay.sampling.source import Destination
from shmreplay.store.context import KernelContext
from shmreplay.support.arrays import address_of

_SHARED_BYTES = 512 << 10  # For each thread. Less is copied sooner than another one wakes.

# Copies the frames with these ids into the rows of an array. Returns how many ids became `LOST`.
ReadFrames = Callable[[np.ndarray, np.ndarray], int]


class ToDevice(Destination):
    def __init__(
        self, allocate: Callable[[int], np.ndarray] | None, crew: Crew, cache: Any
    ) -> None:
        self._allocate, self._crew, self._cache = allocate, crew, cache
        self._stacks: dict[int, np.ndarray] = {}
        if cache:
            self.by_id = cache.paths

    def slab_for(self, layout: Layout) -> Slab:
        if self._allocate:
            sizes = [align(math.prod(x) * dtype.itemsize, CACHE_LINE) for x, dtype in layout.forms]
            memory, offsets = self._allocate(sum(sizes)), np.cumsum([0, *sizes[:-1]])
            places = zip(layout.forms, offsets, strict=True)
            arrays = [np.ndarray(*form, memory, offset) for form, offset in places]
            slab = Slab(arrays, address_of(memory) + offsets)
        else:
            slab = layout.idle_slab()
        if self._cache:
            both = [*layout.fields.items(), *layout.later.items()]
            slab = Slab([*map(np.ndarray.view, slab.arrays)], slab.addresses)
            self._stacks = {at: slab.arrays[at] for path, at in both if path in self.by_id}
            self._cache.expect([(path, slab.arrays[at]) for path, at in both if path in self.by_id])
            self.convert = lambda array: array
        return slab

    def copy_for(self, layout: Layout, gather: Gather) -> Copy:
        if not (self._crew.count or self._cache):
            return gather.copy
        store, nbytes = gather.context.store, layout.nbytes
        contexts = [KernelContext(store, scattered=True) for _ in range(self._crew.count)]
        gathers = [gather, *(Gather(layout, context, gather.later) for context in contexts)]

        def read(ring: int, ids: np.ndarray, rows: np.ndarray) -> int:
            def some(own: Gather, ids: np.ndarray, rows: np.ndarray) -> int:
                target = rows.ravel().view(np.uint8)
                return own.context.rings.read_frames(ring, ids, target, rows[0].nbytes)

            return self._share(gathers, some, rows.nbytes, ids, rows)

        def copy(slab: int, ids: np.ndarray, positions: np.ndarray, *steps: Any) -> int:
            chosen = positions if len(positions) else np.arange(len(ids))
            lost = self._share(
                gathers,
                lambda own, some: own.copy(slab, ids, some, *steps),
                nbytes * len(chosen) // len(ids),
                chosen,
            )
            for ring, numbers in gather.stacks_of_ids.items():
                stacks = [self._stacks[number] for number in numbers]
                where = gather.context, ring, stacks, ids, positions
                lost += self._cache.take(*where, partial(read, ring))
            return lost

        return copy

    def _share(
        self, gathers: list[Gather], copy: Callable[..., int], nbytes: int, *arrays: np.ndarray
    ) -> int:
        length = len(arrays[0])
        count = min(len(gathers), nbytes // _SHARED_BYTES, length)
        if count < 2:
            return copy(gathers[0], *arrays)
        cuts = [slice(length * k // count, length * (k + 1) // count) for k in range(count)]
        jobs = zip(gathers, cuts, strict=False)
        return self._crew.run([partial(copy, own, *(x[cut] for x in arrays)) for own, cut in jobs])
