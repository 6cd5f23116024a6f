"""Compressed frames: each is a key, which stands alone, or a patch on a key of its stream.

Keys and patches lie in different segments, since a key may be used long after its neighbours in
time are gone. A stream has its last few frames and its key unpacked in a private cache, and so
does a reading thread: writers compare against those, and readers unpack a shared frame only once.
"""

import numpy as np

from shmreplay.kernels import atomics, ring
from shmreplay.kernels.copying import changes
from shmreplay.kernels.copying.changes import CHANGE_BYTES, SLACK, padded
from shmreplay.kernels.copying.planes import copy_stack
from shmreplay.kernels.frames import heap as segments
from shmreplay.kernels.frames import operations
from shmreplay.kernels.frames.operations import DIFFERENT, GONE, SHARED
from shmreplay.kernels.jit import inline, routine
from shmreplay.kernels.layout import (
    PACKED_COUNT,
    PACKED_HEADER,
    RAW,
    RUNS,
    WORD,
    align,
)
from shmreplay.kernels.raw import (
    CACHE_LINE,
    Pointer,
    int32s,
    int64s,
    memcpy,
    prefetch,
    same_bytes,
)
from shmreplay.kernels.tables import Record, heap_at, stream_at, table

# The key that a stream patches. Here and below, ids are stored plus one, so that zeros are empty.
KEY, _, _key_at = table(
    "id",
    "nbytes",  # What the key took,
    "least",  # what the smallest patch on it took,
    "excess",  # and how much more than that all its patches took.
)
# The start of a cache. A `_KEPT` for each of `stack + 1` frames follows, then the pixels of the key
# and of those frames.
_CACHE, _, _cache_at = table("key", "clock")
_KEPT, _, _kept_at = table("frame", "key", "used")
_CACHE_BYTES, _KEPT_BYTES = _CACHE.itemsize, _KEPT.itemsize

# A new key pays off once the patches have grown by this many times a key's size, in all.
_EXCESS_PER_KEY = 2
_PREFETCHED_LINES = 8


def cache_bytes(stack: int, frame_bytes: int) -> int:
    tables = align(_CACHE_BYTES + (stack + 1) * _KEPT_BYTES, CACHE_LINE)
    return tables + (stack + 2) * (align(frame_bytes, changes.BLOCK) + SLACK)


def packing_bytes(frame_bytes: int) -> int:
    return 2 * align(frame_bytes, changes.BLOCK)


@inline
def _pixels(frames: Record, cache: int, place: int) -> int:
    """Of a kept frame, or of the key for place -1."""
    tables = _CACHE_BYTES + (frames.stack + 1) * _KEPT_BYTES + CACHE_LINE - 1 & -CACHE_LINE
    return cache + tables + (place + 1) * (padded(frames.frame_bytes) + SLACK)


@inline
def _place_for(frames: Record, cache: int, frame_id: int) -> int:
    """Where this frame is kept, or else the place that was used longest ago."""
    kept, best = cache + _CACHE_BYTES, 0
    for place in range(frames.stack + 1):
        if _kept_at(kept, place).frame == frame_id + 1:
            best = place
            break
        if _kept_at(kept, place).used < _kept_at(kept, best).used:
            best = place
    state = _cache_at(cache, 0)
    state.clock += 1
    _kept_at(kept, best).used = state.clock
    return best


