"""Frames and rows that stay on the device, so that each is sent once.

A frame never changes under its id, and neither do the fixed fields of a row, which count as one
frame here. So a draw gathers ids in place of values, a table on the host turns them into slots of a
tensor, and only the frames that had no slot travel with the batch. The device then gathers the
batch from those slots. So each batch goes through `begin`, `fetch` after each gather, and
`assemble`. A *ring* here is the frames of a field and its twin, or a buffer's `ROWS`.
"""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from shmreplay.kernels.frames import cache_table as kernels
from shmreplay.kernels.layout import WORD
from shmreplay.kernels.tables import LOST, fill
from shmreplay.learn.transfer import torch_dtype
from shmreplay.sampling.gather import ROWS, Gather
from shmreplay.sampling.options import Future, Hindsight, names_in
from shmreplay.sampling.slab import ById, Contents, Layout, Slab
from shmreplay.schema.fields import Field, Frames
from shmreplay.schema.leaves import Schema
from shmreplay.store.context import KernelContext
from shmreplay.store.store import Store
from shmreplay.support.arrays import INT64, NO_INTS, address_of
from shmreplay.support.nested import Path

MAX_SLOTS = MAX_BATCHES = 2**31 - 1  # A key has 32 bits for each.

_SPARE_ROWS = 0.1  # So that a row has left the buffer by the time its slot is wanted.
_BATCH, _TAKEN = map(kernels.TABLE.names.index, ("batch", "taken"))  # type: ignore[union-attr]

Room = Callable[[tuple[int, ...], np.dtype], np.ndarray]
Upload = Callable[[np.ndarray], torch.Tensor]


class Cache:
    """That of one loader. All its work on the device is queued on one stream."""

    def __init__(
        self,
        stores: Sequence[Store],
        keys: Any,
        sampling: Mapping[str, Any],
        nbytes: int,
        device: torch.device,
    ) -> None:
        fields = _kept_fields([store.settings.schema for store in stores], keys, sampling)
        if not fields:
            raise ValueError(
                "cache_bytes would keep nothing: each field that is fetched is mutable, is changed "
                f"by the draw, or is no wider than its index of {WORD} bytes. Leave it out."
            )
        self._forms = {path: _Form(field) for path, field in fields.items()}
        self._row_paths = tuple(x for x, field in fields.items() if not isinstance(field, Frames))
        self.by_id = ById(frozenset(fields) - {*self._row_paths}, frozenset(self._row_paths))
        row_sizes = tuple(self._forms[path].frame_bytes for path in self._row_paths)
        # By buffer and ring: the sizes of what one slot holds, the rows, and the most frames.
        rings: dict[tuple[str, int], tuple[tuple[int, ...], int, int]] = {}
        for store in stores:
            rows = store.capacity
            if row_sizes:
                rings[store.token, ROWS] = row_sizes, rows, math.ceil((1 + _SPARE_ROWS) * rows)
            for number, ring in enumerate(store.layout.rings):
                if any(leaf.path in self.by_id.stacks for leaf in ring.leaves):
                    most = ring.slots or rows * ring.stack * len(ring.leaves)
                    rings[store.token, number] = (ring.frame_bytes,), rows, most
        self._pools = {
            sizes: _Pool(sizes, count, [x for x in rings if rings[x][0] == sizes], device)
            for sizes, count in _slot_counts([*rings.values()], nbytes).items()
        }
        self._pool_of = {key: self._pools[sizes] for key, (sizes, *_) in rings.items()}
        self._places = {x: (row_sizes, number) for number, x in enumerate(self._row_paths)}
        self._places |= {x: ((self._forms[x].frame_bytes,), 0) for x in self.by_id.stacks}
        self.nbytes = sum(sum(x) * pool.table.slot_count for x, pool in self._pools.items())

    def begin(self, slab: Slab) -> None:
        self._slab = slab
        for pool in self._pools.values():
            pool.table.begin()
            pool.missing = []

    def reader(self, gather: Gather, ring: int) -> Callable[..., int]:
        """`read(ids, *arrays)` copies those frames, and returns how many ids became `LOST`."""
        context = gather.context
        if ring != ROWS:
            return lambda ids, rows: context.rings.read_frames(
                ring, ids, rows.ravel().view(np.uint8), rows[0].nbytes
            )
        contents = Contents((1,), self._row_paths)
        layout = Layout(context.store.settings.schema, contents, weakref.WeakSet())
        rows = Gather(layout, context, later=False, held=gather.held)

        def read(stamps: np.ndarray, *arrays: np.ndarray) -> int:
            stamps -= 1
            slab = Slab([*arrays], [*map(address_of, arrays)])
            return rows.copy(slab.address, stamps, NO_INTS, 1, 1.0)

        return read

    def fetch(
        self,
        context: KernelContext,
        ring: int,
        numbers: list[int],
        read: Callable[..., int],
        room: Room,
        ids: np.ndarray,
        positions: np.ndarray,
    ) -> int:
        """Put slots in place of the ids in these arrays, and read the frames that had none.

        A row whose frame is gone becomes `LOST` in `ids`. Returns how many did.
        """
        key, stacks = (context.store.token, ring), [self._slab.arrays[x] for x in numbers]
        pool = self._pool_of[key]
        frames, new_slots = pool.table.assign(context, pool.owners[key], stacks, ids, positions)
        if not len(frames):
            return 0
        slots = room(new_slots.shape, INT64)
        slots[:] = new_slots
        values = [room((len(frames), width), word) for width, word in pool.forms]
        pool.missing.append((slots, *values))
        if not read(len(frames) * pool.slot_bytes, frames, *values):
            return 0
        torn = slots[frames == LOST]
        pool.table.forget(torn)
        whole = positions[ids[positions] >= 0] if len(positions) else np.flatnonzero(ids >= 0)
        used = np.hstack([array.reshape(len(ids), -1)[whole] for array in stacks])
        gone = whole[np.isin(used, torn).any(axis=1)]
        ids[gone] = LOST
        return len(gone)

    def assemble(self, layout: Layout, tensors: list[torch.Tensor], upload: Upload) -> int:
        """Put values in place of the slots among a slab's tensors. Return the bytes sent."""
        nbytes, stored = 0, {}
        for sizes, pool in self._pools.items():
            nbytes += sum(len(slots) for slots, *_ in pool.missing) * (pool.slot_bytes + WORD)
            stored[sizes] = pool.store_missing(upload)
        slots = {number: tensors[number].view(-1) for number in {*layout.indexes.values()}}
        for path, number in (*layout.fields.items(), *layout.later.items()):
            if number in layout.indexes:
                sizes, column = self._places[path]
                frames, index = stored[sizes][column], slots[layout.indexes[number]]
                tensors[number] = self._forms[path].gather(frames, index, layout.shape)
        return nbytes


