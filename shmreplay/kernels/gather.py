"""Copying rows, and n-step windows, into a batch's slab, which kernels see as a list of addresses.

Rows go a chunk at a time through short loops, which let the processor overlap their cache misses:
find them, check them, walk their windows, copy each column, and check them again. Windows and
mutable fields are hooks, so only the draws that have them pay for them.
"""

import numpy as np

from shmreplay.kernels import atomics, mutable, ring
from shmreplay.kernels.copying.columns import copy_column
from shmreplay.kernels.frames import operations
from shmreplay.kernels.jit import FLOAT, INT, INTS, hook, inline, kernel, routine
from shmreplay.kernels.links import follow_link
from shmreplay.kernels.raw import (
    Pointer,
    address_of_words,
    copy_bytes,
    float32s,
    float64s,
    int64s,
    prefetch_bytes,
    scratch,
    uint8s,
    zero_bytes,
)
from shmreplay.kernels.scalars import (
    all_flagged,
    any_comes_back,
    flag_is_set,
    read_number,
    write_float,
)
from shmreplay.kernels.tables import (
    BOOLEAN,
    CONTEXT_RECORD,
    FLOATING,
    LOST,
    PADDING,
    Record,
    column_at,
    context_at,
    ring_at,
    table,
)

# One array of a batch. While a stack is copied, the next row's stack at `warms` is prefetched.
OUTPUT, _, output_at = table("offset", "nbytes", "ring", "from_last", "target", "warms")

# What a gather writes. Arrays go by their number in the slab; -1 is one that is not wanted.
GATHER, GATHER_RECORD, gather_at = table(
    "context",
    "held",  # Whether a hold keeps the rows, which may then be read after they have expired.
    "outputs",
    "output_count",
    "column_count",  # So many outputs come first and are no stacks. Stacks follow,
    "fixed_count",  # up to here, and the rest are mutable.
    "chunk",  # How many rows go through the loops together,
    "look_ahead",  # and how far ahead of those it prefetches.
    "reward",
    "reward_itemsize",
    "discount",
    "steps",
    "rewards_per_flag",  # 0 if a reward is terminated only when all agents are.
    "sums",  # Room for the returns of a chunk of rows,
    "powers",  # for their discounts,
    "step_rewards",  # and, only if a mutable reward is summed, for one row's.
    "streaming",  # Whether the batch is too large for the cache to keep.
    "first_bytes",  # How much is read of a drawn row,
    "step_bytes",  # of one in the middle of an n-step window,
    "last_bytes",  # and of its last. Memory is the limit, so no more than that is prefetched.
    "walk_windows",  # Hooks.
    "copy_mutable",
    "slab",  # The rest describes the call under way, and its current chunk of rows.
    "n_step",
    "places",  # For each row, its place in the batch,
    "rows",  # its address,
    "last_rows",  # and the address and id of its window's last row. The id may become LOST.
    "last_ids",
    floats=("gamma",),
)

_passes, _call_pass = hook(CONTEXT_RECORD, GATHER_RECORD, INT)


@routine
def _pad(job: Record, slab: int, place: int) -> None:
    for number in range(job.output_count):
        output = output_at(job.outputs, number)
        zero_bytes(int64s(slab)[output.target] + place * output.nbytes, output.nbytes)


@inline
def _copy_stacks(job: Record, count: int) -> None:
    """Row by row, so that the frames which a twin shares are still in the cache."""
    places, rows, last_rows = int64s(job.places), int64s(job.rows), int64s(job.last_rows)
    for index in range(count):
        following = rows[min(index + 1, count - 1)]
        for number in range(job.column_count, job.fixed_count):
            output = output_at(job.outputs, number)
            stack = (last_rows[index] if output.from_last else rows[index]) + output.offset
            upcoming = int64s(following + output.warms if output.warms else stack)
            target = int64s(job.slab)[output.target] + places[index] * output.nbytes
            frames = ring_at(output.ring, 0)
            if not operations.read(
                frames.read, frames, int64s(stack), upcoming, target, job.streaming
            ):
                int64s(job.last_ids)[index] = LOST


