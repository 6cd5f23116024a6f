"""One thread's description of a block for the kernels, with that thread's scratch memory."""

import numpy as np

from shmreplay.kernels import inputs, layout, tables
from shmreplay.kernels.layout import SEAT_WORDS, WORD
from shmreplay.schema.leaves import Leaf
from shmreplay.settings import Proportional
from shmreplay.store.seats import claim_of
from shmreplay.store.store import Store
from shmreplay.support import activity
from shmreplay.support.arrays import address_of, squeezed

_FLOAT32_ROOM = 16_384  # Larger float64 inputs are converted by NumPy.
_SCALAR_ROOM = 16


def fill(table: np.ndarray, index: int, **members: float) -> None:
    record = table[index]
    for name, value in members.items():
        record[name] = value


class KernelContext:
    """Kernels get `address`. Every address in the tables is valid for as long as this lives."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.stream_bytes = tables.STREAM.itemsize
        self._kept: list[np.ndarray] = []
        self._base = address_of(store.block.body)
        leaves = store.settings.schema.leaves
        self._numbers = {leaf: number for number, leaf in enumerate(leaves)}
        self._columns = np.zeros(len(leaves), tables.COLUMN)
        self._rings = np.zeros(len(store.layout.rings), tables.RING)
        for number, leaf in enumerate(leaves):
            self._describe_column(number, leaf)
        for number, ring in enumerate(store.layout.rings):
            self._describe_ring(number, ring)
        self._watch_observations()
        self.record = np.zeros(1, tables.CONTEXT)
        self._describe_block()
        self.address = address_of(self.record)

    def ring_address(self, number: int) -> int:
        return address_of(self._rings) + number * tables.RING.itemsize

    def ring_of(self, leaf: Leaf) -> int:
        """The address of the ring that holds a field's frames, or 0."""
        return int(self._columns["ring"][self._numbers[leaf]])

    def _column(self, leaf: Leaf | None) -> int:
        if leaf is None:
            return 0
        return address_of(self._columns) + self._numbers[leaf] * tables.COLUMN.itemsize

    def _keep(self, array: np.ndarray) -> int:
        self._kept.append(array)
        return address_of(array)

    def _carry(self, nbytes: int) -> int:
        """Make room in every stream's state."""
        offset = self.stream_bytes
        self.stream_bytes = layout.align(offset + nbytes, WORD)
        return offset

    def _describe_column(self, number: int, leaf: Leaf) -> None:
        dtype, axes = leaf.field.dtype, squeezed(leaf.field.shape)
        room = _FLOAT32_ROOM if dtype == np.float32 else _SCALAR_ROOM
        fill(
            self._columns,
            number,
            offset=self.store.layout.offsets[leaf],
            nbytes=leaf.nbytes,
            size=leaf.size,
            itemsize=dtype.itemsize,
            kind=ord(dtype.kind),
            scalar_type=id(dtype.type),
            axes=self._keep(np.array(axes, np.int64)),
            axis_count=len(axes),
            converted=self._keep(np.empty(room, np.uint8)),
            converted_bytes=room,
        )

    def _describe_ring(self, number: int, ring: layout.FrameRing) -> None:
        for leaf in ring.leaves:
            fill(self._columns, self._numbers[leaf], ring=self.ring_address(number))
        field, twin = (*ring.leaves, None)[:2]
        fill(
            self._rings,
            number,
            head=self._base + ring.head,
            tags=self._base + ring.tags,
            frames=self._base + ring.frames,
            slots=ring.slots,
            frame_bytes=ring.frame_bytes,
            stack=ring.stack,
            pieces=ring.pieces,
            column=self._column(field),
            twin=self._column(twin),
            carry=self._carry(WORD * ring.stack),
            watched=twin is not None and ring.leaves[0].path[0] == "obs",
            planes=self._keep(np.empty(ring.leaves[0].nbytes * (ring.pieces > 1), np.uint8)),
            addresses=self._keep(np.empty(2 * ring.stack, np.int64)),
        )

    def _watch_observations(self) -> None:
        """Have `obs` compared with the last `next_obs`, where no shared ring does so already."""
        for leaf, number in self._numbers.items():
            twin = self.store.settings.schema.twin(leaf) if leaf.path[0] == "obs" else None
            if twin and not 0 != self.ring_of(leaf) == self.ring_of(twin):
                fill(self._columns, number, twin=self._column(twin), carry=self._carry(leaf.nbytes))

    def _describe_block(self) -> None:
        settings, places, seats = self.store.settings, self.store.layout, self.store.seats
        schema = settings.schema
        trees = np.zeros(layout.HIGHEST_TREE + 1, np.int64)
        for kind, offset in places.trees.items():
            trees[kind] = self._base + offset
        # Without a seat, nobody else can see the block yet, or this handle only looks.
        seat = np.zeros(SEAT_WORDS, np.int64) if seats.own is None else seats.table[seats.own]
        fill(
            self.record,
            0,
            control=self._base + places.control,
            seat=self._keep(seat),
            claim=claim_of(seats.own or 0),
            rows=self._base + places.rows,
            slot_bytes=places.slot_bytes,
            value_bytes=schema.value_bytes,
            capacity=settings.capacity,
            prioritized=settings.priority is not None,
            trees=self._keep(trees),
            levels=self._keep(np.array(places.levels, np.int64)),
            depth=len(places.levels) - 1,
            columns=address_of(self._columns),
            column_count=len(self._columns),
            rings=address_of(self._rings),
            ring_count=len(self._rings),
            reward=self._column(schema.reward),
            terminated=self._column(schema.terminated),
            truncated=self._column(schema.truncated),
            agents=max((flag.size for flag in schema.flags), default=0),
            known_objects=address_of(inputs.KNOWN_OBJECTS),
            tally=self._keep(activity.words[activity.ROWS :]),
            priority_limit=settings.priority_limit,
        )
        if isinstance(settings.priority, Proportional):
            fill(self.record, 0, alpha=settings.priority.alpha, eps=settings.priority.eps)
