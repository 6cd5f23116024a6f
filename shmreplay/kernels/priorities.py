"""Priorities: the word in a row that holds one, and changing it.

The word carries the lap of the row's id and changes by compare-and-swap, so an update that comes
too late cannot land on the slot's next row.
"""

import numpy as np

from shmreplay.kernels import atomics, ring, sumtree
from shmreplay.kernels.jit import GIVEN_FLOAT32S, GIVEN_FLOATS, GIVEN_INTS, INT, inline, kernel
from shmreplay.kernels.layout import HIGHEST_TREE, MAX_SEEN, PRIORITY, SUM_TREE, WORD
from shmreplay.kernels.raw import (
    CHUNK,
    float32_bits,
    int64s,
    prefetch_to_write,
    quotient,
    scratch,
)
from shmreplay.kernels.simd import node_max
from shmreplay.kernels.sumtree import ENTRY, LOW_HALF
from shmreplay.kernels.tables import PADDING, Record, context_at

BAD_PRIORITY = -1
BAD_ID = -2

_ONE = int(np.float32(1).view(np.int32))


@inline
def bits_of(priority: float) -> int:
    """Bit patterns of non-negative floats order like the floats."""
    return float32_bits(abs(priority))  # -0.0 would not.


@inline
def priority_word(context: Record, row_id: int, bits: int) -> int:
    return quotient(row_id, context.capacity) << 32 | bits


@inline
def default_bits(context: Record) -> int:
    """The priority of a row that is added without one."""
    tree = int64s(context.trees)[HIGHEST_TREE]
    if tree:
        highest = node_max(sumtree.top_node(context, tree))
        return highest if highest else _ONE
    return max(atomics.load_relaxed(context.control + WORD * MAX_SEEN), _ONE)


@inline
def note_highest(context: Record, bits: int) -> None:
    if bits > atomics.load_relaxed(context.control + WORD * MAX_SEEN):
        atomics.fetch_max(context.control + WORD * MAX_SEEN, bits)


@inline
def all_valid(priorities: np.ndarray, limit: float) -> bool:
    valid = True
    for index in range(len(priorities)):
        valid &= (priorities[index] >= 0) & (priorities[index] <= limit)
    return valid


@inline
def _set_priority(context: Record, row: int, row_id: int, bits: int) -> bool:
    word = priority_word(context, row_id, bits)
    while ring.holds(row, row_id):
        old = atomics.load_relaxed(row + PRIORITY)
        if (old ^ word) & ~LOW_HALF:
            return False
        if atomics.compare_and_swap(row + PRIORITY, old, word):
            return True
    return False


@kernel(INT, GIVEN_INTS, GIVEN_FLOAT32S, GIVEN_FLOATS)
def update_priorities(
    address: int, ids: np.ndarray, singles: np.ndarray, doubles: np.ndarray
) -> int:
    """Return how many values were applied, or a `BAD_` code if none was because one is bad.

    The values are in one of the two arrays, and the other is empty.
    """
    context = context_at(address, 0)
    lowest, head = ring.live_range(context)
    limit = context.priority_limit
    if not (all_valid(singles, limit) and all_valid(doubles, limit)):
        return BAD_PRIORITY
    for index in range(len(ids)):
        if not PADDING <= ids[index] < head:
            return BAD_ID
    leaves = int64s(context.trees)[SUM_TREE]
    slots = scratch()
    applied, highest = 0, np.int64(0)
    ring.enter(context)
    for start in range(0, len(ids), CHUNK):
        count = min(CHUNK, len(ids) - start)
        for index in range(count):
            slots[index] = ring.slot_of(context, ids[start + index])
            prefetch_to_write(context.rows + slots[index] * context.slot_bytes + PRIORITY)
            prefetch_to_write(leaves + ENTRY * slots[index])
        changed = np.int64(0)
        for index in range(count):
            place = start + index
            row_id, bits = ids[place], bits_of(singles[place] if len(singles) else doubles[place])
            row = context.rows + slots[index] * context.slot_bytes
            if row_id >= lowest and _set_priority(context, row, row_id, bits):
                highest = max(highest, bits)
                slots[changed] = slots[index]
                changed += 1
        note_highest(context, highest)
        sumtree.refresh(context, slots, changed)
        applied += int(changed)
    ring.leave(context)
    return applied
