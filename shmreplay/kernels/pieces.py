"""Copying compressed frames into a piece as they are, and unpacking a piece's stacks."""

import numpy as np

from shmreplay.kernels import atomics, ring
from shmreplay.kernels.copying.changes import CHANGE_BYTES
from shmreplay.kernels.frames import heap as segments
from shmreplay.kernels.frames import operations
from shmreplay.kernels.jit import BYTES, INT, INTS, kernel
from shmreplay.kernels.layout import PACKED_COUNT, PACKED_HEADER, RAW, WORD
from shmreplay.kernels.raw import address_of, int32s, int64s, memcpy
from shmreplay.kernels.tables import heap_at, ring_at


@kernel(INT, INT, INTS, INTS, INTS)
def measure_frames(
    address: int, frame_bytes: int, ids: np.ndarray, bases: np.ndarray, sizes: np.ndarray
) -> None:
    """Note each frame's key or kind, and its bytes. Of a frame that is gone, these are garbage."""
    heap = heap_at(address, 0)
    for index in range(len(ids)):
        segment, packed, room = segments.find(heap, ids[index])
        bases[index], sizes[index] = RAW, PACKED_HEADER
        if segment:
            bases[index] = atomics.load_relaxed(packed)
            nbytes = CHANGE_BYTES * (int32s(packed + PACKED_COUNT)[0] & 0x7FFFFFFF)
            sizes[index] += min(frame_bytes if bases[index] == RAW else nbytes, room)


@kernel(INT, INTS, INTS, INTS, INTS)
def copy_frames(
    address: int, ids: np.ndarray, sizes: np.ndarray, places: np.ndarray, target: np.ndarray
) -> bool:
    """Copy measured frames to these words of `target`, and return whether all were still there."""
    heap = heap_at(address, 0)
    for index in range(len(ids)):
        segment, packed, _ = segments.find(heap, ids[index])
        if not segment:
            return False
        memcpy(address_of(target) + WORD * places[index], packed, sizes[index])
        if not ring.still_holds(segment, ids[index] >> heap.offset_bits):
            return False
    return True


@kernel(INT, INTS, INTS, INT, BYTES, INT, nogil=False)
def read_stacks(
    address: int, ids: np.ndarray, caches: np.ndarray, count: int, target: np.ndarray, stride: int
) -> None:
    """Unpack the stacks of `count` fields for each row, into arrays that are `stride` apart.

    `caches` has for each row the address at which its stream's last frames are kept unpacked.
    """
    frames = ring_at(address, 0)
    for row in range(len(caches)):
        frames.unpacked = caches[row]
        for field in range(count):
            stack = int64s(address_of(ids) + WORD * frames.stack * (row * count + field))
            place = address_of(target) + field * stride + row * frames.stack * frames.frame_bytes
            operations.read(frames.read, frames, stack, stack, place, 0)
