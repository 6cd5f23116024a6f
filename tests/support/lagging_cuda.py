"""Stand-ins for torch's CUDA calls, in which queued work runs only when something waits for it.

"Device" tensors are CPU tensors from a model of the caching allocator: a freed block goes to its
stream's next allocation at once, unless `record_stream` named a stream that has work left. Queued
work holds plain addresses, as on a GPU, and keeps no tensor alive. An operation that is not listed
here runs at once, and so sees garbage.
"""

import collections
import contextlib
import threading
import weakref

import numpy as np
import torch

from shmreplay.learn import cuda

GARBAGE = 0xAB
GLOBAL_MODE = 0

_IN_PLACE = ("index_copy_", "copy_", "zero_")
_WITH_RESULT = ("index_select", "contiguous", "clone", "new_empty")
_empty, _to, _copy = torch.empty, torch.Tensor.to, torch.Tensor.copy_


class Stream:
    def __init__(self, gpu):
        self.gpu = gpu
        self.work = collections.deque()
        self.done = 0

    def position(self):
        with self.gpu.lock:
            return self.done + len(self.work)

    def run(self, until=None):
        assert self.gpu.running.wait(60), "the host waited for a GPU that stands still"
        with self.gpu.lock:
            until = self.position() if until is None else until
            while self.done < until:
                self.done += 1
                try:
                    self.work.popleft()()
                except IndexError as fault:
                    self.gpu.faults.append(fault)

    def synchronize(self):
        self.gpu.unsafe_call()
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
        self.gpu.unsafe_call()
        if self.gpu.without != "Event.synchronize":
            stream, position = self.mark
            stream.run(position)


