"""The slot protocol, which rows and frames both follow. A slot's first word is its stamp:

    0          empty
    -1 - seat  claimed by the handle in that seat
    id + 1     committed

This is a seqlock without the lock. An id is committed at most once, so a copy made between two
sightings of its stamp is whole. Nobody waits for a claimed slot: writers take another id and
readers another row.
"""

import numpy as np

from shmreplay.kernels import atomics
from shmreplay.kernels.jit import inline
from shmreplay.kernels.layout import (
    ENTERED,
    FLOOR,
    HEAD,
    HOLD_BITS,
    HOLDS,
    LEFT,
    NOT_HELD,
    VOID_BELOW,
    WORD,
)
from shmreplay.kernels.raw import remainder
from shmreplay.kernels.tables import Record

View = tuple[int, int, int, int]  # The rows, their size and number, and the id of a slot 0.


@inline
def claim(slot: int, new_id: int, owner: int) -> bool:
    """Take a slot for `new_id`, unless it is claimed or a later lap has been there."""
    stamp = atomics.load_relaxed(slot)
    while 0 <= stamp <= new_id:
        if atomics.compare_and_swap(slot, stamp, owner):
            # Pairs with the fence in still_holds(): who saw any new byte also sees the claim.
            atomics.fence_release()
            return True
        stamp = atomics.load_relaxed(slot)
    return False


@inline
def commit(slot: int, new_id: int) -> None:
    # Pairs with the load in holds(): who sees the stamp sees all the bytes.
    atomics.store_release(slot, new_id + 1)


@inline
def holds(slot: int, wanted_id: int) -> bool:
    """The check before reading a slot."""
    # Pairs with the store in commit().
    return atomics.load_acquire(slot) == wanted_id + 1


@inline
def still_holds(slot: int, wanted_id: int) -> bool:
    """The check after reading a slot. On False, discard what was read."""
    # Pairs with the fence in claim(); without it the copy could finish after this check.
    atomics.fence_acquire()
    return atomics.load_relaxed(slot) == wanted_id + 1


@inline
def slot_of(context: Record, row_id: int) -> int:
    return remainder(row_id, context.capacity)


@inline
def row_of(context: Record, row_id: int) -> int:
    return context.rows + remainder(row_id, context.capacity) * context.slot_bytes


@inline
def view_from(context: Record, lowest: int) -> View:
    return context.rows, context.slot_bytes, context.capacity, lowest - slot_of(context, lowest)


@inline
def row_in(view: View, row_id: int) -> int:
    """`row_of` for hot loops: no loads, and no division within two laps of the view's start."""
    rows, slot_bytes, capacity, lap = view
    slot = np.uint64(row_id - lap)
    slot = min(slot, slot - np.uint64(capacity))
    if slot >= np.uint64(capacity):
        return rows + remainder(row_id, capacity) * slot_bytes
    return rows + int(np.int64(slot)) * slot_bytes


@inline
def live_range(context: Record) -> tuple[int, int]:
    """The lowest id that may be live, and the next to be issued."""
    # Pairs with the raise in expire(): head is read second, so it is never below the floor.
    floor = atomics.load_acquire(context.control + WORD * FLOOR)
    head = atomics.load_relaxed(context.control + WORD * HEAD)
    return max(floor, head - context.capacity, 0), head


@inline
def first_held(context: Record) -> int:
    """The oldest id that a hold needs, or `NOT_HELD`."""
    # Pairs with the fence in set_hold(): either the holder sees the ids that we took before this
    # load, and starts after the rows that they replace, or we see its hold.
    bits = atomics.load_ordered(context.control + WORD * HOLD_BITS)
    held, word = NOT_HELD, context.control + WORD * HOLDS
    while bits:
        if bits & 1:
            # Pairs with the store in set_hold(): the holder has finished reading the rows below.
            held = min(held, atomics.load_acquire(word))
        bits, word = bits >> 1, word + WORD
    return held


@inline
def take_ids(context: Record, wanted: int) -> tuple[int, int]:
    """The first of up to `wanted` new ids, and how many. None of them expires a held row.

    Only a hold that begins meanwhile can be passed, so a writer looks again before it overwrites.
    """
    head, held = context.control + WORD * HEAD, first_held(context)
    if held == NOT_HELD:
        return atomics.fetch_add(head, wanted), wanted
    while True:
        first = atomics.load_relaxed(head)
        count = max(min(wanted, held + context.capacity - first), 0)
        if not count or atomics.compare_and_swap(head, first, first + count):
            return first, count


@inline
def is_void(context: Record, new_id: int) -> bool:
    """For a writer that has claimed a slot: whether a reader has stopped waiting for this id."""
    # Pairs with the raise in Walk._settle(): either we see that, or the reader sees our claim.
    return new_id < atomics.load_ordered(context.control + WORD * VOID_BELOW)


@inline
def enter(context: Record) -> None:
    """Mark this handle busy: if it dies before `leave`, others clean up after it."""
    atomics.fetch_add(context.seat + WORD * ENTERED, 1)
    # Keeps the stores that follow from showing before the mark; recovery reads after a death.
    atomics.fence_release()


@inline
def leave(context: Record) -> None:
    atomics.fetch_add(context.seat + WORD * LEFT, 1)
