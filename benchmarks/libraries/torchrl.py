"""TorchRL's buffers on `LazyTensorStorage`, its fastest storage in memory."""

import logging
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl import data

from benchmarks import tapes
from benchmarks.libraries.contender import ALPHA, BETA, WINDOW, WINDOWS, Contender, touch
from benchmarks.libraries.plain_tensors import thread_modes
from benchmarks.tapes import Rows, Tape
from benchmarks.timing import Call

logging.getLogger("torchrl").setLevel(logging.WARNING)


class TorchRL(Contender):
    """The base `ReplayBuffer`, which does less per call than `TensorDictReplayBuffer`."""

    def __init__(
        self, tape: Tape, capacity: int, prioritized: bool, tensordict: bool = True
    ) -> None:
        """Without `tensordict`, rows are plain dicts of tensors."""
        super().__init__(tape)
        self.tensordict = tensordict
        self.threads_before = torch.get_num_threads()
        self.buffer = data.ReplayBuffer(
            storage=data.LazyTensorStorage(capacity),
            sampler=self.create_sampler(capacity, prioritized),
        )
        for episode in tape.episodes(capacity):
            self.buffer.extend(self.pack(episode))
        if prioritized:
            priorities = torch.from_numpy(tapes.priorities(capacity))
            self.buffer.update_priority(torch.arange(capacity), priorities)

    def create_sampler(self, capacity: int, prioritized: bool) -> Any:
        if prioritized:
            return data.PrioritizedSampler(capacity, ALPHA, BETA)
        return data.RandomSampler()

    def pack(self, rows: Rows) -> Any:
        tensors = {name: torch.as_tensor(values) for name, values in rows.items()}
        return TensorDict(tensors, rows["reward"].shape) if self.tensordict else tensors

    def modes(self) -> dict[str, Call]:
        return thread_modes()

    def row_adder(self, row: Rows) -> Call:
        return partial(self.buffer.add, self.pack(row))

    def step_adder(self, step: Rows) -> Call:
        return partial(self.buffer.extend, self.pack(step))

    def sampler(self, batch_size: int) -> Call:
        buffer = self.buffer
        return lambda: touch(buffer.sample(batch_size))

    def learner(self, priorities: np.ndarray) -> Call:
        buffer, batch_size, tensor = self.buffer, len(priorities), torch.from_numpy(priorities)

        def learn() -> tuple[torch.Tensor, ...]:
            batch, info = buffer.sample(batch_size, return_info=True)
            buffer.update_priority(info["index"], tensor)
            return (*touch(batch), info["priority_weight"])

        return learn

    def close(self) -> None:
        torch.set_num_threads(self.threads_before)


class Slices(TorchRL):
    """`SliceSampler` at its best: whole episodes side by side, and their boundaries cached."""

    def __init__(
        self, tape: Tape, capacity: int, prioritized: bool, compiled: bool = False
    ) -> None:
        self.compiled = compiled
        super().__init__(tape, capacity, prioritized)
        self.buffer.sample(WINDOW * WINDOWS)  # Without a C++ compiler, this is where it fails.

    def create_sampler(self, capacity: int, prioritized: bool) -> Any:
        return data.SliceSampler(
            slice_len=WINDOW,
            end_keys=["terminated", "truncated"],
            cache_values=True,
            truncated_key=None,
            init_key=None,
            compile=self.compiled,
        )
