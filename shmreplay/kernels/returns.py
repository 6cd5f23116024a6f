"""The passes over a chunk of rows that only some gathers make: n-step windows, and mutable fields.

The gather has checked the first rows, and afterwards checks both the first and the last.
"""

import numpy as np

from shmreplay.kernels import atomics, mutable, ring
from shmreplay.kernels.flags import all_flagged, any_comes_back, flag_is_set
from shmreplay.kernels.jit import INT, hook, inline
from shmreplay.kernels.links import follow_link
from shmreplay.kernels.numbers import read_number, write_float
from shmreplay.kernels.raw import (
    Pointer,
    copy_bytes,
    float32s,
    float64s,
    int64s,
    prefetch_bytes,
    scratch,
    uint8s,
)
from shmreplay.kernels.tables import (
    BOOLEAN,
    CONTEXT_RECORD,
    FLOATING,
    LOST,
    PADDING,
    PLAN_RECORD,
    Record,
    column_at,
    output_at,
)

_passes, call_pass = hook(CONTEXT_RECORD, PLAN_RECORD, INT)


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
    plan: Record,
    slab: int,
    count: int,
    places: Pointer,
    rows: Pointer,
    powers: Pointer,
) -> None:
    size, sums = column_at(context.reward, 0).size, float64s(plan.sums)
    discounts, flag = float32s(slab + plan.discount), column_at(context.terminated, 0)
    if size == 1 and context.terminated and flag.size == 1 and flag.kind == BOOLEAN:  # Usually.
        offset = flag.offset
        for index in range(count):
            discounts[places[index]] = 0.0 if uint8s(rows[index] + offset)[0] else powers[index]
    else:
        for index in range(count):
            for item in range(size):
                if plan.rewards_per_flag:
                    agent = item // plan.rewards_per_flag
                    terminated = flag_is_set(context.terminated, rows[index], agent)
                else:
                    terminated = all_flagged(context, rows[index], np.int64(0))
                discounts[places[index] * size + item] = 0.0 if terminated else powers[index]
    target, itemsize = slab + plan.reward, plan.reward_itemsize
    for item in range(size if plan.reward >= 0 else 0):
        for index in range(count):
            cell = target + (places[index] * size + item) * itemsize
            write_float(cell, itemsize, sums[index * size + item])


@_passes
def walk_windows(context: Record, plan: Record, total: int) -> int:
    """Find each window's last row, and write its return, discount and length.

    The windows advance together, one hop each, so that their cache misses overlap.
    """
    slab, n_step, gamma, has_agents = plan.slab, plan.n_step, plan.gamma, context.agents > 1
    places, first_rows = int64s(plan.places), int64s(plan.rows)
    rows, ids = int64s(plan.last_rows), int64s(plan.last_ids)
    view = ring.view_from(context, ring.live_range(context)[0])
    reward, sums, lengths = (
        column_at(context.reward, 0),
        float64s(plan.sums),
        int64s(slab + plan.steps),
    )
    walking, powers = scratch(), float64s(plan.powers)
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
        wanted_bytes = plan.last_bytes if steps + 1 == n_step else plan.step_bytes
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
    _write_results(context, plan, slab, total, places, rows, powers)
    return 0


@inline
def _copy_version(
    context: Record, plan: Record, row: int, place: int, step: int, last: int
) -> None:
    """Copy what the batch takes from one step of a window, all from one update of that row."""
    reward, rewards = column_at(context.reward, 0), float64s(plan.step_rewards)
    while True:
        count, fields = mutable.current(context, row)
        for number in range(plan.fixed_count, plan.output_count):
            output = output_at(plan.outputs, number)
            if step == (last if output.from_last else 0):
                target = plan.slab + output.target + place * output.nbytes
                copy_bytes(target, fields + output.offset, output.nbytes)
        for item in range(reward.size if plan.step_rewards else 0):
            rewards[item] = read_number(reward, fields, item)
        if mutable.still_current(context, row, count):
            return


@_passes
def copy_mutable(context: Record, plan: Record, total: int) -> int:
    """Copy the mutable fields. A mutable reward is summed anew, along the windows just found."""
    places, ids = int64s(plan.places), int64s(plan.last_ids)
    size = column_at(context.reward, 0).size if plan.step_rewards else 0
    sums, rewards = float64s(plan.sums), float64s(plan.step_rewards)
    for index in range(total):
        if ids[index] == LOST:
            continue
        place, row = places[index], int64s(plan.rows)[index]
        steps = int64s(plan.slab + plan.steps)[place] if plan.walk_windows else 1
        row_id, power = atomics.load_relaxed(row) - 1, 1.0
        for item in range(size):
            sums[item] = -0.0
        for step in range(steps):
            _copy_version(context, plan, row, place, step, steps - 1)
            for item in range(size):
                sums[item] += power * rewards[item]
            successor, _ = follow_link(row, row_id)
            if not ring.still_holds(row, row_id):
                ids[index] = LOST
                break
            # The walk before this one has seen the successor committed.
            row, row_id, power = ring.row_of(context, successor), successor, power * plan.gamma
        for item in range(size):
            cell = plan.slab + plan.reward + (place * size + item) * plan.reward_itemsize
            write_float(cell, plan.reward_itemsize, sums[item])
    return 0
