"""Frames that stay on the device, so that each is sent once and stacks are put together there.

A frame never changes under its id. So a draw gathers ids in place of pixels, a table on the host
turns them into slots of a tensor, and only the frames that had no slot travel with the batch.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from shmreplay.kernels.tables import LOST
from shmreplay.learn.frame_table import MAX_SLOTS, FrameTable
from shmreplay.learn.tensors import TensorTransfer, torch_dtype
from shmreplay.learn.transfer import Arrived
from shmreplay.sampling.options import Future, Hindsight, names_in
from shmreplay.schema.fields import Frames

if TYPE_CHECKING:
    from shmreplay.kernels.layout import FrameRing
    from shmreplay.learn.destination import ReadFrames
    from shmreplay.store.context import KernelContext
    from shmreplay.store.store import Store
    from shmreplay.support.nested import Path


class FrameCache:
    """The `Cache` of one loader. All its work on the device is queued on one stream."""

    def __init__(
        self,
        stores: Sequence[Store],
        sampling: Mapping[str, Any],
        nbytes: int,
        transfer: TensorTransfer,
    ) -> None:
        self._forms = {path: _Form(field) for path, field in _cached_fields(stores, sampling)}
        self.paths = frozenset(self._forms)
        rings = {
            (store.token, number): (ring, store.capacity)
            for store in stores
            for number, ring in enumerate(store.layout.rings)
            if any(leaf.path in self.paths for leaf in ring.leaves)
        }
        self._owners = {key: owner for owner, key in enumerate(rings)}
        self._shelves = {
            frame_bytes: _Shelf(frame_bytes, count, len(rings), transfer.device)
            for frame_bytes, count in _slot_counts(rings.values(), nbytes).items()
        }
        self.nbytes = sum(size * shelf.table.slot_count for size, shelf in self._shelves.items())
        self._room = transfer.room
        self._stacks: list[tuple[Path, np.ndarray]] = []

    def expect(self, stacks: list[tuple[Path, np.ndarray]]) -> None:
        self._stacks = stacks
        for shelf in self._shelves.values():
            shelf.table.begin()
            shelf.deliveries = []

    def take(
        self,
        context: KernelContext,
        ring: int,
        stacks: list[np.ndarray],
        ids: np.ndarray,
        cells: np.ndarray,
        read: ReadFrames,
    ) -> int:
        shelf = self._shelves[context.store.layout.rings[ring].frame_bytes]
        owner = self._owners[context.store.token, ring]
        frames, new_slots = shelf.table.assign(context, owner, stacks, ids, cells)
        if not len(frames):
            return 0
        slots = self._room(new_slots.shape, new_slots.dtype)
        pixels = self._room((len(frames), shelf.width), shelf.word)
        slots[:] = new_slots
        shelf.deliveries.append((slots, pixels))
        if not read(frames, pixels):
            return 0
        torn = slots[frames == LOST]
        shelf.table.forget(torn)
        whole = cells[ids[cells] >= 0] if len(cells) else np.flatnonzero(ids >= 0)
        used = np.hstack([array.reshape(len(ids), -1)[whole] for array in stacks])
        gone = whole[np.isin(used, torn).any(axis=1)]
        ids[gone] = LOST
        return len(gone)

    def cargo(self) -> list[np.ndarray]:
        return [x for shelf in self._shelves.values() for pair in shelf.deliveries for x in pair]

    def assemble(self, arrived: Arrived) -> dict[int, torch.Tensor]:
        sources = {size: shelf.stock(arrived) for size, shelf in self._shelves.items()}
        stacks, self._stacks = self._stacks, []
        made = {}
        for path, slots in stacks:
            form = self._forms[path]
            made[id(slots)] = form.stack(sources[form.frame_bytes], arrived(slots))
        return made


class _Form:
    """How a field's stacks are made of frames."""

    def __init__(self, field: Frames) -> None:
        self.frame_bytes = math.prod(field.shape) * field.dtype.itemsize // field.stack
        self._shape, self._dtype = field.shape, torch_dtype(field.dtype)
        self._pieces = math.prod(field.shape[: field.axis]) if field.stack > 1 else 1
        self._piece_word = torch_dtype(_word_for(self.frame_bytes // self._pieces))

    def stack(self, frames: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        *rows, stack = slots.shape
        stacks = frames.index_select(0, slots.view(-1))
        if self._pieces > 1:  # As with channels last, the frames take turns in a stack.
            stacks = stacks.view(self._piece_word).view(math.prod(rows), stack, self._pieces, -1)
            stacks = stacks.transpose(1, 2).contiguous().view(-1)
        return stacks.view(self._dtype).view(*rows, *self._shape)


class _Shelf:
    """The frames of one size, as rows of the widest words that fit: wide copies are quicker."""

    def __init__(self, frame_bytes: int, count: int, owners: int, device: torch.device) -> None:
        self.table = FrameTable(count, owners)
        self.word = _word_for(frame_bytes)
        self.width = frame_bytes // self.word.itemsize
        self.deliveries: list[tuple[np.ndarray, np.ndarray]] = []  # Slots, and their new frames.
        self._device = device
        self._frames: torch.Tensor | None = None

    def stock(self, arrived: Arrived) -> torch.Tensor:
        """Return a tensor that has a row for every slot of this batch."""
        if self._frames is None:
            self._frames = self._allocate()
        frames = source = self._frames
        if overflow := self.table.overflow():  # Then the whole shelf is smaller than the batch.
            source = torch.cat([frames, frames.new_empty((overflow, self.width))])
        for slots, pixels in self.deliveries:
            source.index_copy_(0, arrived(slots), arrived(pixels))
        if overflow:
            frames.copy_(source[: len(frames)])
        self.table.sent()
        self.deliveries = []
        return source

    def _allocate(self) -> torch.Tensor:
        shape, word = (self.table.slot_count, self.width), torch_dtype(self.word)
        with torch.inference_mode(False):  # Or only that mode could ever write to it.
            frames = torch.empty(shape, dtype=word, device=self._device)
            frames[0].zero_()
        return frames


def _word_for(nbytes: int) -> np.dtype:
    return np.dtype(f"i{math.gcd(nbytes, 8)}")


def _cached_fields(
    stores: Sequence[Store], sampling: Mapping[str, Any]
) -> list[tuple[Path, Frames]]:
    """The `Frames` that are fetched, are stacked alike in all buffers, and are not goals."""
    future, hindsight = sampling.get("future"), sampling.get("hindsight")
    fetched = [names_in(sampling.get("keys"))]
    fetched += [names_in(future.keys)] if isinstance(future, Future) else []
    goals = {hindsight.achieved, hindsight.desired} if isinstance(hindsight, Hindsight) else set()
    return [
        (path, field)
        for path, field in set.intersection(*map(_stacked_fields, stores))
        if any(keys is None or path[0] in keys for keys in fetched) and goals.isdisjoint(path[1:2])
    ]


def _stacked_fields(store: Store) -> set[tuple[Path, Frames]]:
    """Without the options that only say how they are stored."""
    return {
        (path, Frames(x.shape, x.dtype, stack=x.stack, axis=x.axis % len(x.shape)))
        for path, x in store.settings.schema.leaves
        if isinstance(x, Frames)
    }


def _slot_counts(rings: Iterable[tuple[FrameRing, int]], nbytes: int) -> dict[int, int]:
    """For each size of frame. Every ring gets room for the same share of its buffer's rows."""
    rows: dict[int, int] = defaultdict(int)
    most: dict[int, int] = defaultdict(lambda: 1)  # The slot of zeros.
    for ring, capacity in rings:
        rows[ring.frame_bytes] += capacity
        most[ring.frame_bytes] += ring.slots or capacity * ring.stack * len(ring.leaves)
    full = sum(size * count for size, count in rows.items())
    return {
        size: max(min(nbytes * count // full, most[size], MAX_SLOTS), 1)
        for size, count in rows.items()
    }
