"""The inputs that every library is given: recorded steps of 16 environments."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

ENVS = 16

Rows = dict[str, np.ndarray]


@dataclass
class Tape:
    """Real transitions: within an episode, `obs` is the previous step's `next_obs`.

    The last step ends every episode, so a tape can be played in a loop.
    """

    steps: list[Rows]
    stack_axis: int | None = None  # Where an observation's frames are stacked, if they are.

    @property
    def example(self) -> Rows:
        """One row, for its shapes and dtypes."""
        return {name: values[0] for name, values in self.steps[0].items()}

    @property
    def row_bytes(self) -> int:
        return sum(value.nbytes for value in self.example.values())

    def laps(self, capacity: int) -> int:
        """How often the tape must be played to fill `capacity` rows."""
        return -(-capacity // (len(self.steps) * ENVS))

    def rows(self, env: int = 0) -> list[Rows]:
        """One environment's stream, row by row."""
        return [{name: values[env] for name, values in step.items()} for step in self.steps]

    def episodes(self, capacity: int) -> Iterator[Rows]:
        """Whole episodes, enough to fill `capacity` rows, for filling in bulk."""
        for episode in itertools.cycle(self._episodes):
            if capacity <= 0:
                return
            capacity -= len(episode["reward"])
            yield episode

    @cached_property
    def _episodes(self) -> list[Rows]:
        episodes = []
        for env in range(ENVS):
            rows = self.rows(env)
            stream = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
            edges = [0, *np.flatnonzero(ended(stream)) + 1]
            for start, stop in itertools.pairwise(edges):
                episodes.append({name: values[start:stop] for name, values in stream.items()})
        return episodes


def ended(rows: Rows) -> np.ndarray:
    return rows["terminated"] | rows["truncated"]


def priorities(count: int) -> np.ndarray:
    """Uneven priorities, like absolute TD errors."""
    return np.random.default_rng(count).exponential(size=count).astype(np.float32) + 1e-3


@cache
def small(length: int) -> Tape:
    """17 + 17 + 6 floats, a reward and two flags; three episodes per environment."""
    rng = np.random.default_rng(0)

    def floats(*shape: int) -> np.ndarray:
        return rng.standard_normal((ENVS, *shape), dtype=np.float32)

    jitter = rng.integers(-length // 12, length // 12, (2, ENVS))
    terminations = np.array([[length // 3], [2 * length // 3]]) + jitter
    steps, obs = [], floats(17)
    for t in range(length):
        step = {
            "obs": obs,
            "action": floats(6),
            "reward": floats(),
            "next_obs": floats(17),
            "terminated": (terminations == t).any(axis=0),
            "truncated": np.full(ENVS, t == length - 1),
        }
        steps.append(step)
        obs = np.where(ended(step)[:, None], floats(17), step["next_obs"])
    return Tape(steps)


def atari_envs(game: str, **options: Any) -> Any:
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv(game, num_envs=ENVS, **options)


def pong_envs(**options: Any) -> Any:
    return atari_envs("pong", **options)


@cache
def pong(length: int) -> Tape:
    return atari("pong", length)


def atari(game: str, length: int, **options: Any) -> Tape:
    """Random play of a real game, as (4, 84, 84) stacks."""
    rng = np.random.default_rng(0)
    envs = atari_envs(game, autoreset_mode="SameStep", **options)
    steps = []
    obs, _ = envs.reset(seed=0)
    for t in range(length):
        action = rng.integers(envs.single_action_space.n, size=ENVS)
        following, reward, terminated, truncated, info = envs.step(action)
        step = {
            "obs": obs,
            "action": action,
            "reward": reward.astype(np.float32),
            "next_obs": following,
            "terminated": terminated,
            "truncated": truncated,
        }
        if ended(step).any():
            finished = ended(step).reshape(-1, *[1] * (obs.ndim - 1))
            step["next_obs"] = np.where(finished, info["final_obs"], following)
        if t == length - 1:
            step["truncated"] = ~terminated
        steps.append(step)
        obs = following
    envs.close()
    return Tape(steps, stack_axis=0)


def of_film(film: np.ndarray, stack: int = 4) -> Tape:
    """Stacks that slide over frames of shape (ENVS, steps, ...), as one episode for each env."""
    stacks = [film[:, t : t + stack].copy() for t in range(film.shape[1] - stack + 1)]
    zeros = np.zeros(ENVS, bool)
    steps = [
        {
            "obs": obs,
            "action": np.zeros(ENVS, np.int64),
            "reward": np.zeros(ENVS, np.float32),
            "next_obs": next_obs,
            "terminated": zeros,
            "truncated": zeros | (next_obs is stacks[-1]),
        }
        for obs, next_obs in itertools.pairwise(stacks)
    ]
    return Tape(steps, stack_axis=0)


def noise(length: int) -> Tape:
    """Rows of Atari's size that need no emulator. Plain frames cost the same whatever they show."""
    return of_film(np.random.default_rng(0).integers(0, 256, (ENVS, length + 4, 84, 84), np.uint8))


def channels_last(tape: Tape) -> Tape:
    """The same frames as contiguous (84, 84, 4) stacks."""
    return Tape(
        [
            {name: np.ascontiguousarray(values) for name, values in stack_last(step).items()}
            for step in tape.steps
        ],
        stack_axis=-1,
    )


def stack_last(rows: Rows) -> Rows:
    """Views of `rows` with the stack axis moved to the end."""
    return rows | {name: np.moveaxis(rows[name], -3, -1) for name in ("obs", "next_obs")}
