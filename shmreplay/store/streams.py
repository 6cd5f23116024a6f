"""Where each of some streams left off. It is private memory, which only kernels change."""

import numpy as np

from shmreplay.kernels import tables
from shmreplay.store.context import KernelContext
from shmreplay.store.store import Store
from shmreplay.support.arrays import address_of, aligned_zeros


class Streams:
    def __init__(self, context: KernelContext, count: int, autoreset: bool = False) -> None:
        self.stride = context.scratch.stream_bytes
        self._memory = np.zeros(0, np.uint8)
        self.grow(context.store, count)
        self.states["autoreset"] = autoreset

    def grow(self, store: Store, count: int) -> None:
        memory = aligned_zeros(count * self.stride)
        memory[: len(self._memory)] = self._memory
        self._memory = memory
        self.address = address_of(memory)
        self.states = np.ndarray(count, tables.STREAM, memory, strides=(self.stride,))
        store.seats.count_streams(self, count)
