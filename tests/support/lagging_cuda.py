"""Stand-ins for torch's CUDA calls, in which queued work runs only when something waits for it.

"Device" tensors are CPU tensors from a model of the caching allocator: a freed block goes to its
stream's next allocation at once, unless `record_stream` named a stream that has work left. Queued
work holds plain addresses, as on a GPU, and keeps no tensor alive.
"""

import collections
import contextlib
import threading
import weakref

import numpy as np
import torch

GARBAGE = 0xAB


class Stream:
    def __init__(self, gpu):
        self.gpu = gpu
        self.work = collections.deque()
        self.done = 0

    def position(self):
        with self.gpu.lock:
            return self.done + len(self.work)

    def run(self, until=None):
        with self.gpu.lock:
            until = self.position() if until is None else until
            while self.done < until:
                self.done += 1
                self.work.popleft()()

    def synchronize(self):
        if self.gpu.without != "Stream.synchronize":
            self.run()

    def wait_event(self, event):
        if self.gpu.without != "Stream.wait_event":
            stream, position = event.mark
            self.work.append(lambda: stream.run(position))


class Event:
    def __init__(self, gpu):
        self.gpu = gpu

    def record(self, stream):
        self.mark = stream, stream.position()

    def synchronize(self):
        if self.gpu.without != "Event.synchronize":
            stream, position = self.mark
            stream.run(position)


class Block:
    def __init__(self, nbytes, stream):
        self.bytes = np.full(nbytes, GARBAGE, np.uint8)
        self.stream = stream
        self.users = []
        self.marks = None  # Once freed: how far each user must get before the block is reused.

    def free(self):
        self.marks = [(user, user.position()) for user in self.users]

    def reusable(self):
        return self.marks is not None and all(user.done >= mark for user, mark in self.marks)


class LaggingCuda:
    """Two pretend GPUs. `without` names one call that then does nothing, as if it were removed."""

    def __init__(self, monkeypatch, without=None):
        self.without = without
        self.lock = threading.RLock()
        self.pinned = []
        self.blocks = []
        self.copies = []  # The device and stream of each.
        self.default_stream = Stream(self)
        self._thread = threading.local()
        self._empty, self._to = torch.empty, torch.Tensor.to
        for name, stand_in in {
            "is_available": lambda: True,
            "device_count": lambda: 2,
            "current_device": lambda: getattr(self._thread, "device", 0),
            "set_device": lambda to: setattr(self._thread, "device", getattr(to, "index", to)),
            "current_stream": self.current_stream,
            "stream": self._use_stream,
            "Stream": lambda device=None: Stream(self),
            "Event": lambda blocking: Event(self),
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(torch, "empty", self._maybe_pinned)
        monkeypatch.setattr(torch.Tensor, "to", lambda *args, **kw: self._copy(*args, **kw))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *args: self._record(*args))

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self.default_stream)

    def read_later(self, tensor):
        """Queue a kernel that reads `tensor`; the returned array is filled when it runs."""
        block = self._block_of(tensor)
        offset = tensor.data_ptr() - block.bytes.ctypes.data
        result = np.zeros_like(tensor.numpy())
        source = np.ndarray(result.shape, result.dtype, block.bytes, offset)
        self.current_stream().work.append(lambda: np.copyto(result, source))
        return result

    @contextlib.contextmanager
    def _use_stream(self, stream):
        previous, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = previous

    def _maybe_pinned(self, *size, pin_memory=False, **options):
        if not pin_memory:
            return self._empty(*size, **options)
        memory = self._empty(*size, **options).numpy()
        self.pinned.append(memory)
        return _lend(memory, on_free=lambda: memory.fill(GARBAGE))

    def _copy(self, tensor, *args, **options):
        if not (args and isinstance(args[0], torch.device) and args[0].type == "cuda"):
            return self._to(tensor, *args, **options)
        assert options == {"non_blocking": True}
        (slab,) = (slab for slab in self.pinned if slab.ctypes.data == tensor.data_ptr())
        source, stream = slab[: len(tensor)], self.current_stream()
        with self.lock:
            block = self._allocate(len(source), stream)
            stream.work.append(lambda: np.copyto(block.bytes, source))
            self.copies.append((args[0], stream))
        return _lend(block.bytes, on_free=block.free)

    def _allocate(self, nbytes, stream):
        for block in self.blocks:
            if block.stream is stream and len(block.bytes) == nbytes and block.reusable():
                block.users, block.marks = [], None
                return block
        self.blocks.append(Block(nbytes, stream))
        return self.blocks[-1]

    def _record(self, tensor, stream):
        if self.without != "Tensor.record_stream":
            self._block_of(tensor).users.append(stream)

    def _block_of(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        return next(block for block in self.blocks if block.bytes.ctypes.data == address)


def _lend(memory, on_free):
    """A tensor over `memory`; `on_free` runs when it and all its views are gone."""
    loan = memory[:]
    weakref.finalize(loan, on_free)
    return torch.from_numpy(loan)
