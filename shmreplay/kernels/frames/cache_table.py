"""Which frame each slot of a cache holds: hash tables with chains, private to one thread.

Ids are unique only within a ring, so each `owner`, the number of a ring among those that share the
slots, has buckets of its own. Slot 0 stands for padding, and so also ends a chain. The plain fields
of a row count as one frame, whose id is the row's stamp.
"""

import numpy as np

from shmreplay.kernels import ring
from shmreplay.kernels.jit import INT, INTS, inline, kernel, routine
from shmreplay.kernels.raw import Pointer, address_of, int32s, int64s, prefetch
from shmreplay.kernels.tables import Record, context_at, table

TABLE, _, _table_at = table(
    "batch",  # The number of the batch that is being drawn, from 1,
    "taken",  # and how many slots it uses, with those past the last.
    "hand",  # Where the search for a slot to reuse goes on.
    "slot_count",
    "keys",
    "origins",
    "buckets",
    "bucket_bits",  # Of one owner's.
    "floors",  # For each owner, the lowest live row when it was last drawn from.
)
# A slot's key is all that finding a frame touches, so it is kept small: the frame's id or -1, the
# last batch that used it, and the next slot in its chain.
KEY = np.dtype([("frame", np.int64), ("batch", np.int32), ("next", np.int32)])
ORIGIN, _, _origin_at = table(
    "bucket",  # The address at which its chain starts, or 0 if the slot was never used.
    "owner",
    "until",  # One past a row that has the frame.
)
BUCKET = np.dtype(np.int32)

_KEY_BYTES, _BUCKET_BYTES = KEY.itemsize, BUCKET.itemsize
_BATCH, _NEXT = 2, 3  # Among a key's int32s.
_SPREAD = np.uint64(0x9E3779B97F4A7C15)
_PROBES = 32
_ROWS_AT_ONCE = 32


@inline
def _key(keys: int, slot: int) -> Pointer:
    return int32s(keys + slot * _KEY_BYTES)


@inline
def _bucket(buckets: int, bits: int, frame: int) -> int:
    index = np.uint64(frame) * _SPREAD >> np.uint64(64 - bits)
    return buckets + _BUCKET_BYTES * int(np.int64(index))


@inline
def _unused_slot(cache: Record) -> int:
    """One that this batch does not use: one whose rows are gone, or else one long unused."""
    best = probes = 0
    while not best or probes < _PROBES:
        cache.hand = slot = cache.hand + 1 if cache.hand + 1 < cache.slot_count else 1
        used, origin = _key(cache.keys, slot)[_BATCH], _origin_at(cache.origins, slot)
        probes += 1
        if used != cache.batch:
            if origin.until <= int64s(cache.floors)[origin.owner]:
                return slot
            if not best or used < _key(cache.keys, best)[_BATCH]:
                best = slot
    return best


@routine
def _enter(cache: Record, bucket: int, owner: int, frame: int, row_id: int) -> int:
    slot = _unused_slot(cache)
    key, origin = _key(cache.keys, slot), _origin_at(cache.origins, slot)
    link = origin.bucket
    if link:
        while int32s(link)[0] != slot:
            link = cache.keys + int32s(link)[0] * _KEY_BYTES + _NEXT * _BUCKET_BYTES
        int32s(link)[0] = key[_NEXT]
    int64s(cache.keys + slot * _KEY_BYTES)[0], key[_BATCH] = frame, cache.batch
    key[_NEXT], int32s(bucket)[0] = int32s(bucket)[0], slot
    origin.bucket, origin.owner, origin.until = bucket, owner, row_id + 1
    return slot


@kernel(INT, INT, INT, INTS, INTS, INTS, INTS, INTS)
def assign_slots(
    address: int,
    context: int,
    owner: int,
    stacks: np.ndarray,
    ids: np.ndarray,
    positions: np.ndarray,
    new_frames: np.ndarray,
    new_slots: np.ndarray,
) -> int:
    """Replace the frame ids in `stacks` by slots, for the whole rows at `positions`, or for all.

    Frames that had none are listed with their new slots; returns how many. Once the batch uses
    every slot, further frames get the numbers that follow, and do not enter the table.
    """
    cache, count = _table_at(address, 0), 0
    int64s(cache.floors)[owner], _ = ring.live_range(context_at(context, 0))
    keys, bits, batch, taken = cache.keys, cache.bucket_bits, cache.batch, cache.taken
    buckets = cache.buckets + (owner << bits) * _BUCKET_BYTES
    words = int64s(address_of(stacks))  # Quicker than an array, whose index may be negative.
    stack, total = len(stacks) // len(ids), len(positions) if len(positions) else len(ids)
    for start in range(0, total, _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, total)
        for turn in range(start, stop):  # A short loop lets the cache misses overlap.
            place = positions[turn] if len(positions) else turn
            for index in range(place * stack, (place + 1) * stack):
                prefetch(keys + int32s(_bucket(buckets, bits, words[index]))[0] * _KEY_BYTES)
        for turn in range(start, stop):
            place = positions[turn] if len(positions) else turn
            if ids[place] < 0:  # Padding is zero already, and a torn row's frame ids are garbage.
                continue
            for index in range(place * stack, (place + 1) * stack):
                frame = words[index]
                bucket = _bucket(buckets, bits, frame)
                slot = np.int64(int32s(bucket)[0])
                while slot and int64s(keys + slot * _KEY_BYTES)[0] != frame:
                    slot = _key(keys, slot)[_NEXT]
                if slot:
                    taken += _key(keys, slot)[_BATCH] != batch
                    _key(keys, slot)[_BATCH] = batch
                else:
                    slot = taken = taken + 1
                    if taken < cache.slot_count:
                        slot = _enter(cache, bucket, owner, frame, ids[place])
                    new_frames[count], new_slots[count] = frame, slot
                    count += 1
                words[index] = slot
    cache.taken = taken
    return count
