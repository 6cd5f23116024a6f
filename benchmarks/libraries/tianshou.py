"""Tianshou's buffers, for one stream and for a vector of environments."""

from functools import partial
from typing import Any

import numpy as np
from tianshou import data

from benchmarks import tapes
from benchmarks.libraries.contender import ALPHA, BETA, Contender
from benchmarks.tapes import ENVS, Rows, Tape
from benchmarks.timing import Call

NAMES = {"action": "act", "reward": "rew", "next_obs": "obs_next"}


def rename(rows: Rows) -> Rows:
    return {NAMES.get(name, name): values for name, values in rows.items()}


def touch(batch: Any) -> tuple[np.ndarray, ...]:
    return batch.obs, batch.obs_next, batch.act, batch.rew, batch.terminated, batch.truncated


class Tianshou(Contender):
    buffer: Any

    def row_adder(self, row: Rows) -> Call:
        return partial(self.buffer.add, data.Batch(rename(row)))

    def step_adder(self, step: Rows) -> Call:
        return partial(self.buffer.add, data.Batch(rename(step)))

    def sampler(self, batch_size: int) -> Call:
        buffer = self.buffer
        return lambda: touch(buffer.sample(batch_size)[0])

    def learner(self, priorities: np.ndarray) -> Call:
        buffer, batch_size = self.buffer, len(priorities)

        def learn() -> tuple[np.ndarray, ...]:
            batch, indices = buffer.sample(batch_size)
            buffer.update_weight(indices, priorities)
            return (*touch(batch), batch.weight)

        return learn


class Single(Tianshou):
    def __init__(self, tape: Tape, capacity: int, prioritized: bool) -> None:
        super().__init__(tape)
        episodes = list(tape.episodes(capacity))
        rows = {
            name: np.concatenate([episode[name] for episode in episodes])[:capacity]
            for name in tape.example
        }
        source = data.ReplayBuffer.from_data(**rename(rows), done=tapes.ended(rows))
        if prioritized:
            self.buffer = data.PrioritizedReplayBuffer(capacity, ALPHA, BETA)
            self.buffer.update_weight(self.buffer.update(source), tapes.priorities(capacity))
        else:
            self.buffer = source


class Vector(Tianshou):
    def __init__(
        self, tape: Tape, capacity: int, prioritized: bool, frames_once: bool = False
    ) -> None:
        """`frames_once` is Tianshou's setting for Atari. It is lossy at an episode's edges."""
        super().__init__(tape)
        options: dict[str, Any] = {}
        if frames_once:
            stack = len(tape.example["obs"])
            options = {"stack_num": stack, "ignore_obs_next": True, "save_only_last_obs": True}
        if prioritized:
            options |= {"alpha": ALPHA, "beta": BETA}
        kind = data.PrioritizedVectorReplayBuffer if prioritized else data.VectorReplayBuffer
        self.buffer = kind(capacity, ENVS, **options)
        self.fill_by_steps(capacity)
        if prioritized:
            self.buffer.update_weight(np.arange(capacity), tapes.priorities(capacity))
