"""A private index that tells where a row is in its chain, and finds the row any way along it.

A chain is an episode, or a whole stream. Its ids lie in order in one block of an arena, and each
slot of the buffer has its row's block and position there. A full chain moves to a larger block at
the arena's end, and a full arena is compacted into a new one. Rows leave in the order of their ids.
"""

import math

import numpy as np

from shmreplay.kernels import random, ring
from shmreplay.kernels.jit import FLOAT, INT, INTS, inline, kernel, routine
from shmreplay.kernels.layout import WORD
from shmreplay.kernels.links import link_back
from shmreplay.kernels.raw import CHUNK, Pointer, address_of, int64s, prefetch, scratch
from shmreplay.kernels.tables import LOST, Record, context_at, table

INDEX, _, _index_at = table(
    "context",
    "crosses",  # Whether chains go on past the ends of episodes.
    "lowest",  # The rows below this id have left.
    "slots",  # Two words for each: its chain's block or 0, and its position.
    "arena",
    "arena_words",
    "used_words",
)
FIRST_BLOCK = 1  # Blocks go by their offset in the arena, and 0 means none.

# A block starts with the positions of its oldest id and past its newest, and its size.
_START, _END, _SIZE, _HEADER = range(4)

# Where `aim` goes from a row.
GIVEN, GEOMETRIC, ANY_AHEAD, ANY_STEP, WINDOW_BEFORE = range(5)

_FINE = 1 << 53


@inline
def _entry(index: Record, row_id: int) -> Pointer:
    return int64s(index.slots + 2 * WORD * ring.slot_of(context_at(index.context, 0), row_id))


@routine
def _move(index: Record, old: Pointer, arena: int, block: int, size: int) -> None:
    """Give a chain a block of `size` words, and leave its old one empty."""
    new, length = int64s(arena + WORD * block), old[_END] - old[_START]
    new[_START], new[_END], new[_SIZE] = _HEADER, _HEADER + length, size
    for step in range(length):
        row_id = new[_HEADER + step] = old[old[_START] + step]
        entry = _entry(index, row_id)
        entry[0], entry[1] = block, _HEADER + step
    old[_START] = old[_END]


@inline
def _extend(index: Record, block: int, row_id: int) -> bool:
    """Add a row to a chain, or with 0 to a new one. False if the arena is too small."""
    arena = int64s(index.arena)
    if not block or arena[block + _END] == arena[block + _SIZE]:
        length = arena[block + _END] - arena[block + _START] if block else 0
        larger, size = index.used_words, _HEADER + 2 * length + 8
        if larger + size > index.arena_words:
            return False
        if block:
            _move(index, int64s(index.arena + WORD * block), index.arena, larger, size)
        else:
            arena[larger + _START] = arena[larger + _END] = _HEADER
            arena[larger + _SIZE] = size
        block, index.used_words = larger, larger + size
    entry = _entry(index, row_id)
    entry[0], entry[1] = block, arena[block + _END]
    arena[block + entry[1]] = row_id
    arena[block + _END] += 1
    return True


@kernel(INT, INTS)
def compact(address: int, arena: np.ndarray) -> int:
    """Return the words that all chains take. Move them into `arena`, unless that is empty."""
    index = _index_at(address, 0)
    block, used = np.int64(FIRST_BLOCK), np.int64(FIRST_BLOCK)
    while block < index.used_words:
        old = int64s(index.arena + WORD * block)
        length = old[_END] - old[_START]
        if length:
            size = _HEADER + length + length // 4 + 1
            if len(arena):
                _move(index, old, address_of(arena), used, size)
            used += size
        block += old[_SIZE]
    if len(arena):
        index.arena, index.arena_words, index.used_words = address_of(arena), len(arena), used
    return int(used)


