"""Frames: a second ring under the same protocol, whose ids the rows hold in place of pixels.

A writer compares bytes to find the frames that it has stored already, so it assumes nothing
about padding or resets. A frame's tag names its last user, and whoever overwrites the frame
first expires that row and all before it. So a live row has all its frames.
"""

import numpy as np

from shmreplay.kernels import atomics, ring, sumtree
from shmreplay.kernels.copying.interleave import join_frames, split_frames
from shmreplay.kernels.copying.planes import copy_planes
from shmreplay.kernels.jit import BYTES, INT, INTS, inline, kernel, routine
from shmreplay.kernels.layout import FIRST_USER, LAST_USER, STREAMS, TAG_BYTES, WORD
from shmreplay.kernels.raw import (
    Pointer,
    address_of,
    int64s,
    memcpy,
    prefetch,
    remainder,
    same_bytes,
)
from shmreplay.kernels.tables import LOST, Record, column_at, ring_at

# What storing frames can report, as bits.
CHANGED = 1  # The stack is not the one that the stream left off with.
CROWDED = 2  # Rows expired early.
BLOCKED = 4  # Every slot is claimed.

_NONE = -1


@inline
def tag_of(frames: Record, frame_id: int) -> int:
    return frames.tags + remainder(frame_id, frames.slots) * TAG_BYTES


@inline
def pixels_of(frames: Record, frame_id: int) -> int:
    return frames.frames + remainder(frame_id, frames.slots) * frames.frame_bytes


@inline
def expire_users(context: Record, tag: int) -> bool:
    # Pairs with the raise in _use(): either we see that user, or it sees our claim.
    return sumtree.expire(context, atomics.load_ordered(tag + LAST_USER))


@inline
def _use(tag: int, frame_id: int, row_id: int) -> bool:
    """Become a user of a committed frame; False if its slot has been taken since."""
    atomics.fetch_max(tag + LAST_USER, row_id + 1)
    # Pairs with the claim in _append() and the load in expire_users().
    return atomics.load_ordered(tag) == frame_id + 1