@kernel(INT, INT, INTS, INTS, INT, FLOAT)
def gather(
    address: int, slab: int, ids: np.ndarray, chosen: np.ndarray, n_step: int, gamma: float
) -> int:
    """Fetch `ids`, or those at the positions `chosen`. Return how many became `LOST`."""
    job = gather_at(address, 0)
    context = context_at(job.context, 0)
    places, rows, walked, last_ids = scratch(), scratch(), scratch(), scratch()
    windows = job.walk_windows != 0
    last_rows = walked if windows else rows
    job.slab, job.n_step, job.gamma = slab, n_step, gamma
    job.places, job.rows = address_of_words(places), address_of_words(rows)
    job.last_rows, job.last_ids = address_of_words(last_rows), address_of_words(last_ids)
    total = len(chosen) if len(chosen) else len(ids)
    chunk, look_ahead = job.chunk, job.look_ahead
    lowest, _ = ring.live_range(context)
    view = ring.view_from(context, lowest)
    first_bytes, lowest = job.first_bytes, 0 if job.held else lowest
    lost = 0
    for start in range(0, total, chunk):
        count = np.int64(0)
        for position in range(start, min(start + chunk, total)):
            place = chosen[position] if len(chosen) else position
            row_id = ids[place]
            if row_id >= lowest:
                row = ring.row_in(view, row_id)
                upcoming = ids[min(place + look_ahead, len(ids) - 1)]
                prefetch_bytes(ring.row_in(view, upcoming) if look_ahead else row, first_bytes)
                places[count], rows[count], last_ids[count] = place, row, row_id
                count += 1
            elif row_id == PADDING:
                _pad(job, slab, place)
            else:
                ids[place] = LOST
                lost += 1
        for index in range(count):
            if not ring.holds(rows[index], last_ids[index]):
                last_ids[index] = LOST
        if windows:
            _call_pass(job.walk_windows, context, job, count)
        for number in range(job.column_count):
            output = output_at(job.outputs, number)
            sources = last_rows if output.from_last else rows
            copy_column(
                int64s(slab)[output.target], output.nbytes, sources, output.offset, places, count
            )
        if job.column_count < job.fixed_count:
            _copy_stacks(job, count)
        if job.copy_mutable:
            _call_pass(job.copy_mutable, context, job, count)
        for index in range(count):
            whole = last_ids[index] != LOST and ring.still_holds(last_rows[index], last_ids[index])
            if not whole or (windows and not ring.still_holds(rows[index], ids[places[index]])):
                ids[places[index]] = LOST
                lost += 1
    if job.streaming:
        atomics.fence_full()  # Streamed stores are ordered by nothing weaker.
    return lost


@inline
def _add_rewards(
    reward: Record, sums: Pointer, rows: Pointer, walking: Pointer, count: int, power: float
) -> None:
    size, offset = reward.size, reward.offset
    if size == 1 and reward.kind == FLOATING and reward.itemsize == 4:  # Nearly always.
        for walk in range(count):
            sums[walking[walk]] += power * float32s(rows[walking[walk]] + offset)[0]
        return
    for walk in range(count):
        index = walking[walk]
        for item in range(size):
            sums[index * size + item] += power * read_number(reward, rows[index], item)


@inline
def _write_results(
    context: Record,
    job: Record,
    slab: int,
    count: int,
    places: Pointer,
    rows: Pointer,
    powers: Pointer,
) -> None:
    size, sums = column_at(context.reward, 0).size, float64s(job.sums)
    discounts, flag = float32s(int64s(slab)[job.discount]), column_at(context.terminated, 0)
    if size == 1 and context.terminated and flag.size == 1 and flag.kind == BOOLEAN:  # Usually.
        offset = flag.offset
        for index in range(count):
            discounts[places[index]] = 0.0 if uint8s(rows[index] + offset)[0] else powers[index]
    else:
        for index in range(count):
            for item in range(size):
                if job.rewards_per_flag:
                    agent = item // job.rewards_per_flag
                    terminated = flag_is_set(context.terminated, rows[index], agent)
                else:
                    terminated = all_flagged(context, rows[index], np.int64(0))
                discounts[places[index] * size + item] = 0.0 if terminated else powers[index]
    target, itemsize = int64s(slab)[max(job.reward, 0)], job.reward_itemsize
    for item in range(size if job.reward >= 0 else 0):
        for index in range(count):
            cell = target + (places[index] * size + item) * itemsize
            write_float(cell, itemsize, sums[index * size + item])


