"""One thread's description of a block for the kernels, with that thread's scratch memory."""

from types import ModuleType

import numpy as np

from shmreplay.kernels import inputs, layout, sumtree, tables, write
from shmreplay.kernels.copying import planes
from shmreplay.kernels.frames import packed, plain, stacks
from shmreplay.kernels.frames.heap import MOST_GROUPS
from shmreplay.kernels.layout import SEAT_WORDS, WORD, FrameRing, align
from shmreplay.kernels.raw import CACHE_LINE
from shmreplay.kernels.tables import fill
from shmreplay.schema.leaves import Leaf
from shmreplay.settings import Proportional
from shmreplay.store.seats import claim_of
from shmreplay.store.store import Store
from shmreplay.support import activity
from shmreplay.support.arrays import address_of, aligned_zeros, squeezed

_OPEN_SEGMENT_BYTES = 8 << 20  # Writers share segments so that about this much is open, by kind.
_PROBES = 32  # So many slots in use, one after another, and a plain frame goes to the heap.
_FLOAT32_ROOM = 16_384  # Larger float64 inputs are converted by NumPy.
_SCALAR_ROOM = 16


class KernelContext:
    """Kernels get `address`. Every address in the tables is valid for as long as this lives.

    Nothing in it matters from one kernel's call to the next, so a signal handler may use it too.
    """

    def __init__(self, store: Store, scattered: bool = False) -> None:
        self.store = store
        self.scratch = Scratch()
        self._base = self.scratch.keep(store.scattered_body if scattered else store.body)
        leaves = store.settings.schema.leaves
        self.numbers = {leaf: number for number, leaf in enumerate(leaves)}
        self._columns = np.zeros(len(leaves), tables.COLUMN)
        self.rings = Rings(store, self._base, self.scratch, {x: self._column(x) for x in leaves})
        for leaf in leaves:
            self._describe_column(leaf)
        self.record = np.zeros(1, tables.CONTEXT)
        self.address = address_of(self.record)
        self._describe_block()
        if store.layout.trees:
            fill(self.record, 0, refresh=sumtree.refresh_trees.address)
            write.tidy.run  # noqa: B018 - Now, so that no repair has to compile it.

    def _column(self, leaf: Leaf | None) -> int:
        if leaf is None:
            return 0
        return address_of(self._columns) + self.numbers[leaf] * tables.COLUMN.itemsize

    def _describe_column(self, leaf: Leaf) -> None:
        dtype, axes = leaf.field.dtype, squeezed(leaf.field.shape)
        room = _FLOAT32_ROOM if dtype == np.float32 else _SCALAR_ROOM
        schema, ring = self.store.settings.schema, self.rings.address_of(leaf)
        fill(
            self._columns,
            self.numbers[leaf],
            offset=self.store.layout.offsets[leaf],
            nbytes=leaf.nbytes,
            size=leaf.size,
            itemsize=dtype.itemsize,
            kind=ord(dtype.kind),
            ring=ring,
            scalar_type=id(dtype.type),
            axes=self.scratch.keep(np.array(axes, np.int64)),
            axis_count=len(axes),
            converted=self.scratch.keep(np.empty(room, np.uint8)),
            converted_bytes=room,
        )
        # An observation is compared with the last row's twin, unless their frames are already.
        twin = schema.twin(leaf) if leaf.path[0] == schema.observation else None
        shares_ring = twin is not None and ring != 0 and ring == self.rings.address_of(twin)
        if twin and not shares_ring:
            carry = self.scratch.in_each_stream(leaf.nbytes)
            fill(self._columns, self.numbers[leaf], twin=self._column(twin), carry=carry)

    def _describe_block(self) -> None:
        settings, places, seats = self.store.settings, self.store.layout, self.store.seats
        schema, keep = settings.schema, self.scratch.keep
        trees = np.zeros(layout.HIGHEST_TREE + 1, np.int64)
        for kind, offset in places.trees.items():
            trees[kind] = self._base + offset
        # Without a seat, nobody else can see the block yet, or this handle only looks.
        seat = np.zeros(SEAT_WORDS, np.int64) if seats.own is None else seats.table[seats.own]
        fill(
            self.record,
            0,
            control=self._base + places.control,
            seat=keep(seat),
            claim=claim_of(seats.own or 0),
            rows=self._base + places.rows,
            slot_bytes=places.slot_bytes,
            value_bytes=schema.value_bytes,
            capacity=settings.capacity,
            prioritized=settings.priority is not None,
            trees=keep(trees),
            levels=keep(np.array(places.levels, np.int64)),
            depth=len(places.levels) - 1,
            columns=address_of(self._columns),
            column_count=len(self._columns),
            rings=self.rings.address(0),
            ring_count=len(places.rings),
            reward=self._column(schema.reward),
            terminated=self._column(schema.terminated),
            truncated=self._column(schema.truncated),
            agents=max((flag.size for flag in schema.flags), default=0),
            float_flags=any(flag.field.dtype.kind == "f" for flag in schema.flags),
            version_word=places.version_word,
            copy_bytes=places.copy_bytes,
            known_objects=address_of(inputs.KNOWN_OBJECTS),
            tally=keep(activity.words[activity.ROWS :]),
            priority_limit=settings.priority_limit,
        )
        if isinstance(settings.priority, Proportional):
            fill(self.record, 0, alpha=settings.priority.alpha, eps=settings.priority.eps)


