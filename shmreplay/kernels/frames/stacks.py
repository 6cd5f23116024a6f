"""From the stacks of a row to frame ids, and back.

A writer compares bytes to find the frames that it has stored already, so it assumes nothing about
padding or resets.
"""

import numpy as np

from shmreplay.kernels.copying.planes import move
from shmreplay.kernels.frames import operations
from shmreplay.kernels.frames.operations import DIFFERENT, SHARED
from shmreplay.kernels.jit import BYTES, INT, INTS, hook, inline, kernel, routine
from shmreplay.kernels.layout import WORD
from shmreplay.kernels.raw import address_of, int64s
from shmreplay.kernels.tables import CONTEXT_RECORD, LOST, Record, column_at, ring_at, stream_at

CHANGED = 1  # The stack is not the one that the stream left off with.

_NONE = -1

_stores, call_store_stacks = hook(CONTEXT_RECORD, INT, INT, INT, INT)


@inline
def _planes(frames: Record, stack: int) -> int:
    """The address of a stack's frames laid end to end."""
    if frames.pieces == 1:
        return stack
    addresses = int64s(frames.addresses)
    for index in range(frames.stack):
        addresses[index] = frames.planes + index * frames.frame_bytes
    move(frames.split, frames, stack, addresses)
    return frames.planes


@routine
def _store_stack(
    context: Record,
    frames: Record,
    stream: int,
    stack: int,
    ids: int,
    earlier: int,
    shift: int,
    row_id: int,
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
        frame_id = _NONE
        for attempt in range(len(candidates)):
            candidate = candidates[attempt]
            if candidate == _NONE or (attempt and candidate == candidates[attempt - 1]):
                continue
            verdict = operations.compare(frames.compare, frames, stream, pixels, candidate, row_id)
            if verdict == SHARED:
                frame_id = candidate
                break
            if verdict == DIFFERENT and attempt == 0:
                report = CHANGED
        if frame_id == _NONE:
            frame_id = operations.put(frames.put, context, frames, stream, pixels, row_id)
        if frame_id < 0:
            return frame_id
        own[index] = frame_id
    return report


@_stores
def store_stacks(context: Record, row: int, row_id: int, index: int, stream: int) -> int:
    """Store the stacks of input row `index`. Gives 0, `CHANGED`, or why the write must stop."""
    report = 0
    for number in range(context.ring_count):
        frames = ring_at(context.rings, number)
        earlier = stream + frames.carry if stream_at(stream, 0).last >= 0 else 0
        for is_twin in range(2 if frames.twin else 1):
            column = column_at(frames.twin if is_twin else frames.column, 0)
            stack, ids = column.source + index * column.nbytes, row + column.offset
            shift = 1 if is_twin or not frames.twin else 0
            stored = _store_stack(context, frames, stream, stack, ids, earlier, shift, row_id)
            if stored < 0:
                return stored
            if frames.watched and not is_twin:
                report |= stored
            earlier = ids
    for number in range(context.ring_count):  # Only now, since a write that stopped starts over.
        frames = ring_at(context.rings, number)
        newest = int64s(row + column_at(frames.twin if frames.twin else frames.column, 0).offset)
        carried = int64s(stream + frames.carry)
        for place in range(frames.stack):
            carried[place] = newest[place]
    return report


@kernel(INT, INTS, BYTES, INT)
def read_frames(address: int, ids: np.ndarray, target: np.ndarray, stride: int) -> int:
    """Copy out frames, through a ring whose stacks have one. Returns how many became `LOST`."""
    frames, lost = ring_at(address, 0), 0
    for index in range(len(ids)):
        wanted = int64s(address_of(ids) + WORD * index)
        upcoming = int64s(address_of(ids) + WORD * min(index + 1, len(ids) - 1))
        frame = address_of(target) + index * stride
        if not operations.read(frames.read, frames, wanted, upcoming, frame, 0):
            ids[index] = LOST
            lost += 1
    return lost
