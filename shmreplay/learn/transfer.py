"""Where a loader's batches are gathered, by how many threads, and how they reach the device.

A `Transfer` is the destination of the loader's plan. One thread uses it at a time.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shmreplay.batch import Batch, arrays_of, map_arrays
from shmreplay.learn.threads import Worker, run_together
from shmreplay.sampling.gather import Copy, Gather
from shmreplay.sampling.slab import Layout, Slab
from shmreplay.sampling.source import Destination
from shmreplay.store.context import KernelContext
from shmreplay.support import checks
from shmreplay.support.arrays import is_tensor

if TYPE_CHECKING:
    import torch

_SHARED_BYTES = 512 << 10  # For each thread. Less is copied sooner than another one wakes.


class Transfer(Destination):
    """For `device="numpy"`, where a batch has arrived once it is drawn."""

    device: Any = "numpy"
    on_host = True
    has_stream = False  # Whether sending a batch only queues its copy.
    cache: Any = None  # A `Cache`, if there is one.

    # These describe the batch that was sent last.
    nbytes = 0
    receive: Callable[[], None] | None = None  # Makes it safe for the calling thread to use.

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers  # They share in the copying of a large batch.
        self._contexts: weakref.WeakKeyDictionary[KernelContext, list[KernelContext]]
        self._contexts = weakref.WeakKeyDictionary()

    def finish(self, layout: Layout, slab: Slab, ids: np.ndarray, odds: Any) -> Batch:
        self.nbytes = layout.nbytes
        return layout.numpy_batch(slab, ids, odds)

    def send(self, batch: Batch) -> Batch:
        """For a batch that the user's code has returned."""
        self.nbytes = bytes_of(batch)
        return batch

    def copy_for(self, layout: Layout, gather: Gather) -> Copy:
        if not (self.workers or gather.stacks_of_ids):
            return gather.copy
        if gather.context not in self._contexts:  # A context is for one thread.
            store = gather.context.store
            self._contexts[gather.context] = [KernelContext(store, True) for _ in self.workers]
        others = self._contexts[gather.context]
        gathers = [gather, *(Gather(layout, x, gather.later, gather.held) for x in others)]
        copies, nbytes, fetches = [x.copy for x in gathers], layout.nbytes, []
        for ring, numbers in gather.stacks_of_ids.items():
            read = partial(self._share, [self.cache.reader(x, ring) for x in gathers])
            fetches.append(
                partial(self.cache.fetch, gather.context, ring, numbers, read, self.room)
            )

        def copy(slab: int, ids: np.ndarray, positions: np.ndarray, *steps: Any) -> int:
            if len(gathers) == 1:
                lost = gather.copy(slab, ids, positions, *steps)
            else:
                chosen = positions if len(positions) else np.arange(len(ids))
                calls = [lambda some, own=own: own(slab, ids, some, *steps) for own in copies]
                lost = self._share(calls, nbytes * len(chosen) // len(ids), chosen)
            for fetch in fetches:
                lost += fetch(ids, positions)
            return lost

        return copy

    def room(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An array that the cache will send with the batch that is being drawn."""
        return np.empty(shape, dtype)

    def enter_thread(self) -> None:
        """Prepare the thread that draws ahead."""

    def wait_for_learner(self, batches: int) -> None:
        """Wait until the device has so few batches left to learn from, counting the next one."""

    def settle(self) -> None:
        """Wait until this object's memory can be released."""

    def _share(self, calls: Sequence[Callable[..., int]], nbytes: int, *arrays: np.ndarray) -> int:
        """Give each thread's call a stretch of the arrays."""
        length = len(arrays[0])
        count = min(len(calls), nbytes // _SHARED_BYTES, length)
        if count < 2:
            return calls[0](*arrays)
        cuts = [slice(length * k // count, length * (k + 1) // count) for k in range(count)]
        parts = [partial(calls[k], *(x[cut] for x in arrays)) for k, cut in enumerate(cuts)]
        return run_together(self.workers, parts)


class TensorTransfer(Transfer):
    """For the CPU, where tensors share the slab's memory, and for any device but CUDA."""

    def __init__(self, workers: Sequence[Worker], device: "torch.device") -> None:
        super().__init__(workers)
        self.device, self.on_host = device, device.type == "cpu"
        self._from_numpy = checks.optional_module("torch", "torch").from_numpy

    def keep(self, cache: Any) -> None:
        self.cache, self.by_id = cache, cache.by_id

    def slab_for(self, layout: Layout) -> Slab:
        slab = layout.idle_slab()
        if self.cache:
            self.cache.begin(slab)
        return slab

    def finish(self, layout: Layout, slab: Slab, ids: np.ndarray, odds: Any) -> Batch:
        tensors, self.nbytes = slab.tensors(), layout.nbytes
        if not self.on_host:
            tensors = [tensor.to(self.device) for tensor in tensors]
        if self.cache:
            self.nbytes += self.cache.assemble(layout, tensors, self.upload)
        return layout.batch(tensors, ids, odds)

    def send(self, batch: Batch) -> Batch:
        batch = map_arrays(batch, plain_array)
        self.nbytes = bytes_of(batch)
        return map_arrays(batch, self.upload)

    def upload(self, array: np.ndarray) -> "torch.Tensor":
        tensor = self._from_numpy(array)
        return tensor if self.on_host else tensor.to(self.device)


def bytes_of(batch: Batch) -> int:
    return sum(getattr(array, "nbytes", 0) for array in arrays_of(batch))


@functools.cache
def torch_dtype(dtype: np.dtype) -> "torch.dtype":
    return checks.optional_module("torch", "torch").from_numpy(np.empty(0, dtype)).dtype


def plain_array(value: Any) -> np.ndarray:
    """Also for one that is flipped, broadcast or byte-swapped, which torch would not take."""
    try:
        array = value.numpy(force=True) if is_tensor(value) else np.asarray(value)
        dtype = array.dtype.newbyteorder("=")
        torch_dtype(dtype)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"the batch holds {value!r:.80}, which is not an array of numbers that both NumPy and "
            'torch know. Convert it or leave it out, or use device="numpy".'
        ) from error
    return np.require(array, dtype, ["C", "ALIGNED", "WRITEABLE"])
