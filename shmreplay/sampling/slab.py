"""The arrays of a batch: which there are, and the reuse of those that nobody holds any more.

Each array has memory of its own, so that keeping a batch's rewards does not keep its images.
"""

import ctypes
import math
import sys
import weakref
from collections.abc import Iterable
from sys import getrefcount
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shmreplay.batch import Batch
from shmreplay.kernels.raw import CACHE_LINE
from shmreplay.memory import room
from shmreplay.sampling.options import MAX_BATCH
from shmreplay.schema.fields import Frames
from shmreplay.schema.leaves import Leaf, Schema
from shmreplay.support.nested import Path, nest

POOL_BYTES = 256 << 20  # For all the layouts of one sampler.
_POOLED_SLABS = 8  # For each.


class _Memory(np.ndarray):
    """NumPy lets a view hold the last array of its own type, and so never one of these."""


def _address_of(memory: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))  # Quicker than NumPy's ways.


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> tuple[np.ndarray, int]:
    """A new array and its address. How a matrix product rounds can depend on the alignment."""
    memory = _Memory(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    padding = -(address := _address_of(memory)) % CACHE_LINE
    return np.ndarray(shape, dtype, memory, padding), address + padding


def _views_are_counted() -> bool:
    """Reuse rests on this: a view of a view holds the array itself, and the count shows it."""
    arrays = [_aligned((2,), np.dtype(np.int64))[0]]
    before = sum(map(getrefcount, arrays))
    views = [arrays[0].view()[:1], arrays[0].view()]
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    return has_gil and sum(map(getrefcount, arrays)) == before + len(views)


CAN_REUSE = _views_are_counted()
_UNHELD = sum(map(getrefcount, [object()]))  # The count of what only one list holds.


class Contents(NamedTuple):
    """What a batch holds."""

    shape: tuple[int, ...]
    fields: tuple[Path, ...]
    returns: bool = False  # `discount` and `steps`.
    windows: bool = False  # `mask` and `first`.
    later: tuple[Path, ...] | None = None  # The fields of `future`, and `offset`.
    relabelled: bool = False
    source: bool = False
    by_id: frozenset[Path] = frozenset()  # `Frames` that come as their ids, not as pixels.


class Slab:
    """The arrays of one batch. Kernels get `address`, that of a list of their addresses."""

    __slots__ = ("address", "addresses", "arrays")

    def __init__(self, arrays: list[np.ndarray], addresses: Iterable[int]) -> None:
        self.arrays = arrays
        self.addresses = np.array(addresses, np.int64)
        self.address = _address_of(self.addresses)


class Layout:
    """The `forms` of a batch's arrays. `fields`, `later` and `attributes` give their numbers."""

    def __init__(self, schema: Schema, contents: Contents, pool: "weakref.WeakSet[Layout]") -> None:
        self.contents, self.shape = contents, contents.shape
        if math.prod(shape := self.shape) > MAX_BATCH:
            raise ValueError(f"a batch of shape {shape} is past the limit of {MAX_BATCH:,} rows")
        self.forms: list[tuple[tuple[int, ...], np.dtype]] = []
        self.gathers: dict[Any, Any] = {}  # `Source.gather` keeps them here.
        leaves, summed = schema.by_path, schema.reward if contents.returns else None
        self.fields = {x: self._add_field(leaves[x], leaves[x] is summed) for x in contents.fields}
        self.later = {path: self._add_field(leaves[path]) for path in contents.later or ()}
        draws = shape[:1] if contents.windows else shape
        attributes: list[tuple[str, bool, tuple[int, ...], DTypeLike]] = [
            ("weights", True, draws, np.float32),
            ("discount", contents.returns, shape + (summed.field.shape if summed else ()), "f4"),
            ("steps", contents.returns, shape, np.int64),
            ("mask", contents.windows, shape, np.bool_),
            ("first", contents.windows, shape, np.bool_),
            ("offset", contents.later is not None, shape, np.int64),
            ("relabelled", contents.relabelled, shape, np.bool_),
            ("source", contents.source, draws, np.int64),
        ]
        self.attributes = {name: self._add(*form) for name, there, *form in attributes if there}  # type: ignore[arg-type]
        self.weights = self.attributes["weights"]
        self.nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.forms)
        if self.nbytes > POOL_BYTES and self.nbytes > (free := room.free_memory()):
            raise MemoryError(
                f"a batch of shape {shape} takes {self.nbytes / 2**20:,.0f} MiB, and "
                f"{free / 2**20:,.0f} MiB are free. Ask for fewer rows, or for fewer keys=."
            )
        is_flat = all(len(path) == 1 for path in self.fields)
        self._names = [path[0] for path in self.fields] if is_flat else None
        self._others = [*self.attributes.items()][1:]
        self._slabs: list[Slab] = []
        self._idle_count = _UNHELD * len(self.forms)
        self._pool, self._was_used = pool, False

    def idle_slab(self) -> Slab:
        """One that nobody holds, and that counts as idle until there is a new view of it."""
        for slab in self._slabs:
            if sum(map(getrefcount, slab.arrays)) == self._idle_count:
                return slab
        return self._new_slab()

    def batch(self, arrays: list[Any], ids: np.ndarray, odds: Any = None) -> Batch:
        """A batch of anything that stands for a slab's arrays, such as views or tensors."""
        fields = dict(zip(self._names, arrays)) if self._names else nest(zip(self.fields, arrays))  # noqa: B905
        batch = Batch(fields, ids, odds, arrays[self.weights])
        for name, number in self._others:
            setattr(batch, name, arrays[number])
        if self.contents.later is not None:
            batch.future = nest((path, arrays[number]) for path, number in self.later.items())
        return batch

    def _new_slab(self) -> Slab:
        is_kept = self._was_used and CAN_REUSE and self.nbytes <= POOL_BYTES
        self._was_used = True  # A call that is made only once keeps no memory.
        parts: list[Any] = [None] * len(self.forms)
        if is_kept and not self._make_room():  # The oldest gives what nobody holds of it.
            old = self._slabs.pop(0)
            for number, count in enumerate([*map(getrefcount, old.arrays)]):
                if count == _UNHELD:
                    parts[number] = old.arrays[number], old.addresses[number]
        parts = [part or _aligned(*form) for part, form in zip(parts, self.forms, strict=True)]
        slab = Slab([array for array, _ in parts], [address for _, address in parts])
        if is_kept:
            self._slabs.append(slab)
        return slab

    def _make_room(self) -> bool:
        """For one more slab in the pool, if need be at the cost of the other layouts."""
        if len(self._slabs) == _POOLED_SLABS or (len(self._slabs) + 1) * self.nbytes > POOL_BYTES:
            return False
        self._pool.add(self)
        if self.nbytes + sum(x.nbytes * len(x._slabs) for x in self._pool) > POOL_BYTES:
            for other in set(self._pool) - {self}:
                other._slabs.clear()
        return True

    def _add_field(self, leaf: Leaf, summed: bool = False) -> int:
        field = leaf.field
        if leaf.path in self.contents.by_id:
            assert isinstance(field, Frames)
            return self._add((*self.shape, field.stack), np.int64)
        dtype = np.float32 if summed and field.dtype.kind != "f" else field.dtype
        return self._add(self.shape + field.shape, dtype)

    def _add(self, shape: tuple[int, ...], dtype: DTypeLike) -> int:
        self.forms.append((shape, np.dtype(dtype)))
        return len(self.forms) - 1
