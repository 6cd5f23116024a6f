"""A replay buffer for Stable-Baselines3's off-policy algorithms, in shared memory.

Rows have the fields of `fields_for`, so that a `Recorder` can write beside the algorithm. They get
the shapes and dtypes of Stable-Baselines3 only when they are sampled.
"""

import contextlib
import os
import pickle
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from shmreplay.buffer import ReplayBuffer
from shmreplay.buffer.writer import Writer
from shmreplay.collect.envs.spaces import transition_fields
from shmreplay.memory.names import Directory, resolve
from shmreplay.schema.fields import Frames
from shmreplay.schema.leaves import Schema
from shmreplay.support import checks, nested
from shmreplay.support.nested import nest
from shmreplay.support.warning import warn

__all__ = ["SharedReplayBuffer"]

_buffers: Any = checks.optional_module("stable_baselines3.common.buffers", "sb3")


class SharedReplayBuffer(_buffers.ReplayBuffer):
    """A `replay_buffer_class` for DQN, SAC and TD3, whose rows are in `.buffer`.

    The keyword-only arguments go in `replay_buffer_kwargs`. `n_steps` above 1 needs the algorithm's
    `gamma`. `stack` and `axis` are those of `fields_for`, `spare` that of `Frames`, and `name` and
    `directory` those of `ReplayBuffer`.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        stack: int | None = None,
        axis: int = 0,
        spare: float = 0.1,
        name: str | None = None,
        directory: Directory = None,
    ) -> None:
        if optimize_memory_usage:
            raise ValueError(
                "optimize_memory_usage=True edits the arrays of Stable-Baselines3's own buffer. "
                'Leave it off; replay_buffer_kwargs={"stack": 4} stores each frame once.'
            )
        self.n_steps = checks.integer("n_steps", n_steps, 1)
        self.gamma: Any = None if gamma is None else checks.number("gamma", gamma, 0, 1)
        if self.n_steps > 1 and gamma is None:
            raise ValueError(
                f"n_steps={n_steps} needs gamma, which the algorithm does not pass on. "
                "Repeat its value in replay_buffer_kwargs."
            )
        n_envs = checks.integer("n_envs", n_envs, 1)
        steps = max(checks.integer("buffer_size", buffer_size, 1) // n_envs, 1)
        # The direct base would allocate arrays of its own.
        _buffers.BaseBuffer.__init__(self, steps, observation_space, action_space, device, n_envs)
        del self.pos, self.full  # Places in those arrays, which would stay 0 and False for ever.
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        fields = transition_fields(observation_space, action_space, (), stack, axis)
        self._fields = _with_spare(fields, spare)
        self._name = name
        self._directory = directory
        self._seed = _seed_from_numpy()

    @cached_property
    def buffer(self) -> ReplayBuffer:
        """The shared buffer, for outside collectors to write to.

        It is created on first use. Loading a model constructs this class too, and one that only
        predicts should neither reserve the memory nor claim the name.
        """
        return ReplayBuffer(
            self.buffer_size * self.n_envs,
            self._fields,
            name=self._name,
            directory=self._directory,
            seed=self._seed,
        )

    @cached_property
    def _writer(self) -> Writer:
        return self.buffer.writer(self.n_envs, autoreset=None)

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict]
    ) -> None:
        """Store one step of each env."""
        done = np.asarray(done, bool).reshape(-1)
        timeout = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        self._writer.add(
            obs=obs,
            action=np.reshape(action, (-1, *self.action_space.shape)),
            reward=reward,
            next_obs=next_obs,
            terminated=done & ~timeout,
            truncated=done & timeout,
        )

    def size(self) -> int:
        """The stored steps per env. `len(self.buffer)` counts rows."""
        return len(self.buffer) // self.n_envs

    def reset(self) -> None:
        """Drop all rows."""
        self.buffer.clear()

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw uniformly. Observations and rewards are normalised by `env`, a `VecNormalize`."""
        rows, rewards, steps = self._draw(batch_size, env)
        dones = rows["terminated"]
        if not self.handle_timeout_termination:
            dones = dones | rows["truncated"]
        actions = rows["action"].reshape(batch_size, self.action_dim)
        actions = actions.astype(self._maybe_cast_dtype(actions.dtype), copy=False)
        is_dict = isinstance(self.obs_shape, dict)
        samples = _buffers.DictReplayBufferSamples if is_dict else _buffers.ReplayBufferSamples
        return samples(
            observations=self._observations(rows["obs"], env),
            actions=self.to_torch(actions, copy=False),
            next_observations=self._observations(rows["next_obs"], env),
            dones=self._column(dones),
            rewards=self._column(rewards),
            discounts=self._column(self.gamma**steps) if self.n_steps > 1 else None,
        )

    def _draw(self, batch_size: int, env: Any) -> tuple[Mapping[str, Any], Any, Any]:
        """Transitions, their normalised returns, and the number of steps that each spans."""
        if self.n_steps == 1 or env is None or not env.norm_reward:
            batch = self.buffer.sample(batch_size, n_step=self.n_steps, gamma=self.gamma)
            return batch, self._normalize_reward(batch["reward"], env), batch.steps
        # VecNormalize clips each reward, so normalising their sum would give another return.
        windows: Any = self.buffer.sample_sequences(batch_size, self.n_steps)
        rewards = self._normalize_reward(windows["reward"], env) * windows.mask
        steps = windows.mask.sum(axis=1)
        first, last = np.s_[:, 0], (np.arange(batch_size), steps - 1)
        rows = {
            key: _take(value, first if key in ("obs", "action") else last)
            for key, value in windows.items()
        }
        return rows, rewards @ self.gamma ** np.arange(self.n_steps), steps

    def _observations(self, obs: Any, env: Any) -> Any:
        if not isinstance(self.obs_shape, dict):
            obs = self._normalize_obs(obs.reshape(-1, *self.obs_shape), env)
            return self.to_torch(obs, copy=False)
        obs = {key: obs[key].reshape(-1, *shape) for key, shape in self.obs_shape.items()}
        obs = self._normalize_obs(obs, env)
        return {key: self.to_torch(part, copy=False) for key, part in obs.items()}

    def _column(self, values: np.ndarray) -> Any:
        return self.to_torch(values.astype(np.float32).reshape(-1, 1), copy=False)

    def __getstate__(self) -> tuple[dict[str, Any], np.ndarray]:
        """`save_replay_buffer` pickles this object, and a handle would pickle as a mere name."""
        with _scratch_file(self._directory) as path:
            self.buffer.save(path)
            # The mapping outlives the file, and is pickled without a copy in memory.
            checkpoint = np.asarray(np.memmap(path, mode="r"))
        return {k: v for k, v in vars(self).items() if k not in ("buffer", "_writer")}, checkpoint

    def __setstate__(self, state: tuple[dict[str, Any], np.ndarray]) -> None:
        attributes, checkpoint = state
        self.__dict__.update(attributes, _seed=_seed_from_numpy())
        options: dict[str, Any] = {"directory": self._directory, "seed": self._seed}
        with _scratch_file(self._directory) as path:
            checkpoint.tofile(path)
            try:
                self.buffer = ReplayBuffer.load(path, name=self._name, **options)
            except FileExistsError:
                # Unpickling takes no arguments, so an error would leave the rows out of reach.
                self.buffer = ReplayBuffer.load(path, **options)
                warn(
                    f"the name {self._name!r} is taken, so the loaded buffer is named "
                    f"{self.buffer.name!r}. To keep the name, close the other buffer first."
                )


@contextlib.contextmanager
def _scratch_file(directory: Directory) -> Iterator[str]:
    """A path beside a file-backed buffer, where there is room, or else in the temporary folder."""
    parent = None if directory is None else resolve(directory)
    if parent:
        os.makedirs(parent, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield os.path.join(folder, "checkpoint.npz")


def _with_spare(fields: dict[str, Any], spare: float) -> dict[str, Any]:
    return nest(
        (path, replace(field, spare=spare) if isinstance(field, Frames) else field)
        for path, field in Schema(fields).leaves
    )


def _seed_from_numpy() -> int:
    """The algorithm's `seed` reaches a buffer only as NumPy's global state. This only reads it."""
    return zlib.crc32(pickle.dumps(np.random.get_state()))


def _take(value: Any, index: Any) -> Any:
    return nested.map_leaves(lambda array: array[index], value)