class _Form:
    """How a field's values are made of frames. A plain field has one for each."""

    def __init__(self, field: Field) -> None:
        self._stack, axis = _stacking(field) or (1, 0)
        self.frame_bytes = math.prod(field.shape) * field.dtype.itemsize // self._stack
        self._shape, self._dtype = field.shape, torch_dtype(field.dtype)
        self._pieces = math.prod(field.shape[:axis]) if self._stack > 1 else 1
        self._piece_word = torch_dtype(_word_for(self.frame_bytes // self._pieces))

    def gather(
        self, frames: torch.Tensor, slots: torch.Tensor, rows: tuple[int, ...]
    ) -> torch.Tensor:
        values = frames.index_select(0, slots)
        if self._pieces > 1:  # As with channels last, the frames take turns in a stack.
            shape = math.prod(rows), self._stack, self._pieces, -1
            values = values.view(self._piece_word).view(shape).transpose(1, 2).contiguous().view(-1)
        return values.view(self._dtype).view(*rows, *self._shape)


class _Pool:
    """Slots of one size. Each is a row of each tensor, in the widest words, which copy quickest."""

    def __init__(
        self, sizes: tuple[int, ...], count: int, owners: list[Any], device: torch.device
    ) -> None:
        self.table = _Table(count, len(owners))
        self.owners = {key: number for number, key in enumerate(owners)}
        self.slot_bytes = sum(sizes)
        self.forms = [(size // _word_for(size).itemsize, _word_for(size)) for size in sizes]
        self.missing: list[tuple[np.ndarray, ...]] = []  # Slots, and their values for each tensor.
        self._device = device
        self._tensors: list[torch.Tensor] = []

    def store_missing(self, upload: Upload) -> list[torch.Tensor]:
        """Return tensors that have a row for every slot of this batch."""
        if not self._tensors:
            self._tensors = [self._allocate(*form) for form in self.forms]
        tensors = self._tensors
        if overflow := self.table.overflow():  # Then the whole pool is smaller than the batch.
            tensors = [torch.cat([x, x.new_empty((overflow, x.shape[1]))]) for x in tensors]
        for slots, *values in self.missing:
            index = upload(slots)
            for tensor, new in zip(tensors, values, strict=True):
                tensor.index_copy_(0, index, upload(new))
        if overflow:
            for kept, tensor in zip(self._tensors, tensors, strict=True):
                kept.copy_(tensor[: len(kept)])
        self.table.is_unsent, self.missing = False, []
        return tensors

    def _allocate(self, width: int, word: np.dtype) -> torch.Tensor:
        shape = self.table.slot_count, width
        with torch.inference_mode(False):  # Or only that mode could ever write to it.
            tensor = torch.empty(shape, dtype=torch_dtype(word), device=self._device)
            tensor[0].zero_()
        return tensor


class _Table:
    """Which frame each slot holds. Slot 0 has zeros, for padding.

    The frames of one batch never evict each other. A frame is entered before it is sent, so if a
    draw failed or started over, the next `begin` forgets all that it used.
    """

    def __init__(self, slot_count: int, owner_count: int) -> None:
        self.slot_count, self.is_unsent = slot_count, False
        bits = (2 * slot_count).bit_length()
        self._keys = np.zeros(slot_count, kernels.KEY)
        self._arrays = {
            "keys": self._keys,
            "origins": np.zeros(slot_count, kernels.ORIGIN),
            "buckets": np.zeros(owner_count << bits, kernels.BUCKET),
            "floors": np.zeros(owner_count, np.int64),
        }
        table = np.zeros(1, kernels.TABLE)
        fill(table, 0, **{name: address_of(array) for name, array in self._arrays.items()})
        fill(table, 0, slot_count=slot_count, bucket_bits=bits)
        self._address, self._words = address_of(table), table.view(np.int64).data

    def begin(self) -> None:
        words = self._words
        if self.is_unsent:
            self.forget(np.flatnonzero(self._keys["batch"] == words[_BATCH]))
            self.is_unsent = False
        if words[_BATCH] == MAX_BATCHES:
            self._keys["batch"] = words[_BATCH] = 0
        words[_BATCH], words[_TAKEN] = words[_BATCH] + 1, 0

    def assign(
        self,
        context: KernelContext,
        owner: int,
        stacks: list[np.ndarray],
        ids: np.ndarray,
        positions: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Put slots in place of frame ids. Return the frames that must be sent, and their slots."""
        self.is_unsent = True
        most = len(stacks) * stacks[0].size
        frames, slots = np.empty(most, INT64), np.empty(most, INT64)
        where, count = (self._address, context.address, owner), 0
        for array in stacks:
            count += kernels.assign_slots.run(
                *where, array.ravel(), ids, positions, frames[count:], slots[count:]
            )
        return frames[:count], slots[:count]

    def overflow(self) -> int:
        """How many slots this batch uses past the last."""
        return max(self._words[_TAKEN] + 1 - self.slot_count, 0)

    def forget(self, slots: np.ndarray) -> None:
        slots = slots[slots < self.slot_count]
        self._keys["frame"][slots], self._arrays["origins"]["until"][slots] = -1, 0


def _kept_fields(
    schemas: Sequence[Schema], keys: Any, sampling: Mapping[str, Any]
) -> dict[Path, Field]:
    """A field is kept by its frames if all buffers stack it alike, and else by its row."""
    future, hindsight = sampling.get("future"), sampling.get("hindsight")
    fetched = [names_in(keys), *([names_in(future.keys)] if isinstance(future, Future) else [])]
    first, kept = schemas[0], {}
    changed = [first.reward] if sampling.get("gamma") is not None else []
    if isinstance(hindsight, Hindsight):
        changed += [first.reward, first.terminated]
        changed += [leaf for leaf in first.leaves if leaf.path[1:2] == (hindsight.desired,)]
    for leaf in first.leaves:
        if leaf in changed or not any(x is None or leaf.path[0] in x for x in fetched):
            continue
        fields = [x.by_path[leaf.path].field for x in schemas if leaf.path in x.by_path]
        plain = Field(leaf.field.shape, leaf.field.dtype)
        if [Field(x.shape, x.dtype) for x in fields if not x.mutable] != [plain] * len(schemas):
            continue
        stacking = _stacking(leaf.field) if len({*map(_stacking, fields)}) == 1 else None
        if leaf.nbytes > WORD * (stacking[0] if stacking else 1):
            kept[leaf.path] = leaf.field if stacking else plain
    return kept


def _stacking(field: Field) -> tuple[int, int] | None:
    return (field.stack, field.axis % len(field.shape)) if isinstance(field, Frames) else None


def _slot_counts(
    rings: Sequence[tuple[tuple[int, ...], int, int]], nbytes: int
) -> dict[tuple[int, ...], int]:
    """For each size of slot. Every ring gets room for the same share of its buffer's rows."""
    rows: Counter[tuple[int, ...]] = Counter()
    most = rows.copy()
    for sizes, capacity, frames in rings:
        rows[sizes] += capacity
        most[sizes] += frames
    full = sum(sum(sizes) * count for sizes, count in rows.items())
    return {
        sizes: max(min(nbytes * count // full, most[sizes] + 1, MAX_SLOTS), 1)
        for sizes, count in rows.items()
    }


def _word_for(nbytes: int) -> np.dtype:
    return np.dtype(f"i{math.gcd(nbytes, 8)}")
