"""How a gathered batch reaches its device: from the loader's thread to the learner's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch

from shmreplay.batch import map_arrays
from shmreplay.sampling.destination import ANYWHERE, Destination

if TYPE_CHECKING:
    from shmreplay.batch import Batch

SLABS = 2  # One is gathered into while the other is copied from.


class Transfer(Protocol):
    """The loader's thread calls `send` inside `sending`; the learner's thread calls `receive`."""

    destination: Destination  # Where its batches must be gathered.

    def sending(self) -> contextlib.AbstractContextManager[None]:
        """Prepare this thread's draws, and let go of their memory afterwards."""

    def send(self, batch: Batch) -> Any:
        """Start this thread's latest draw on its way, and return a parcel for `receive`."""

    def receive(self, parcel: Any) -> Batch:
        """Return the parcel's batch, safe for this thread to use and to keep."""


def transfer_to(device: Any) -> Transfer:
    """Choose the transfer. Call it in the user's thread: the current device is per thread."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"device must be a torch device such as 'cpu' or 'cuda:0', got {device!r}"
        ) from error
    if device.type != "cuda":
        return PlainTransfer(device)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= count:
        raise ValueError(
            f"device is '{device}', but torch sees {count} CUDA devices. "
            "Leave device out to use CUDA if there is one, and the CPU otherwise."
        )
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return CudaTransfer(device)


class PlainTransfer:
    """For the CPU, where tensors share the batch's own memory, and for any device but CUDA."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.destination = ANYWHERE

    def sending(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def send(self, batch: Batch) -> Batch:
        return batch.to(self._device)

    def receive(self, parcel: Batch) -> Batch:
        return parcel


@dataclass
class PinnedSlab:
    """Pinned memory for one batch, and the event that follows the last copy out of it."""

    memory: torch.Tensor | None = None
    copied: torch.cuda.Event | None = None


class CudaTransfer:
    """A ring of pinned slabs, and one non-blocking copy per batch on a stream of its own.

    Invariant: no memory is written, read or released while queued work still depends on it.
    Slabs are reused, device memory never is, so a batch lasts as long as somebody holds it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._slabs: list[PinnedSlab] = []  # The first is the one being filled.
        self._filled_bytes = 0
        self.destination = Destination(self._allocate)

    @contextlib.contextmanager
    def sending(self) -> Iterator[None]:
        torch.cuda.set_device(self._device)  # A new thread would make a context on device 0.
        self._slabs = [PinnedSlab() for _ in range(SLABS)]
        try:
            yield
        finally:
            self._stream.synchronize()  # Queued copies still read the slabs.
            self._slabs = []

    def _allocate(self, nbytes: int) -> np.ndarray:
        slab = self._slabs[0]
        if slab.copied is not None:
            # Pairs with record() in send(). The host is about to write, so the host must wait.
            slab.copied.synchronize()
        if slab.memory is None or len(slab.memory) < nbytes:
            # Torch pins powers of two anyway, so batches of varying size get that room for free.
            room = 1 << (nbytes - 1).bit_length()
            slab.memory = torch.empty(room, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._filled_bytes = nbytes
        return slab.memory.numpy()

    def send(self, batch: Batch) -> tuple[Batch, torch.Tensor, torch.cuda.Event]:
        slab = self._slabs.pop(0)
        self._slabs.append(slab)
        assert slab.memory is not None
        # Allocate with the copy stream current: memory freed on another may still be in use there.
        with torch.cuda.stream(self._stream):
            memory = slab.memory[: self._filled_bytes].to(self._device, non_blocking=True)
        slab.copied = torch.cuda.Event(blocking=True)  # Sleep in a host wait, rather than spin.
        slab.copied.record(self._stream)
        start = slab.memory.data_ptr()
        # Views read nothing, so they are cut here, where it costs the learner no time.
        tensors = map_arrays(batch, lambda array: _view(memory, array.ctypes.data - start, array))
        return tensors, memory, slab.copied

    def receive(self, parcel: tuple[Batch, torch.Tensor, torch.cuda.Event]) -> Batch:
        batch, memory, copied = parcel
        stream = torch.cuda.current_stream(self._device)
        # Pairs with record() in send(): the learner's kernels must not read before the copy.
        stream.wait_event(copied)
        # Once freed, the memory must not take a later copy while those kernels are still queued.
        memory.record_stream(stream)
        return batch


def _view(memory: torch.Tensor, offset: int, like: np.ndarray) -> torch.Tensor:
    dtype = torch.from_numpy(like).dtype
    view = memory[offset : offset + like.nbytes].view(dtype).view(like.shape)
    # Views share a version counter, so editing one field would break backward() through another.
    return view.data
