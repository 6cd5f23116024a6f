"""Writing rows: take ids, claim, copy, commit, then link the stream and refresh the trees."""

import numpy as np

from shmreplay.kernels import atomics, inputs, mutable, priorities, ring, sumtree
from shmreplay.kernels.frames.operations import HELD, NO_FREE_SLOT, NO_ROOM
from shmreplay.kernels.frames.stacks import CHANGED, call_store_stacks
from shmreplay.kernels.jit import FLOATS, INT, INTS, inline, kernel, routine
from shmreplay.kernels.layout import (
    ADDED,
    BREAKS,
    EPISODES,
    FLOOR,
    FULL,
    NEXT_LINK,
    PREVIOUS_LINK,
    PRIORITY,
    ROWS_IN,
    WORD,
)
from shmreplay.kernels.raw import CACHE_LINE, copy_bytes, prefetch_to_write, same_bytes, scratch
from shmreplay.kernels.scalars import all_flagged
from shmreplay.kernels.tables import (
    ENDED,
    FIRST,
    PADDING,
    Record,
    column_at,
    context_at,
    stream_at,
)

# Outcomes of write_rows(), besides the reasons in `frames.operations`. Any other is the index of
# a value that Python must convert.
WRITTEN = -5
BAD_PRIORITY = -6
BAD_FLAG = -7

Progress = tuple[int, int, int, int]  # The outcome, rows done, and the range of ids not yet used.

IDS_AT_ONCE = 64  # Bounds the ids that a killed writer leaves without a row.
_PREFETCH_BYTES = 4096


@inline
def _store_values(context: Record, row: int, row_id: int, index: int, stream: int) -> int:
    """Copy input row `index` into a claimed slot, and compare it with the stream's last row.

    Gives 0, `CHANGED`, or why the write must stop.
    """
    report = 0
    if context.ring_count:
        report = call_store_stacks(context.store_stacks, context, row, row_id, index, stream)
        if report < 0:
            return report
    for number in range(context.column_count):
        column = column_at(context.columns, number)
        nbytes = column.nbytes
        value = column.source + index * nbytes
        if not column.ring:
            copy_bytes(row + column.offset, value, nbytes)
        if column.twin:
            if not same_bytes(value, stream + column.carry, nbytes):
                report |= CHANGED
            copy_bytes(
                stream + column.carry, column_at(column.twin, 0).source + index * nbytes, nbytes
            )
    return report


@inline
def _set_link(context: Record, row_id: int, was_ended: bool, successor: int, ended: bool) -> None:
    """Change the link of a row that has no successor. Does nothing if its slot was reused."""
    # Pairs with the load in follow_link(): who sees the link sees the successor committed.
    atomics.compare_and_swap(
        ring.row_of(context, row_id) + NEXT_LINK, row_id << 1 | was_ended, successor << 1 | ended
    )


@inline
def _is_full(context: Record) -> bool:
    """Whether the last write found no memory. New ids would then only push stored rows out."""
    full = atomics.load_relaxed(context.control + WORD * FULL)
    return full != 0 and full == ring.live_range(context)[0] + 1


@inline
def _take_ids(context: Record, wanted: int) -> tuple[int, int]:
    first, wanted = ring.take_ids(context, wanted)
    # Each claim waits for all earlier stores, so ask for the lines now, and for the next call's.
    start = ring.row_of(context, first)
    for offset in range(0, min(2 * wanted * context.slot_bytes, _PREFETCH_BYTES), CACHE_LINE):
        prefetch_to_write(start + offset)
    return first, first + wanted