@inline
def _adopt(context: Record, frames: Record, frame_id: int, row_id: int) -> bool:
    """Share a stored frame, unless it is so old that it would expire the row early.

    Age is counted in rows, which writing a frame again does not add to, so rewriting cannot feed
    on itself. The limit leaves room for every stream to go through a stack twice.
    """
    tag = tag_of(frames, frame_id)
    streams = atomics.load_relaxed(context.control + WORD * STREAMS)
    limit = max((frames.slots - context.capacity) // 2, 2 * (frames.stack + 1) * streams)
    if row_id - atomics.load_relaxed(tag + FIRST_USER) > limit:
        return False
    if atomics.load_relaxed(frames.head) - frame_id > frames.slots // 2:
        return False
    return _use(tag, frame_id, row_id)


@inline
def _append(context: Record, frames: Record, pixels: int, row_id: int) -> tuple[int, int]:
    """Store a new frame; return its id and what there is to report."""
    report = 0
    for _ in range(frames.slots):
        frame_id = atomics.fetch_add(frames.head, 1)
        tag = tag_of(frames, frame_id)
        # Once before the claim, so that a pause inside it leaves no live row without a frame.
        # The stamp is read second: if it is still an old frame's, so were the users.
        users = atomics.load_ordered(tag + LAST_USER)
        if 0 < atomics.load_ordered(tag) <= frame_id and sumtree.expire(context, users):
            report = CROWDED
        if ring.claim(tag, frame_id, context.claim):
            if expire_users(context, tag):
                report = CROWDED
            atomics.store_relaxed(tag + FIRST_USER, row_id)
            memcpy(pixels_of(frames, frame_id), pixels, frames.frame_bytes)
            ring.commit(tag, frame_id)
            # Only now, or freeing a dead writer's claim would expire every row before its own.
            if _use(tag, frame_id, row_id):
                return frame_id, report
    return _NONE, BLOCKED


@inline
def _planes(frames: Record, stack: int) -> int:
    """The address of a stack's frames laid end to end."""
    if frames.pieces == 1:
        return stack
    addresses = int64s(frames.addresses)
    for index in range(frames.stack):
        addresses[index] = frames.planes + index * frames.frame_bytes
    split_frames(frames, stack, addresses)
    return frames.planes


@routine
def _store_stack(
    context: Record, frames: Record, stack: int, ids: int, earlier: int, shift: int, row_id: int
) -> int:
    """Write the ids of a stack's frames to `ids`, sharing with the stack `earlier` if there is one.

    Frame k is expected to be frame `k + shift` of that. Failing this it may repeat its neighbour
    (padding), have stayed in place, or have moved the other way (newest first).
    """
    report = 0
    planes, last = _planes(frames, stack), frames.stack - 1
    own, before = int64s(ids), int64s(earlier)
    for index in range(frames.stack):
        pixels = planes + index * frames.frame_bytes
        candidates = (
            before[min(index + shift, last)] if earlier else _NONE,
            own[index - 1] if index else _NONE,
            before[index] if earlier else _NONE,
            before[max(index - 1, 0)] if earlier else _NONE,
        )
        own[index] = _NONE
        for attempt in range(len(candidates)):
            candidate = candidates[attempt]
            if candidate == _NONE or (attempt and candidate == candidates[attempt - 1]):
                continue
            if same_bytes(pixels, pixels_of(frames, candidate), frames.frame_bytes):
                # The fence orders the comparison before _adopt()'s check, as in still_holds().
                atomics.fence_acquire()
                if _adopt(context, frames, candidate, row_id):
                    own[index] = candidate
                    break
            elif attempt == 0 and ring.still_holds(tag_of(frames, candidate), candidate):
                report |= CHANGED
        if own[index] == _NONE:
            own[index], appended = _append(context, frames, pixels, row_id)
            report |= appended
            if appended & BLOCKED:
                break
    return report


@inline
def store_frames(
    context: Record, frames: Record, row: int, row_id: int, index: int, carried: int
) -> int:
    """Store the stacks of input row `index`, given the ids of its stream's last stack, or 0."""
    column = column_at(frames.column, 0)
    stack, ids = column.source + index * column.nbytes, row + column.offset
    report = _store_stack(context, frames, stack, ids, carried, 0 if frames.twin else 1, row_id)
    if not frames.watched:
        report &= ~CHANGED
    if frames.twin and not report & BLOCKED:
        twin = column_at(frames.twin, 0)
        stack, twin_ids = twin.source + index * twin.nbytes, row + twin.offset
        report |= (
            _store_stack(context, frames, stack, twin_ids, ids, np.int64(1), row_id) & ~CHANGED
        )
    return report


@routine
def read_stack(
    frames: Record, ids: Pointer, upcoming: Pointer, target: int, streaming: int
) -> bool:
    """Copy out a row's stack; on False, discard it. The caller checks the row afterwards."""
    addresses = int64s(frames.addresses)
    for index in range(frames.stack):
        addresses[index] = pixels_of(frames, ids[index])
        addresses[frames.stack + index] = pixels_of(frames, upcoming[index])
        prefetch(tag_of(frames, ids[index]))
    if frames.pieces > 1:
        join_frames(frames, target, addresses)
    else:
        copy_planes(frames, target, addresses, streaming)
    # Frames were committed before their row, so only the check after reading is left.
    whole = True
    for index in range(frames.stack):
        whole &= ring.still_holds(tag_of(frames, ids[index]), ids[index])
    return whole


@kernel(INT, INTS, BYTES)
def read_frames(address: int, ids: np.ndarray, target: np.ndarray) -> None:
    """Copy out single frames of a ring. The id of one that is gone becomes `LOST`."""
    frames = ring_at(address, 0)
    for index in range(len(ids)):
        frame = address_of(target) + index * frames.frame_bytes
        memcpy(frame, pixels_of(frames, ids[index]), frames.frame_bytes)
        if not ring.still_holds(tag_of(frames, ids[index]), ids[index]):
            ids[index] = LOST
