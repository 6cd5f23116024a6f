"""Cleaning up after handles that died or stopped inside a call.

A repair visits every slot. So it goes piece by piece, a few milliseconds in each call that finds it
due, and the seat's `REPAIRED` word tells the next caller, in any process, how far it has come. Only
the holder of a seat's lock frees that seat's claims.
"""

import math
import time

import numpy as np

from shmreplay.kernels import write
from shmreplay.kernels.layout import (
    ENTERED,
    LEFT,
    OWNER_MASK,
    PID,
    REPAIRED,
    REPAIRS,
    STAMP,
    TAG_BYTES,
    WORD,
)
from shmreplay.memory.files import LockFile
from shmreplay.store.context import KernelContext
from shmreplay.store.seats import OWNER_LOCKS, REPAIR_LOCKS, claim_of

PROBE_INTERVAL = 0.25
PIECE_SLOTS = 4096
SECONDS_PER_CALL = 0.003

_IDLE_SEATS_PER_PROBE = 16
# The word has the pieces done in its low bits, and above them a tag of the call that they are for.
_TAG_SHIFT, _TAGS = 40, 2**22


def probe(context: KernelContext) -> None:
    """Look at every busy seat, and at a few idle ones in turn."""
    seats = context.store.seats
    if seats.own is None:
        return
    started = time.monotonic()
    seats.next_probe = started + PROBE_INTERVAL
    seats.mark_active()
    busy = np.flatnonzero(seats.busy()).tolist()
    taken = np.roll(
        np.flatnonzero(seats.table[:, PID]), -_IDLE_SEATS_PER_PROBE * next(seats.probes)
    )
    for seat in {*busy, *taken[:_IDLE_SEATS_PER_PROBE].tolist()} - {seats.own}:
        dead = not seats.is_held(seat)
        if dead or (seat in busy and _is_paused(context, seat)):
            # Locks of its own, so that this handle's other threads are kept out too.
            with LockFile(context.store.block.locks.file) as locks:
                if not locks.try_lock(REPAIR_LOCKS + seat):
                    continue
                if dead and not locks.try_lock(OWNER_LOCKS + seat):
                    continue
                if not repair(context, seat, dead, started + SECONDS_PER_CALL):
                    seats.next_probe = 0.0
                    return
                if dead:
                    seats.table[seat, PID] = 0


def repair(context: KernelContext, seat: int, dead: bool, deadline: float = math.inf) -> bool:
    """Go on undoing what a seat's call left, and return whether that is done.

    A paused owner keeps its claims, but the trees must not stay half refreshed for it.
    """
    store, words = context.store, context.store.seats.table[seat]
    entered, left, progress = words[[ENTERED, LEFT, REPAIRED]].tolist()
    if entered == left:
        return True
    tag = 1 + (2 * entered + dead) % _TAGS
    done = progress - (tag << _TAG_SHIFT) if progress >> _TAG_SHIFT == tag else 0
    if not done:
        store.control[REPAIRS] += 1  # Has every index of episodes look again. Any change will do.
    slots = store.capacity if store.layout.trees else 1
    if dead:
        segments = len(store.heap.headers()) if store.heap else 0
        slots = max(store.capacity, segments, *(ring.slots for ring in store.layout.rings))
    for piece in range(done, math.ceil(slots / PIECE_SLOTS)):
        if piece > done and time.monotonic() > deadline:
            return False
        start, end = piece * PIECE_SLOTS, (piece + 1) * PIECE_SLOTS
        if dead:
            _free_claims(context, claim_of(seat), slice(start, end))
        if store.layout.trees and start < store.capacity:
            write.tidy.run(context.address, 0, start, min(end, store.capacity))
        words[REPAIRED] = tag << _TAG_SHIFT | piece + 1
    if dead:
        words[LEFT] = entered  # Last, in case we die too.
    return True


def _is_paused(context: KernelContext, seat: int) -> bool:
    seats = context.store.seats
    entered, left = seats.table[seat, [ENTERED, LEFT]].tolist()
    calls, since = seats.stuck.get(seat, (None, 0.0))
    if calls != (entered, left):
        seats.stuck[seat] = (entered, left), time.monotonic()
        return False
    return time.monotonic() - since > PROBE_INTERVAL / 2


def _free_claims(context: KernelContext, claim: int, piece: slice) -> None:
    """Plain stores will do: nobody else changes a word that a dead handle holds."""
    store, places = context.store, context.store.layout
    rows = store.records(places.rows, store.capacity, places.slot_bytes)[piece]
    rows[rows[:, STAMP] == claim, STAMP] = 0
    if places.version_word:
        versions = rows[:, places.version_word // WORD]
        versions[versions & OWNER_MASK == -claim] &= ~OWNER_MASK
    for ring in places.rings:
        if not ring.is_packed:
            stamps = store.records(ring.tags, ring.slots, TAG_BYTES)[piece, STAMP]
            stamps[stamps == claim] = 0
    if store.heap:
        owners = store.heap.headers()["owner"][piece]
        owners[owners == claim] = 0
