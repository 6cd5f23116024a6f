"""Mutable fields: a row has two copies of them, and a version word that names the current one.

An updater puts its seat into the word, fills the other copy, and counts the word on, which flips
the copies. So the current copy is never written to, and a killed updater leaves the row as it was.
A reader keeps what it copied if the count has not moved. The ring's writer counts the word on too,
and passes over a slot whose word an updater holds. `tests/reliability/mutable.pml` models this.
"""

import numpy as np

from shmreplay.kernels import atomics, inputs, random, ring
from shmreplay.kernels.jit import GIVEN_INTS, INT, INTS, inline, kernel
from shmreplay.kernels.layout import OWNER_BITS, OWNER_MASK, WORD
from shmreplay.kernels.raw import copy_bytes, prefetch, prefetch_to_write
from shmreplay.kernels.tables import PADDING, Record, column_at, context_at

BAD_ID = -1

_UPDATED, _GONE, _BUSY = range(3)
_ONE_UPDATE = 1 << OWNER_BITS
_LOOK_AHEAD = 16


@inline
def start_anew(context: Record, row: int) -> bool:
    """For the writer that has claimed a slot: make the first copy current, unless it is held."""
    word = row + context.version_word
    while True:
        version = atomics.load_relaxed(word)
        if version & OWNER_MASK:
            return False
        # Pairs with the swap in _update_row(): that fails, or its check of the stamp does.
        if atomics.compare_and_swap(word, version, (version | _ONE_UPDATE) + _ONE_UPDATE):
            return True


@inline
def current(context: Record, row: int) -> tuple[int, int]:
    """The count of a row's updates, and the address that its fields' offsets now apply to."""
    # Pairs with the store in _update_row(): who sees the count sees the copy that it names.
    count = atomics.load_acquire(row + context.version_word) >> OWNER_BITS
    return count, row + (count & 1) * context.copy_bytes


@inline
def still_current(context: Record, row: int, count: int) -> bool:
    """The check after reading. Only an updater that finished makes it fail."""
    # Pairs with the fence in _update_row(); without it the copy could finish after this check.
    atomics.fence_acquire()
    return atomics.load_relaxed(row + context.version_word) >> OWNER_BITS == count


@inline
def _update_row(context: Record, row: int, row_id: int, index: int, changed: np.ndarray) -> int:
    word = row + context.version_word
    # Pairs with the swap in start_anew(): who sees that count also sees the writer's claim.
    version = atomics.load_acquire(word)
    if not ring.holds(row, row_id):
        return _GONE
    if version & OWNER_MASK or not atomics.compare_and_swap(word, version, version - context.claim):
        return _BUSY
    # Pairs with the fence in still_current(): who saw any new byte sees that the count had moved.
    atomics.fence_release()
    odd = version >> OWNER_BITS & 1
    old, new = row + odd * context.copy_bytes, row + (1 - odd) * context.copy_bytes
    first_field = context.version_word + WORD
    copy_bytes(new + first_field, old + first_field, context.copy_bytes)
    for number in range(len(changed)):
        column = column_at(context.columns, changed[number])
        copy_bytes(new + column.offset, column.source + index * column.nbytes, column.nbytes)
    atomics.store_release(word, version + _ONE_UPDATE)  # Pairs with the load in current().
    return _UPDATED


@inline
def _is_new(seen: np.ndarray, row_id: int) -> bool:
    """Add an id to a hash set, which starts as zeros and is never more than half full."""
    place = random.hash_below(row_id, len(seen))
    while seen[place] != 0 and seen[place] != row_id + 1:
        place = place + 1 if place + 1 < len(seen) else 0
    is_new, seen[place] = seen[place] == 0, row_id + 1
    return is_new


@kernel(INT, GIVEN_INTS, INTS, INT, INTS, nogil=False)
def update_rows(
    address: int, ids: np.ndarray, changed: np.ndarray, values: int, room: np.ndarray
) -> tuple[int, int]:
    """Set the columns `changed` of these rows. Return how many, or `BAD_ID`, and how many are busy.

    `values` is the address of a list of their arrays, which Python has checked. `room` has three
    zeros for each id and one more, and then starts with the positions of the busy rows.
    """
    context = context_at(address, 0)
    lowest, head = ring.live_range(context)
    for index in range(len(ids)):
        if not PADDING <= ids[index] < head:
            return BAD_ID, 0
    for number in range(len(changed)):
        column_at(context.columns, changed[number]).source = inputs.data_of_item(values, number)
    thread = inputs.release_gil() if len(ids) * context.copy_bytes > inputs.BRIEF_BYTES else 0
    view, seen = ring.view_from(context, lowest), room[len(ids) :]
    updated = busy = 0
    ring.enter(context)
    # From the back, so that of a repeated id only the last value is ever stored.
    for index in range(len(ids) - 1 + _LOOK_AHEAD, -1, -1):
        upcoming = ring.row_in(view, ids[max(index - _LOOK_AHEAD, 0)]) if len(ids) else 0
        prefetch(upcoming)
        prefetch_to_write(upcoming + context.version_word)
        prefetch_to_write(upcoming + context.slot_bytes - 1)
        if index < len(ids) and ids[index] >= lowest and _is_new(seen, ids[index]):
            row = ring.row_in(view, ids[index])
            outcome = _update_row(context, row, ids[index], index, changed)
            updated += outcome == _UPDATED
            if outcome == _BUSY:
                room[busy] = index
                busy += 1
    ring.leave(context)
    if thread:
        inputs.take_gil(thread)
    return updated, busy
