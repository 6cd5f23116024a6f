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
from shmreplay.kernels.layout import ENTERED, FLOOR, HEAD, LEFT, MAX_ID, WORD
from shmreplay.kernels.raw import remainder
from shmreplay.kernels.tables import Record

HOLDS = 24  # For each running save, one more than its first id that must not be overwritten, or 0.
HOLD_BEATS = 33  # For each of those saves, when it last showed that it runs.
MAX_HOLDS = 4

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
    """The oldest row that a save still needs, or an id beyond all."""
    held = 2 * MAX_ID
    for number in range(MAX_HOLDS):
        # Pairs with the fence in Hold.advance(): either the save sees what we did before this
        # load, and starts after those rows, or we see its hold.
        word = atomics.load_ordered(context.control + WORD * (HOLDS + number))
        held = min(held, word - 1) if word else held
    return held


@inline
def enter(context: Record) -> None:
    """Mark this handle busy: if it dies before `leave`, others clean up after it."""
    atomics.fetch_add(context.seat + WORD * ENTERED, 1)
    # Keeps the stores that follow from showing before the mark; recovery reads after a death.
    atomics.fence_release()


@inline
def leave(context: Record) -> None:
    atomics.fetch_add(context.seat + WORD * LEFT, 1)
