"""How a batch's arrays lie in one slab of memory, and the reuse of slabs that nobody holds."""

import math
import sys
import weakref
from collections.abc import Callable
from sys import getrefcount
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shmreplay.batch import Batch
from shmreplay.kernels.layout import align
from shmreplay.kernels.raw import CACHE_LINE
from shmreplay.memory import room
from shmreplay.sampling.request import MAX_BATCH, PLAIN, RETURNS, WINDOWS
from shmreplay.schema.fields import Frames
from shmreplay.schema.leaves import Leaf, Schema
from shmreplay.support.arrays import address_of
from shmreplay.support.nested import Path, nest

POOL_BYTES = 256 << 20
_POOLED_SLABS = 8

_view = np.ndarray.view
_probe = SimpleNamespace(memory=np.empty(8, np.uint8))
_ONE_HOLDER = getrefcount(_probe.memory)


def _views_are_counted() -> bool:
    """Reuse rests on this: a view of a view holds the memory itself, and the count shows it."""
    views = [np.ndarray(1, np.int64, _probe.memory)]
    views.append(_view(views[0])[:1])
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    return has_gil and getrefcount(_probe.memory) == _ONE_HOLDER + len(views)


CAN_REUSE = _views_are_counted()


class Extras(NamedTuple):
    """What only some batches have."""

    future: tuple[Path, ...] | None = None  # The fields of a later row, and `offset`.
    relabelled: bool = False
    source: bool = False
    frame_ids: frozenset[Path] = frozenset()  # `Frames` that come as ids, not as pixels.


NO_EXTRAS = Extras()


