"""One buffer as one sampler sees it, and where that sampler's batches go."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shmreplay.batch import Batch
from shmreplay.kernels.tables import ENDED, FIRST
from shmreplay.sampling.episodes import Boundaries, Index
from shmreplay.sampling.gather import Copy, Gather
from shmreplay.sampling.rank import ByRank
from shmreplay.sampling.selectors import ByPriority, Selector, Uniform
from shmreplay.sampling.slab import ById, Layout, Slab
from shmreplay.settings import Proportional, Rank
from shmreplay.store.context import KernelContext
from shmreplay.store.handle import Handle
from shmreplay.support.lazy import lazy
from shmreplay.support.rng import Rng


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
