"""The kernels' tables of a block's frames, and the choice of the hooks that serve them."""

from types import ModuleType

import numpy as np

from shmreplay.kernels import tables
from shmreplay.kernels.copying import interleave
from shmreplay.kernels.frames import packed, plain, stacks
from shmreplay.kernels.layout import WORD, FrameRing, align
from shmreplay.kernels.raw import CACHE_LINE
from shmreplay.kernels.tables import fill
from shmreplay.schema.leaves import Leaf
from shmreplay.store.store import Store
from shmreplay.support.arrays import address_of, aligned_zeros


class Scratch:
    """The private memory that tables point to, and the room that each stream must have."""

    def __init__(self) -> None:
        self.stream_bytes = tables.STREAM.itemsize
        self._alignment = WORD
        self._kept: list[np.ndarray] = []

    def keep(self, array: np.ndarray) -> int:
        self._kept.append(array)
        return address_of(array)

    def in_each_stream(self, nbytes: int, alignment: int = WORD) -> int:
        """Make room in every stream's state, and return its offset."""
        self._alignment = max(self._alignment, alignment)
        offset = align(self.stream_bytes, alignment)
        self.stream_bytes = align(offset + nbytes, self._alignment)
        return offset


class Rings:
    """Each ring has two records: for its stacks, and after all of those, for its single frames."""

    def __init__(self, store: Store, base: int, scratch: Scratch, columns: dict[Leaf, int]) -> None:
        self._rings = rings = store.layout.rings
        self._scratch = scratch
        self._records = np.zeros(2 * len(rings), tables.RING)
        self._first = address_of(self._records)
        self._readable: set[int] = set()
        self.numbers = {leaf: number for number, ring in enumerate(rings) for leaf in ring.leaves}
        self.heap = 0
        if heap := store.layout.heap:
            record = np.zeros(1, tables.HEAP)
            fill(record, 0, control=base + store.layout.control, start=base + heap.start)
            fill(record, 0, offset_bits=heap.offset_bits, index_bits=heap.index_bits)
            fill(record, 0, segment_bytes=heap.segment_bytes, open_keys=-1, open_patches=-1)
            fill(record, 0, last_open=base + heap.last_open)
            self.heap = scratch.keep(record)
        for number, ring in enumerate(rings):
            field, *twin = ring.leaves
            recent = packed.recent_bytes(ring.stack, ring.frame_bytes) if ring.is_packed else 0
            fill(
                self._records,
                number,
                frame_bytes=ring.frame_bytes,
                stack=ring.stack,
                pieces=ring.pieces,
                column=columns[field],
                twin=columns[twin[0]] if twin else 0,
                watched=bool(twin) and field.path[0] == store.settings.schema.observation,
                carry=scratch.in_each_stream(WORD * ring.stack),
                history=scratch.in_each_stream(WORD * ring.stack),
                recent=scratch.in_each_stream(recent, CACHE_LINE if recent else WORD),
                planes=scratch.keep(np.empty(field.nbytes * (ring.pieces > 1), np.uint8)),
                addresses=scratch.keep(np.empty(2 * ring.stack, np.int64)),
                head=base + ring.head,
                tags=base + ring.tags,
                frames=base + ring.frames,
                slots=ring.slots,
                heap=self.heap,
            )
            self._records[len(rings) + number] = self._records[number]
            fill(self._records, len(rings) + number, stack=1, pieces=1)

    def address(self, record: int) -> int:
        return self._first + record * tables.RING.itemsize

    def address_of(self, leaf: Leaf) -> int:
        """That of the record for a field's stacks, or 0 if it has none."""
        return self.address(self.numbers[leaf]) if leaf in self.numbers else 0

    def link_writing(self) -> int:
        """Load the hooks that store frames, and return the one that calls the others."""
        for number, ring in enumerate(self._rings):
            storage = _storage(ring)
            fill(self._records, number, put=storage.put.address, compare=storage.compare.address)
            if ring.pieces > 1:
                fill(self._records, number, split=interleave.split_frames.address)
            if ring.is_packed:
                packing = np.empty(packed.packing_bytes(ring.frame_bytes), np.uint8)
                fill(self._records, number, packing=self._scratch.keep(packing))
        return stacks.store_stacks.address if self._rings else 0

    def for_reading(self, number: int, single: bool = False) -> int:
        """The address of a ring's record, with the hooks that read it."""
        ring, record = self._rings[number], number + single * len(self._rings)
        if record not in self._readable:
            fill(self._records, record, read=_storage(ring).read.address)
            if ring.pieces > 1 and not single:
                fill(self._records, record, join=interleave.join_frames.address)
            if ring.is_packed:
                nbytes = packed.recent_bytes(1 if single else ring.stack, ring.frame_bytes)
                fill(self._records, record, unpacked=self._scratch.keep(aligned_zeros(nbytes)))
            self._readable.add(record)
        return self.address(record)

    def read_frames(self, number: int, ids: np.ndarray, target: np.ndarray, stride: int) -> int:
        """Copy single frames into bytes, `stride` apart. Return how many ids became `LOST`."""
        return stacks.read_frames.run(self.for_reading(number, single=True), ids, target, stride)


def _storage(ring: FrameRing) -> ModuleType:
    return packed if ring.is_packed else plain
