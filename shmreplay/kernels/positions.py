"""A private index that tells where a row is in its chain, and finds the row any way along it.

A chain is an episode, or a whole stream. Each has a record, and a power-of-two ring of its rows'
ids by position; both are blocks of one arena, which has a list of free blocks for each size. Each
slot of the buffer has its row's chain and position. Rows leave the index in the order of their ids.
"""

import math

import numpy as np

from shmreplay.kernels import random, ring
from shmreplay.kernels.jit import FLOAT, INT, INTS, inline, kernel
from shmreplay.kernels.layout import WORD
from shmreplay.kernels.links import link_back
from shmreplay.kernels.raw import CHUNK, Pointer, int64s, prefetch, scratch
from shmreplay.kernels.tables import LOST, Record, context_at, table

INDEX, _, _index_at = table(
    "context",
    "crosses",  # Whether chains go on past the ends of episodes.
    "lowest",  # The rows below this id have left.
    "slots",  # Two words for each: its chain or 0, and its position.
    "arena",
    "arena_words",
    "used_words",
    "free",  # For each power of two, the first free block of that size, or 0.
)
SIZES = 64

# A chain's record. Blocks go by their offset in the arena, which Python may move.
_OLDEST, _NEWEST, _IDS, _POWER = range(4)
_RECORD_POWER = 2

# Where `aim` goes from a row.
GIVEN, GEOMETRIC, ANY_AHEAD, ANY_STEP = range(4)

_FINE = 1 << 53


@inline
def _allocate(index: Record, power: int) -> int:
    arena, free = int64s(index.arena), int64s(index.free)
    block = free[power]
    if block:
        free[power] = arena[block]
    else:
        block = index.used_words
        index.used_words += 1 << power
    return block


@inline
def _release(index: Record, block: int, power: int) -> None:
    free = int64s(index.free)
    int64s(index.arena)[block], free[power] = free[power], block


@inline
def _entry(index: Record, row_id: int) -> Pointer:
    return int64s(index.slots + 2 * WORD * ring.slot_of(context_at(index.context, 0), row_id))


@inline
def _cell(index: Record, chain: int, position: int) -> int:
    """The address of the id at a position."""
    record = int64s(index.arena + WORD * chain)
    return index.arena + WORD * (record[_IDS] + (position & (1 << record[_POWER]) - 1))


@inline
def _forget_below(index: Record, lowest: int) -> None:
    capacity = context_at(index.context, 0).capacity
    for row_id in range(index.lowest, min(lowest, index.lowest + capacity)):
        entry = _entry(index, row_id)
        if entry[0]:
            record = int64s(index.arena + WORD * entry[0])
            record[_OLDEST] += 1
            if record[_OLDEST] > record[_NEWEST]:
                _release(index, record[_IDS], record[_POWER])
                _release(index, entry[0], np.int64(_RECORD_POWER))
            entry[0] = 0
    index.lowest = lowest


@inline
def _extend(index: Record, chain: int, row_id: int) -> bool:
    """Add a row to a chain, or with 0 to a new one. False if the arena is too small."""
    arena = int64s(index.arena)
    power = arena[chain + _POWER] if chain else 0
    is_full = chain == 0 or arena[chain + _NEWEST] - arena[chain + _OLDEST] + 1 == 1 << power
    if is_full and index.used_words + (2 << power) + (1 << _RECORD_POWER) > index.arena_words:
        return False
    if not chain:
        chain = _allocate(index, np.int64(_RECORD_POWER))
        arena[chain + _OLDEST], arena[chain + _NEWEST] = 0, -1
        arena[chain + _IDS], arena[chain + _POWER] = _allocate(index, power), power
    elif is_full:
        larger = _allocate(index, power + 1)
        for position in range(arena[chain + _OLDEST], arena[chain + _NEWEST] + 1):
            arena[larger + (position & (2 << power) - 1)] = int64s(_cell(index, chain, position))[0]
        _release(index, arena[chain + _IDS], power)
        arena[chain + _IDS], arena[chain + _POWER] = larger, power + 1
    arena[chain + _NEWEST] += 1
    int64s(_cell(index, chain, arena[chain + _NEWEST]))[0] = row_id
    entry = _entry(index, row_id)
    entry[0], entry[1] = chain, arena[chain + _NEWEST]
    return True


@kernel(INT, INT, INTS)
def add_rows(address: int, lowest: int, ids: np.ndarray) -> int:
    """Forget the rows below `lowest`, and add those of the rising `ids` that can be added now.

    Returns how many cannot, and moves them to the front; or -1 if the arena must grow first.
    """
    index = _index_at(address, 0)
    context = context_at(index.context, 0)
    _forget_below(index, lowest)
    for number in range(len(ids)):
        row_id = ids[number]
        prefetch(ring.row_of(context, row_id + 16))
        row = ring.row_of(context, row_id)
        if row_id < lowest or _entry(index, row_id)[0] or not ring.holds(row, row_id):
            continue
        previous, first = link_back(row, row_id)
        chain = 0
        if previous >= lowest and (index.crosses or not first):
            chain, position = _entry(index, previous)[0], _entry(index, previous)[1]
            if not chain and ring.holds(ring.row_of(context, previous), previous):
                continue  # It was committed after we looked at it.
            if chain and position != int64s(index.arena)[chain + _NEWEST]:
                chain = 0  # Only in a damaged block do two rows follow one.
        if ring.still_holds(row, row_id) and not _extend(index, chain, row_id):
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
            before[number] = entry[1] - arena[entry[0] + _OLDEST]
            after[number] = arena[entry[0] + _NEWEST] - entry[1]


@inline
def _offset(
    dice: np.ndarray, way: int, given: int, discount: float, before: int, after: int
) -> int:
    if way == GIVEN:
        return min(given, after)
    if way == GEOMETRIC:
        chance = (1 + random.below(dice, np.int64(_FINE))) / _FINE
        return after if discount == 1 else int(min(math.log(chance) / math.log(discount), after))
    behind = before if way == ANY_STEP else 0
    return random.below(dice, behind + after + 1) - behind


@kernel(INT, INTS, INTS, INTS, INT, FLOAT, INTS, INTS, nogil=False)
def aim(
    address: int,
    dice: np.ndarray,
    ids: np.ndarray,
    chosen: np.ndarray,
    way: int,
    discount: float,
    found: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """At the positions `chosen`, find another row of each id's chain, and how far ahead it is.

    For `GIVEN`, `offsets` come in too, and are cut at the chain's end. An id that is not indexed
    gives `LOST`. Each of the three loops asks for what the next one reads.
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
            place, chain = chosen[start + number], cells[number]
            if chain:
                position = _entry(index, ids[place])[1]
                before, after = position - arena[chain + _OLDEST], arena[chain + _NEWEST] - position
                offsets[place] = _offset(dice, way, offsets[place], discount, before, after)
                cells[number] = _cell(index, chain, position + offsets[place])
                prefetch(cells[number])
        for number in range(count):
            found[chosen[start + number]] = int64s(cells[number])[0] if cells[number] else LOST
