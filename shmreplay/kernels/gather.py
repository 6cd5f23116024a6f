"""Copying rows, and n-step windows, into a batch's slab.

Rows go a chunk at a time through short loops, which let the processor overlap their cache misses:
find them, check them, walk their windows, copy each column, and check them again.
"""

import numpy as np

from shmreplay.kernels import atomics, ring
from shmreplay.kernels.copying.columns import copy_column
from shmreplay.kernels.frames import operations
from shmreplay.kernels.jit import FLOAT, INT, INTS, inline, kernel, routine
from shmreplay.kernels.raw import (
    address_of_words,
    int64s,
    prefetch_bytes,
    scratch,
    zero_bytes,
)
from shmreplay.kernels.returns import call_pass
from shmreplay.kernels.tables import LOST, PADDING, Record, context_at, output_at, plan_at, ring_at


@routine
def _pad(plan: Record, slab: int, place: int) -> None:
    for number in range(plan.output_count):
        output = output_at(plan.outputs, number)
        zero_bytes(slab + output.target + place * output.nbytes, output.nbytes)


@inline
def _copy_stacks(plan: Record, count: int) -> None:
    """Row by row, so that the frames which a twin shares are still in the cache."""
    places, rows, last_rows = int64s(plan.places), int64s(plan.rows), int64s(plan.last_rows)
    for index in range(count):
        following = rows[min(index + 1, count - 1)]
        for number in range(plan.column_count, plan.fixed_count):
            output = output_at(plan.outputs, number)
            stack = (last_rows[index] if output.from_last else rows[index]) + output.offset
            upcoming = int64s(following + output.warms if output.warms else stack)
            target = plan.slab + output.target + places[index] * output.nbytes
            frames = ring_at(output.ring, 0)
            if not operations.read(
                frames.read, frames, int64s(stack), upcoming, target, plan.streaming
            ):
                int64s(plan.last_ids)[index] = LOST


@kernel(INT, INT, INTS, INTS, INT, FLOAT)
def gather(
    address: int, slab: int, ids: np.ndarray, chosen: np.ndarray, n_step: int, gamma: float
) -> int:
    """Fetch `ids`, or those at the positions `chosen`, by a plan. Return how many became `LOST`."""
    plan = plan_at(address, 0)
    context = context_at(plan.context, 0)
    places, rows, walked, last_ids = scratch(), scratch(), scratch(), scratch()
    windows = plan.walk_windows != 0
    last_rows = walked if windows else rows
    plan.slab, plan.n_step, plan.gamma = slab, n_step, gamma
    plan.places, plan.rows = address_of_words(places), address_of_words(rows)
    plan.last_rows, plan.last_ids = address_of_words(last_rows), address_of_words(last_ids)
    total = len(chosen) if len(chosen) else len(ids)
    chunk, look_ahead = plan.chunk, plan.look_ahead
    lowest, _ = ring.live_range(context)
    view = ring.view_from(context, lowest)
    slot_bytes = context.slot_bytes
    lost = 0
    for start in range(0, total, chunk):
        count = np.int64(0)
        for position in range(start, min(start + chunk, total)):
            place = chosen[position] if len(chosen) else position
            row_id = ids[place]
            if row_id >= lowest:
                row = ring.row_in(view, row_id)
                upcoming = ids[min(place + look_ahead, len(ids) - 1)]
                prefetch_bytes(ring.row_in(view, upcoming) if look_ahead else row, slot_bytes)
                places[count], rows[count], last_ids[count] = place, row, row_id
                count += 1
            elif row_id == PADDING:
                _pad(plan, slab, place)
            else:
                ids[place] = LOST
                lost += 1
        for index in range(count):
            if not ring.holds(rows[index], last_ids[index]):
                last_ids[index] = LOST
        if windows:
            call_pass(plan.walk_windows, context, plan, count)
        for number in range(plan.column_count):
            output = output_at(plan.outputs, number)
            sources = last_rows if output.from_last else rows
            copy_column(slab + output.target, output.nbytes, sources, output.offset, places, count)
        if plan.column_count < plan.fixed_count:
            _copy_stacks(plan, count)
        if plan.copy_mutable:
            call_pass(plan.copy_mutable, context, plan, count)
        for index in range(count):
            whole = last_ids[index] != LOST and ring.still_holds(last_rows[index], last_ids[index])
            if not whole or (windows and not ring.still_holds(rows[index], ids[places[index]])):
                ids[places[index]] = LOST
                lost += 1
    if plan.streaming:
        atomics.fence_full()  # Streamed stores are ordered by nothing weaker.
    return lost
