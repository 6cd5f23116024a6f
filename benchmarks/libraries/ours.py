"""shmreplay, with its defaults."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np

import shmreplay as sr
from benchmarks import tapes
from benchmarks.libraries.contender import ALPHA, BETA, Contender, Feed, touch
from benchmarks.tapes import ENVS, Rows, Tape
from benchmarks.timing import Call


def fields_of(tape: Tape, **frame_options: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {
        name: sr.Field(value.shape, value.dtype) for name, value in tape.example.items()
    }
    if tape.stack_axis is not None:
        shape = tape.example["obs"].shape
        frames = sr.Frames(
            shape, stack=shape[tape.stack_axis], axis=tape.stack_axis, **frame_options
        )
        fields |= {"obs": frames, "next_obs": frames}
    return fields


class Ours(Contender):
    def __init__(
        self, tape: Tape, capacity: int, prioritized: bool, rule: Any = None, **frame_options: Any
    ) -> None:
        """`rule` takes the place of proportional priorities."""
        super().__init__(tape)
        priority = (rule or sr.Proportional(ALPHA)) if prioritized else None
        self.buffer = sr.ReplayBuffer(
            capacity, fields_of(tape, **frame_options), priority=priority, seed=0
        )
        self.fill_by_steps(capacity)
        if prioritized:
            ids = self.buffer.ids()
            self.buffer.update_priorities(ids, tapes.priorities(len(ids)))

    def __getstate__(self) -> dict[str, Any]:
        """Another process gets the buffer and makes a writer of its own."""
        return {"tape": self.tape, "buffer": self.buffer}

    @cached_property
    def writer(self) -> Any:
        return self.buffer.writer(ENVS, autoreset=None)

    def row_adder(self, row: Rows) -> Call:
        return partial(self.buffer.add, **row)

    def step_adder(self, step: Rows) -> Call:
        return partial(self.writer.add, **step)

    def sampler(self, batch_size: int) -> Call:
        buffer = self.buffer
        return lambda: touch(buffer.sample(batch_size))

    def learner(self, priorities: np.ndarray) -> Call:
        buffer, batch_size = self.buffer, len(priorities)

        def learn() -> tuple[Any, ...]:
            batch = buffer.sample(batch_size, beta=BETA)
            buffer.update_priorities(batch.ids, priorities)
            return (*touch(batch), batch.weights)

        return learn

    def tensor_sampler(self, batch_size: int) -> Call:
        buffer = self.buffer
        return lambda: touch(buffer.sample(batch_size).to("cpu"))

    @contextmanager
    def feed(self, batch_size: int) -> Iterator[Feed]:
        with sr.Loader(self.buffer, batch_size, device="cpu", beta=BETA) as loader:

            def fetch() -> tuple[Any, ...]:
                batch = next(loader)
                return batch.ids, batch, batch.weights

            yield Feed(fetch, loader.update_priorities)

    def reader(self, method: str, *args: Any, **options: Any) -> Call:
        """Any other public way of drawing."""
        read = partial(getattr(self.buffer, method), *args, **options)

        def draw() -> tuple[Any, ...]:
            batch = read()
            return (*touch(batch), batch.weights, batch.discount, batch.mask, batch.first)

        return draw

    def close(self) -> None:
        self.buffer.close()
