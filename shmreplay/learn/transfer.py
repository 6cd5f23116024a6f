"""How a gathered batch reaches its device: from the thread that drew it to the learner's."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from shmreplay.batch import Batch, arrays_of

# Gives the tensor that an array has become on the device.
Arrived = Callable[[np.ndarray], Any]


class Cache(Protocol):
    """Makes a batch's stacks on the device, from the frames that it has there and its cargo."""

    def cargo(self) -> list[np.ndarray]:
        """What must travel with the batch."""

    def assemble(self, arrived: Arrived) -> dict[int, Any]:
        """Put the cargo in place. Return each stack by the `id` of the array it replaces."""


class Parcel(NamedTuple):
    batch: Batch
    nbytes: int  # What was sent for it.
    receive: Callable[[], None] | None = None  # Makes it safe for the calling thread to use.


class Transfer:
    """For `device="numpy"`, where a batch has arrived once it is drawn. One thread at a time."""

    device: Any = "numpy"
    on_host = True

    def allocator(self) -> Callable[[int], np.ndarray] | None:
        """What gives the memory that batches are best gathered into, if it matters."""
        return None

    def enter_thread(self) -> None:
        """Prepare a thread of the loader's own for the other calls."""

    def admit(self, batch: Batch) -> Batch:
        """Make a batch that the user's code returned fit for `send`."""
        return batch

    def send(self, batch: Batch, cache: Cache | None) -> Parcel:
        return Parcel(batch, sum(getattr(array, "nbytes", 0) for array in arrays_of(batch)))

    def settle(self) -> None:
        """Wait until this object's memory can be released."""
