"""All that is particular to CUDA: batches go up on a side stream, and priorities come down.

Invariant: no memory is written, read or released while queued work still depends on it. Each wait
below says what it prevents, and the tests fail on stand-ins for CUDA if one is removed.
"""

import collections
import ctypes
import functools
import itertools
import math
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from shmreplay.batch import Batch, arrays_of, map_arrays
from shmreplay.kernels.layout import align
from shmreplay.kernels.raw import CACHE_LINE
from shmreplay.learn.threads import Worker
from shmreplay.learn.transfer import TensorTransfer, plain_array, torch_dtype
from shmreplay.sampling.slab import Layout, Slab
from shmreplay.support.arrays import address_of

AREAS = 2  # One is gathered into while the other is copied from.
# Arrays share a copy and a storage up to this size. It is all that a tensor can keep beside itself.
SHARED_BYTES = 64 << 10

_RELAXED = 2  # The capture mode, in CUDA and in HIP.

Forms = Sequence[tuple[tuple[int, ...], np.dtype]]

# By device. Freed memory serves only the stream that allocated it, so all loaders share one.
_streams: dict[torch.device, torch.cuda.Stream] = {}


@functools.cache
def _capture_mode_exchange() -> Callable[[Any], int]:
    """These calls are too short to drop the GIL."""
    if torch.version.hip:  # Through torch's own library, which leads to the HIP that it uses.
        return ctypes.PyDLL(torch._C.__file__).hipThreadExchangeStreamCaptureMode
    return ctypes.PyDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode


class _Guard:
    """Around calls that pin, allocate, wait or change streams. It is for one thread at a time.

    While a thread captures a graph, others may make them only in the relaxed mode. And with
    another device current, as device 0 is in a new thread, they would make a context there.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._exchange = torch.cuda.device(device), _capture_mode_exchange()

    def __enter__(self) -> None:
        self._device.__enter__()
        self._mode = ctypes.byref(ctypes.c_int(_RELAXED))
        self._exchange(self._mode)

    def __exit__(self, *exception: Any) -> None:
        self._exchange(self._mode)
        self._device.__exit__(*exception)


def download(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Queue a copy to the host behind the tensor's kernels. The result waits for it."""
    guard = _Guard(tensor.device)
    with guard:
        copy = tensor.detach().contiguous().to("cpu", non_blocking=True)  # Torch pins it.
        copied = torch.cuda.Event(blocking=True)
        copied.record(torch.cuda.current_stream(tensor.device))

    def wait() -> torch.Tensor:
        with guard:
            copied.synchronize()  # Pairs with record() above: the values must have arrived.
        return copy

    return wait


class _Pack(NamedTuple):
    """Some arrays that lie together and go in one copy."""

    start: int
    stop: int
    # For each dtype: into which lengths it splits, and each array's number, piece and shape.
    cuts: list[tuple[torch.dtype, list[int], list[tuple[int, int, tuple[int, ...]]]]]