class Cut(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int


class SlabBudget:
    """How much memory all of a thread's blueprints keep for reuse."""

    nbytes = 0


class Slab:
    """Memory for one batch. Every view of it, and every tensor made from one, holds `memory`."""

    __slots__ = ("address", "arrays", "idle_count", "memory", "named")

    def __init__(self, blueprint: "Blueprint", memory: np.ndarray) -> None:
        padding = -address_of(memory) % CACHE_LINE if len(memory) > blueprint.nbytes else 0
        self.memory = memory
        self.address = address_of(memory) + padding
        self.arrays = [
            np.ndarray(shape, dtype, memory, padding + offset)
            for shape, dtype, offset in blueprint.cuts
        ]
        self.named = list(zip(blueprint.names, self.arrays, strict=False))
        self.idle_count = _ONE_HOLDER + len(self.arrays)


class Blueprint:
    """`take` gives a new batch's arrays: the fields, those of a later row, then the attributes.

    `fields`, `later` and `attributes` give each one's place among them.
    """

    def __init__(
        self,
        schema: Schema,
        leaves: list[Leaf],
        shape: tuple[int, ...],
        kind: int,
        extras: Extras,
        budget: SlabBudget,
    ) -> None:
        if math.prod(shape) > MAX_BATCH:
            raise ValueError(f"a batch of shape {shape} is past the limit of {MAX_BATCH:,} rows")
        self.shape, self.kind, self.extras = shape, kind, extras
        self.nbytes = 0
        self.cuts: list[Cut] = []
        self.plans: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # By context.
        self._slabs: list[Slab] = []
        self._budget = budget
        self._used = False
        summed = schema.reward if kind == RETURNS else None
        self.fields = {leaf.path: self._cut_field(leaf, leaf is summed) for leaf in leaves}
        self.later = {path: self._cut_field(schema.by_path[path]) for path in extras.future or ()}
        both = [*self.fields.items(), *self.later.items()]
        self.stacks_of_ids = [(path, index) for path, index in both if path in extras.frame_ids]
        self.names = [path[0] for path in self.fields]
        self._is_flat = all(len(path) == 1 for path in self.fields)
        self._is_simple = self._is_flat and kind == PLAIN and extras is NO_EXTRAS
        draws = shape[:1] if kind == WINDOWS else shape
        wanted: dict[str, tuple[tuple[int, ...], DTypeLike]] = {"weights": (draws, np.float32)}
        if kind == RETURNS:
            reward_shape = summed.field.shape if summed else ()
            wanted |= {"discount": (shape + reward_shape, np.float32), "steps": (shape, np.int64)}
        elif kind == WINDOWS:
            wanted |= {"mask": (shape, np.bool_), "first": (shape, np.bool_)}
        if extras.future is not None:
            wanted["offset"] = shape, np.int64
        if extras.relabelled:
            wanted["relabelled"] = shape, np.bool_
        if extras.source:
            wanted["source"] = draws, np.int64
        self.attributes = {name: self._cut(*form) for name, form in wanted.items()}
        self.weights_index = self.attributes["weights"]
        if self.nbytes > POOL_BYTES and self.nbytes > (free := room.free_memory()):
            raise MemoryError(
                f"a batch of shape {shape} takes {self.nbytes / 2**20:,.0f} MiB, and "
                f"{free / 2**20:,.0f} MiB are free. Ask for fewer rows, or for fewer keys=."
            )

    def offset_of(self, attribute: str) -> int:
        return self.cuts[self.attributes[attribute]].offset

    def take(
        self, allocate: Callable[[int], np.ndarray] | None = None
    ) -> tuple[int, list[np.ndarray]]:
        """The address of a slab that nobody else holds, and new views of it."""
        if allocate:
            slab = Slab(self, allocate(self.nbytes)[: self.nbytes])
            return slab.address, slab.arrays
        slab = self.idle_slab()
        return slab.address, [*map(_view, slab.arrays)]

    def idle_slab(self) -> Slab:
        """One that nobody holds, and that counts as idle until there is a new view of it."""
        for slab in self._slabs:
            if getrefcount(slab.memory) == slab.idle_count:
                return slab
        slab = Slab(self, np.empty(self.nbytes + CACHE_LINE, np.uint8))
        fits = len(self._slabs) < _POOLED_SLABS and self._budget.nbytes + self.nbytes <= POOL_BYTES
        if self._used and fits and CAN_REUSE:  # A call made only once keeps no memory.
            self._slabs.append(slab)
            self._budget.nbytes += self.nbytes
        self._used = True
        return slab

    def batch_in(self, slab: Slab, ids: np.ndarray, odds: Any) -> Batch:
        """`batch` of new views of a slab, by the quickest way."""
        if self._is_simple:
            fields = {name: array.view() for name, array in slab.named}
            return Batch(fields, ids, odds, slab.arrays[-1].view())
        return self.batch([*map(_view, slab.arrays)], ids, odds)

    def batch(self, arrays: list[np.ndarray], ids: np.ndarray, odds: Any = None) -> Batch:
        fields = dict(zip(self.names, arrays)) if self._is_flat else nest(zip(self.fields, arrays))  # noqa: B905
        if self.kind != WINDOWS and self.extras is NO_EXTRAS:
            return Batch(fields, ids, odds, *arrays[self.weights_index :])
        if self.extras is NO_EXTRAS:
            return Batch(fields, ids, odds, arrays[-3], None, None, arrays[-2], arrays[-1])
        attributes = {name: arrays[index] for name, index in self.attributes.items()}
        if self.extras.future is not None:
            attributes["future"] = nest((path, arrays[index]) for path, index in self.later.items())
        return Batch(fields, ids, odds, **attributes)

    def _cut_field(self, leaf: Leaf, summed: bool = False) -> int:
        field = leaf.field
        if leaf.path in self.extras.frame_ids:
            assert isinstance(field, Frames)
            return self._cut((*self.shape, field.stack), np.int64)
        dtype = np.float32 if summed and field.dtype.kind != "f" else field.dtype
        return self._cut(self.shape + field.shape, dtype)

    def _cut(self, shape: tuple[int, ...], dtype: DTypeLike) -> int:
        cut = Cut(shape, np.dtype(dtype), self.nbytes)
        self.cuts.append(cut)
        self.nbytes = align(cut.offset + math.prod(shape) * cut.dtype.itemsize, CACHE_LINE)
        return len(self.cuts) - 1
