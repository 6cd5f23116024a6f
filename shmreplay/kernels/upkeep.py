"""Work on the whole block: dropping all rows, and cleaning up after other handles."""

from shmreplay.kernels import atomics, ring, sumtree
from shmreplay.kernels.frames import expire_users
from shmreplay.kernels.jit import INT, kernel
from shmreplay.kernels.layout import TAG_BYTES
from shmreplay.kernels.raw import prefetch
from shmreplay.kernels.tables import context_at, ring_at

_LOOK_AHEAD = 32


@kernel(INT)
def clear(address: int) -> None:
    context = context_at(address, 0)
    ring.enter(context)
    sumtree.expire(context, ring.live_range(context)[1])
    ring.leave(context)


@kernel(INT, INT)
def free_claims(address: int, claim: int) -> None:
    """Empty the slots that a dead handle had claimed. The caller holds that handle's lock."""
    context = context_at(address, 0)
    for slot in range(context.capacity):
        row = context.rows + slot * context.slot_bytes
        prefetch(row + _LOOK_AHEAD * context.slot_bytes)
        if atomics.load_relaxed(row) == claim:
            atomics.compare_and_swap(row, claim, 0)
    for number in range(context.ring_count):
        frames = ring_at(context.rings, number)
        for tag in range(frames.tags, frames.tags + frames.slots * TAG_BYTES, TAG_BYTES):
            if atomics.load_relaxed(tag) == claim:
                ring.enter(context)
                expire_users(context, tag)
                ring.leave(context)
                atomics.compare_and_swap(tag, claim, 0)


@kernel(INT, INT, INT)
def rebuild_trees(address: int, start: int, end: int) -> None:
    """Derive the tree entries of a range of slots anew. Safe beside any other call."""
    context = context_at(address, 0)
    ring.enter(context)
    sumtree.refresh_ids(context, start, end)
    ring.leave(context)
