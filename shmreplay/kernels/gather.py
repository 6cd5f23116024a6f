"""Copying rows, and n-step windows, into a batch's slab.

A gather is bound by cache misses. So while one row is copied, later ones are prefetched, and
their links are followed one hop at a time as they arrive.
"""

import numpy as np

from shmreplay.kernels import atomics, ring
from shmreplay.kernels.frames import read_stack
from shmreplay.kernels.jit import FLOAT, INT, INTS, inline, kernel
from shmreplay.kernels.links import follow_link
from shmreplay.kernels.numbers import all_flagged, flag_is_set, read_number, write_float
from shmreplay.kernels.raw import (
    CACHE_LINE,
    CHUNK,
    copy_bytes,
    float32s,
    float64s,
    int64s,
    prefetch,
    scratch,
    zero_bytes,
)
from shmreplay.kernels.tables import (
    LOST,
    PADDING,
    Record,
    column_at,
    context_at,
    output_at,
    plan_at,
    ring_at,
)
from shmreplay.memory.layout import NEXT

_PREFETCH_BYTES = 512
_ROWS_PER_MISS = 12  # About as many rows are copied while one cache miss is served.
_PREFETCHED_STEPS = CHUNK // _ROWS_PER_MISS - 1


@inline
def _row_of(context: Record, lap: int, row_id: int) -> int:
    """`ring.row_of`, without a division for ids within two laps of `lap`, the id of a slot 0."""
    slot = np.uint64(row_id - lap)
    slot = min(slot, slot - np.uint64(context.capacity))
    if slot >= np.uint64(context.capacity):
        return ring.row_of(context, row_id)
    return context.rows + int(np.int64(slot)) * context.row_bytes


@inline
def _prefetch_bytes(row: int, nbytes: int) -> None:
    """The branches depend on the size alone, never on the alignment, so they are predicted."""
    last = min(nbytes, _PREFETCH_BYTES) - 1
    for offset in range(0, _PREFETCH_BYTES, CACHE_LINE):
        if offset >= last:
            break
        prefetch(row + offset)
    prefetch(row + last)


@inline
def _walk_window(
    context: Record,
    lap: int,
    plan: Record,
    slab: int,
    place: int,
    row: int,
    row_id: int,
    n_step: int,
    gamma: float,
) -> tuple[int, int]:
    """Write a window's return, discount and length; return its last row and id, or `LOST`."""
    reward = column_at(context.reward, 0)
    size, sums = reward.size, float64s(plan.sums)
    steps, power = 1, 1.0
    total = read_number(reward, row, 0)  # Of the first item, which is usually the only one.
    for item in range(1, size):
        sums[item] = read_number(reward, row, item)
    while steps < n_step:
        successor, ended = follow_link(row, row_id)
        if successor == PADDING or ended:
            break
        if not ring.still_holds(row, row_id):
            return row, LOST
        row, row_id = _row_of(context, lap, successor), successor
        if not ring.holds(row, row_id):
            return row, LOST
        steps, power = steps + 1, power * gamma
        total += power * read_number(reward, row, 0)
        for item in range(1, size):
            sums[item] += power * read_number(reward, row, item)
    sums[0] = total
    int64s(slab + plan.steps)[place] = steps
    for item in range(size):
        if plan.rewards_per_flag:
            terminated = flag_is_set(context.terminated, row, item // plan.rewards_per_flag)
        else:
            terminated = all_flagged(context, row, np.int64(0))
        cell = place * size + item
        float32s(slab + plan.discount)[cell] = 0.0 if terminated else power * gamma
        if plan.reward >= 0:
            target = slab + plan.reward + cell * plan.reward_itemsize
            write_float(target, plan.reward_itemsize, sums[item])
    return row, row_id


@inline
def _copy_row(
    context: Record,
    lap: int,
    plan: Record,
    slab: int,
    place: int,
    row_id: int,
    n_step: int,
    gamma: float,
) -> bool:
    """On False, discard what was written."""
    row = _row_of(context, lap, row_id)
    if not ring.holds(row, row_id):
        return False
    last, last_id = row, row_id
    if plan.steps >= 0:
        last, last_id = _walk_window(context, lap, plan, slab, place, row, row_id, n_step, gamma)
        if last_id == LOST:
            return False
    for number in range(plan.output_count):
        output = output_at(plan.outputs, number)
        source = (last if output.from_last else row) + output.offset
        target = slab + output.target + place * output.nbytes
        if not output.ring:
            copy_bytes(target, source, output.nbytes)
        elif not read_stack(ring_at(output.ring, 0), int64s(source), target):
            return False
    return ring.still_holds(row, row_id) and ring.still_holds(last, last_id)


@kernel(INT, INT, INT, INTS, INTS, INT, FLOAT)
def gather(
    address: int,
    plan_address: int,
    slab: int,
    ids: np.ndarray,
    chosen: np.ndarray,
    n_step: int,
    gamma: float,
) -> int:
    """Fetch `ids`, or those at the positions `chosen`; return how many became `LOST`."""
    context, plan = context_at(address, 0), plan_at(plan_address, 0)
    total = len(chosen) if len(chosen) else len(ids)
    lowest, _ = ring.live_range(context)
    lap = lowest - ring.slot_of(context, lowest)
    steps = min(n_step, _PREFETCHED_STEPS)
    reached = scratch()  # By position: the row that its prefetching has come to. Only a hint.
    lost = 0
    for position in range(-steps * _ROWS_PER_MISS, total):
        ahead = position + steps * _ROWS_PER_MISS
        if ahead < total:
            row = _row_of(context, lap, ids[chosen[ahead] if len(chosen) else ahead])
            reached[ahead & CHUNK - 1] = row
            _prefetch_bytes(row, context.row_bytes)
        for step in range(1, steps):
            ahead -= _ROWS_PER_MISS
            if 0 <= ahead < total:
                link = atomics.load_relaxed(reached[ahead & CHUNK - 1] + NEXT)
                row = reached[ahead & CHUNK - 1] = _row_of(context, lap, link >> 1)
                _prefetch_bytes(row, plan.last_bytes if step == n_step - 1 else plan.step_bytes)
        if position < 0:
            continue
        place = chosen[position] if len(chosen) else position
        row_id = ids[place]
        if row_id == PADDING:
            for number in range(plan.output_count):
                output = output_at(plan.outputs, number)
                zero_bytes(slab + output.target + place * output.nbytes, output.nbytes)
        elif row_id < lowest or not _copy_row(
            context, lap, plan, slab, place, row_id, n_step, gamma
        ):
            ids[place] = LOST
            lost += 1
    return lost
