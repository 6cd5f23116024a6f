"""Copying rows, and n-step windows, into a batch's slab.

Rows go a chunk at a time and column by column: the loops stay simple and predictable, and one
fence ends the reading of a whole chunk.
"""

import numpy as np

from shmreplay.kernels import ring
from shmreplay.kernels.frames import read_stack
from shmreplay.kernels.jit import FLOAT, INT, INTS, inline, kernel, routine
from shmreplay.kernels.links import follow_link
from shmreplay.kernels.numbers import all_flagged, flag_is_set, read_number, write_float
from shmreplay.kernels.raw import (
    CACHE_LINE,
    CHUNK,
    Pointer,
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

_PREFETCH_BYTES = 512
_CHUNK_BYTES = 1 << 18  # Keeps short the time in which a large row can be overwritten.


@inline
def _prefetch_row(context: Record, row: int) -> None:
    end = row + min(context.row_bytes, _PREFETCH_BYTES)
    for line in range(row & -CACHE_LINE, end, CACHE_LINE):
        prefetch(line)


@routine
def _walk_windows(
    context: Record,
    plan: Record,
    slab: int,
    count: int,
    places: Pointer,
    last_rows: Pointer,
    last_ids: Pointer,
    n_step: int,
    gamma: float,
) -> None:
    """Move `last_*` to each window's last row, and write its return, discount and length."""
    reward = column_at(context.reward, 0)
    size, sums = reward.size, float64s(plan.sums)
    walking = scratch()
    for index in range(count):
        walking[index] = index
    steps, power = 0, 1.0
    while count:
        steps += 1
        kept = 0
        for walk in range(count):
            index = walking[walk]
            row, row_id, place = last_rows[index], last_ids[index], places[index]
            if not ring.holds(row, row_id):
                last_ids[index] = LOST
                continue
            for item in range(size):
                earned = read_number(reward, row, item)
                total = earned if steps == 1 else sums[index * size + item] + power * earned
                sums[index * size + item] = total
            successor, ended = follow_link(row, row_id)
            if steps < n_step and successor != PADDING and not ended:
                if not ring.still_holds(row, row_id):
                    last_ids[index] = LOST
                    continue
                last_ids[index], last_rows[index] = successor, ring.row_of(context, successor)
                if steps + 1 < n_step:
                    prefetch(last_rows[index])
                else:
                    _prefetch_row(context, last_rows[index])
                walking[kept] = index
                kept += 1
                continue
            int64s(slab + plan.steps)[place] = steps
            for item in range(size):
                if not plan.rewards_per_flag:
                    terminated = all_flagged(context, row, np.int64(0))
                else:
                    terminated = flag_is_set(context.terminated, row, item // plan.rewards_per_flag)
                cell = place * size + item
                float32s(slab + plan.discount)[cell] = 0.0 if terminated else power * gamma
                if plan.reward >= 0:
                    target = slab + plan.reward + cell * plan.reward_itemsize
                    write_float(target, plan.reward_itemsize, sums[index * size + item])
        count, power = kept, power * gamma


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
    places, rows, last_rows, last_ids = scratch(), scratch(), scratch(), scratch()
    total = len(chosen) if len(chosen) else len(ids)
    chunk = max(1, min(CHUNK, _CHUNK_BYTES // context.value_bytes))
    lowest, _ = ring.live_range(context)
    lost = 0
    for start in range(0, total, chunk):
        count = 0
        for position in range(start, min(start + chunk, total)):
            place = chosen[position] if len(chosen) else position
            row_id = ids[place]
            if row_id >= lowest:
                row = ring.row_of(context, row_id)
                _prefetch_row(context, row)
                places[count], rows[count] = place, row
                count += 1
            elif row_id == PADDING:
                for number in range(plan.output_count):
                    output = output_at(plan.outputs, number)
                    zero_bytes(slab + output.target + place * output.nbytes, output.nbytes)
            else:
                ids[place] = LOST
                lost += 1
        for index in range(count):
            row_id = ids[places[index]]
            last_rows[index] = rows[index]
            last_ids[index] = row_id if ring.holds(rows[index], row_id) else LOST
        if plan.steps >= 0:
            _walk_windows(context, plan, slab, count, places, last_rows, last_ids, n_step, gamma)

        for number in range(plan.output_count):
            output = output_at(plan.outputs, number)
            sources = last_rows if output.from_last else rows
            offset, nbytes, target = output.offset, output.nbytes, slab + output.target
            if output.ring:
                frames = ring_at(output.ring, 0)
                for index in range(count):
                    stack = int64s(sources[index] + offset)
                    if not read_stack(frames, stack, target + places[index] * nbytes):
                        last_ids[index] = LOST
            else:
                for index in range(count):
                    copy_bytes(target + places[index] * nbytes, sources[index] + offset, nbytes)

        for index in range(count):
            place = places[index]
            whole = last_ids[index] != LOST and ring.still_holds(rows[index], ids[place])
            if not whole or not ring.still_holds(last_rows[index], last_ids[index]):
                ids[place] = LOST
                lost += 1
    return lost
