"""The host's record of which frames a device holds, for frames of one size."""

import numpy as np

from shmreplay.kernels.frames import cache_table as kernels
from shmreplay.kernels.tables import fill
from shmreplay.store.context import KernelContext
from shmreplay.support.arrays import INT64, address_of

MAX_SLOTS = MAX_BATCHES = 2**31 - 1  # A key has 32 bits for each.

_BATCH, _TAKEN = map(kernels.TABLE.names.index, ("batch", "taken"))  # type: ignore[union-attr]


class FrameTable:
    """Slot 0 holds zeros, for padding. The frames of one batch never evict each other.

    A frame is entered before it is sent. So if `begin` is not followed by `sent`, because the draw
    failed or started over, the next `begin` forgets all that this batch used.
    """

    def __init__(self, slot_count: int, owner_count: int) -> None:
        self.slot_count = slot_count
        bits = (2 * slot_count).bit_length()
        self._keys = np.zeros(slot_count, kernels.KEY)
        self._arrays = {
            "keys": self._keys,
            "origins": np.zeros(slot_count, kernels.ORIGIN),
            "buckets": np.zeros(owner_count << bits, kernels.BUCKET),
            "floors": np.zeros(owner_count, np.int64),
        }
        table = np.zeros(1, kernels.TABLE)
        fill(table, 0, **{name: address_of(array) for name, array in self._arrays.items()})
        fill(table, 0, slot_count=slot_count, bucket_bits=bits)
        self._address, self._words = address_of(table), table.view(np.int64).data
        self._unsent = False

    def begin(self) -> None:
        words = self._words
        if self._unsent:
            self.forget(np.flatnonzero(self._keys["batch"] == words[_BATCH]))
            self._unsent = False
        if words[_BATCH] == MAX_BATCHES:
            self._keys["batch"] = words[_BATCH] = 0
        words[_BATCH], words[_TAKEN] = words[_BATCH] + 1, 0

    def assign(
        self,
        context: KernelContext,
        owner: int,
        stacks: list[np.ndarray],
        ids: np.ndarray,
        cells: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Put slots in place of frame ids. Return the frames that must be sent, and their slots."""
        self._unsent = True
        most = len(stacks) * stacks[0].size
        frames, slots = np.empty(most, INT64), np.empty(most, INT64)
        where, count = (self._address, context.address, owner), 0
        for array in stacks:
            count += kernels.assign_slots.run(
                *where, array.ravel(), ids, cells, frames[count:], slots[count:]
            )
        return frames[:count], slots[:count]

    def overflow(self) -> int:
        """How many slots this batch uses past the last."""
        return max(self._words[_TAKEN] + 1 - self.slot_count, 0)

    def forget(self, slots: np.ndarray) -> None:
        slots = slots[slots < self.slot_count]
        self._keys["frame"][slots], self._arrays["origins"]["until"][slots] = -1, 0

    def sent(self) -> None:
        self._unsent = False
