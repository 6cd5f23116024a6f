"""The buffers as one sampler sees them, and where that sampler's batches go."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmreplay.batch import Batch
from shmreplay.kernels.tables import ENDED, FIRST
from shmreplay.sampling.episodes import Boundaries, Index
from shmreplay.sampling.gather import Copy, Gather
from shmreplay.sampling.rank import ByRank
from shmreplay.sampling.selectors import ByPriority, Selector, Uniform
from shmreplay.sampling.slab import ById, Contents, Layout, Slab
from shmreplay.schema.leaves import Schema
from shmreplay.settings import Proportional, Rank
from shmreplay.store.context import KernelContext
from shmreplay.store.handle import Handle
from shmreplay.support.lazy import lazy
from shmreplay.support.rng import Rng

_KEPT_LAYOUTS = 32


class Destination:
    """How batches are made. This gives NumPy arrays; a `Loader` brings a subclass."""

    by_id = ById()

    # The arrays to fill next. A draw of whole episodes may start over with wider ones.
    slab_for: Callable[[Layout], Slab] = staticmethod(Layout.idle_slab)
    # Makes the batch from the slab that was filled last, its ids and its `Odds`.
    finish: Callable[[Layout, Slab, np.ndarray, Any], Batch] = staticmethod(Layout.numpy_batch)

    def copy_for(self, layout: Layout, gather: Gather) -> Copy:
        """How to run a gather."""
        return gather.copy


class Source:
    """The kernels' context, and randomness and indexes that are made when first needed."""

    def __init__(self, handle: Handle, number: int, destination: Destination) -> None:
        self.number = number  # In a `Mix`.
        self.store = handle.store()
        self.context = KernelContext(self.store, scattered=True)
        self.next_length_check = 0  # The id from which whole episodes need another look.
        self.seeded = Rng().seeded
        self._seeds, self._destination = handle.seeds, destination

    @lazy
    def rng(self) -> Rng:
        return self._seeds.next_rng()

    @lazy
    def selector(self) -> Selector:
        """The buffer's own way of drawing."""
        priority = self.store.settings.priority
        if isinstance(priority, Proportional):
            return ByPriority(self.context, priority)
        if isinstance(priority, Rank):
            return ByRank(self.context, priority)
        return Uniform(self.context, None)

    @lazy
    def episodes(self) -> Index:
        return Index(self.context, crosses=False)

    @lazy
    def streams(self) -> Index:
        return Index(self.context, crosses=True)

    @lazy
    def starts(self) -> Boundaries:
        return Boundaries(self.context, FIRST)

    @lazy
    def ends(self) -> Boundaries:
        return Boundaries(self.context, ENDED)

    def gather(self, layout: Layout, later: bool = False, held: bool = False) -> Copy:
        """Valid for as long as the layout lives."""
        key = self.number, later, held
        if key not in layout.gathers:
            gather = Gather(layout, self.context, later, held)
            layout.gathers[key] = self._destination.copy_for(layout, gather), gather
        return layout.gathers[key][0]


class Sources:
    """The base of `Sampler`, which its plans share: a source for each buffer, and the layouts."""

    def __init__(self, handles: Sequence[Handle], destination: Destination | None) -> None:
        self.destination = destination or Destination()
        self._handles = handles
        self._sources: dict[int, Source] = {}
        self._layouts: dict[Any, Layout] = {}
        self._pool: weakref.WeakSet[Layout] = weakref.WeakSet()

    def source(self, number: int) -> Source:
        if number not in self._sources:
            self._sources[number] = Source(self._handles[number], number, self.destination)
        return self._sources[number]

    def layout(self, schema: Schema, contents: Contents) -> Layout:
        layout = self._layouts.pop((schema, contents), None) or Layout(schema, contents, self._pool)
        self._layouts[schema, contents] = layout
        if len(self._layouts) > _KEPT_LAYOUTS:
            del self._layouts[next(iter(self._layouts))]
        return layout
