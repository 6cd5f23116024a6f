"""Drawing ids, uniformly or down the sum tree. An id that cannot be had comes out as `LOST`."""

import numpy as np

from shmreplay.kernels import atomics, random, ring, sumtree
from shmreplay.kernels.jit import FLOAT, FLOAT32S, FLOATS, INT, INTS, inline, kernel, routine
from shmreplay.kernels.layout import (
    FAN_OUT,
    PRIORITY,
    RAREST_TREE,
    ROWS_OUT,
    SAMPLED,
    SUM_TREE,
    WORD,
)
from shmreplay.kernels.raw import (
    CACHE_LINE,
    CHUNK,
    Pointer,
    address_of,
    float32_from_bits,
    int64s,
    memcpy,
    prefetch,
    scratch,
)
from shmreplay.kernels.simd import RESOLUTION, node_max, node_sum, pick_child, power
from shmreplay.kernels.sumtree import ENTRY, NODE, REVERSED, level_at, node_count
from shmreplay.kernels.tables import LOST, Record, context_at

_GROUP = 32  # Paths that descend together; half as many in a draw that is no larger.
SPARE_DESCENTS = 64  # How many dead ends a draw without replacement has room for.


@kernel(INT, INTS, INTS, INT, nogil=False)
def draw_uniform(address: int, rng: np.ndarray, ids: np.ndarray, oldest: int) -> None:
    """Draw from the ids at or above `oldest`. The gather finds those that have no row."""
    context = context_at(address, 0)
    lowest, head = ring.live_range(context)
    lowest = max(lowest, oldest)
    for index in range(len(ids)):
        ids[index] = lowest + random.below(rng, head - lowest) if head > lowest else LOST


@kernel(INTS, INTS, INTS, nogil=False)
def draw_listed(rng: np.ndarray, ids: np.ndarray, listed: np.ndarray) -> None:
    for index in range(len(ids)):
        ids[index] = listed[random.below(rng, len(listed))] if len(listed) else LOST


@inline
def _entries(context: Record, level: int) -> int:
    return node_count(context, level - 1) if level else context.capacity


@inline
def _step_down(context: Record, rng: np.ndarray, node: int, index: int, level: int) -> int:
    """The entry picked in a node of `level`, or -1. Never past the level, whatever is in it."""
    child = pick_child(node, random.below(rng, RESOLUTION))
    return -1 if child < 0 else min(index * FAN_OUT + child, _entries(context, level) - 1)


@inline
def _drawable(context: Record, slot: int, lowest: int) -> tuple[int, float]:
    """The id and mass of the row in a slot, or `LOST` if its leaf was out of date."""
    row = context.rows + slot * context.slot_bytes
    # Pairs with the store in commit(), which follows the row's first priority.
    row_id = atomics.load_acquire(row) - 1
    priority = float32_from_bits(atomics.load_relaxed(row + PRIORITY))
    mass = float32_from_bits(atomics.load_entry(int64s(context.trees)[SUM_TREE] + ENTRY * slot))
    return (row_id if row_id >= lowest and mass > 0 and priority + context.eps > 0 else LOST), mass


@routine
def _mend(context: Record, slot: int) -> None:
    """Refresh the path that led to a dead end."""
    ring.enter(context)
    sumtree.refresh_ids(context, slot, slot + 1)
    ring.leave(context)


@inline
def _first_slot(index: int, level: int) -> int:
    """The first slot below a node."""
    return index << 4 * (level + 1)


@inline
def _descend(
    context: Record, paths: Pointer, first: int, end: int, group: int, level: int, state: int
) -> None:
    """Take some paths down one level. `state` is that of the rng before the first."""
    tree, rows, slot_bytes = int64s(context.trees)[SUM_TREE], context.rows, context.slot_bytes
    nodes, last = level_at(context, tree, level), _entries(context, level) - 1
    below, stride = (level_at(context, tree, level - 1), NODE) if level else (rows, slot_bytes)
    line = rows + min(CACHE_LINE * (context.depth - level), slot_bytes - 1)
    for index in range(first, end):
        if first:  # The rows of the group before come in, line by line, while this one computes.
            prefetch(line + slot_bytes * paths[index - group])
        node, state = paths[index], random.advance(state, 1)
        child = pick_child(nodes + NODE * max(node, 0), random.scramble(state, RESOLUTION))
        if (node | child) >= 0:
            paths[index] = min(node * FAN_OUT + child, last)
            prefetch(below + stride * paths[index])
        elif node >= 0:
            paths[index] = -1
            if level < context.depth - 1:
                _mend(context, _first_slot(node, level))


@kernel(INT, INTS, INTS, FLOATS)
def draw_proportional(address: int, rng: np.ndarray, ids: np.ndarray, masses: np.ndarray) -> None:
    """Take a group of paths down one level at a time, so that their cache misses overlap."""
    context = context_at(address, 0)
    lowest, _ = ring.live_range(context)
    paths = scratch()
    for start in range(0, len(ids), CHUNK):
        count = min(CHUNK, len(ids) - start)
        for index in range(count):
            paths[index] = 0
        group = _GROUP if count > _GROUP else _GROUP // 2
        for first in range(0, count, group):
            for step in range(context.depth):
                end, level = min(first + group, count), context.depth - 1 - step
                state = random.advance(rng[0], step * count + first)
                _descend(context, paths, first, end, group, level, state)
        rng[0] = random.advance(rng[0], context.depth * count)
        for index in range(count):
            ids[start + index] = LOST
            if paths[index] >= 0:
                ids[start + index], masses[start + index] = _drawable(context, paths[index], lowest)
                if ids[start + index] == LOST:
                    _mend(context, paths[index])