class CurrentDevice:
    """Like torch's, it makes no context on the device that it goes back to."""

    def __init__(self, gpu, index):
        self.gpu, self.index = gpu, index

    def __enter__(self):
        self.previous = self.gpu.current_device()
        self.gpu._set_device(self.index)

    def __exit__(self, *exception):
        self.gpu._thread.device = self.previous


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
        self.running = threading.Event()  # While it is clear, no stream gets anywhere.
        self.running.set()
        self.capturing = False
        self.faults = []
        self.pinned = []
        self.unpinned = 0
        self.blocks = {}  # By address.
        self.copies = []  # The device, stream and size of each from the host.
        self.contexts = set()  # The devices on which a call would have made one.
        self.default_stream = Stream(self)
        self._thread = threading.local()
        for name, stand_in in {
            "is_available": lambda: True,
            "device_count": lambda: 2,
            "current_device": self.current_device,
            "set_device": self._set_device,
            "device": lambda device: CurrentDevice(self, device.index),
            "set_stream": self._set_stream,
            "current_stream": self.current_stream,
            "synchronize": lambda: self.current_stream().run(),
            "stream": self._use_stream,
            "Stream": lambda device=None, priority=0: Stream(self),
            "Event": lambda blocking: Event(self),
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        for name, stand_in in {
            "to": lambda *args, **options: self._to(*args, **options),
            "cpu": lambda tensor: self._cpu(tensor),
            "record_stream": lambda *args: self._record(*args),
            "is_cuda": property(lambda tensor: self._block_of(tensor) is not None),
            **{x: self._queued(getattr(torch.Tensor, x), x) for x in _IN_PLACE + _WITH_RESULT},
        }.items():
            monkeypatch.setattr(torch.Tensor, name, stand_in)
        monkeypatch.setattr(torch, "empty", self._empty)
        monkeypatch.setattr(torch, "cat", self._queued(torch.cat, "cat"))
        monkeypatch.setattr(cuda, "_capture_mode_exchange", lambda: self._exchange_mode)
        monkeypatch.setattr(cuda, "_streams", {})

    def current_device(self):
        return getattr(self._thread, "device", 0)

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self.default_stream)

    def _exchange_mode(self, pointer):
        if self.without != "cuThreadExchangeStreamCaptureMode":
            self._thread.mode, pointer._obj.value = pointer._obj.value, self.capture_mode()

    def capture_mode(self):
        return getattr(self._thread, "mode", GLOBAL_MODE)

    def unsafe_call(self):
        self.contexts.add(self.current_device())
        if self.capturing and self.capture_mode() == GLOBAL_MODE:
            self.faults.append("another thread's capture is invalidated")

    def compute(self, values):
        """A tensor that a queued kernel will fill with these values."""
        values = torch.as_tensor(values)
        result = self._allocate(values.shape, values.dtype)
        target = self._raw(result)
        self.current_stream().work.append(lambda: _copy(target, values))
        return result

    def _set_device(self, device):
        self._thread.device = getattr(device, "index", device)
        self.contexts.add(self._thread.device)

    def _set_stream(self, stream):
        self._thread.stream = stream
        self.contexts.add(self.current_device())

    @contextlib.contextmanager
    def _use_stream(self, stream):
        previous, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = previous

    def _empty(self, *size, pin_memory=False, device=None, **options):
        if getattr(device, "type", None) == "cuda":
            return self._allocate(*size, **options)
        if not pin_memory:
            return _empty(*size, device=device, **options)
        self.unsafe_call()
        memory = _empty(*size, **options).numpy()
        self.pinned.append(memory)
        return _lend(memory, on_free=lambda: self._unpin(memory))

    def _unpin(self, memory):
        memory.fill(GARBAGE)
        self.unpinned += 1

    def _to(self, tensor, *args, **options):
        if args == ("cpu",) and tensor.is_cuda:
            assert options == {"non_blocking": True}
            self.unsafe_call()
            result, source = torch.full_like(tensor, 99), self._raw(tensor)
            self.current_stream().work.append(lambda: _copy(result, source))
            return result
        if not (args and isinstance(args[0], torch.device) and args[0].type == "cuda"):
            return _to(tensor, *args, **options)
        assert options == {"non_blocking": True}
        offsets = ((tensor.data_ptr() - memory.ctypes.data, memory) for memory in self.pinned)
        (source,) = [x[at : at + tensor.nbytes] for at, x in offsets if 0 <= at < len(x)]
        self.copies.append((args[0], self.current_stream(), tensor.nbytes))
        return self.compute(torch.from_numpy(source).view(tensor.dtype).view(tensor.shape))

    def _cpu(self, tensor):
        if not tensor.is_cuda:
            return tensor
        self.current_stream().run()
        return torch.from_numpy(tensor.detach().numpy().copy())

    def _queued(self, operation, name):
        def each(function, args):
            return [
                each(function, x) if type(x) is list else function(x) if torch.is_tensor(x) else x
                for x in args
            ]

        def call(*args, **options):
            first = args[0][0] if name == "cat" else args[0]
            if not first.is_cuda or (name == "contiguous" and first.is_contiguous()):
                return operation(*args, **options)
            raw, work = each(self._raw, args), self.current_stream().work
            if name in _IN_PLACE:
                work.append(lambda: operation(*raw))
                return first
            like = operation(*each(torch.zeros_like, raw))
            result = self._allocate(like.shape, like.dtype)
            target = self._raw(result)
            work.append(lambda: _copy(target, operation(*raw)))
            return result

        return call

    def _allocate(self, shape, dtype):
        used = int(np.prod(shape)) * dtype.itemsize
        nbytes, stream = used // 512 * 512 + 512, self.current_stream()
        with self.lock:
            for block in self.blocks.values():
                if block.stream is stream and len(block.bytes) == nbytes and block.reusable():
                    block.users, block.marks = [], None
                    break
            else:
                self.unsafe_call()
                block = Block(nbytes, stream)
                self.blocks[block.bytes.ctypes.data] = block
        return _lend(block.bytes, on_free=block.free)[:used].view(dtype).view(shape)

    def _raw(self, tensor):
        """The same bytes, without a hold on the block."""
        memory = torch.from_numpy(self._block_of(tensor).bytes).view(tensor.dtype)
        return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _record(self, tensor, stream):
        if self.without != "Tensor.record_stream":
            self._block_of(tensor).users.append(stream)

    def _block_of(self, tensor):
        return self.blocks.get(tensor.untyped_storage().data_ptr())


def _lend(memory, on_free):
    """A tensor over `memory`; `on_free` runs when it and all its views are gone."""
    loan = memory[:]
    weakref.finalize(loan, on_free)
    return torch.from_numpy(loan)
