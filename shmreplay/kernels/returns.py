"""N-step windows. Those of a chunk advance together, one hop each, so that their misses overlap."""

import numpy as np

from shmreplay.kernels import ring
from shmreplay.kernels.jit import inline, routine
from shmreplay.kernels.links import follow_link
from shmreplay.kernels.numbers import (
    BOOLEAN,
    FLOATING,
    all_flagged,
    flag_is_set,
    read_number,
    write_float,
)
from shmreplay.kernels.raw import (
    Pointer,
    float32s,
    float64s,
    int64s,
    prefetch_bytes,
    scratch,
    uint8s,
)
from shmreplay.kernels.tables import LOST, PADDING, Record, column_at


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


@routine
def walk_windows(
    context: Record,
    plan: Record,
    view: ring.View,
    slab: int,
    total: int,
    places: Pointer,
    first_rows: Pointer,
    rows: Pointer,
    ids: Pointer,
    n_step: int,
    gamma: float,
) -> None:
    """Move `rows` and `ids` to each window's last row, and write its return, discount and length.

    The caller has checked the first rows, and afterwards checks both the first and the last.
    """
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
            if steps == n_step or successor == PADDING or ended:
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
