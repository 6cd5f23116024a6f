"""The shared 16-ary trees over the rows' priorities, and how they are kept true without a lock.

Only the rows hold priorities. A leaf is derived from its row and a parent from its children:
stored, then checked again after a full fence. Whoever stores last thus either sees every earlier
change to the inputs, or is followed by the process that made one. Nothing is adjusted by a
difference, so no error builds up.

The sum tree holds masses. The other two are maximum trees over bit patterns: of the priority,
and of the mass in reverse order, which finds the smallest positive mass.
"""

import numpy as np

from shmreplay.kernels import atomics, ring
from shmreplay.kernels.jit import INT, WORDS, hook, inline, routine
from shmreplay.kernels.layout import (
    FAN_OUT,
    FLOOR,
    HIGHEST_TREE,
    PRIORITY,
    RAREST_TREE,
    SUM_TREE,
    WORD,
)
from shmreplay.kernels.raw import (
    CHUNK,
    Pointer,
    float32_bits,
    float32_from_bits,
    int64s,
    prefetch,
    scratch,
)
from shmreplay.kernels.simd import node_max, node_sum, power
from shmreplay.kernels.tables import CONTEXT_RECORD, Record

ENTRY = 4
NODE = FAN_OUT * ENTRY
LOW_HALF = 0xFFFFFFFF
REVERSED = 0x7FFFFFFF

_NOT_LIVE = -1
SMALLEST_MASS = float(np.finfo(np.float32).smallest_normal)


@inline
def _mass_bits(bits: int, eps: float, alpha: float) -> int:
    base = float32_from_bits(bits) + eps
    # A positive priority must not underflow to never.
    mass = max(power(max(base, SMALLEST_MASS), alpha), SMALLEST_MASS)
    return float32_bits(mass) if (bits != _NOT_LIVE) & (base != 0) else 0


@inline
def level_at(context: Record, tree: int, level: int) -> int:
    return tree + ENTRY * int64s(context.levels)[level]


@inline
def node_count(context: Record, level: int) -> int:
    starts = int64s(context.levels)
    return (starts[level + 1] - starts[level]) // FAN_OUT


@inline
def top_node(context: Record, tree: int) -> int:
    return level_at(context, tree, context.depth - 1)


@inline
def _priority_bits(context: Record, slot: int, lowest: int) -> int:
    row = context.rows + slot * context.slot_bytes
    # Pairs with the store in commit(), which follows the row's first priority.
    if atomics.load_acquire(row) <= lowest:
        return _NOT_LIVE
    return atomics.load_relaxed(row + PRIORITY) & LOW_HALF


@inline
def _set_leaves(context: Record, slots: Pointer, bits: Pointer, count: int) -> None:
    trees, masses, eps, alpha = int64s(context.trees), scratch(), context.eps, context.alpha
    for index in range(count):
        masses[index] = _mass_bits(bits[index], eps, alpha)
    for index in range(count):
        leaf, mass = ENTRY * slots[index], masses[index]
        atomics.store_entry(trees[SUM_TREE] + leaf, mass)
        if trees[RAREST_TREE]:
            atomics.store_entry(trees[RAREST_TREE] + leaf, REVERSED - mass if mass else 0)
        if trees[HIGHEST_TREE]:
            atomics.store_entry(trees[HIGHEST_TREE] + leaf, max(bits[index], 0))


@inline
def _summary(kind: int, node: int) -> int:
    return node_sum(node) if kind == SUM_TREE else node_max(node)


@inline
def _parents_of(entries: Pointer, count: int, nodes: int) -> int:
    """Replace entries by the nodes that hold them, with few repeats; return how many."""
    kept = 0
    for index in range(count):
        node = entries[index] // FAN_OUT
        if kept == 0 or entries[kept - 1] != node:
            entries[kept] = node
            kept += 1
    if kept < nodes:
        return kept
    for node in range(nodes):
        entries[node] = node
    return nodes


_refreshes, _call_refresh = hook(CONTEXT_RECORD, WORDS, INT)


@_refreshes
def refresh_trees(context: Record, slots: Pointer, count: int) -> int:
    trees = int64s(context.trees)
    # Each fence here pairs with the same fence in another call: of two that store and then
    # read what the other stored, at least one sees it. The first covers the caller's change.
    atomics.fence_full()
    used = scratch()
    lowest, _ = ring.live_range(context)
    for index in range(count):
        used[index] = _priority_bits(context, slots[index], lowest)
    stale = True
    while stale:
        _set_leaves(context, slots, used, count)
        atomics.fence_full()
        stale = False
        lowest, _ = ring.live_range(context)
        for index in range(count):
            bits = _priority_bits(context, slots[index], lowest)
            stale |= bits != used[index]
            used[index] = bits

    for level in range(context.depth - 1):
        count = _parents_of(slots, count, node_count(context, level))
        for kind in range(HIGHEST_TREE + 1):
            if not trees[kind]:
                continue
            children = level_at(context, trees[kind], level)
            parents = level_at(context, trees[kind], level + 1)
            for index in range(count):
                node = slots[index]
                atomics.store_entry(parents + ENTRY * node, _summary(kind, children + NODE * node))
            atomics.fence_full()
            for index in range(count):
                parent, below = parents + ENTRY * slots[index], children + NODE * slots[index]
                summary = _summary(kind, below)
                while atomics.load_entry(parent) != summary:
                    atomics.store_entry(parent, summary)
                    atomics.fence_full()
                    summary = _summary(kind, below)
    return 0


@inline
def refresh(context: Record, slots: Pointer, count: int) -> None:
    """Derive the leaves of up to `CHUNK` slots anew, and all above them. Overwrites `slots`."""
    if count and context.refresh:
        _call_refresh(context.refresh, context, slots, count)


@routine
def refresh_ids(context: Record, first: int, end: int) -> None:
    """Refresh the slots of a range of ids."""
    if not context.refresh:
        return
    slots = scratch()
    for start in range(max(first, end - context.capacity), end, CHUNK):
        count = min(CHUNK, end - start)
        for index in range(count):
            slots[index] = ring.slot_of(context, start + index)
            prefetch(context.rows + slots[index] * context.slot_bytes)
        refresh(context, slots, count)


@routine
def expire(context: Record, floor: int) -> bool:
    """Drop every row below the id `floor`; return whether any of them could have been live."""
    lowest, head = ring.live_range(context)
    floor = min(floor, head)
    if floor <= lowest:
        return False
    # Pairs with the load in live_range().
    atomics.fetch_max(context.control + WORD * FLOOR, floor)
    refresh_ids(context, lowest, floor)
    return True