@kernel(INT, INT, INTS)
def add_rows(address: int, lowest: int, ids: np.ndarray) -> int:
    """Forget the rows below `lowest`, and add those of the rising `ids` that can be added now.

    Returns how many cannot, and moves them to the front; or -1 if the arena is full.
    """
    index = _index_at(address, 0)
    context, arena = context_at(index.context, 0), int64s(index.arena)
    for row_id in range(index.lowest, min(lowest, index.lowest + context.capacity)):
        entry = _entry(index, row_id)
        if entry[0]:
            arena[entry[0] + _START] += 1
            entry[0] = 0
    index.lowest = lowest
    for number in range(len(ids)):
        row_id = ids[number]
        prefetch(ring.row_of(context, row_id + 16))
        row = ring.row_of(context, row_id)
        if row_id < lowest or _entry(index, row_id)[0] or not ring.holds(row, row_id):
            continue
        previous, first = link_back(row, row_id)
        block = 0
        if previous >= lowest and (index.crosses or not first):
            block, position = _entry(index, previous)[0], _entry(index, previous)[1]
            if not block and ring.holds(ring.row_of(context, previous), previous):
                continue  # It was committed after we looked at it.
            if block and position + 1 != arena[block + _END]:
                block = 0  # Only in a damaged block do two rows follow one.
        if ring.still_holds(row, row_id) and not _extend(index, block, row_id):
            return -1
    waiting = 0
    for number in range(len(ids)):
        ids[waiting] = ids[number]
        waiting += ids[number] >= lowest and not _entry(index, ids[number])[0]
    return waiting


@kernel(INT, INTS, INTS, INTS, nogil=False)
def measure(address: int, ids: np.ndarray, before: np.ndarray, after: np.ndarray) -> None:
    """How many rows of its chain are stored before and after each row; -1 if it is not indexed."""
    index = _index_at(address, 0)
    arena, end = int64s(index.arena), index.lowest + context_at(index.context, 0).capacity
    for number in range(len(ids)):
        entry = _entry(index, ids[number])
        before[number] = after[number] = -1
        if index.lowest <= ids[number] < end and entry[0]:
            before[number] = entry[1] - arena[entry[0] + _START]
            after[number] = arena[entry[0] + _END] - 1 - entry[1]


@inline
def _offset(rng: np.ndarray, way: int, given: int, discount: float, before: int, after: int) -> int:
    if way == GIVEN:
        return max(min(given, after), -before)
    if way == GEOMETRIC:
        chance = (1 + random.below(rng, np.int64(_FINE))) / _FINE
        return after if discount == 1 else int(min(math.log(chance) / math.log(discount), after))
    if way == WINDOW_BEFORE:
        return random.below(rng, max(before + 2 - given, 1)) - before
    behind = before if way == ANY_STEP else 0
    return random.below(rng, behind + after + 1) - behind


@kernel(INT, INTS, INTS, INTS, INT, FLOAT, INTS, INTS, nogil=False)
def aim(
    address: int,
    rng: np.ndarray,
    ids: np.ndarray,
    chosen: np.ndarray,
    way: int,
    discount: float,
    found: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """At the positions `chosen`, find another row of each id's chain, and how far ahead it is.

    For two ways `offsets` come in too. `GIVEN` ones are cut at the chain's ends. `WINDOW_BEFORE`
    picks any row from which so many steps do not pass the id, or else the oldest. An id that is not
    indexed gives `LOST`. Each of the three loops asks for what the next one reads.
    """
    index = _index_at(address, 0)
    arena, end = int64s(index.arena), index.lowest + context_at(index.context, 0).capacity
    cells = scratch()
    for start in range(0, len(chosen), CHUNK):
        count = min(CHUNK, len(chosen) - start)
        for number in range(count):
            row_id = ids[chosen[start + number]]
            cells[number] = _entry(index, row_id)[0] if index.lowest <= row_id < end else 0
            prefetch(index.arena + WORD * cells[number])
        for number in range(count):
            place, block = chosen[start + number], cells[number]
            if block:
                position = _entry(index, ids[place])[1]
                before, after = position - arena[block + _START], arena[block + _END] - 1 - position
                offsets[place] = _offset(rng, way, offsets[place], discount, before, after)
                cells[number] = index.arena + WORD * (block + position + offsets[place])
                prefetch(cells[number])
        for number in range(count):
            found[chosen[start + number]] = int64s(cells[number])[0] if cells[number] else LOST