@inline
def _private_node(keys: np.ndarray, copies: np.ndarray, shared: int, create: bool) -> int:
    """This draw's copy of a shared node, from a hash table; the shared one if it has none."""
    index = random.hash_below(shared, len(keys))
    while keys[index] != 0 and keys[index] != shared:
        index = index + 1 if index + 1 < len(keys) else 0
    copy = address_of(copies) + NODE * index
    if keys[index] == 0:
        if not create:
            return shared
        keys[index] = shared
        memcpy(copy, shared, NODE)
    return copy


@routine
def _leave_out(
    context: Record, keys: np.ndarray, copies: np.ndarray, level: int, entry: int
) -> None:
    """Give an entry no mass, in private copies of the nodes above it."""
    tree = int64s(context.trees)[SUM_TREE]
    mass = 0
    for above in range(level, context.depth):
        shared = level_at(context, tree, above) + NODE * (entry // FAN_OUT)
        node = _private_node(keys, copies, shared, True)
        atomics.store_entry(node + ENTRY * (entry % FAN_OUT), mass)
        mass = node_sum(node)
        entry //= FAN_OUT


@kernel(INT, INTS, INTS, FLOATS, INTS, INTS, INTS)
def draw_distinct(
    address: int,
    rng: np.ndarray,
    ids: np.ndarray,
    masses: np.ndarray,
    taken: np.ndarray,
    keys: np.ndarray,
    copies: np.ndarray,
) -> None:
    """Successive draws that leave out `taken` and each other, however uneven the masses.

    `keys` is zeroed and longer than the number of nodes that all descents can pass; `copies` has
    a node for each key.
    """
    context = context_at(address, 0)
    tree = int64s(context.trees)[SUM_TREE]
    lowest, _ = ring.live_range(context)
    for index in range(len(taken)):
        _leave_out(context, keys, copies, np.int64(0), ring.slot_of(context, taken[index]))
    drawn = 0
    for _ in range(len(ids) + SPARE_DESCENTS):
        level, entry = context.depth, 0
        while level > 0:
            shared = level_at(context, tree, level - 1) + NODE * entry
            child = _step_down(
                context, rng, _private_node(keys, copies, shared, False), entry, level - 1
            )
            if child < 0:
                break
            level, entry = level - 1, child
        if level == context.depth or drawn == len(ids):
            break
        _leave_out(context, keys, copies, level, entry)
        ids[drawn], masses[drawn] = _drawable(context, entry, lowest) if level == 0 else (LOST, 0.0)
        if ids[drawn] == LOST:
            _mend(context, _first_slot(entry, level - 1))
        else:
            drawn += 1
    for index in range(drawn, len(ids)):
        ids[index] = LOST


@kernel(INTS, nogil=False)
def fraction(rng: np.ndarray) -> float:
    """A uniform number from 0 to below 1."""
    return random.below(rng, np.int64(2**53)) / 2**53


@inline
def _count(context: Record, rows: int) -> tuple[int, float]:
    atomics.fetch_add(context.control + WORD * SAMPLED, rows)
    atomics.fetch_add(context.seat + WORD * ROWS_OUT, rows)
    lowest, head = ring.live_range(context)
    tree = int64s(context.trees)[SUM_TREE]
    total = node_sum(sumtree.top_node(context, tree)) if tree else 0
    return head - lowest, float32_from_bits(total)


@inline
def _weigh(masses: np.ndarray, weights: np.ndarray, beta: float, rarest: float) -> None:
    for index in range(len(masses)):
        rarest = min(rarest, masses[index])
    for index in range(len(masses)):
        weights[index] = power(rarest / masses[index], beta)
    for index in range(len(masses), len(weights)):
        weights[index] = 1


@kernel(INT, INT, nogil=False)
def count_rows(address: int, rows: int) -> tuple[int, float]:
    """Count drawn rows. Return how many ids they were drawn from, and the sum tree's total or 0."""
    return _count(context_at(address, 0), rows)


@kernel(FLOATS, FLOAT32S, FLOAT, nogil=False)
def weigh(masses: np.ndarray, weights: np.ndarray, beta: float) -> None:
    """Write importance weights, of which the smallest mass has 1. Without masses all are 1."""
    _weigh(masses, weights, beta, np.inf)


@kernel(INT, FLOATS, FLOAT32S, FLOAT, FLOAT, nogil=False)
def finish(
    address: int, masses: np.ndarray, weights: np.ndarray, beta: float, rarest: float
) -> tuple[int, float]:
    """`count_rows` and `weigh` for one buffer, whose `rarest` mass may lie outside the batch."""
    context = context_at(address, 0)
    tree = int64s(context.trees)[RAREST_TREE]
    if tree:
        bits = node_max(sumtree.top_node(context, tree))
        rarest = float32_from_bits(REVERSED - bits) if bits else rarest
    _weigh(masses, weights, beta, rarest)
    return _count(context, len(weights))
