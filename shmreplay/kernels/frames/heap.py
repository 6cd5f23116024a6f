"""The heap of compressed frames: segments that are filled front to back, and reused whole.

A segment's header has a stamp, as a slot has, and names the last row that uses any of its frames.
Once that row is gone, anybody may take the segment under a new id. Whoever writes to a segment
holds its `OWNER` word meanwhile, so a paused writer cannot wake inside one that was reused. Readers
ignore that word, since appending changes no frame.
"""

from shmreplay.kernels import atomics, ring
from shmreplay.kernels.frames.operations import NO_ROOM
from shmreplay.kernels.jit import inline, routine
from shmreplay.kernels.layout import (
    FILLED,
    HAND,
    LAST_OPEN_SEATS,
    LAST_USER,
    OWNER,
    PACKED_HEADER,
    PLAIN_BYTES,
    SEGMENT_HEADER,
    SEGMENTS,
    WORD,
)
from shmreplay.kernels.raw import int64s, remainder
from shmreplay.kernels.tables import Record

TAKEN = 2**62  # In place of the last user, while a segment gets its new id.
ID_BITS = 62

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
def use(heap: Record, frame_id: int, row_id: int) -> bool:
    """Make a row a user of a frame's segment; False if that has been taken since."""
    segment_id = frame_id >> heap.offset_bits
    segment = segment_at(heap, segment_id)
    # Pairs with the swap in _take(): either that fails, or we see TAKEN or the new stamp.
    if not segment or atomics.fetch_max(segment + LAST_USER, row_id + 1) == TAKEN:
        return False
    return atomics.load_ordered(segment) == segment_id + 1


@routine
def _take(context: Record, heap: Record, row_id: int) -> int:
    """Own an empty segment, and return its id."""
    lowest, _ = ring.live_range(context)
    lowest = min(lowest, ring.first_held(context))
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
                # Pairs with the raise in use(): who no longer sees TAKEN sees the new stamp.
                atomics.store_release(segment + LAST_USER, row_id + 1)
                atomics.store_relaxed(heap.control + WORD * HAND, index + 1)
                return segment_id
            release(segment)
    return NO_ROOM


@inline
def reserve(context: Record, heap: Record, is_key: bool, nbytes: int, row_id: int) -> int:
    """Own the open segment if it has room, or else an empty one. Return its next frame's id."""
    last_open = heap.last_open + WORD * (2 * ((-1 - context.claim) % LAST_OPEN_SEATS) + is_key)
    segment_id = heap.open_keys if is_key else heap.open_patches
    if segment_id < 0:  # Go on from an earlier thread in this seat, or its room would be lost.
        segment_id = atomics.load_relaxed(last_open) - 1
    segment, offset = segment_at(heap, segment_id) if segment_id >= 0 else 0, 0
    if segment and atomics.compare_and_swap(segment + OWNER, 0, context.claim):
        offset = int64s(segment + FILLED)[0]
        fits = offset + nbytes <= heap.segment_bytes
        if not (fits and use(heap, segment_id << heap.offset_bits, row_id)):
            offset = 0
            release(segment)
    if not offset:
        segment_id, offset = _take(context, heap, row_id), SEGMENT_HEADER
        if segment_id < 0:
            return NO_ROOM
        atomics.store_relaxed(last_open, segment_id + 1)
    if is_key:
        heap.open_keys = segment_id
    else:
        heap.open_patches = segment_id
    return segment_id << heap.offset_bits | offset // WORD


@inline
def release(segment: int) -> None:
    # Pairs with the swaps of OWNER above: the next owner's stores come after ours.
    atomics.store_release(segment + OWNER, 0)
