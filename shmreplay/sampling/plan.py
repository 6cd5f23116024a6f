"""The layout of a batch in one slab of memory, and the reuse of slabs that nobody holds."""

import math
from collections.abc import Callable
from sys import getrefcount
from types import SimpleNamespace
from typing import Any

import numpy as np

from shmreplay.batch import Batch, Odds
from shmreplay.kernels import tables
from shmreplay.kernels.layout import align, stored_bytes
from shmreplay.kernels.raw import CACHE_LINE, CHUNK
from shmreplay.schema.leaves import Leaf, Schema
from shmreplay.store.context import KernelContext, fill
from shmreplay.support.arrays import address_of, squeezed
from shmreplay.support.nested import nest

Allocate = Callable[[int], np.ndarray]

# What a batch has besides fields and weights.
PLAIN, RETURNS, WINDOWS = range(3)

POOL_BYTES = 256 << 20
_POOLED_SLABS = 8
_CACHED_BYTES = 8 << 20  # A larger batch would not stay in the cache until it is read.

_view = np.ndarray.view
_probe = SimpleNamespace(memory=object())
_ONE_HOLDER = getrefcount(_probe.memory)


class Pool:
    """How much memory all of a thread's plans keep for reuse."""

    nbytes = 0


class Slab:
    """Memory for one batch. Every view of it, and every tensor made from one, holds `memory`."""

    __slots__ = ("address", "arrays", "idle_count", "memory")

    def __init__(self, plan: "Plan", memory: np.ndarray) -> None:
        padding = -address_of(memory) % CACHE_LINE if len(memory) > plan.nbytes else 0
        self.memory = memory
        self.address = address_of(memory) + padding
        self.arrays = [
            np.ndarray(shape, dtype, memory, padding + offset) for shape, dtype, offset in plan.cuts
        ]
        self.idle_count = _ONE_HOLDER + len(self.arrays)


