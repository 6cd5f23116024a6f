"""The tables by which the gather kernel fills a layout's arrays from one buffer."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from shmreplay.errors import SchemaError
from shmreplay.kernels import gather as kernels
from shmreplay.kernels.layout import PREVIOUS_LINK, STAMP, WORD, stored_bytes
from shmreplay.kernels.raw import CHUNK
from shmreplay.kernels.tables import fill
from shmreplay.sampling.slab import Layout
from shmreplay.schema.leaves import Schema
from shmreplay.store.context import KernelContext
from shmreplay.support.arrays import address_of, squeezed

# `(slab.address, ids, positions, n_step, gamma)`: copy the rows at these positions of `ids`, or all
# if none are given. Ids whose rows are not whole become `LOST`, and it returns how many did.
Copy = Callable[[int, np.ndarray, np.ndarray, int, float], int]

ROWS = -1  # In the place of a ring's number, for the fields that come by their row's stamp.

_CACHED_BYTES = 8 << 20  # A larger batch would not stay in the cache until it is read.
_CHUNK_BYTES = 1 << 19  # Keeps short the time in which a large row can be overwritten.
# A window's rows are evenly spaced, so many would compete for the same few sets of the cache.
_WINDOW_CHUNK = 8


class Gather:
    """For the drawn rows, or for the `later` ones. `copy` is for one thread at a time."""

    def __init__(
        self, layout: Layout, context: KernelContext, later: bool, held: bool = False
    ) -> None:
        schema, offsets = context.store.settings.schema, context.store.layout.offsets
        self._record = np.zeros(1, kernels.GATHER)
        self.context, self.later, self.held = context, later, held
        self.copy: Copy = partial(kernels.gather.run, address_of(self._record))
        self._set(context=context.address, reward=-1, streaming=layout.nbytes > _CACHED_BYTES)
        self._set(held=held)
        sums, by_id = layout.contents.returns and not later, layout.contents.by_id
        step_bytes = self._describe_returns(layout, context) if sums else 0
        columns, stacks, changing = [], [], []
        self.stacks_of_ids: dict[int, list[int]] = {}  # By ring, the arrays that get ids.
        ends = [PREVIOUS_LINK + WORD] * 2  # How far the first and the last row are read.
        for path, number in (layout.later if later else layout.fields).items():
            leaf = schema.by_path[path]
            place = schema.from_last_step(leaf), number, 0
            if path in by_id.rows:
                if layout.indexes[number] == number:
                    self.stacks_of_ids.setdefault(ROWS, []).append(number)
                    columns.append((STAMP, WORD, 0, *place))
                continue
            ends[place[0]] = max(ends[place[0]], offsets[leaf] + stored_bytes(leaf))
            if path in by_id.stacks:
                self.stacks_of_ids.setdefault(context.rings.numbers[leaf], []).append(number)
            if sums and leaf is schema.reward:
                self._set(reward=number, reward_itemsize=layout.forms[number][1].itemsize)
                if leaf.field.mutable:
                    self._rewards = np.empty(leaf.size)
                    self._set(step_rewards=address_of(self._rewards))
            elif leaf.field.mutable:
                changing.append((offsets[leaf], leaf.nbytes, 0, *place))
            elif leaf in context.rings.numbers and path not in by_id.stacks:
                ring = context.rings.for_reading(context.rings.numbers[leaf])
                stacks.append((offsets[leaf], leaf.nbytes, ring, *place))
            else:
                columns.append((offsets[leaf], stored_bytes(leaf), 0, *place))
        stacks.sort(key=lambda output: output[2])
        self._outputs = outputs = np.array(columns + stacks + changing, kernels.OUTPUT)
        # The second stack of a ring is mostly in the cache, which leaves time to prefetch.
        rings = outputs["ring"]
        twins = np.flatnonzero((rings[1:] == rings[:-1]) & (rings[1:] != 0)) + 1
        outputs["warms"][twins] = outputs["offset"][twins - 1]
        self._set(outputs=address_of(outputs), output_count=len(outputs))
        self._set(column_count=len(columns), fixed_count=len(columns) + len(stacks))
        self._set(step_bytes=step_bytes, last_bytes=max(step_bytes, ends[True]))
        self._set(
            first_bytes=context.store.layout.slot_bytes if changing else max(step_bytes, *ends)
        )
        chunk = max(1, min(CHUNK, _CHUNK_BYTES // max(outputs["nbytes"].sum(), 1)))
        if layout.contents.windows and not stacks:
            chunk = min(chunk, _WINDOW_CHUNK)
            self._set(look_ahead=2 * chunk)
        self._set(chunk=chunk)
        if changing or self._record["step_rewards"][0]:
            self._set(copy_mutable=kernels.copy_mutable.address)

    def _set(self, **members: float) -> None:
        fill(self._record, 0, **members)

    def _describe_returns(self, layout: Layout, context: KernelContext) -> int:
        """Return how much of a row the reward and the flags take, which lie before it."""
        schema, offsets = context.store.settings.schema, context.store.layout.offsets
        reward, per_flag = schema.reward, _rewards_per_flag(schema)
        assert reward
        discount, steps = layout.attributes["discount"], layout.attributes["steps"]
        if layout.forms[discount][0] != layout.shape + reward.field.shape:
            raise ValueError("gamma needs 'reward' to have one shape in all the buffers of a Mix")
        chunk = max(1, min(math.prod(layout.shape), CHUNK))
        self._sums, self._powers = np.empty(chunk * reward.size), np.empty(chunk)
        self._set(
            walk_windows=kernels.walk_windows.address,
            discount=discount,
            steps=steps,
            rewards_per_flag=per_flag,
            sums=address_of(self._sums),
            powers=address_of(self._powers),
        )
        return offsets[reward] + reward.nbytes


def _rewards_per_flag(schema: Schema) -> int:
    """Also checks that returns can be had at all."""
    reward, flag = schema.reward, schema.terminated
    if not reward or not schema.flags:
        advice = "".join(f" {lookalike.advice}" for lookalike in schema.lookalikes)
        raise SchemaError(
            "gamma needs a 'reward' field and a 'terminated', 'done' or 'truncated' field, "
            f"but the fields are {list(schema.fields)}.{advice}"
        )
    if not flag or not (agents := squeezed(flag.field.shape)):
        return 0
    if reward.size > 1 and squeezed(reward.field.shape)[: len(agents)] != agents:
        raise ValueError(
            f"gamma needs 'reward' to be one number or to start with the agent axes of "
            f"{flag.label!r}, {flag.field.shape}; it has shape {reward.field.shape}"
        )
    return reward.size // flag.size