@routine
def _write(
    context: Record,
    streams: int,
    stream_bytes: int,
    ids: np.ndarray,
    env_indices: np.ndarray,
    given: np.ndarray,
    marks: np.ndarray,
    index: int,
    next_id: int,
    end_id: int,
) -> Progress:
    default = priorities.default_bits(context) if context.prioritized else 0
    slots = scratch()
    touched = np.int64(0)
    refused = highest = added = episodes = breaks = 0
    outcome, held = NO_FREE_SLOT, ring.first_held(context) if next_id < end_id else 0
    while index < len(ids) and refused <= context.capacity + IDS_AT_ONCE:
        address = streams + stream_bytes * (env_indices[index] if len(env_indices) else index)
        stream = stream_at(address, 0)
        if stream.drop:
            stream.drop, ids[index] = 0, PADDING
            index += 1
            continue
        # A signal handler may have added to the stream while this call was stopped.
        if next_id == end_id or next_id < stream.last:
            if context.ring_count and _is_full(context):
                outcome = NO_ROOM
                break
            sumtree.refresh(context, slots, touched)
            touched, wanted = np.int64(0), np.int64(1)
            for later in range(
                index + 1, min(len(ids), index + min(IDS_AT_ONCE, context.capacity))
            ):
                env = env_indices[later] if len(env_indices) else later
                wanted += 1 - stream_at(streams + stream_bytes * env, 0).drop
            next_id, end_id = _take_ids(context, wanted)
            held = ring.first_held(context)
        if next_id == end_id or next_id - context.capacity >= held:
            outcome = HELD
            break
        row_id = next_id
        next_id += 1
        slots[touched] = ring.slot_of(context, row_id)
        row = context.rows + slots[touched] * context.slot_bytes
        touched += 1  # Also if the claim fails: the slot's old row is dead now.
        expired = row_id < atomics.load_relaxed(context.control + WORD * FLOOR)
        if expired or not ring.claim(row, row_id, context.claim):
            refused += 1
            continue
        if ring.is_void(context, row_id) or (
            context.version_word and not mutable.start_anew(context, row)
        ):
            atomics.store_relaxed(row, 0)
            refused += 1
            continue
        refused = 0

        stored = _store_values(context, row, row_id, index, address)
        if stored < 0:  # The id was never committed, so it can be used when the call goes on.
            atomics.store_relaxed(row, 0)
            outcome, next_id = stored, row_id
            break
        flagged = all_flagged(context, row, context.truncated)
        if len(marks):
            first, ended = marks[index] & FIRST != 0, marks[index] & ENDED != 0
        else:
            first, ended = not stream.open or stored == CHANGED, flagged
        previous = stream.last
        atomics.store_relaxed(row + NEXT_LINK, row_id << 1 | ended)
        atomics.store_relaxed(row + PREVIOUS_LINK, previous << 1 | first)
        if context.prioritized:
            bits = default
            if len(given):
                bits = priorities.bits_of(given[min(index, len(given) - 1)])
                highest = max(highest, bits)
            atomics.store_relaxed(row + PRIORITY, priorities.priority_word(context, row_id, bits))
        ring.commit(row, row_id)
        if previous >= 0:
            _set_link(context, previous, not stream.open, row_id, first)

        broke = first and stream.open != 0
        added, episodes, breaks = added + 1, episodes + ended + broke, breaks + broke
        stream.last, stream.open = row_id, not ended
        stream.drop = stream.autoreset & flagged
        ids[index] = row_id
        index += 1

    priorities.note_highest(context, highest)
    sumtree.refresh(context, slots, touched)
    sumtree.refresh_ids(context, next_id, end_id)
    atomics.fetch_add(context.seat + WORD * ROWS_IN, added)
    atomics.fetch_add(context.control + WORD * ADDED, added)
    atomics.fetch_add(context.tally, added)
    if episodes:
        atomics.fetch_add(context.control + WORD * EPISODES, episodes)
        atomics.fetch_add(context.control + WORD * BREAKS, breaks)
    return WRITTEN if index == len(ids) else outcome, index, next_id, end_id


@kernel(INT, INT, INT, INT, INTS, INTS, FLOATS, INTS, INT, INT, INT, nogil=False)
def write_rows(
    address: int,
    values: int,
    streams: int,
    stream_bytes: int,
    ids: np.ndarray,
    env_indices: np.ndarray,
    given: np.ndarray,
    marks: np.ndarray,
    index: int,
    next_id: int,
    end_id: int,
) -> Progress:
    """Store input rows, and fill in their `ids`.

    `values` is the address of a list with one item per column. Row i continues stream
    `env_indices[i]`, or stream i; `stream_bytes=0` makes them all one. `given` has no priority,
    one, or one per row. `marks`, if not empty, says where episodes start and end, in place of the
    values. The last three arguments are zeros, or the `Progress` of a call that had to stop.
    """
    context = context_at(address, 0)
    misfit = inputs.find_sources(context, values, len(ids))
    if misfit != inputs.ALL_FOUND:
        return misfit, index, next_id, end_id
    if not priorities.all_valid(given, context.priority_limit):
        return BAD_PRIORITY, index, next_id, end_id
    if context.float_flags and not inputs.flags_are_finite(context, len(ids)):
        return BAD_FLAG, index, next_id, end_id
    thread = inputs.release_gil() if len(ids) * context.value_bytes > inputs.BRIEF_BYTES else 0
    ring.enter(context)
    progress = _write(
        context, streams, stream_bytes, ids, env_indices, given, marks, index, next_id, end_id
    )
    ring.leave(context)
    if thread:
        inputs.take_gil(thread)
    return progress


@kernel(INT, INT, INT, INTS, nogil=False)
def end_episodes(address: int, streams: int, stream_bytes: int, env_indices: np.ndarray) -> None:
    context = context_at(address, 0)
    for index in range(len(env_indices)):
        stream = stream_at(streams + stream_bytes * env_indices[index], 0)
        if stream.open:
            _set_link(context, stream.last, False, stream.last, True)
            atomics.fetch_add(context.control + WORD * EPISODES, 1)
        stream.open = stream.drop = 0


@kernel(INT, INT, INT, INT)
def tidy(address: int, floor: int, start: int, end: int) -> None:
    """Drop the rows below the id `floor`, and refresh a range of slots. Safe beside any call."""
    context = context_at(address, 0)
    ring.enter(context)
    sumtree.expire(context, floor)
    sumtree.refresh_ids(context, start, end)
    ring.leave(context)