class Plan:
    """`take` gives the arrays of a new batch: the fields, the weights, then two more by `kind`."""

    def __init__(
        self,
        context: KernelContext,
        shape: tuple[int, ...],
        keys: tuple[str, ...] | None,
        kind: int,
        pool: Pool,
    ) -> None:
        schema = context.store.settings.schema
        leaves = schema.select(keys)
        self.shape = shape
        self.nbytes = 0
        self.cuts: list[tuple[tuple[int, ...], np.dtype, int]] = []
        self.slabs: list[Slab] = []
        self._kind = kind
        self._pool = pool
        self._used = False
        self._paths = [leaf.path for leaf in leaves]
        self._names = [leaf.path[0] for leaf in leaves] if schema.flat else None
        self._record = np.zeros(1, tables.PLAN)
        self.address = address_of(self._record)
        fill(self._record, 0, reward=-1, discount=-1, steps=-1)

        outputs = []
        for leaf in leaves:
            field = leaf.field
            if kind == RETURNS and leaf is schema.reward:
                dtype = field.dtype if field.dtype.kind == "f" else np.dtype(np.float32)
                target = self._cut(shape + field.shape, dtype)
                fill(self._record, 0, reward=target, reward_itemsize=dtype.itemsize)
            else:
                source = context.store.layout.offsets[leaf], leaf.nbytes, context.ring_of(leaf)
                target = self._cut(shape + field.shape, field.dtype)
                outputs.append((*source, schema.from_last_step(leaf), target, 0))
        self._describe_outputs(np.array(outputs, tables.OUTPUT))
        self.weights_index = len(leaves)
        self.weights_offset = self._cut(shape[:1] if kind == WINDOWS else shape, np.float32)
        if kind == RETURNS:
            self._plan_returns(schema, context.store.layout.offsets)
        elif kind == WINDOWS:
            self._cut(shape, np.bool_)
            self.first_offset = self._cut(shape, np.bool_)
        fill(self._record, 0, streaming=self.nbytes > _CACHED_BYTES)

    def take(self, allocate: Allocate | None) -> tuple[int, list[np.ndarray]]:
        """The address of a slab that nobody else holds, and new views of it."""
        if allocate:
            slab = Slab(self, allocate(self.nbytes)[: self.nbytes])
            return slab.address, slab.arrays
        for slab in self.slabs:
            if getrefcount(slab.memory) == slab.idle_count:
                break
        else:
            slab = Slab(self, np.empty(self.nbytes + CACHE_LINE, np.uint8))
            fits = len(self.slabs) < _POOLED_SLABS and self._pool.nbytes + self.nbytes <= POOL_BYTES
            if self._used and fits:  # A call made only once keeps no memory.
                self.slabs.append(slab)
                self._pool.nbytes += self.nbytes
            self._used = True
        return slab.address, [*map(_view, slab.arrays)]

    def batch(self, arrays: list[np.ndarray], ids: np.ndarray, odds: Odds | None = None) -> Batch:
        fields: dict[str, Any]
        if self._names is None:
            fields = nest(zip(self._paths, arrays))  # noqa: B905
        else:
            fields = dict(zip(self._names, arrays))  # noqa: B905
        if self._kind == PLAIN:
            return Batch(fields, ids, odds, arrays[-1])
        if self._kind == RETURNS:
            return Batch(fields, ids, odds, arrays[-3], arrays[-2], arrays[-1])
        return Batch(fields, ids, odds, arrays[-3], None, None, arrays[-2], arrays[-1])

    def _cut(self, shape: tuple[int, ...], dtype: Any) -> int:
        offset, dtype = self.nbytes, np.dtype(dtype)
        self.cuts.append((shape, dtype, offset))
        self.nbytes = align(offset + math.prod(shape) * dtype.itemsize, CACHE_LINE)
        return offset

    def _describe_outputs(self, outputs: np.ndarray) -> None:
        self._outputs = outputs = outputs[outputs["ring"].argsort(kind="stable")]
        rings = outputs["ring"]
        # The second stack of a ring is mostly in the cache, which leaves time to prefetch.
        twins = np.flatnonzero((rings[1:] == rings[:-1]) & (rings[1:] != 0)) + 1
        outputs["warms"][twins] = outputs["offset"][twins - 1]
        fill(
            self._record,
            0,
            outputs=address_of(outputs),
            output_count=len(outputs),
            column_count=int((rings == 0).sum()),
        )

    def _plan_returns(self, schema: Schema, offsets: dict[Leaf, int]) -> None:
        reward, flag = schema.reward, schema.terminated
        if not reward or not schema.flags:
            raise ValueError(
                "gamma needs a 'reward' field and a 'terminated', 'done' or 'truncated' field, "
                f"but the fields are {list(schema.fields)}"
            )
        per_flag = 0
        if flag and (agents := squeezed(flag.field.shape)):
            if reward.size > 1 and squeezed(reward.field.shape)[: len(agents)] != agents:
                raise ValueError(
                    f"gamma needs 'reward' to be one number or to start with the agent axes of "
                    f"{flag.label!r}, {flag.field.shape}; it has shape {reward.field.shape}"
                )
            per_flag = reward.size // flag.size
        chunk = min(math.prod(self.shape), CHUNK)
        self._sums, self._powers = np.empty(chunk * reward.size), np.empty(chunk)
        from_last = [reward, *filter(schema.from_last_step, schema.leaves)]
        fill(
            self._record,
            0,
            discount=self._cut(self.shape + reward.field.shape, np.float32),
            steps=self._cut(self.shape, np.int64),
            rewards_per_flag=per_flag,
            sums=address_of(self._sums),
            powers=address_of(self._powers),
            step_bytes=offsets[reward] + reward.nbytes,
            last_bytes=max(offsets[leaf] + stored_bytes(leaf) for leaf in from_last),
        )
