"""What a write does when its kernel has had to stop."""

from time import monotonic

from shmreplay.errors import ReplayError
from shmreplay.kernels import upkeep
from shmreplay.kernels.frames.operations import HELD, NO_ROOM
from shmreplay.store import holds, recovery
from shmreplay.store.context import KernelContext
from shmreplay.support import waiting

_PATIENCE = 0.5  # For a free slot: long enough for a descheduled writer to finish its row.
_EXPIRED_SHARE = 64  # Without room, this part of the rows goes at a time.


class Obstacles:
    """Those that one call meets."""

    def __init__(self, context: KernelContext) -> None:
        self._context = context
        self._store = context.store
        self._blocked: tuple[int, float] | None = None  # At which row, and since when.

    def clear(self, reason: int, written: int, next_id: int) -> None:
        """Return when the kernel is worth another try."""
        if reason == HELD:
            holds.wait_for_progress(self._store)
        elif reason != NO_ROOM or not self._make_room(next_id):
            self._wait_for_a_slot(written, reason == NO_ROOM)

    def _make_room(self, next_id: int) -> bool:
        store = self._store
        assert store.heap
        (lowest, head), held = store.live_range(), holds.first_held(store)
        if store.heap.find_room(lowest if held is None else min(lowest, held)):
            return True
        if held is not None and held <= lowest:
            holds.wait_for_progress(store)
            return True
        if head - lowest <= 1:
            return False
        rows = max(next_id - lowest, 1)  # The ids after it have no row yet.
        need = store.heap.sizes(lowest)[1] / rows + store.layout.slot_bytes
        upkeep.tidy.run(self._context.address, lowest + 1 + rows // _EXPIRED_SHARE, 0, 0)
        store.warn_once(
            "room",
            f"{store.block.directory!r}, this machine or its cgroup has no room for more frames, "
            f"so the oldest rows expire early. A row needs about {need:,.0f} bytes, so "
            f"{rows:,} fit and all {store.capacity:,} would take "
            f"{need * store.capacity / 2**20:,.0f} MiB. Free some room, or lower the capacity.",
        )
        return True

    def _wait_for_a_slot(self, written: int, lacks_room: bool) -> None:
        if self._blocked is None or self._blocked[0] != written:
            self._blocked = written, monotonic()
        if monotonic() - self._blocked[1] > _PATIENCE:
            if lacks_room:
                raise ReplayError(
                    f"{self._store.block.directory!r}, this machine or its cgroup has no room for "
                    f"the frames of a step, so the call ended after {written} rows. Free some."
                )
            raise ReplayError(
                f"paused writers hold every slot of this buffer, so the call ended after {written} "
                f"rows. Raise the capacity of {self._store.capacity} above the number of writers."
            )
        recovery.probe(self._context)
        waiting.poll(lambda: False, waiting.FIRST_PAUSE)
