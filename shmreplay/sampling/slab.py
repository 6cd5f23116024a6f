"""The arrays of a batch: which there are, and the reuse of those that nobody holds any more.

Each array has memory of its own, so that keeping a batch's rewards does not keep its images.
A batch gets a slab's own arrays. They serve again only if nobody holds them, and if nobody has
changed their shapes or flags. A slab that is asked for tensors keeps one for each array, its
*templates*, and batches get aliases of those.
"""

import ctypes
import functools
import math
import operator
import weakref
from collections.abc import Iterable
from sys import getrefcount
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shmreplay.batch import Batch, attributes_of
from shmreplay.kernels import inputs
from shmreplay.kernels.layout import WORD
from shmreplay.kernels.raw import CACHE_LINE
from shmreplay.memory import room
from shmreplay.sampling.options import MAX_BATCH
from shmreplay.schema.fields import Frames
from shmreplay.schema.leaves import Leaf, Schema
from shmreplay.support import checks
from shmreplay.support.arrays import NO_INTS
from shmreplay.support.nested import Path, nest

POOL_BYTES = 256 << 20  # For all the layouts of one sampler.
_POOLED_SLABS = 8  # For each.

# An object then starts with its reference count, which without the GIL it does not.
CAN_REUSE = object.__basicsize__ == 2 * WORD and inputs.layouts_are_as_expected()
_UNHELD = sum(map(getrefcount, [object()]))  # What that says of an object that one list holds.

_alias = operator.attrgetter("data")  # A new tensor on the same storage, with a version of its own.


def _address_of(memory: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))  # Quicker than NumPy's ways.


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _counts_at(addresses: list[int]) -> list[int]:
    return [number for address in addresses for number in (address, _word(address))]


def _use_count(storage: Any) -> int:
    """The address of the word that counts a storage's tensors."""
    return storage._cdata + WORD


def _tensors_are_plain(torch: Any) -> bool:
    """Inside `torch.func.grad` or a fake mode they are not, and none may reach a later batch."""
    tensor = torch.from_numpy(array := np.zeros(1))
    try:
        return type(tensor) is torch.Tensor and tensor.data_ptr() == _address_of(array)
    except RuntimeError:
        return False


@functools.cache
def _tensors_are_counted() -> bool:
    """Where that word lies is private to torch, so it is tried out."""
    tensor = checks.optional_module("torch", "torch").from_numpy(np.zeros(1))
    storage = tensor.untyped_storage()
    before, aliases = _word(_use_count(storage)), [_alias(tensor), _alias(tensor)]
    return _word(_use_count(storage)) == before + len(aliases)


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


class Names:
    """Where each of a slab's arrays goes in a batch, by its number."""

    def __init__(
        self, fields: dict[Path, int], later: dict[Path, int] | None, attributes: dict[str, int]
    ) -> None:
        self._fields, self._later = fields, later
        (_, self._weights), *self._others = attributes.items()
        self._keys = [path[0] for path in fields] if all(len(x) == 1 for x in fields) else None
        self.is_flat = bool(self._keys) and later is None

    def batch(self, arrays: list[Any], ids: np.ndarray, odds: Any = None) -> Batch:
        """A batch of a slab's arrays, or of tensors that stand for them."""
        fields = dict(zip(self._keys, arrays)) if self._keys else nest(zip(self._fields, arrays))  # noqa: B905
        batch = Batch(fields, ids, odds, arrays[self._weights])
        for name, number in self._others:
            setattr(batch, name, arrays[number])
        if self._later is not None:
            batch.future = nest((path, arrays[number]) for path, number in self._later.items())
        return batch


class Slab:
    """The arrays of one batch. Kernels get `address`, that of a list of their addresses."""

    def __init__(self, arrays: list[np.ndarray], addresses: Iterable[int]) -> None:
        self.arrays = arrays
        self.addresses = np.array(addresses, np.int64)
        self.address = _address_of(self.addresses)
        self.fields: dict[str, np.ndarray] | None = None  # Ready for each batch, if it is reused.

    def tensors(self) -> list[Any]:
        """New tensors that share the arrays' memory. Any thread that holds the slab may ask."""
        return [*map(checks.optional_module("torch", "torch").from_numpy, self.arrays)]


