"""cpprb's single-process and multi-process buffers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import cpprb
import numpy as np

from benchmarks import tapes
from benchmarks.libraries.contender import ALPHA, BETA, Contender, Feed, touch
from benchmarks.tapes import ENVS, Rows, Tape
from benchmarks.timing import Call
from benchmarks.workers import CONTEXT

LOCAL_ROWS = 7 * ENVS  # The 100 of cpprb's Ape-X example, rounded up to whole steps.


def declare(row: Rows) -> dict[str, dict[str, Any]]:
    return {name: {"shape": value.shape or 1, "dtype": value.dtype} for name, value in row.items()}


class Plain(Contender):
    """Both observations are stored, so the rows of any environments may be mixed."""

    def __init__(self, tape: Tape, capacity: int, prioritized: bool) -> None:
        super().__init__(tape)
        self.buffer = self.create(capacity, prioritized)
        for episode in tape.episodes(capacity):
            self.buffer.add(**self.arrange(episode))
            self.buffer.on_episode_end()
        if prioritized:
            self.buffer.sample(1)  # The multi-process class ignores updates to rows added since.
            self.buffer.update_priorities(np.arange(capacity), tapes.priorities(capacity))

    def create(self, capacity: int, prioritized: bool) -> Any:
        return self.single_process(capacity, prioritized, declare(self.tape.example))

    @staticmethod
    def single_process(capacity: int, prioritized: bool, fields: Any, **options: str) -> Any:
        if prioritized:
            return cpprb.PrioritizedReplayBuffer(capacity, fields, alpha=ALPHA, **options)
        return cpprb.ReplayBuffer(capacity, fields, **options)

    def arrange(self, rows: Rows) -> Rows:
        return rows

    def row_adder(self, row: Rows) -> Call:
        return partial(self.buffer.add, **row)

    def step_adder(self, step: Rows) -> Call:
        return partial(self.buffer.add, **step)

    def sampler(self, batch_size: int) -> Call:
        buffer = self.buffer
        return lambda: touch(buffer.sample(batch_size))

    def learner(self, priorities: np.ndarray) -> Call:
        buffer, batch_size = self.buffer, len(priorities)

        def learn() -> tuple[np.ndarray, ...]:
            batch = buffer.sample(batch_size, beta=BETA)
            buffer.update_priorities(batch["indexes"], priorities)
            return (*touch(batch), batch["weights"])

        return learn

    def tensor_sampler(self, batch_size: int) -> Call:
        from torch import from_numpy  # Not at the top, where each worker would import it too.

        buffer = self.buffer
        return lambda: tuple(map(from_numpy, touch(buffer.sample(batch_size))))

    @contextmanager
    def feed(self, batch_size: int) -> Iterator[Feed]:
        from torch import from_numpy

        buffer = self.buffer
        # cpprb gives a scalar an axis of its own, which NumPy drops faster than torch.
        shapes = {name: (batch_size, *value.shape) for name, value in self.tape.example.items()}

        def fetch() -> tuple[Any, ...]:
            batch = buffer.sample(batch_size, beta=BETA)
            tensors = {name: from_numpy(batch[name].reshape(x)) for name, x in shapes.items()}
            return batch["indexes"], tensors, from_numpy(batch["weights"])

        yield Feed(fetch, lambda ids, errors: buffer.update_priorities(ids, errors.numpy()))


class MultiProcess(Plain):
    """These classes have neither `next_of` nor `stack_compress`."""

    def create(self, capacity: int, prioritized: bool) -> Any:
        fields = declare(self.tape.example)
        if prioritized:
            return cpprb.MPPrioritizedReplayBuffer(capacity, fields, alpha=ALPHA, ctx=CONTEXT)
        return cpprb.MPReplayBuffer(capacity, fields, ctx=CONTEXT)


class LocalBuffer(MultiProcess):
    """As cpprb's Ape-X example does, a writer gathers rows alone and takes the lock less often."""

    @cached_property
    def local(self) -> Any:
        """Made in the writer's process."""
        return cpprb.ReplayBuffer(LOCAL_ROWS, declare(self.tape.example))

    def step_adder(self, step: Rows) -> Call:
        local, shared = self.local, self.buffer

        def add() -> None:
            local.add(**step)
            if local.get_stored_size() == LOCAL_ROWS:
                shared.add(**local.get_all_transitions())
                local.clear()

        return add


class Compressed(Plain):
    """`next_of`, with `stack_compress` for frames. Consecutive rows must be of one stream."""

    def create(self, capacity: int, prioritized: bool) -> Any:
        fields = declare(self.arrange(self.tape.example))
        del fields["next_obs"]
        options = {} if self.tape.stack_axis is None else {"stack_compress": "obs"}
        return self.single_process(capacity, prioritized, fields, next_of="obs", **options)

    def arrange(self, rows: Rows) -> Rows:
        # cpprb wants the stack axis last but keeps each frame contiguous, so a view suits it best.
        return rows if self.tape.stack_axis is None else tapes.stack_last(rows)

    def row_adder(self, row: Rows) -> Call:
        add = partial(self.buffer.add, **self.arrange(row))
        if tapes.ended(row):
            return lambda: (add(), self.buffer.on_episode_end())
        return add


class CompressedPerEnv(Contender):
    """One compressed buffer per environment: how compression can take a step of all of them."""

    def __init__(self, tape: Tape, capacity: int, prioritized: bool) -> None:
        super().__init__(tape)
        self.parts = [Compressed(tape, capacity // ENVS, prioritized) for _ in range(ENVS)]

    def step_adder(self, step: Rows) -> Call:
        adders = [
            part.row_adder({name: values[env] for name, values in step.items()})
            for env, part in enumerate(self.parts)
        ]
        return lambda: [add() for add in adders]
