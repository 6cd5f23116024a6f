"""`SharedReplayBuffer`: uniform replay for Stable-Baselines3.

Rows have the fields of `fields_for`, so that a `Recorder` can write beside the algorithm. They get
the shapes and dtypes of Stable-Baselines3 only when they are sampled.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from shmreplay.buffer import ReplayBuffer
from shmreplay.buffer.writer import Writer
from shmreplay.errors import SchemaError
from shmreplay.integrations.sb3 import algorithm
from shmreplay.memory.names import Directory, resolve
from shmreplay.recording.spaces import Images, transition_fields
from shmreplay.schema.fields import Frames
from shmreplay.schema.leaves import Schema, scaled
from shmreplay.support import checks, nested
from shmreplay.support.arrays import to_array
from shmreplay.support.text import warn

if TYPE_CHECKING:
    import torch
    from gymnasium import Space
    from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
    from stable_baselines3.common.vec_env import VecNormalize

_buffers: Any = checks.optional_module("stable_baselines3.common.buffers", "sb3")
_spaces: Any = checks.optional_module("gymnasium.spaces", "sb3")
_torch: Any = checks.optional_module("torch", "sb3")

algorithm.hide_warning_that_n_steps_is_ignored()

_CPU = _torch.device("cpu")
_FLOAT32 = np.dtype(np.float32)

# The rows, their normalised returns, and how many steps each spans if that may be more than one.
Drawn = tuple[Mapping[str, Any], np.ndarray, Any]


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
        spare: Room reserved at first for the frames of episode starts, as for `Frames`.
        compress: Whether images are stored compressed, without loss.
        mutable: The fields that `.buffer.update` may change, such as `["reward"]`.
        name: What other processes attach to `.buffer` by.
        directory: Keep the rows in a file there, in place of shared memory.

    Raises:
        ValueError: An argument is out of range, or `n_steps` is above 1 and no `gamma` is known.
        SchemaError: A space cannot be stored, an image does not split into `stack` frames, or
            `mutable` names a field that cannot change.

    Example:
        >>> from stable_baselines3 import DQN
        >>> from shmreplay.integrations.sb3 import SharedReplayBuffer
        >>> options = {"buffer_size": 1000, "replay_buffer_class": SharedReplayBuffer}
        >>> model = DQN("MlpPolicy", "CartPole-v1", **options).learn(20)
        >>> len(model.replay_buffer.buffer)
        20
    """

    _is_resumed = False  # It was loaded, and the envs that go on may be more or fewer.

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
        mutable: Iterable[str] = (),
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
        self._fields = _adjusted(fields, spare, mutable)
        if owner and isinstance(action_space, _spaces.Box) and "action" in fields:
            # An algorithm stores its actions scaled, and CleanRL's loops store theirs as they are.
            self._fields["action"] = scaled(self._fields["action"])
        self._name = name
        self._directory = directory
        self._seed = _seed_from_numpy()
        self._prepare_draws()

    def _prepare_draws(self) -> None:
        self._action_dtype = np.dtype(self._maybe_cast_dtype(self.action_space.dtype))
        shapes = self.obs_shape if isinstance(self.obs_shape, dict) else {"": self.obs_shape}
        self._has_empty_space = not self.action_dim or any(0 in x for x in shapes.values())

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
        done = to_array(done).reshape(-1)
        if done.dtype.kind == "f" and not np.isfinite(done).all():
            raise SchemaError(f"done must be 0 or 1 for each env, got {done}")
        if len(done) != self.n_envs:
            self._change_envs(len(done))
        self._is_resumed = False
        timeouts = self._timeouts(infos)
        terminated = done.astype(bool) & ~timeouts
        step: dict[str, Any] = {"reward": reward, "terminated": terminated, "truncated": timeouts}
        if "obs" in self._fields:  # Only an empty space has no field.
            step["obs"], step["next_obs"] = self._stored_parts(obs), self._stored_parts(next_obs)
        if "action" in self._fields:
            step["action"] = to_array(action).reshape(-1, *self._fields["action"].shape)
        self._write(step)

    def _change_envs(self, count: int) -> None:
        if not self._is_resumed or not count:
            raise SchemaError(
                f"done has {count} values, but the buffer was made with n_envs={self.n_envs}. "
                "Pass one step of each env."
            )
        self.n_envs, self.buffer_size = count, max(self.buffer.capacity // count, 1)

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
        # A torch call costs as much as ten of NumPy, so each tensor gets one, at the very end.
        rows, rewards, steps = self._draw(batch_size, env)
        count = len(rewards)
        if self._has_empty_space:
            rows = self._with_empty_spaces(rows, count)
        tensor = _torch.from_numpy if self.device == _CPU else self._on_device
        obs, next_obs, shape = rows["obs"], rows["next_obs"], self.obs_shape
        if is_dict := isinstance(shape, dict):
            obs = {key: obs[key].reshape(count, *part) for key, part in shape.items()}
            next_obs = {key: next_obs[key].reshape(count, *part) for key, part in shape.items()}
        elif obs.ndim == 1:
            obs, next_obs = obs.reshape(count, *shape), next_obs.reshape(count, *shape)
        if env is not None:
            obs, next_obs = self._normalize_obs(obs, env), self._normalize_obs(next_obs, env)
        actions = rows["action"].reshape(count, self.action_dim)
        if actions.dtype != self._action_dtype:
            actions = actions.astype(self._action_dtype)
        dones = rows["terminated"]
        if not self.handle_timeout_termination:
            dones = dones | rows["truncated"]
        return (_buffers.DictReplayBufferSamples if is_dict else _buffers.ReplayBufferSamples)(
            {key: tensor(part) for key, part in obs.items()} if is_dict else tensor(obs),
            tensor(actions),
            {key: tensor(part) for key, part in next_obs.items()} if is_dict else tensor(next_obs),
            tensor(dones.astype(_FLOAT32)[:, None]),
            tensor(rewards[:, None]),
            None if steps is None else tensor(_powers(self.gamma, self.n_steps).take(steps, 0)),
        )

    def _draw(self, batch_size: int, env: Any) -> Drawn:
        seed, n_steps = seed_for_a_draw(), self.n_steps
        if n_steps == 1:
            batch = self.buffer.sample(batch_size, seed=seed)
            rows = batch._fields  # A plain dict, whose items cost no Python call.
            rewards = rows["reward"]
            return rows, rewards if env is None else self._normalize_reward(rewards, env), None
        if env is None or not env.norm_reward:
            batch = self.buffer.sample(batch_size, n_step=n_steps, gamma=self.gamma, seed=seed)
            return batch._fields, batch["reward"], batch.steps
        # VecNormalize clips each reward, so normalising their sum would give another return.
        windows: Any = self.buffer.sample_sequences(batch_size, n_steps, seed=seed)
        rewards = self._normalize_reward(windows["reward"], env) * windows.mask
        steps = windows.mask.sum(axis=1)
        first, last = np.s_[:, 0], (np.arange(batch_size), steps - 1)
        rows = {
            key: _take(value, first if key in ("obs", "action") else last)
            for key, value in windows.items()
        }
        return rows, (rewards @ self.gamma ** np.arange(n_steps)).astype(_FLOAT32), steps

    def _on_device(self, array: np.ndarray) -> Any:
        return self.to_torch(array, copy=False)

    def _with_empty_spaces(self, rows: Mapping[str, Any], count: int) -> dict[str, Any]:
        """They have no field, and Stable-Baselines3 expects an empty array."""

        def filled(stored: Any, space: Any) -> Any:
            if isinstance(space, _spaces.Dict):
                return {key: filled(stored and stored.get(key), space[key]) for key in space}
            return np.empty((count, *space.shape), space.dtype) if stored is None else stored

        spaces = dict.fromkeys(("obs", "next_obs"), self.observation_space)
        spaces["action"] = self.action_space
        return {**rows, **{name: filled(rows.get(name), each) for name, each in spaces.items()}}

    def __getstate__(self) -> tuple[dict[str, Any], np.ndarray]:
        """`save_replay_buffer` pickles this object, so the rows go in as a checkpoint."""
        attributes = {k: v for k, v in vars(self).items() if k not in ("buffer", "_writer")}
        return attributes, _to_bytes(self.buffer, self._directory)

    def __setstate__(self, state: tuple[dict[str, Any], np.ndarray]) -> None:
        attributes, checkpoint = state
        self.__dict__.update(attributes, _seed=_seed_from_numpy(), _is_resumed=True)
        owner = algorithm.calling("load_replay_buffer")
        self.n_steps, self.gamma = algorithm.n_steps_and_gamma(owner, self.n_steps, self.gamma)
        self._prepare_draws()
        self.buffer = _from_bytes(checkpoint, self._name, self._directory, self._seed)


def _adjusted(fields: dict[str, Any], spare: float, mutable: Iterable[str]) -> dict[str, Any]:
    names = [mutable] if isinstance(mutable, str) else list(mutable)
    if wrong := [name for name in names if name not in ("action", "reward") or name not in fields]:
        raise SchemaError(
            f"mutable may name 'action' and 'reward', got {wrong}. The observations and the flags "
            "decide where episodes end, so they cannot change."
        )
    fields = fields | {name: replace(fields[name], mutable=True) for name in names}
    return nested.nest(
        (path, replace(field, spare=spare) if isinstance(field, Frames) else field)
        for path, field in Schema(fields).leaves
    )


@functools.lru_cache(16)
def _powers(gamma: float, n_steps: int) -> np.ndarray:
    """The discount for each number of steps, as a column."""
    return (gamma ** np.arange(n_steps + 1))[:, None].astype(_FLOAT32)


def seed_for_a_draw() -> int:
    """From NumPy's global state, which is the one that `set_random_seed` sets."""
    return int(np.random.random() * 2**53)


def _seed_from_numpy() -> int:
    """For draws straight from `.buffer`: NumPy's global state, which is read and not moved."""
    return zlib.crc32(pickle.dumps(np.random.get_state()))


def _take(value: Any, index: Any) -> Any:
    return nested.map_leaves(lambda array: array[index], value)


def _to_bytes(buffer: ReplayBuffer, directory: Directory) -> np.ndarray:
    with _scratch_file(directory) as path:
        buffer.save(path)
        # The mapping outlives the file, and is pickled without a copy in memory.
        return np.asarray(np.memmap(path, mode="r"))


def _from_bytes(
    checkpoint: np.ndarray, name: str | None, directory: Directory, seed: int
) -> ReplayBuffer:
    with _scratch_file(directory) as path:
        checkpoint.tofile(path)
        try:
            return ReplayBuffer.load(path, name=name, directory=directory, seed=seed)
        except FileExistsError:
            # Unpickling takes no arguments, so an error would leave the rows out of reach.
            buffer = ReplayBuffer.load(path, directory=directory, seed=seed)
    warn(
        f"the name {name!r} is taken, so the loaded buffer is named {buffer.name!r}. "
        "To keep the name, close the other buffer first."
    )
    return buffer


@contextlib.contextmanager
def _scratch_file(directory: Directory) -> Iterator[str]:
    """A path beside a file-backed buffer, where there is room, or else in the temporary folder."""
    parent = None if directory is None else resolve(directory)
    if parent:
        os.makedirs(parent, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield os.path.join(folder, "checkpoint.npz")
