"""Stable-Baselines3's buffer: plain NumPy arrays in one process, with no priorities."""

import itertools
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from benchmarks import tapes
from benchmarks.libraries.contender import Contender, touch
from benchmarks.tapes import ENVS, Rows, Tape
from benchmarks.timing import Call
from shmreplay.integrations.sb3 import SharedReplayBuffer


class StableBaselines3(Contender):
    kind, lean = ReplayBuffer, False

    def __init__(self, tape: Tape, capacity: int, prioritized: bool, envs: int = ENVS) -> None:
        super().__init__(tape)
        obs, action = tape.example["obs"], tape.example["action"]
        self.buffer = self.kind(
            capacity,
            spaces.Box(0, 255, obs.shape, obs.dtype),
            spaces.Box(0, 255, action.shape or (1,), action.dtype),
            device="cpu",
            n_envs=envs,
            optimize_memory_usage=self.lean,
            handle_timeout_termination=not self.lean,
        )
        if envs == ENVS:
            self.fill_by_steps(capacity)
        else:
            for add in itertools.islice(self.add_rows(), capacity):
                add()

    def row_adder(self, row: Rows) -> Call:
        return self.step_adder({name: np.asarray(value)[None] for name, value in row.items()})

    def step_adder(self, step: Rows) -> Call:
        infos = [{"TimeLimit.truncated": bool(flag)} for flag in step["truncated"]]
        obs, next_obs, action, reward, *_ = touch(step)
        return partial(self.buffer.add, obs, next_obs, action, reward, tapes.ended(step), infos)

    def sampler(self, batch_size: int) -> Call:
        buffer = self.buffer

        def sample() -> tuple[Any, ...]:
            batch = buffer.sample(batch_size)
            return (
                batch.observations,
                batch.next_observations,
                batch.actions,
                batch.rewards,
                batch.dones,
            )

        return sample


class Lean(StableBaselines3):
    """`optimize_memory_usage`, which also rules out storing the time-out flag."""

    lean = True


class Adapter(StableBaselines3):
    """shmreplay in that buffer's place, behind the same calls."""

    kind = SharedReplayBuffer

    def close(self) -> None:
        self.buffer.buffer.close()
