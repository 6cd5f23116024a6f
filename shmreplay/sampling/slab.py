"""The arrays of a batch: which there are, and the reuse of those that nobody holds any more.

Each array has memory of its own, so that keeping a batch's rewards does not keep its images.
A batch gets new views or tensors each time, so nothing that a user does to one outlasts it.
"""

import ctypes
import functools
import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterable
from sys import getrefcount
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shmreplay.batch import ATTRIBUTES, Batch
from shmreplay.kernels.raw import CACHE_LINE
from shmreplay.memory import room
from shmreplay.sampling.options import MAX_BATCH
from shmreplay.schema.fields import Frames
from shmreplay.schema.leaves import Leaf, Schema
from shmreplay.support import checks
from shmreplay.support.nested import Path, nest

POOL_BYTES = 256 << 20  # For all the layouts of one sampler.
_POOLED_SLABS = 8  # For each.

_view = np.ndarray.view
_alias = operator.attrgetter("data")  # A new tensor on the same storage, with a version of its own.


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


@functools.cache
def _storage_counter() -> Callable[[int], int] | None:
    """What tells how many tensors use a storage. It is private to torch, so it is tried out."""
    torch = checks.optional_module("torch", "torch")
    try:
        count, tensor = torch._C._storage_Use_Count, torch.from_numpy(np.zeros(1))
        storage = tensor.untyped_storage()
        before, aliases = count(storage._cdata), [_alias(tensor), _alias(tensor)]
        return count if count(storage._cdata) == before + len(aliases) else None
    except (AttributeError, TypeError):
        return None


class ById(NamedTuple):
    """The fields that a destination keeps, and for which it wants ids in place of values."""

    stacks: frozenset[Path] = frozenset()  # These `Frames` come as the ids of their frames,
    rows: frozenset[Path] = frozenset()  # and these fields as the stamp of their row, its id + 1.


class Contents(NamedTuple):
    """What a batch holds."""

    shape: tuple[int, ...]
    fields: tuple[Path, ...]
    returns: bool = False  # `discount` and `steps`.
    windows: bool = False  # `mask` and `first`.
    later: tuple[Path, ...] | None = None  # The fields of `future`, and `offset`.
    relabelled: bool = False
    source: bool = False
    by_id: ById = ById()


class Slab:
    """The arrays of one batch. Kernels get `address`, that of a list of their addresses."""

    _count_uses: Callable[[int], int]
    _idle_uses: int

    def __init__(self, arrays: list[np.ndarray], addresses: Iterable[int]) -> None:
        self.arrays = arrays
        self.addresses = np.array(addresses, np.int64)
        self.address = _address_of(self.addresses)
        self.gave_tensors = False
        self.forget_tensors()

    def tensors(self) -> list[Any]:
        """New tensors that share the arrays' memory. Any thread that holds the slab may ask."""
        if templates := self._templates:
            return [*map(_alias, templates)]  # Twice as quick as the way below.
        self.gave_tensors = True
        return [*map(checks.optional_module("torch", "torch").from_numpy, self.arrays)]

    def tensors_are_gone(self) -> bool:
        """For a slab whose reference counts are idle. The first time, it makes its templates."""
        if self._templates:
            return sum(map(self._count_uses, self._storages)) == self._idle_uses
        if count_uses := _storage_counter():
            self._count_uses = count_uses
            self._make_templates()
        return True

    def forget_tensors(self) -> None:
        """From now on, a tensor that is still held shows in the reference count of its array."""
        self._templates: list[Any] = []
        self.counted, self.idle_counts = self.arrays, [_UNHELD] * len(self.arrays)

    def _make_templates(self) -> None:
        self.forget_tensors()  # An interrupted call may have left some of them.
        torch = checks.optional_module("torch", "torch")
        # A user can hold a storage without a tensor. And one that is moved, as by share_memory_(),
        # lets go of its view, which leaves the slab unused for good.
        counted: list[Any] = [*map(_view, self.arrays)]
        with torch.inference_mode(False):  # Or no later batch would be fit for backward().
            templates = [*map(torch.from_numpy, counted)]
        counted += [tensor.untyped_storage() for tensor in templates]
        self._storages = [storage._cdata for storage in counted[len(templates) :]]
        self._idle_uses = sum(map(self._count_uses, self._storages))
        counted += self.arrays
        self.counted, self.idle_counts = counted, [*map(getrefcount, counted)]
        self._templates = templates


class Layout:
    """The `forms` of a batch's arrays. `fields`, `later` and `attributes` give their numbers."""

    def __init__(self, schema: Schema, contents: Contents, pool: "weakref.WeakSet[Layout]") -> None:
        self.contents, self.shape = contents, contents.shape
        if math.prod(shape := self.shape) > MAX_BATCH:
            raise ValueError(f"a batch of shape {shape} is past the limit of {MAX_BATCH:,} rows")
        self.forms: list[tuple[tuple[int, ...], np.dtype]] = []
        self.gathers: dict[Any, Any] = {}  # `Source.gather` keeps them here.
        leaves, summed = schema.by_path, schema.reward if contents.returns else None
        self.indexes: dict[int, int] = {}  # For each field that comes by id, which array has those.
        self._stamps: dict[str, int] = {}
        self.fields = {}
        for path in contents.fields:
            row = "last" if summed and schema.from_last_step(leaves[path]) else "drawn"
            self.fields[path] = self._add_field(leaves[path], row, leaves[path] is summed)
        self.later = {path: self._add_field(leaves[path], "later") for path in contents.later or ()}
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
        self._order = None  # How `Batch.to` finds each array's tensor, if none is nested.
        if is_flat and contents.later is None:
            pick = operator.itemgetter(*(self.attributes.get(name, -1) for name in ATTRIBUTES))
            self._order = pick, [shape for shape, _ in self.forms]
        self._slabs: list[Slab] = []
        self._pool, self._was_used = pool, False

    def idle_slab(self) -> Slab:
        """One that nobody holds, and that counts as idle until there is a new view of it."""
        slabs = self._slabs
        for slab in slabs:
            if [*map(getrefcount, slab.counted)] == slab.idle_counts and (
                not slab.gave_tensors or slab.tensors_are_gone()
            ):
                slabs.remove(slab)
                slabs.insert(1, slab)  # A loop still holds its last batch when it asks again.
                return slab
        return self._new_slab()

    def numpy_batch(self, slab: Slab, ids: np.ndarray, odds: Any) -> Batch:
        views = [*map(_view, slab.arrays)]
        batch = self.batch(views, ids, odds)
        if self._order:
            batch._origin = slab, views, self._order
        return batch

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
            old.forget_tensors()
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

    def _add_field(self, leaf: Leaf, row: str, summed: bool = False) -> int:
        field, number = leaf.field, len(self.forms)
        if leaf.path in self.contents.by_id.rows:  # The first that is from this row has its stamps.
            self.indexes[number] = self._stamps.setdefault(row, number)
            return self._add((*self.shape, int(self.indexes[number] == number)), np.int64)
        if leaf.path in self.contents.by_id.stacks:
            assert isinstance(field, Frames)
            self.indexes[number] = number
            return self._add((*self.shape, field.stack), np.int64)
        dtype = np.float32 if summed and field.dtype.kind != "f" else field.dtype
        return self._add(self.shape + field.shape, dtype)

    def _add(self, shape: tuple[int, ...], dtype: DTypeLike) -> int:
        self.forms.append((shape, np.dtype(dtype)))
        return len(self.forms) - 1
