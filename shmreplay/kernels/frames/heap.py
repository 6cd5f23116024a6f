"""The heap of frames: segments that are filled front to back, and reused whole.

A segment's header has a stamp, as a slot has, and names the last row that uses any of its frames.
Once that row is gone, anybody may take the segment under a new id. Whoever writes to a segment
holds its `OWNER` word meanwhile, so a paused writer cannot wake inside one that was reused. Readers
ignore that word, since appending changes no frame.
"""

import numpy as np

from shmreplay.kernels import atomics, ring
from shmreplay.kernels.frames.operations import NO_ROOM
from shmreplay.kernels.jit import inline, routine
from shmreplay.kernels.layout import (
    FILLED,
    HAND,
    LAST_USER,
    OPEN_SEGMENTS,
    OWNER,
    PACKED_COUNT,
    PACKED_HEADER,
    PLAIN_BYTES,
    SEGMENT_HEADER,
    SEGMENTS,
    WORD,
)
from shmreplay.kernels.raw import int32s, int64s, remainder
from shmreplay.kernels.tables import Record

TAKEN = 2**62  # In place of the last user, while a segment or slot gets its new id.
ID_BITS = 62

# Frames of each kind have segments of their own.
PATCHES, KEYS, PLAIN = range(3)
_KINDS = 3
MOST_GROUPS = OPEN_SEGMENTS // _KINDS

_PROBES = 256  # With a few percent of the segments free, so many nearly always find one.


@inline
def segment_at(heap: Record, segment_id: int) -> int:
    """Its address, or 0 for an id that points past the end of the file."""
    index = segment_id & (1 << heap.index_bits) - 1
    # Pairs with raise_word() in Python: who sees the count finds the file that long.
    reserved = atomics.load_acquire(heap.control + WORD * SEGMENTS)
    return heap.start + index * heap.segment_bytes if index < reserved else 0


@inline
def offset_of(heap: Record, frame_id: int) -> int:
    return WORD * (frame_id & (1 << heap.offset_bits) - 1)


@inline
def find(heap: Record, frame_id: int) -> tuple[int, int, int]:
    """A frame's segment, its address, and the bytes after its header; zeros if there is none."""
    segment = segment_at(heap, frame_id >> heap.offset_bits)
    offset = offset_of(heap, frame_id)
    if frame_id < 0 or not segment or offset + PACKED_HEADER > heap.segment_bytes:
        return 0, 0, 0
    return segment, segment + offset, heap.segment_bytes - offset - PACKED_HEADER


@inline
def add_user(header: int, wanted_id: int, row_id: int) -> bool:
    """Make a row a user of a segment or of a plain frame's tag; False if that has been taken."""
    # Pairs with the swap to TAKEN: either that fails, or we see TAKEN or a later stamp.
    if atomics.fetch_max(header + LAST_USER, row_id + 1) == TAKEN:
        return False
    return atomics.load_ordered(header) == wanted_id + 1


@inline
def use(heap: Record, frame_id: int, row_id: int) -> bool:
    segment_id = frame_id >> heap.offset_bits
    segment = segment_at(heap, segment_id)
    return segment != 0 and add_user(segment, segment_id, row_id)


@inline
def lowest_needed(context: Record) -> int:
    """Frames that only rows below this id use may be overwritten."""
    lowest, _ = ring.live_range(context)
    return min(lowest, ring.first_held(context))


@routine
def _take(context: Record, heap: Record, row_id: int) -> int:
    """Own an empty segment, and return its id."""
    lowest = lowest_needed(context)
    reserved = atomics.load_acquire(heap.control + WORD * SEGMENTS)  # As in segment_at().
    hand = atomics.load_relaxed(heap.control + WORD * HAND)
    for probe in range(min(reserved, _PROBES)):
        index = remainder(hand + probe, reserved)
        segment = heap.start + index * heap.segment_bytes
        users = atomics.load_relaxed(segment + LAST_USER)
        unused = users <= lowest or users == TAKEN  # With no owner, its taker died.
        if unused and atomics.compare_and_swap(segment + OWNER, 0, context.claim):
            if atomics.compare_and_swap(segment + LAST_USER, users, TAKEN):
                reuses = (atomics.load_relaxed(segment) - 1 >> heap.index_bits) + 1
                reuses &= (1 << ID_BITS - heap.offset_bits - heap.index_bits) - 1
                segment_id = reuses << heap.index_bits | index
                atomics.store_relaxed(segment, segment_id + 1)
                # Pairs with the fence in still_holds(): who saw a new byte sees the new stamp.
                atomics.fence_release()
                int64s(segment + FILLED)[0], int64s(segment + PLAIN_BYTES)[0] = SEGMENT_HEADER, 0
                # Pairs with the raise in add_user(): who no longer sees TAKEN sees the new stamp.
                atomics.store_release(segment + LAST_USER, row_id + 1)
                atomics.store_relaxed(heap.control + WORD * HAND, index + 1)
                return segment_id
            release(segment)
    return NO_ROOM


@routine
def reserve(context: Record, heap: Record, kind: int, nbytes: int, row_id: int) -> int:
    """Own an open segment that has room, or else an empty one. Return its next frame's id.

    Writers share the open segments, so that few are partly filled however many writers there are.
    One that finds its group's segment owned goes on to the next group's.
    """
    if not segment_at(heap, np.int64(0)):  # Then the file does not have `open_segments` either.
        return NO_ROOM
    group = remainder(-1 - context.claim, heap.groups)
    word = heap.open_segments
    for step in range(MOST_GROUPS):
        word = heap.open_segments + WORD * (_KINDS * remainder(group + step, MOST_GROUPS) + kind)
        segment_id = atomics.load_relaxed(word) - 1
        segment = segment_at(heap, segment_id) if segment_id >= 0 else 0
        if not segment:
            break
        if atomics.compare_and_swap(segment + OWNER, 0, context.claim):
            offset = int64s(segment + FILLED)[0]
            if offset + nbytes <= heap.segment_bytes and add_user(segment, segment_id, row_id):
                return segment_id << heap.offset_bits | offset // WORD
            release(segment)
            break
    segment_id = _take(context, heap, row_id)
    if segment_id < 0:
        return NO_ROOM
    atomics.store_relaxed(word, segment_id + 1)
    return segment_id << heap.offset_bits | SEGMENT_HEADER // WORD


@inline
def commit(segment: int, frame: int, nbytes: int, base: int, count: int, plain_bytes: int) -> None:
    """Give a reserved frame, whose contents are there, its header, and let go of its segment."""
    int64s(frame)[0], int32s(frame + PACKED_COUNT)[0] = base, count
    atomics.store_release(segment + FILLED, frame + nbytes - segment)  # For copy_segment().
    int64s(segment + PLAIN_BYTES)[0] += plain_bytes
    release(segment)


@inline
def release(segment: int) -> None:
    # Pairs with the swaps of OWNER above: the next owner's stores come after ours.
    atomics.store_release(segment + OWNER, 0)