@inline
def _count(packed: int, room: int) -> int:
    return min(int32s(packed + PACKED_COUNT)[0] & 0x7FFFFFFF, room // CHANGE_BYTES)


@routine
def _unpack_key(frames: Record, cache: int, key_id: int) -> bool:
    heap, state = heap_at(frames.heap, 0), _cache_at(cache, 0)
    segment, packed, room = segments.find(heap, key_id)
    if not segment:
        return False
    key, nbytes = _pixels(frames, cache, -1), frames.frame_bytes
    if int64s(packed)[0] == RUNS:
        changes.apply_runs(key, padded(nbytes), packed + PACKED_HEADER, _count(packed, room))
    else:
        memcpy(key, packed + PACKED_HEADER, min(nbytes, room))
    # Frames were stored before their row was committed, so only the check after reading is left.
    state.key = key_id + 1 if ring.still_holds(segment, key_id >> heap.offset_bits) else 0
    return state.key != 0


@routine
def _unpacked(frames: Record, cache: int, frame_id: int) -> int:
    """The place at which a frame is kept, or -1 if it is gone."""
    place = _place_for(frames, cache, frame_id)
    kept, heap = _kept_at(cache + _CACHE_BYTES, place), heap_at(frames.heap, 0)
    if frame_id >= 0 and kept.frame == frame_id + 1:
        return place
    kept.frame = 0
    segment, packed, room = segments.find(heap, frame_id)
    if not segment:
        return -1
    base = atomics.load_relaxed(packed)
    key_id = base if base >= 0 else frame_id
    if _cache_at(cache, 0).key != key_id + 1 and not _unpack_key(frames, cache, key_id):
        return -1
    pixels, nbytes = _pixels(frames, cache, place), padded(frames.frame_bytes)
    memcpy(pixels, _pixels(frames, cache, -1), nbytes)
    if base >= 0:
        changes.apply_patch(pixels, nbytes, packed + PACKED_HEADER, _count(packed, room))
    if not ring.still_holds(segment, frame_id >> heap.offset_bits):
        return -1
    kept.frame, kept.key = frame_id + 1, key_id + 1
    return place


@routine
def _append(
    context: Record, frames: Record, base: int, count: int, pixels: int, row_id: int
) -> int:
    """Store the `count` changes in `frames.packing` or, if `base` is `RAW`, the pixels."""
    heap = heap_at(frames.heap, 0)
    nbytes = PACKED_HEADER + (frames.frame_bytes if base == RAW else CHANGE_BYTES * count)
    nbytes += -nbytes & WORD - 1
    kind = np.int64(segments.KEYS if base < 0 else segments.PATCHES)
    frame_id = segments.reserve(context, heap, kind, nbytes, row_id)
    if frame_id < 0:
        return frame_id
    segment, packed, _ = segments.find(heap, frame_id)
    if base == RAW:
        memcpy(packed + PACKED_HEADER, pixels, frames.frame_bytes)
    else:
        memcpy(packed + PACKED_HEADER, frames.packing, 4 * count)
        memcpy(
            packed + PACKED_HEADER + 4 * count, frames.packing + padded(frames.frame_bytes), count
        )
    segments.commit(segment, packed, nbytes, base, count, frames.frame_bytes)
    return frame_id


@operations.puts
def put(context: Record, frames: Record, stream: int, pixels: int, row_id: int) -> int:
    state, cache = _key_at(stream + frames.key, 0), stream_at(stream, 0).cache + frames.cache
    place = _place_for(frames, cache, -2)
    kept, nbytes = _kept_at(cache + _CACHE_BYTES, place), padded(frames.frame_bytes)
    frame, key = _pixels(frames, cache, place), _pixels(frames, cache, -1)
    words, gaps = frames.packing, frames.packing + nbytes
    kept.frame = 0
    memcpy(frame, pixels, frames.frame_bytes)
    base = count = -1
    if state.id and (
        _cache_at(cache, 0).key == state.id or _unpack_key(frames, cache, state.id - 1)
    ):
        most = state.nbytes // CHANGE_BYTES
        count = changes.find_changes(frame, key, nbytes, words, gaps, most)
        state.least = min(state.least, CHANGE_BYTES * count)
        state.excess += CHANGE_BYTES * count - state.least
        pays = count <= most and state.excess <= _EXCESS_PER_KEY * state.nbytes
        if pays and segments.use(heap_at(frames.heap, 0), state.id - 1, row_id):
            base = state.id - 1
    if base < 0:
        most = frames.frame_bytes // CHANGE_BYTES
        count = changes.find_changes(frame, np.int64(0), nbytes, words, gaps, most)
        base, count = (RUNS, count) if count <= most else (RAW, 0)
    frame_id = _append(context, frames, base, count, frame, row_id)
    if frame_id < 0:
        return frame_id
    if base < 0:
        memcpy(key, frame, nbytes)
        state.id = _cache_at(cache, 0).key = frame_id + 1
        state.excess = 0
        state.nbytes = state.least = frames.frame_bytes if base == RAW else CHANGE_BYTES * count
    kept.frame, kept.key = frame_id + 1, state.id
    return frame_id


@operations.compares
def compare(frames: Record, stream: int, pixels: int, frame_id: int, row_id: int) -> int:
    cache = stream_at(stream, 0).cache + frames.cache
    place = _unpacked(frames, cache, frame_id)
    if place < 0:
        return GONE
    if not same_bytes(pixels, _pixels(frames, cache, place), frames.frame_bytes):
        return DIFFERENT
    heap, key_id = heap_at(frames.heap, 0), _kept_at(cache + _CACHE_BYTES, place).key - 1
    shared = segments.use(heap, frame_id, row_id) and segments.use(heap, key_id, row_id)
    return SHARED if shared else GONE


@inline
def _prefetch(heap: Record, frame_id: int) -> int:
    """Ask for the start of a frame, and return its address or 0."""
    segment, packed, _ = segments.find(heap, frame_id)
    prefetch(segment)
    for line in range(_PREFETCHED_LINES):
        prefetch(packed + CACHE_LINE * line)
    return packed


@operations.reads
def read(frames: Record, ids: Pointer, upcoming: Pointer, target: int, streaming: int) -> int:
    heap, addresses = heap_at(frames.heap, 0), int64s(frames.addresses)
    following = 0
    for index in range(frames.stack):
        following = _prefetch(heap, upcoming[index])
    for index in range(frames.stack):
        place = _unpacked(frames, frames.unpacked, ids[index])
        if place < 0:
            return 0
        addresses[index] = addresses[frames.stack + index] = _pixels(frames, frames.unpacked, place)
    if following:
        _prefetch(heap, atomics.load_relaxed(following))  # Its key.
    copy_stack(frames, target, addresses, streaming)
    return 1
