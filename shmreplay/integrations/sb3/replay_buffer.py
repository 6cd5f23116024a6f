"""`SharedReplayBuffer`: uniform replay for Stable-Baselines3.

Rows have the fields of `fields_for`, so that a `Recorder` can write beside the algorithm. They get
the shapes and dtypes of Stable-Baselines3 only when they are sampled.
"""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shmreplay.buffer import ReplayBuffer
from shmreplay.buffer.writer import Writer
from shmreplay.integrations.sb3 import algorithm, pickling
from shmreplay.memory.names import Directory
from shmreplay.recording.spaces import Images, transition_fields
from shmreplay.schema.fields import Frames
from shmreplay.schema.leaves import Schema
from shmreplay.support import checks, nested
from shmreplay.support.arrays import to_array
from shmreplay.support.nested import nest

if TYPE_CHECKING:
    import torch
    from gymnasium import Space
    from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
    from stable_baselines3.common.vec_env import VecNormalize

_buffers: Any = checks.optional_module("stable_baselines3.common.buffers", "sb3")

algorithm.hide_warning_that_n_steps_is_ignored()


class Drawn(NamedTuple):
    rows: Mapping[str, Any]
    returns: np.ndarray  # Normalised.
    steps: Any  # How many each return spans, if there is a gamma.