class Scratch:
    """The private memory that tables point to, and the room that each stream must have."""

    def __init__(self) -> None:
        self.stream_bytes = tables.STREAM.itemsize
        self.cache_bytes = 0
        self._kept: list[np.ndarray] = []

    def keep(self, array: np.ndarray) -> int:
        self._kept.append(array)
        return address_of(array)

    def in_each_stream(self, nbytes: int) -> int:
        """Make room in every stream's state, and return its offset."""
        offset, self.stream_bytes = self.stream_bytes, align(self.stream_bytes + nbytes, WORD)
        return offset

    def in_each_cache(self, nbytes: int) -> int:
        offset, self.cache_bytes = self.cache_bytes, align(self.cache_bytes + nbytes, CACHE_LINE)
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
        self._heap_layout, self.heap = store.layout.heap, 0
        if heap := store.layout.heap:
            record = np.zeros(1, tables.HEAP)
            fill(
                record,
                0,
                control=base + store.layout.control,
                start=base + heap.start,
                segment_bytes=heap.segment_bytes,
                offset_bits=heap.offset_bits,
                index_bits=heap.index_bits,
                open_segments=base + heap.open_segments,
                groups=min(max(_OPEN_SEGMENT_BYTES // heap.segment_bytes, 1), MOST_GROUPS),
            )
            self.heap = scratch.keep(record)
        for number, ring in enumerate(rings):
            field, *twin = ring.leaves
            cache = packed.cache_bytes(ring.stack, ring.frame_bytes) if ring.is_packed else 0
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
                key=scratch.in_each_stream(packed.KEY.itemsize * ring.is_packed),
                cache=scratch.in_each_cache(cache),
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
                fill(self._records, number, split=planes.split_frames.address)
            if ring.is_packed:
                packing = np.empty(packed.packing_bytes(ring.frame_bytes), np.uint8)
                fill(self._records, number, packing=self._scratch.keep(packing))
        self.search_slots(everywhere=False)
        return stacks.store_stacks.address if self._rings else 0

    def search_slots(self, everywhere: bool) -> None:
        """Have plain frames try every slot of their ring, or only a few, before the heap."""
        for number, ring in enumerate(self._rings):
            overflows = self._heap_layout and self._heap_layout.fitting(ring.frame_bytes)
            probes = min(_PROBES, ring.slots) if overflows and not everywhere else ring.slots
            fill(self._records, number, probes=probes)

    def for_reading(self, number: int, single: bool = False) -> int:
        """The address of a ring's record, with the hooks that read it."""
        ring, record = self._rings[number], number + single * len(self._rings)
        if record not in self._readable:
            fill(self._records, record, read=_storage(ring).read.address)
            if ring.pieces > 1 and not single:
                fill(self._records, record, join=planes.join_frames.address)
            if ring.is_packed:
                nbytes = packed.cache_bytes(1 if single else ring.stack, ring.frame_bytes)
                fill(self._records, record, unpacked=self._scratch.keep(aligned_zeros(nbytes)))
            self._readable.add(record)
        return self.address(record)

    def read_frames(self, number: int, ids: np.ndarray, target: np.ndarray, stride: int) -> int:
        """Copy single frames into bytes, `stride` apart. Return how many ids became `LOST`."""
        return stacks.read_frames.run(self.for_reading(number, single=True), ids, target, stride)


def _storage(ring: FrameRing) -> ModuleType:
    return packed if ring.is_packed else plain