@functools.lru_cache(64)
def _packed(forms: Forms) -> tuple[list[int], list[_Pack]]:
    """The offset of each array, and the packs. The smallest arrays share one."""
    sizes = [align(math.prod(shape) * dtype.itemsize, CACHE_LINE) for shape, dtype in forms]
    groups: list[list[int]] = []
    for number in sorted(range(len(forms)), key=sizes.__getitem__):
        if not groups or sum(sizes[x] for x in groups[-1]) + sizes[number] > SHARED_BYTES:
            groups.append([])
        groups[-1].append(number)
    offsets, packs, start = [0] * len(forms), [], 0
    for group in groups:
        group.sort(key=lambda number: forms[number][1].str)
        *starts, stop = itertools.accumulate((sizes[number] for number in group), initial=start)
        for number, offset in zip(group, starts, strict=True):
            offsets[number] = offset
        stop, cuts = max(stop, start + CACHE_LINE), []
        for dtype, numbers in itertools.groupby(group, lambda number: forms[number][1]):
            lengths, pieces, end = [], [], start
            for number in numbers:
                if offsets[number] > end:
                    lengths.append((offsets[number] - end) // dtype.itemsize)
                pieces.append((number, len(lengths), forms[number][0]))
                lengths.append(math.prod(forms[number][0]))
                end = offsets[number] + lengths[-1] * dtype.itemsize
            if stop > end:
                lengths.append((stop - end) // dtype.itemsize)
            cuts.append((torch_dtype(dtype), lengths, pieces))
        packs.append(_Pack(start, stop, cuts))
        start = stop
    return offsets, packs


def _pinned(nbytes: int) -> np.ndarray:
    """Torch pins powers of two anyway, so batches of varying size get that room for free."""
    size = 1 << (nbytes - 1).bit_length()
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


class _Area:
    """Pinned memory for one batch at a time, and for what the cache sends with it."""

    slab: Slab

    def __init__(self) -> None:
        self.copied: torch.cuda.Event | torch.cuda.Stream | None = None  # Follows the last copy.
        self.extra = [np.empty(0, np.uint8)]  # The last is being filled,
        self.used = 0  # and would be this far if it held all of this batch's.
        self._memory = self.extra[0]
        self._forms: Forms = ()
        self._packs: list[tuple[torch.Tensor, _Pack]] = []

    def reuse(self, forms: Forms) -> Slab:
        if self.copied is not None:
            # Pairs with record() in _upload(). The host is about to write, so the host must wait.
            self.copied.synchronize()
        self.extra, self.used = self.extra[-1:], 0
        if forms != self._forms:
            self._forms, (offsets, packs) = (), _packed(tuple(forms))
            if len(self._memory) < packs[-1].stop:
                self._memory = _pinned(packs[-1].stop)
            memory, places = self._memory, zip(forms, offsets, strict=True)
            arrays = [np.ndarray(*form, memory, offset) for form, offset in places]
            self.slab = Slab(arrays, np.add(offsets, address_of(memory)))
            self._packs = [(torch.from_numpy(memory[x.start : x.stop]), x) for x in packs]
            self._forms = forms
        return self.slab

    def upload(self, device: torch.device) -> tuple[list[Any], list[torch.Tensor]]:
        """A tensor for each array, and the memory of each pack."""
        tensors: list[Any] = [None] * len(self._forms)
        memories = []
        for pinned, pack in self._packs:
            memories.append(memory := pinned.to(device, non_blocking=True))
            for dtype, lengths, places in pack.cuts:
                # Views would share a version, and editing one would break another's backward().
                pieces = memory.view(dtype).unsafe_split_with_sizes(lengths)
                for number, piece, shape in places:
                    tensors[number] = (
                        pieces[piece] if len(shape) == 1 else pieces[piece].view(shape)
                    )
        return tensors, memories


class CudaTransfer(TensorTransfer):
    """Batches are gathered into pinned areas in turn, and copied from there on a side stream.

    Areas are reused, a batch's device memory never is, so it lasts as long as somebody holds it.
    """

    has_stream = True

    def __init__(self, workers: Sequence[Worker], device: torch.device) -> None:
        super().__init__(workers, device)
        self._guard, self._learners_guard = _Guard(device), _Guard(device)
        if device not in _streams:
            # Torch hands out streams from a small pool for each priority, and captures graphs on
            # one of the default priority, which must not turn out to be this one.
            with self._guard:
                _streams[device] = torch.cuda.Stream(device, priority=-1)
        self._stream = _streams[device]
        self._areas = collections.deque(_Area() for _ in range(AREAS))  # The first is filled next.
        self._marks: collections.deque[torch.cuda.Event] = collections.deque()
        self._settle = functools.partial(
            _settle, _Guard(device), self._stream, self._areas, os.getpid()
        )
        weakref.finalize(self, self._settle).atexit = False

    def slab_for(self, layout: Layout) -> Slab:
        with self._guard:
            slab = self._areas[0].reuse(layout.forms)
        if self.cache:
            self.cache.begin(slab)
        return slab

    def room(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        area = self._areas[0]
        start, area.used = (
            area.used,
            align(area.used + math.prod(shape) * dtype.itemsize, CACHE_LINE),
        )
        if area.used > len(area.extra[-1]):
            with self._guard:
                area.extra.append(_pinned(area.used))
        return np.ndarray(shape, dtype, area.extra[-1], start)

    def finish(self, layout: Layout, slab: Slab, ids: np.ndarray, odds: Any) -> Batch:
        self.nbytes = layout.nbytes
        return layout.batch(self._upload(layout), ids, odds)

    def send(self, batch: Batch) -> Batch:
        arrays = [*map(plain_array, arrays_of(batch))]
        with self._guard:
            slab = self._areas[0].reuse([(array.shape, array.dtype) for array in arrays])
        for target, array in zip(slab.arrays, arrays, strict=True):
            target[...] = array
        self.nbytes, tensors = sum(array.nbytes for array in arrays), iter(self._upload(None))
        return map_arrays(batch, lambda _: next(tensors))

    def upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def enter_thread(self) -> None:
        torch.cuda.set_device(self.device)  # For a transform that uses the GPU.

    def wait_for_learner(self, batches: int) -> None:
        """Dropped batches and priorities pile up until the learner's stream has passed them."""
        marks = self._marks  # Each follows all that the learner had queued when it asked.
        stream = torch.cuda.current_stream(self.device)
        with self._learners_guard:
            mark = None
            while len(marks) >= batches - 1:
                (mark := marks.popleft()).synchronize()  # Pairs with record() below.
            mark = mark or torch.cuda.Event(blocking=True)
            mark.record(stream)
            marks.append(mark)

    def settle(self) -> None:
        self._settle()

    def _upload(self, layout: Layout | None) -> list[torch.Tensor]:
        if torch.is_inference_mode_enabled():  # A later `next` may hand it out for training.
            with torch.inference_mode(False):
                return self._upload(layout)
        area, stream = self._areas[0], self._stream
        area.copied = stream  # In case this call fails half way.
        self._areas.rotate()
        with self._guard:
            previous = torch.cuda.current_stream(self.device)
            try:
                # Allocate with the side stream current: what another has freed may be in use.
                torch.cuda.set_stream(stream)
                tensors, memories = area.upload(self.device)
                if self.cache and layout:
                    self.nbytes += self.cache.assemble(layout, tensors, self.upload)
                    memories += [tensors[number] for number in layout.indexes]
                ready = torch.cuda.Event(blocking=True)  # Sleep in a host wait, rather than spin.
                ready.record(stream)
            finally:
                torch.cuda.set_stream(previous)
        area.copied = ready
        self.receive = functools.partial(_receive, self.device, ready, memories)
        return tensors


def _receive(device: torch.device, ready: torch.cuda.Event, memories: list[torch.Tensor]) -> None:
    stream = torch.cuda.current_stream(device)
    # Pairs with record() in _upload(): no kernel may read the batch before it is whole.
    stream.wait_event(ready)
    while memories:
        # Once freed, it must not take a later batch while those kernels are still queued.
        memories.pop().record_stream(stream)


def _settle(guard: _Guard, stream: torch.cuda.Stream, areas: Sequence[_Area], pid: int) -> None:
    if os.getpid() == pid and any(area.copied is not None for area in areas):
        with guard:
            stream.synchronize()  # Queued copies still read the areas.
        for area in areas:
            area.copied = None