class SharedReplayBuffer(_buffers.ReplayBuffer):
    """A `replay_buffer_class` for DQN, SAC and TD3, whose rows are in shared memory, in `.buffer`.

    It takes the place of Stable-Baselines3's `ReplayBuffer`, `DictReplayBuffer` and
    `NStepReplayBuffer`, also in a loop of your own. An algorithm passes the arguments up to
    `optimize_memory_usage`; the others go in its `replay_buffer_kwargs`.

    Args:
        buffer_size: How many transitions to keep, of all envs together.
        observation_space: That of one env.
        action_space: That of one env.
        device: Where `sample` puts its tensors.
        n_envs: How many envs each `add` has a step of.
        optimize_memory_usage: Stands for `stack=1`, unless `stack` is given. It needs
            `handle_timeout_termination=False`, and is refused from an algorithm.
        handle_timeout_termination: Whether to bootstrap where `infos` has "TimeLimit.truncated".
        n_steps: The most steps that a return spans. If not given, the algorithm's is used.
        gamma: The discount within those steps. If not given, the algorithm's is used.
        stack: How many frames an image observation stacks. Each is then stored only once.
        axis: The axis along which they are stacked. By default it is chosen as by `fields_for`.
        spare: Extra room for the frames at episode starts, as a fraction of `buffer_size`.
        compress: Whether images are stored compressed, without loss.
        name: What other processes attach to `.buffer` by.
        directory: Keep the rows in a file there, in place of shared memory.

    Raises:
        ValueError: An argument is out of range, or `n_steps` is above 1 and no `gamma` is known.
        SchemaError: A space cannot be stored, or an image does not split into `stack` frames.

    Example:
        >>> from stable_baselines3 import DQN
        >>> from shmreplay.integrations.sb3 import SharedReplayBuffer
        >>> options = {"buffer_size": 1000, "replay_buffer_class": SharedReplayBuffer}
        >>> model = DQN("MlpPolicy", "CartPole-v1", **options).learn(20)
        >>> len(model.replay_buffer.buffer)
        20
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Space,
        action_space: Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        stack: int | None = None,
        axis: int | None = None,
        spare: float = 0.1,
        compress: bool = False,
        name: str | None = None,
        directory: Directory = None,
    ) -> None:
        owner = algorithm.calling("_setup_model")
        if owner and owner.replay_buffer is not None:
            owner = None  # It has its buffer; this is a second one, as for demonstrations.
        if optimize_memory_usage and (owner or handle_timeout_termination):
            raise ValueError(
                "optimize_memory_usage=True works neither in an algorithm, which then edits its "
                "own buffer's arrays, nor with handle_timeout_termination=True. Leave it off; "
                'replay_buffer_kwargs={"stack": 4} stores each frame of a stack of 4 once.'
            )
        if optimize_memory_usage and stack is None:
            stack = 1
        self.n_steps, self.gamma = algorithm.n_steps_and_gamma(owner, n_steps, gamma)
        # The base classes would allocate arrays, and set `pos` and `full` as places in them.
        self.n_envs = checks.integer("n_envs", n_envs, 1)
        self.buffer_size = max(checks.integer("buffer_size", buffer_size, 1) // self.n_envs, 1)
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape = _buffers.get_obs_shape(observation_space)
        self.action_dim = _buffers.get_action_dim(action_space)
        self.device = _buffers.get_device(device)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        fields = transition_fields(observation_space, action_space, Images(stack, axis, compress))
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
        self,
        obs: ArrayLike | Mapping[str, ArrayLike],
        next_obs: ArrayLike | Mapping[str, ArrayLike],
        action: ArrayLike,
        reward: ArrayLike,
        done: ArrayLike,
        infos: Sequence[Mapping[str, Any]] | Mapping[str, Any] | None,
    ) -> None:
        """Store one step of each env. Each argument has one item for each env.

        Args:
            obs: The observations that were acted on.
            next_obs: Those that followed; where an episode ended, its final one.
            action: The actions.
            reward: The rewards.
            done: Whether the episode ended.
            infos: A dict for each env, in which "TimeLimit.truncated" marks a time-out. It is not
                read if `handle_timeout_termination` is off.

        Raises:
            SchemaError: A value does not fit its space. Nothing is stored.
            TypeError: `infos` is read, and is not a dict for each env.
        """
        timeouts = self._timeouts(infos)
        terminated = np.asarray(done, bool).reshape(-1) & ~timeouts
        step: dict[str, Any] = {"reward": reward, "terminated": terminated, "truncated": timeouts}
        if "obs" in self._fields:  # Only an empty space has no field.
            step["obs"], step["next_obs"] = self._stored_parts(obs), self._stored_parts(next_obs)
        if "action" in self._fields:
            step["action"] = to_array(action).reshape(-1, *self._fields["action"].shape)
        self._write(step)

    def _write(self, step: dict[str, Any]) -> None:
        self._writer.add(step)

    def _unwritten(self) -> int:
        """The rows that were added and are not in `.buffer` yet."""
        return 0

    def _timeouts(self, infos: Any) -> np.ndarray:
        timeouts = np.zeros(self.n_envs, bool)
        if self.handle_timeout_termination:
            try:
                timeouts[:] = [info.get("TimeLimit.truncated", False) for info in infos]
            except (AttributeError, TypeError, ValueError):
                raise TypeError(
                    f"infos must be a list of {self.n_envs} dicts, one for each env, got "
                    f"{infos!r:.80}. With a Gymnasium vector env, pass its terminations as done, "
                    "and handle_timeout_termination=False to the buffer."
                ) from None
        return timeouts

    def _stored_parts(self, obs: Any) -> Any:
        """An env may return more keys than its space has."""
        if isinstance(fields := self._fields["obs"], dict) and isinstance(obs, Mapping):
            return {key: part for key, part in obs.items() if key in fields}
        return obs

    def size(self) -> int:
        """Count the stored steps of each env. `len(self.buffer)` counts those of all.

        Returns:
            The number of rows over `n_envs`, rounded down.
        """
        return min((len(self.buffer) + self._unwritten()) // self.n_envs, self.buffer_size)

    @property
    def full(self) -> bool:
        """Whether `size()` has reached `buffer_size`."""
        return self.size() == self.buffer_size

    @property
    def pos(self) -> int:
        """The steps added for each env, modulo `buffer_size`; it is `size()` until `full`."""
        if not self.full:
            return self.size()
        return (self.buffer.stats()["added"] + self._unwritten()) // self.n_envs % self.buffer_size

    def reset(self) -> None:
        """Drop all rows."""
        self.buffer.clear()

    def sample(
        self, batch_size: int, env: VecNormalize | None = None
    ) -> ReplayBufferSamples | DictReplayBufferSamples:
        """Draw transitions uniformly. NumPy's global random state decides which.

        Args:
            batch_size: How many to draw, with replacement.
            env: Normalises the observations and rewards, if given.

        Returns:
            Stable-Baselines3's named tuple of tensors on `device`. It has `discounts` if `n_steps`
            is above 1.

        Raises:
            EmptyError: No row is stored.
        """
        rows, rewards, steps = self._draw(batch_size, env)
        dones = rows["terminated"]
        if not self.handle_timeout_termination:
            dones = dones | rows["truncated"]
        actions = _shaped(rows.get("action"), (len(dones), self.action_dim), self.action_space)
        actions = actions.astype(self._maybe_cast_dtype(actions.dtype), copy=False)
        is_dict = isinstance(self.obs_shape, dict)
        samples = _buffers.DictReplayBufferSamples if is_dict else _buffers.ReplayBufferSamples
        return samples(
            observations=self._observations(rows.get("obs"), len(dones), env),
            actions=self.to_torch(actions, copy=False),
            next_observations=self._observations(rows.get("next_obs"), len(dones), env),
            dones=self._column(dones),
            rewards=self._column(rewards),
            discounts=self._column(self.gamma**steps) if self.n_steps > 1 else None,
        )

    def _draw(self, batch_size: int, env: Any) -> Drawn:
        seed = seed_for_a_draw()
        if self.n_steps == 1 or env is None or not env.norm_reward:
            batch = self.buffer.sample(batch_size, n_step=self.n_steps, gamma=self.gamma, seed=seed)
            return Drawn(batch, self._normalize_reward(batch["reward"], env), batch.steps)
        # VecNormalize clips each reward, so normalising their sum would give another return.
        windows: Any = self.buffer.sample_sequences(batch_size, self.n_steps, seed=seed)
        rewards = self._normalize_reward(windows["reward"], env) * windows.mask
        steps = windows.mask.sum(axis=1)
        first, last = np.s_[:, 0], (np.arange(batch_size), steps - 1)
        rows = {
            key: _take(value, first if key in ("obs", "action") else last)
            for key, value in windows.items()
        }
        return Drawn(rows, rewards @ self.gamma ** np.arange(self.n_steps), steps)

    def _observations(self, obs: Any, count: int, env: Any) -> Any:
        space: Any = self.observation_space
        if not isinstance(self.obs_shape, dict):
            obs = self._normalize_obs(_shaped(obs, (count, *self.obs_shape), space), env)
            return self.to_torch(obs, copy=False)
        obs = {
            key: _shaped(obs and obs.get(key), (count, *shape), space.spaces[key])
            for key, shape in self.obs_shape.items()
        }
        obs = self._normalize_obs(obs, env)
        return {key: self.to_torch(part, copy=False) for key, part in obs.items()}

    def _column(self, values: np.ndarray) -> Any:
        return self.to_torch(values.astype(np.float32).reshape(-1, 1), copy=False)

    def __getstate__(self) -> tuple[dict[str, Any], np.ndarray]:
        """`save_replay_buffer` pickles this object, and a handle would pickle as a mere name."""
        attributes = {k: v for k, v in vars(self).items() if k not in ("buffer", "_writer")}
        return attributes, pickling.to_bytes(self.buffer, self._directory)

    def __setstate__(self, state: tuple[dict[str, Any], np.ndarray]) -> None:
        attributes, checkpoint = state
        self.__dict__.update(attributes, _seed=_seed_from_numpy())
        owner = algorithm.calling("load_replay_buffer")
        self.n_steps, self.gamma = algorithm.n_steps_and_gamma(owner, self.n_steps, self.gamma)
        self.buffer = pickling.from_bytes(checkpoint, self._name, self._directory, self._seed)


def _with_spare(fields: dict[str, Any], spare: float) -> dict[str, Any]:
    return nest(
        (path, replace(field, spare=spare) if isinstance(field, Frames) else field)
        for path, field in Schema(fields).leaves
    )


def seed_for_a_draw() -> int:
    """From NumPy's global state, which is the one that `set_random_seed` sets."""
    return int(np.random.random() * 2**53)


def _seed_from_numpy() -> int:
    """For draws straight from `.buffer`: NumPy's global state, which is read and not moved."""
    return zlib.crc32(pickle.dumps(np.random.get_state()))


def _shaped(stored: np.ndarray | None, shape: tuple[int, ...], space: Any) -> np.ndarray:
    """The values of a space in Stable-Baselines3's shape. An empty one has none stored."""
    return np.empty(shape, space.dtype) if stored is None else stored.reshape(shape)


def _take(value: Any, index: Any) -> Any:
    return nested.map_leaves(lambda array: array[index], value)
