"""Hindsight beside Stable-Baselines3's, and what `Future` and `update` cost."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

import shmreplay as sr
from benchmarks import tapes
from benchmarks.libraries.contender import touch
from benchmarks.libraries.ours import fields_of
from benchmarks.libraries.settings import OURS, SB3
from benchmarks.run import Run
from benchmarks.tapes import ENVS, Rows
from benchmarks.timing import Call, Calls

BATCH = 256
# As in Gymnasium-Robotics' FetchPush.
PARTS, ACTIONS, EPISODE = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}, 4, 50


def compute_reward(achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
    return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def goal_steps(length: int) -> Iterator[dict[str, Any]]:
    """Steps of `ENVS` envs for ever, whose episodes have this length."""
    rng = np.random.default_rng(0)
    views = [
        {name: rng.random((ENVS, size), np.float32) for name, size in PARTS.items()}
        for _ in range(length + 1)
    ]
    rest = {"action": np.zeros((ENVS, ACTIONS), np.float32), "reward": np.zeros(ENVS, np.float32)}
    rest["terminated"] = np.zeros(ENVS, bool)
    return itertools.cycle(
        rest
        | {"obs": views[t], "next_obs": views[t + 1], "truncated": np.full(ENVS, t == length - 1)}
        for t in range(length)
    )


class Goals:
    """A full buffer of such steps."""

    def __init__(self, capacity: int, length: int) -> None:
        parts, flag = {name: sr.Field(size) for name, size in PARTS.items()}, sr.Field((), bool)
        fields = {
            "obs": parts,
            "action": sr.Field(ACTIONS),
            "reward": sr.Field(),
            "next_obs": parts,
        }
        self.buffer = sr.ReplayBuffer(capacity, fields | {"terminated": flag, "truncated": flag})
        self.writer, self.steps = self.buffer.writer(ENVS, autoreset=None), goal_steps(length)
        for step in itertools.islice(self.steps, capacity // ENVS):
            self.writer.add(step)

    def after_adds(self, **options: Any) -> Calls:
        """Draws, each after an untimed add, so that the index has to catch up."""
        for step in self.steps:
            self.writer.add(step)
            yield lambda: touch(self.buffer.sample(BATCH, **options))

    def close(self) -> None:
        self.buffer.close()


class _Rewards:
    """All that `HerReplayBuffer` asks of its env."""

    def env_method(self, name: str, *arguments: Any, indices: Any) -> list[np.ndarray]:
        return [compute_reward(*arguments)]


def sb3_hindsight(capacity: int) -> Call:
    from gymnasium import spaces
    from stable_baselines3 import HerReplayBuffer

    observations = spaces.Dict({name: spaces.Box(0, 1, (size,)) for name, size in PARTS.items()})
    buffer = HerReplayBuffer(
        capacity, observations, spaces.Box(-1, 1, (ACTIONS,)), _Rewards(), "cpu", ENVS
    )
    for step in itertools.islice(goal_steps(EPISODE), capacity // ENVS):
        buffer.add(*touch(step)[:4], step["truncated"], [{}] * ENVS)
    return partial(buffer.sample, BATCH)


def measure(run: Run) -> None:
    _later_rows(run, run.sizes.small_rows)
    _update(run, run.sizes.small_rows)


def _later_rows(run: Run, capacity: int) -> None:
    with closing(Goals(capacity, EPISODE)) as short, closing(Goals(capacity, 1000)) as long:
        hindsight = sr.Hindsight(compute_reward, terminated="stored")  # As its peer does.
        turns = {(OURS, ""): run.turn(short.after_adds(hindsight=hindsight))}
        if not run.alone:
            turns[SB3, ""] = run.turn(itertools.repeat(sb3_hindsight(capacity)))
        run.hold_speedup(run.measure(f"hindsight, sample {BATCH}", turns), 10, SB3)

        future = sr.Future(["obs"])
        calls = {
            f"episodes of {EPISODE}": short.after_adds(future=future),
            "episodes of 1,000": long.after_adds(future=future),
        }
        near, far = run.measure_ours(f"Future, sample {BATCH}", calls)
        run.hold_cost(far, near, limit=2)


def _update(run: Run, capacity: int) -> None:
    tape, rng = tapes.small(run.sizes.small_steps), np.random.default_rng(0)
    fields = fields_of(tape) | {
        "action": sr.Field(6, mutable=True),
        "reward": sr.Field(mutable=True),
    }
    rows: Rows = {name: np.stack([row[name] for row in tape.rows()[:BATCH]]) for name in fields}
    with sr.ReplayBuffer(capacity, fields) as buffer:
        for _ in range(capacity // BATCH + 1):
            buffer.extend(rows)

        def updates() -> Calls:
            while True:
                ids = buffer.latest(1).ids - rng.integers(capacity, size=BATCH)
                yield partial(buffer.update, ids, action=rows["action"], reward=rows["reward"])

        calls = {"extend": itertools.repeat(partial(buffer.extend, rows)), "update": updates()}
        adding, updating = run.measure_ours(f"{BATCH} small rows with mutable fields", calls)
        run.hold_cost(updating, adding, limit=3)
