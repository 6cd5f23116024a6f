"""The buffer that a torch user writes by hand: a tensor for each field, and no checks."""

from functools import partial

import numpy as np
import torch

from benchmarks import machine
from benchmarks.libraries.contender import Contender, touch
from benchmarks.tapes import Tape
from benchmarks.timing import Call


def thread_modes() -> dict[str, Call]:
    """One thread is quicker for small tensors, and all of them for large ones."""
    return {
        f"threads={count}": partial(torch.set_num_threads, count) for count in (1, machine.cores())
    }


class PlainTensors(Contender):
    def __init__(self, tape: Tape, capacity: int, prioritized: bool) -> None:
        super().__init__(tape)
        self.threads_before = torch.get_num_threads()
        columns = zip(*map(touch, tape.episodes(capacity)), strict=True)
        self.tensors = [torch.from_numpy(np.concatenate(parts)[:capacity]) for parts in columns]

    def sampler(self, batch_size: int) -> Call:
        tensors, size, shape = self.tensors, len(self.tensors[0]), (batch_size,)

        def sample() -> list[torch.Tensor]:
            index = torch.randint(size, shape)
            return [tensor.index_select(0, index) for tensor in tensors]

        return sample

    def modes(self) -> dict[str, Call]:
        return thread_modes()

    def close(self) -> None:
        torch.set_num_threads(self.threads_before)