@_passes
def walk_windows(context: Record, job: Record, total: int) -> int:
    """Find each window's last row, and write its return, discount and length.

    The windows advance together, one hop each, so that their cache misses overlap.
    """
    slab, n_step, gamma, has_agents = job.slab, job.n_step, job.gamma, context.agents > 1
    places, first_rows = int64s(job.places), int64s(job.rows)
    rows, ids = int64s(job.last_rows), int64s(job.last_ids)
    view = ring.view_from(context, ring.live_range(context)[0])
    reward, sums, lengths = (
        column_at(context.reward, 0),
        float64s(job.sums),
        int64s(int64s(slab)[job.steps]),
    )
    walking, powers = scratch(), float64s(job.powers)
    count = 0
    for index in range(total):
        rows[index], walking[count] = first_rows[index], index
        count += ids[index] != LOST
    for cell in range(total * reward.size):
        sums[cell] = -0.0  # Unlike 0.0, it changes no bit of what is added to it.
    steps, power = 0, 1.0
    while count:
        _add_rewards(reward, sums, rows, walking, count, power)
        steps, power = steps + 1, power * gamma
        wanted_bytes = job.last_bytes if steps + 1 == n_step else job.step_bytes
        moved = 0
        for walk in range(count):
            index = walking[walk]
            row, row_id = rows[index], ids[index]
            successor, ended = follow_link(row, row_id)
            ended |= steps == n_step or successor == PADDING
            if has_agents and not ended:  # One that plays again would get its next life's rewards.
                following = ring.row_in(view, successor)
                ended = any_comes_back(context, row, following)
                if ended and not ring.still_holds(following, successor):
                    ids[index] = LOST
            if ended:
                lengths[places[index]], powers[index] = steps, power
            elif ring.still_holds(row, row_id):
                rows[index], ids[index] = ring.row_in(view, successor), successor
                prefetch_bytes(rows[index], wanted_bytes)
                walking[moved] = index
                moved += 1
            else:
                ids[index] = LOST
        count = 0
        for walk in range(moved):
            index = walking[count] = walking[walk]
            if ring.holds(rows[index], ids[index]):
                count += 1
            else:
                ids[index] = LOST
    _write_results(context, job, slab, total, places, rows, powers)
    return 0


@inline
def _copy_version(context: Record, job: Record, row: int, place: int, step: int, last: int) -> None:
    """Copy what the batch takes from one step of a window, all from one update of that row."""
    reward, rewards = column_at(context.reward, 0), float64s(job.step_rewards)
    while True:
        count, fields = mutable.current(context, row)
        for number in range(job.fixed_count, job.output_count):
            output = output_at(job.outputs, number)
            if step == (last if output.from_last else 0):
                target = int64s(job.slab)[output.target] + place * output.nbytes
                copy_bytes(target, fields + output.offset, output.nbytes)
        for item in range(reward.size if job.step_rewards else 0):
            rewards[item] = read_number(reward, fields, item)
        if mutable.still_current(context, row, count):
            return


@_passes
def copy_mutable(context: Record, job: Record, total: int) -> int:
    """Copy the mutable fields. A mutable reward is summed anew, along the windows just found."""
    places, ids = int64s(job.places), int64s(job.last_ids)
    size = column_at(context.reward, 0).size if job.step_rewards else 0
    sums, rewards = float64s(job.sums), float64s(job.step_rewards)
    for index in range(total):
        if ids[index] == LOST:
            continue
        place, row = places[index], int64s(job.rows)[index]
        steps = int64s(int64s(job.slab)[job.steps])[place] if job.walk_windows else 1
        row_id, power = atomics.load_relaxed(row) - 1, 1.0
        for item in range(size):
            sums[item] = -0.0
        for step in range(steps):
            _copy_version(context, job, row, place, step, steps - 1)
            for item in range(size):
                sums[item] += power * rewards[item]
            successor, _ = follow_link(row, row_id)
            if not ring.still_holds(row, row_id):
                ids[index] = LOST
                break
            # The walk before this one has seen the successor committed.
            row, row_id, power = ring.row_of(context, successor), successor, power * job.gamma
        for item in range(size):
            cell = int64s(job.slab)[job.reward] + (place * size + item) * job.reward_itemsize
            write_float(cell, job.reward_itemsize, sums[item])
    return 0