class ReusedSlab(Slab):
    """It is idle while `inputs.fingerprint` of its `array_ids` and `counts` is its `fingerprint`.

    Whoever keeps any part of a batch raises the count of an array, of its memory or of a storage.
    """

    def __init__(
        self, arrays: list[np.ndarray], addresses: list[int], memories: list[Any], names: Names
    ) -> None:
        super().__init__(arrays, addresses)
        self.memories, self._names = memories, names
        self.wants_templates = False
        self._templates: list[Any] = []
        self._unmoved = NO_INTS  # Those of `counts` that hold while the templates share the memory.
        if names.is_flat:
            batch = names.batch(arrays, NO_INTS)
            self.fields, self.attributes = batch._fields, attributes_of(batch)
        self.array_ids = np.array([*map(id, arrays)])
        self.counts = np.array(self._counts_of_arrays(views=0))
        self.fingerprint = inputs.fingerprint.run(self.array_ids, NO_INTS)

    def tensors(self) -> list[Any]:
        if templates := self._templates:
            return [*map(_alias, templates)]  # Twice as quick as from NumPy.
        self.wants_templates = True
        return super().tensors()

    def as_tensors(self, batch: Batch) -> Batch | None:
        """For `Batch.to`. `None` if the user changed attributes or shapes, or moved a tensor."""
        if (
            all(map(operator.is_, attributes_of(batch), self.attributes))
            and inputs.fingerprint.run(self.array_ids, self._unmoved) == self.fingerprint
        ):
            return self._names.batch(self.tensors(), batch.ids, batch._odds)
        return None

    def make_templates(self) -> None:
        """While it is idle."""
        self.wants_templates = False
        torch = checks.optional_module("torch", "torch")
        if not (_tensors_are_plain(torch) and _tensors_are_counted()):
            return
        views: list[Any] = [*map(np.ndarray.view, self.arrays)]
        with torch.inference_mode(False):  # Or no later batch would be fit for backward().
            templates = [*map(torch.from_numpy, views)]
        storages = [*map(torch.Tensor.untyped_storage, templates)]
        # A storage that is moved, as by share_memory_(), lets go of its view. And a user can hold
        # a storage without a tensor.
        unmoved = _counts_at([*map(id, views)])
        unheld = _counts_at([*map(id, storages), *map(_use_count, storages)])
        counts = np.array(self._counts_of_arrays(views=1) + unmoved + unheld)
        self._kept, self._unmoved = (views, storages), np.array(unmoved)
        self.counts, self._templates = counts, templates

    def _counts_of_arrays(self, views: int) -> list[int]:
        """Each address is followed by the number of references that this object has there."""
        counts: list[int] = []
        for array, memory in zip(map(id, self.arrays), map(id, self.memories), strict=True):
            counts += array, 2 if self.fields else 1, memory, 2 + views
        return counts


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
        later = None if contents.later is None else self.later
        self._names = Names(self.fields, later, self.attributes)
        self.batch = self._names.batch
        self._slabs: list[ReusedSlab] = []
        self._pool, self._was_used = pool, False

    def idle_slab(self) -> Slab:
        """One that nobody holds, and that counts as idle until a batch is made of it."""
        slabs = self._slabs
        for slab in slabs:
            if inputs.fingerprint.run(slab.array_ids, slab.counts) == slab.fingerprint:
                if slab.wants_templates:
                    slab.make_templates()
                slabs.remove(slab)
                slabs.insert(1, slab)  # A loop still holds its last batch when it asks again.
                return slab
        return self._new_slab()

    def numpy_batch(self, slab: Any, ids: np.ndarray, odds: Any) -> Batch:
        if slab.fields is None:
            return self.batch(slab.arrays, ids, odds)
        batch = Batch(slab.fields.copy(), ids, odds, *slab.attributes)
        batch._slab = slab
        return batch

    def _new_slab(self) -> Slab:
        is_kept = self._was_used and CAN_REUSE and self.nbytes <= POOL_BYTES
        self._was_used = True  # A call that is made only once keeps no memory.
        old: list[Any] = []
        if is_kept and not self._make_room():  # The oldest gives what nobody holds of it.
            old = self._slabs.pop(0).memories
        counts = [*map(getrefcount, old)]
        arrays, addresses, memories = [], [], []
        for number, (shape, dtype) in enumerate(self.forms):
            if old and counts[number] == _UNHELD:
                memories.append(old[number])
            else:
                memories.append(np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8))
            # How a matrix product rounds can depend on the alignment.
            padding = -(address := _address_of(memories[-1])) % CACHE_LINE
            arrays.append(np.ndarray(shape, dtype, memories[-1], padding))
            addresses.append(address + padding)
        if not is_kept:
            return Slab(arrays, addresses)
        self._slabs.append(slab := ReusedSlab(arrays, addresses, memories, self._names))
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
