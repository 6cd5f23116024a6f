"""Copying rows and compressed frames out, as checkpoints and pieces keep them."""

import numpy as np

from shmreplay.kernels import atomics, mutable, random, ring
from shmreplay.kernels.copying.changes import CHANGE_BYTES
from shmreplay.kernels.frames import heap as segments
from shmreplay.kernels.frames import operations
from shmreplay.kernels.jit import BYTES, INT, INTS, inline, kernel
from shmreplay.kernels.layout import (
    FILLED,
    LAST_USER,
    OWNER,
    PACKED_COUNT,
    PACKED_HEADER,
    PRIORITY,
    RAW,
    WORD,
)
from shmreplay.kernels.links import follow_link, link_back
from shmreplay.kernels.raw import (
    CHUNK,
    address_of,
    address_of_words,
    copy_bytes,
    int32s,
    int64s,
    memcpy,
    prefetch,
    prefetch_bytes,
    scratch,
    uint8s,
)
from shmreplay.kernels.tables import ENDED, FIRST, LIVE, LOST, Record, context_at, heap_at, ring_at

# A row's record starts with its id, its predecessor's, its marks and its priority.
_MARKS, _PRIORITY, _FIELDS = 16, 17, 21
_LOOK_AHEAD = 8


@kernel(INT, INT, INTS, INTS, BYTES)
def copy_rows(
    address: int, lowest: int, ids: np.ndarray, parts: np.ndarray, records: np.ndarray
) -> int:
    """Write a record for each of these rows that is whole and not below `lowest`; return how many.

    `parts` has the offset and size of each field in a slot, in the record's order.
    """
    context = context_at(address, 0)
    record, links, copied = address_of(records), scratch(), 0
    view = ring.view_from(context, ids[0] if len(ids) else 0)
    for index in range(len(ids)):
        prefetch_bytes(
            ring.row_in(view, ids[min(index + _LOOK_AHEAD, len(ids) - 1)]), context.slot_bytes
        )
        row_id, row = ids[index], ring.row_in(view, ids[index])
        if row_id < lowest or not ring.holds(row, row_id):
            continue
        previous, first = link_back(row, row_id)
        links[0], links[1] = row_id, previous
        links[2] = atomics.load_relaxed(row + PRIORITY) if context.prioritized else 0
        memcpy(record, address_of_words(links), _MARKS)
        uint8s(record)[_MARKS] = LIVE | FIRST * first | ENDED * follow_link(row, row_id)[1]
        memcpy(record + _PRIORITY, address_of_words(links) + _MARKS, _FIELDS - _PRIORITY)
        while True:
            count, changing = mutable.current(context, row) if context.version_word else (0, row)
            end = record + _FIELDS
            for part in range(0, len(parts), 2):
                fields = changing if parts[part] > context.version_word else row
                copy_bytes(end, fields + parts[part], parts[part + 1])
                end += parts[part + 1]
            if not context.version_word or mutable.still_current(context, row, count):
                break
        if ring.still_holds(row, row_id):
            record, copied = end, copied + 1
    return copied


@inline
def _note(heap: Record, frame_id: int, saved: np.ndarray, wanted: np.ndarray, count: int) -> int:
    """Add a frame's segment to the `count` that are wanted, unless the file has that frame."""
    segment_id = frame_id >> heap.offset_bits
    place = 2 * (segment_id & (1 << heap.index_bits) - 1)
    if saved[place] == segment_id + 1 and segments.offset_of(heap, frame_id) < saved[place + 1]:
        return count
    saved[place], saved[place + 1], wanted[count] = segment_id + 1, heap.segment_bytes, segment_id
    return count + 1


@kernel(INT, INTS, INTS, INTS)
def find_segments(
    address: int, ids: np.ndarray, saved: np.ndarray, wanted: np.ndarray
) -> tuple[int, bool]:
    """List the segments that hold these frames or their keys. Also tell if a frame was gone.

    `saved` has two words for each place in the heap: one more than the id of its segment that is in
    the file, and how many of its bytes are. `wanted` has room for two segments for each id.
    """
    heap, recent, count, any_gone = heap_at(address, 0), scratch(), 0, False
    for place in range(CHUNK):
        recent[place] = LOST
    for index in range(len(ids)):
        frame_id, place = ids[index], random.hash_below(ids[index], np.int64(CHUNK))
        if recent[place] == frame_id:  # Rows share most of their frames.
            continue
        recent[place] = frame_id
        prefetch(segments.find(heap, ids[min(index + CHUNK, len(ids) - 1)])[1])
        segment, packed, _ = segments.find(heap, frame_id)
        key_id = atomics.load_relaxed(packed) if segment else LOST
        if not segment or not ring.still_holds(segment, frame_id >> heap.offset_bits):
            any_gone = True
            continue
        count = _note(heap, frame_id, saved, wanted, count)
        if segments.find(heap, key_id)[0]:
            count = _note(heap, key_id, saved, wanted, count)
    return count, any_gone


@kernel(INT, INT, BYTES)
def copy_segment(address: int, segment_id: int, target: np.ndarray) -> int:
    """Copy what a segment holds so far, with its header. Return its size; 0 if it is gone."""
    heap = heap_at(address, 0)
    segment = segments.segment_at(heap, segment_id)
    if not segment:
        return 0
    # Pairs with the store in heap.commit(): the frames below it are complete.
    nbytes = max(0, min(atomics.load_acquire(segment + FILLED), heap.segment_bytes))
    memcpy(address_of(target), segment, nbytes)
    header = int64s(address_of(target))
    header[LAST_USER // WORD], header[OWNER // WORD], header[FILLED // WORD] = 0, 0, nbytes
    return nbytes if ring.still_holds(segment, segment_id) else 0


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
