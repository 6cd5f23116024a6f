"""Frames as they are, in a second ring under the protocol of the rows.

A frame's tag names its last user, and whoever overwrites the frame first expires that row and all
before it. So a live row has all its frames.
"""

from shmreplay.kernels import atomics, ring, sumtree
from shmreplay.kernels.copying.planes import copy_stack
from shmreplay.kernels.frames import operations
from shmreplay.kernels.frames.operations import DIFFERENT, HELD, NO_FREE_SLOT, SHARED, UNUSABLE
from shmreplay.kernels.jit import inline
from shmreplay.kernels.layout import FIRST_USER, LAST_USER, TAG_BYTES
from shmreplay.kernels.raw import Pointer, int64s, memcpy, prefetch, remainder, same_bytes
from shmreplay.kernels.tables import Record


@inline
def _tag_of(frames: Record, frame_id: int) -> int:
    return frames.tags + remainder(frame_id, frames.slots) * TAG_BYTES


@inline
def _pixels_of(frames: Record, frame_id: int) -> int:
    return frames.frames + remainder(frame_id, frames.slots) * frames.frame_bytes


@inline
def _use(tag: int, frame_id: int, row_id: int) -> bool:
    """Become a user of a committed frame; False if its slot has been taken since."""
    atomics.fetch_max(tag + LAST_USER, row_id + 1)
    # Pairs with the claim in put(), and the load that follows it.
    return atomics.load_ordered(tag) == frame_id + 1


@operations.puts
def put(context: Record, frames: Record, recent: int, pixels: int, row_id: int) -> int:
    for _ in range(frames.slots):
        frame_id = atomics.fetch_add(frames.head, 1)
        tag = _tag_of(frames, frame_id)
        # Once before the claim, so that a pause inside it leaves no live row without a frame.
        # The stamp is read second: if it is still an old frame's, so were the users.
        users = atomics.load_ordered(tag + LAST_USER)
        if 0 < atomics.load_ordered(tag) <= frame_id:
            context.crowded |= sumtree.expire(context, users)
            if users > ring.first_held(context):
                return HELD
        if ring.claim(tag, frame_id, context.claim):
            # Pairs with the raise in _use(): either we see that user, or it sees our claim.
            context.crowded |= sumtree.expire(context, atomics.load_ordered(tag + LAST_USER))
            atomics.store_relaxed(tag + FIRST_USER, row_id)
            memcpy(_pixels_of(frames, frame_id), pixels, frames.frame_bytes)
            ring.commit(tag, frame_id)
            # Only now, or freeing a dead writer's claim would expire every row before its own.
            if _use(tag, frame_id, row_id):
                return frame_id
    return NO_FREE_SLOT


@operations.compares
def compare(
    frames: Record, recent: int, pixels: int, frame_id: int, row_id: int, born_from: int
) -> int:
    tag = _tag_of(frames, frame_id)
    same = same_bytes(pixels, _pixels_of(frames, frame_id), frames.frame_bytes)
    if not ring.still_holds(tag, frame_id):
        return UNUSABLE
    if not same:
        return DIFFERENT
    young = atomics.load_relaxed(tag + FIRST_USER) >= born_from
    young &= atomics.load_relaxed(frames.head) - frame_id <= frames.slots // 2
    return SHARED if young and _use(tag, frame_id, row_id) else UNUSABLE


@operations.reads
def read(frames: Record, ids: Pointer, upcoming: Pointer, target: int, streaming: int) -> int:
    addresses = int64s(frames.addresses)
    for index in range(frames.stack):
        addresses[index] = _pixels_of(frames, ids[index])
        addresses[frames.stack + index] = _pixels_of(frames, upcoming[index])
        prefetch(_tag_of(frames, ids[index]))
    copy_stack(frames, target, addresses, streaming)
    # Frames were committed before their row, so only the check after reading is left.
    whole = True
    for index in range(frames.stack):
        whole &= ring.still_holds(_tag_of(frames, ids[index]), ids[index])
    return whole
