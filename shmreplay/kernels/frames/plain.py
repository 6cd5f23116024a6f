"""Frames as they are, in a second ring with the stamps of the rows.

A frame's tag names its last user, and a slot is reused only once that row is gone. A frame that
finds no such slot overflows into the heap. So a live row has all its frames.
"""

import numpy as np

from shmreplay.kernels import atomics, ring
from shmreplay.kernels.copying.planes import copy_stack
from shmreplay.kernels.frames import heap as segments
from shmreplay.kernels.frames import operations
from shmreplay.kernels.frames.heap import TAKEN
from shmreplay.kernels.frames.operations import DIFFERENT, GONE, NO_OVERFLOW, SHARED
from shmreplay.kernels.jit import inline
from shmreplay.kernels.layout import LAST_USER, PACKED_HEADER, RAW, SEGMENT_HEADER, TAG_BYTES, WORD
from shmreplay.kernels.raw import Pointer, int64s, memcpy, prefetch, remainder, same_bytes
from shmreplay.kernels.tables import Record, heap_at

IN_HEAP = 1 << segments.ID_BITS  # Added to the id that a frame has there.


@inline
def _find(frames: Record, frame_id: int) -> tuple[int, int, int]:
    """A frame's pixels, its tag or segment, and the id that this must hold. Safe for any id."""
    if frame_id >= IN_HEAP:
        heap = heap_at(frames.heap, 0)
        segment, frame, room = segments.find(heap, frame_id - IN_HEAP)
        if room >= frames.frame_bytes:
            return frame + PACKED_HEADER, segment, frame_id - IN_HEAP >> heap.offset_bits
    slot = remainder(frame_id, frames.slots)
    return frames.frames + slot * frames.frame_bytes, frames.tags + slot * TAG_BYTES, frame_id


@inline
def _take(tag: int, lowest: int, claim: int) -> bool:
    """Claim a slot that no row from `lowest` on uses."""
    # Pairs with the commit in put(). The stamp is read first: while it stays, so does the frame.
    stamp = atomics.load_acquire(tag)
    users = atomics.load_relaxed(tag + LAST_USER)
    if stamp < 0 or lowest < users < TAKEN:
        return False
    # Pairs with the raise in add_user(): from here on nobody begins to share the old frame.
    if not atomics.compare_and_swap(tag + LAST_USER, users, TAKEN):
        return False
    return atomics.compare_and_swap(tag, stamp, claim)


@inline
def _overflow(context: Record, frames: Record, pixels: int, row_id: int) -> int:
    heap, nbytes = heap_at(frames.heap, 0), PACKED_HEADER + frames.frame_bytes
    nbytes += -nbytes & WORD - 1
    if SEGMENT_HEADER + nbytes > heap.segment_bytes:
        return NO_OVERFLOW
    frame_id = segments.reserve(context, heap, np.int64(segments.PLAIN), nbytes, row_id)
    if frame_id < 0:
        return frame_id
    segment, frame, _ = segments.find(heap, frame_id)
    memcpy(frame + PACKED_HEADER, pixels, frames.frame_bytes)
    segments.commit(segment, frame, nbytes, RAW, 0, frames.frame_bytes)
    return IN_HEAP + frame_id


@operations.puts
def put(context: Record, frames: Record, stream: int, pixels: int, row_id: int) -> int:
    lowest = segments.lowest_needed(context)
    for _ in range(frames.probes):
        frame_id = atomics.fetch_add(frames.head, 1)
        slot = remainder(frame_id, frames.slots)
        tag = frames.tags + slot * TAG_BYTES
        if _take(tag, lowest, context.claim):
            # Pairs with the fence in still_holds(): who saw any new byte also sees the claim.
            atomics.fence_release()
            # Pairs with the raise in add_user(): who no longer sees TAKEN sees the claim.
            atomics.store_release(tag + LAST_USER, row_id + 1)
            memcpy(frames.frames + slot * frames.frame_bytes, pixels, frames.frame_bytes)
            ring.commit(tag, frame_id)
            return frame_id
    return _overflow(context, frames, pixels, row_id)


@operations.compares
def compare(frames: Record, stream: int, pixels: int, frame_id: int, row_id: int) -> int:
    stored, header, wanted_id = _find(frames, frame_id)
    same = same_bytes(pixels, stored, frames.frame_bytes)
    if not ring.still_holds(header, wanted_id):
        return GONE
    if not same:
        return DIFFERENT
    return SHARED if segments.add_user(header, wanted_id, row_id) else GONE


@operations.reads
def read(frames: Record, ids: Pointer, upcoming: Pointer, target: int, streaming: int) -> int:
    addresses = int64s(frames.addresses)
    for index in range(frames.stack):
        addresses[index], header, _ = _find(frames, ids[index])
        addresses[frames.stack + index], _, _ = _find(frames, upcoming[index])
        prefetch(header)
    copy_stack(frames, target, addresses, streaming)
    # Frames were committed before their row, so only the check after reading is left.
    whole = True
    for index in range(frames.stack):
        _, header, wanted_id = _find(frames, ids[index])
        whole &= ring.still_holds(header, wanted_id)
    return whole
