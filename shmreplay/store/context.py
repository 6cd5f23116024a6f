"""One thread's description of a block for the kernels, with that thread's scratch memory."""

import numpy as np

from shmreplay.kernels import inputs, layout, sumtree, tables, upkeep
from shmreplay.kernels.layout import SEAT_WORDS
from shmreplay.kernels.tables import fill
from shmreplay.schema.leaves import Leaf
from shmreplay.settings import Proportional
from shmreplay.store.rings import Rings, Scratch
from shmreplay.store.seats import claim_of
from shmreplay.store.store import Store
from shmreplay.support import activity
from shmreplay.support.arrays import address_of, squeezed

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
        if store.layout.trees or store.layout.rings:
            upkeep.tidy.run  # noqa: B018 - Now, so that no repair has to compile it.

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
            version_word=places.version_word,
            copy_bytes=places.copy_bytes,
            known_objects=address_of(inputs.KNOWN_OBJECTS),
            tally=keep(activity.words[activity.ROWS :]),
            priority_limit=settings.priority_limit,
        )
        if isinstance(settings.priority, Proportional):
            fill(self.record, 0, alpha=settings.priority.alpha, eps=settings.priority.eps)
