"""All that is particular to CUDA: batches go up on a side stream, and priorities come down.

Invariant: no memory is written, read or released while queued work still depends on it.
"""

import contextlib
import ctypes
import functools
import math
import weakref
from collections.abc import Callable, Iterator

import numpy as np
import torch

from shmreplay.batch import Batch, arrays_of
from shmreplay.kernels.layout import align
from shmreplay.kernels.raw import CACHE_LINE
from shmreplay.learn.tensors import TensorTransfer, torch_dtype, unpack
from shmreplay.learn.transfer import Cache, Parcel
from shmreplay.support.arrays import address_of

SLABS = 2  # One is gathered into while the other is copied from.

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED.


@functools.cache
def _driver() -> ctypes.CDLL | None:
    """`None` under ROCm, which torch also calls CUDA. These calls are too short to drop the GIL."""
    return ctypes.PyDLL("libcuda.so.1") if torch.version.cuda else None


@contextlib.contextmanager
def _beside_captures() -> Iterator[None]:
    """While a thread captures a graph, others may pin, allocate or wait only in this mode."""
    driver, mode = _driver(), ctypes.c_int(_RELAXED)
    if driver:
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        if driver:
            driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def download(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Queue a copy to the host behind the tensor's kernels. The result waits for it."""
    device = tensor.device
    with _beside_captures():
        copy = tensor.detach().contiguous().to("cpu", non_blocking=True)  # Torch pins it.
        copied = torch.cuda.Event(blocking=True)
        copied.record(torch.cuda.current_stream(device))

    def wait() -> torch.Tensor:
        torch.cuda.set_device(device)  # A new thread would make a context on device 0.
        with _beside_captures():
            copied.synchronize()  # Pairs with record() above.
        return copy

    return wait


class _PinnedSlab:
    """Pinned memory for one batch at a time."""

    def __init__(self) -> None:
        self.memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.address = self.size = 0
        self.filled = 0
        self.copied: torch.cuda.Event | torch.cuda.Stream | None = None  # Follows the last copy.
        self._bytes: Callable[[], np.ndarray | None] = lambda: None

    def reuse(self, size: int) -> None:
        if self.copied is not None:
            # Pairs with record() in send(). The host is about to write, so the host must wait.
            self.copied.synchronize()
        self.filled = 0
        # The user's code may have kept an array of an earlier batch. That memory is then its own.
        if self.size < size or self._bytes() is not None:
            # Torch pins powers of two anyway, so batches of varying size get that room for free.
            size = 1 << (size - 1).bit_length()
            new = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            self.memory, self.address, self.size = new, new.data_ptr(), size
            self._bytes = lambda: None

    def take(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
        """The next bytes as an array, if there are enough."""
        start, nbytes = self.filled, math.prod(shape) * dtype.itemsize
        if start + nbytes > self.size:
            return None
        whole = self._bytes()
        if whole is None:
            whole = self.memory.numpy()  # Every array that is cut from it keeps it alive.
            self._bytes = weakref.ref(whole)
        self.filled = align(start + nbytes, CACHE_LINE)
        return np.ndarray(shape, dtype, whole, start)

    def offset_of(self, array: np.ndarray) -> int | None:
        offset = address_of(array) - self.address
        return offset if 0 <= offset <= self.filled - array.nbytes else None


class CudaTransfer(TensorTransfer):
    """A ring of pinned slabs, and one non-blocking copy per batch on a stream of its own.

    Slabs are reused, a batch's device memory never is, so it lasts as long as somebody holds it.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # Torch hands out streams from a small pool for each priority, and captures graphs on one
        # of the default priority, which must not turn out to be this one.
        with _beside_captures():
            self._stream = torch.cuda.Stream(device, priority=-1)
        self._slabs = [_PinnedSlab() for _ in range(SLABS)]  # The first is the one being filled.
        self._size = CACHE_LINE  # That of the largest batch so far.

    def allocator(self) -> Callable[[int], np.ndarray]:
        return self._allocate

    def enter_thread(self) -> None:
        torch.cuda.set_device(self.device)  # A new thread would make a context on device 0.

    def room(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        array = self._slabs[0].take(shape, dtype)
        return np.empty(shape, dtype) if array is None else array

    def send(self, batch: Batch, cache: Cache | None) -> Parcel:
        offsets = self._pack(arrays_of(batch) + (cache.cargo() if cache else []))
        slab, nbytes = self._slabs[0], self._slabs[0].filled
        # From here on the slab is not filled further, whichever line a Ctrl-C strikes.
        self._slabs, slab.filled, slab.copied = [*self._slabs[1:], slab], 0, self._stream
        # Allocate with the copy stream current: memory freed on another may still be in use there.
        with _beside_captures(), torch.cuda.stream(self._stream):
            memory = slab.memory[:nbytes].to(self.device, non_blocking=True)
            tensors, made = unpack(batch, cache, lambda x: _view(memory, offsets[id(x)], x))
            ready = torch.cuda.Event(blocking=True)  # Sleep in a host wait, rather than spin.
            ready.record(self._stream)
        slab.copied = ready
        return Parcel(
            tensors, nbytes, functools.partial(_receive, self.device, ready, memory, *made)
        )

    def settle(self) -> None:
        with _beside_captures():
            self._stream.synchronize()  # Queued copies still read the slabs.

    def _allocate(self, nbytes: int) -> np.ndarray:
        self._begin(nbytes)
        return self.room((nbytes,), np.dtype(np.uint8))

    def _begin(self, nbytes: int) -> None:
        self._size = max(self._size, nbytes)
        with _beside_captures():
            self._slabs[0].reuse(self._size)

    def _pack(self, arrays: list[np.ndarray]) -> dict[int, int]:
        """Have all arrays in the first slab, and return their offsets by `id`."""
        slab = self._slabs[0]
        offsets = {id(x): at for x in arrays if (at := slab.offset_of(x)) is not None}
        outside = [array for array in arrays if id(array) not in offsets]
        total, extra = _padded_bytes(arrays), _padded_bytes(outside)
        mostly_used = slab.filled and 2 * (total - extra) >= slab.filled
        if not mostly_used or slab.filled + extra > slab.size:
            if mostly_used:  # Next time they will fit behind what was gathered.
                self._size = max(self._size, slab.filled + extra)
            if slab.filled:
                self._slabs, slab.filled = [*self._slabs[1:], slab], 0
            self._begin(total)
            slab, outside = self._slabs[0], arrays
        for array in outside:
            offsets[id(array)] = slab.filled
            self.room(array.shape, array.dtype)[...] = array
        return offsets


def _padded_bytes(arrays: list[np.ndarray]) -> int:
    return sum(align(array.nbytes, CACHE_LINE) for array in arrays)


def _receive(device: torch.device, ready: torch.cuda.Event, *memories: torch.Tensor) -> None:
    stream = torch.cuda.current_stream(device)
    # Pairs with record() in send(): the learner's kernels must not read before the batch is whole.
    stream.wait_event(ready)
    for memory in memories:
        # Once freed, it must not take a later batch while those kernels are still queued.
        memory.record_stream(stream)


def _view(memory: torch.Tensor, offset: int, like: np.ndarray) -> torch.Tensor:
    view = memory[offset : offset + like.nbytes].view(torch_dtype(like.dtype)).view(like.shape)
    # Views share a version counter, so editing one field would break backward() through another.
    return view.data
