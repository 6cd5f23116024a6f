"""`SharedHerReplayBuffer`: hindsight replay for Stable-Baselines3."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from shmreplay.errors import EmptyError, SchemaError
from shmreplay.integrations.sb3.replay_buffer import Drawn, SharedReplayBuffer, seed_for_a_draw
from shmreplay.memory.names import Directory
from shmreplay.sampling.options import Hindsight
from shmreplay.schema import values
from shmreplay.schema.leaves import Schema
from shmreplay.support import checks, nested
from shmreplay.support.text import warn

if TYPE_CHECKING:
    import torch
    from gymnasium import Space, spaces
    from stable_baselines3.common.vec_env import VecEnv
    from stable_baselines3.her import GoalSelectionStrategy

_her: Any = checks.optional_module("stable_baselines3.her", "sb3")


class SharedHerReplayBuffer(SharedReplayBuffer, _her.HerReplayBuffer):
    """Takes the place of Stable-Baselines3's `HerReplayBuffer`, with its rows in `.buffer`.

    As there, the algorithm trains only on episodes that it has finished: each one enters `.buffer`
    when it ends. An algorithm passes the arguments up to `optimize_memory_usage`; the others go in
    its `replay_buffer_kwargs`.

    Args:
        buffer_size: How many transitions to keep, of all envs together.
        observation_space: That of one env: a `Dict` with "achieved_goal" and "desired_goal".
        action_space: That of one env.
        env: Its first env's `compute_reward(achieved, desired, infos)` gives the new rewards.
        device: Where `sample` puts its tensors.
        n_envs: How many envs each `add` has a step of.
        optimize_memory_usage: As for `SharedReplayBuffer`.
        handle_timeout_termination: Whether to bootstrap where `infos` has "TimeLimit.truncated".
        n_sampled_goal: How many transitions of a batch get a new goal for each that keeps its own.
        goal_selection_strategy: Whether a new goal is one that the episode reached from that step
            on ("future"), at its end ("final") or at any step ("episode").
        copy_info_dict: Must be False. `compute_reward` gets an empty dict for each step.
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
        ValueError: `copy_info_dict` is set, or an argument is out of range.
        SchemaError: The observations have no goals, or a space cannot be stored.

    Example:
        >>> from stable_baselines3 import DQN
        >>> from stable_baselines3.common.envs import BitFlippingEnv
        >>> from shmreplay.integrations.sb3 import SharedHerReplayBuffer
        >>> options = {"buffer_size": 1000, "replay_buffer_class": SharedHerReplayBuffer}
        >>> model = DQN("MultiInputPolicy", BitFlippingEnv(4), **options).learn(20)
        >>> tuple(model.replay_buffer.sample(8).observations["desired_goal"].shape)
        (8, 4)
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: Space,
        env: VecEnv | None,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: float = 4,
        goal_selection_strategy: GoalSelectionStrategy
        | Literal["future", "final", "episode"] = "future",
        copy_info_dict: bool = False,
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
        if checks.flag("copy_info_dict", copy_info_dict):
            raise ValueError(
                "copy_info_dict=True is not supported, since a shared buffer holds only arrays. "
                "Put what compute_reward needs into the achieved goal, or use HerReplayBuffer."
            )
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
            n_steps=n_steps,
            gamma=gamma,
            stack=stack,
            axis=axis,
            spare=spare,
            compress=compress,
            mutable=mutable,
            name=name,
            directory=directory,
        )
        _check_goals(self.obs_shape, observation_space)
        checks.number("n_sampled_goal", n_sampled_goal, 0)
        self.env = env
        self.copy_info_dict = False
        self.n_sampled_goal = n_sampled_goal
        self.her_ratio = 1 - 1 / (n_sampled_goal + 1)
        self.goal_selection_strategy = _strategy(goal_selection_strategy)
        self._open = OpenEpisodes(self._fields, self.n_envs)

    def truncate_last_trajectory(self) -> None:
        """End each env's open episode as if it had timed out, with a warning if there is one.

        `load_replay_buffer` calls this, unless it is told that the same episodes go on.
        """
        if self._open.lengths.any():
            warn(
                "The last trajectory in the replay buffer will be truncated. If the envs are still "
                "in the episodes of the save, pass truncate_last_traj=False to load_replay_buffer."
            )
        self._truncate_open_episodes()

    def _truncate_open_episodes(self) -> None:
        for env in np.flatnonzero(self._open.lengths).tolist():
            rows = self._open.take(env)
            rows["truncated"][-1] = True
            self.buffer.extend(rows)

    def reset(self) -> None:
        """Drop all rows, and the steps of the open episodes."""
        super().reset()
        self._open.lengths[:] = 0

    def _change_envs(self, count: int) -> None:
        super()._change_envs(count)
        self._truncate_open_episodes()
        self._open = OpenEpisodes(self._fields, count)

    def _write(self, step: dict[str, Any]) -> None:
        self._open.append(step)
        # An episode that outgrows the buffer is cut, or it would take ever more memory.
        ended = step["terminated"] | step["truncated"] | (self._open.lengths >= self.buffer_size)
        for env in np.flatnonzero(ended).tolist():
            self.buffer.extend(self._open.take(env))
            self.buffer.end_episode()

    def _unwritten(self) -> int:
        return int(self._open.lengths.sum())

    def _draw(self, batch_size: int, env: Any) -> Drawn:
        """As in the library's own batches, the rows that keep their goal come first."""
        batch_size = checks.integer("batch_size", batch_size, 1)
        if self.env is None:
            raise RuntimeError("the rewards for new goals come from an env. Call set_env() first.")
        if not len(self.buffer):
            raise _NoEpisodeError(
                "Unable to sample before the end of the first episode. Raise learning_starts above "
                "the steps of the longest episode, times the number of envs."
            )
        relabelled = int(self.her_ratio * batch_size)
        parts = [super()._draw(batch_size - relabelled, env)] if relabelled < batch_size else []
        parts += [self._draw_relabelled(relabelled, env)] if relabelled else []
        rows, rewards, steps = map(_joined, zip(*parts, strict=True))
        return rows, rewards, steps

    def _draw_relabelled(self, count: int, env: Any) -> Drawn:
        strategy: Any = _strategy(self.goal_selection_strategy).name.lower()
        reward = _Reward(self.env, env, self.obs_shape["achieved_goal"])
        hindsight = Hindsight(reward, share=1, strategy=strategy, terminated="stored")
        batch = self.buffer.sample(
            count,
            n_step=self.n_steps,
            gamma=self.gamma,
            hindsight=hindsight,
            seed=seed_for_a_draw(),
        )
        return batch, batch["reward"], batch.steps if self.n_steps > 1 else None

    def __getstate__(self) -> tuple[dict[str, Any], np.ndarray]:
        """An env may not pickle, so `load_replay_buffer` calls `set_env`."""
        attributes, checkpoint = super().__getstate__()
        return attributes | {"env": None}, checkpoint


@dataclass(frozen=True)
class _Reward:
    """The rewards for new goals. Equal ones let a draw reuse its plan, as closures would not."""

    env: Any
    normaliser: Any  # It gets each step's reward, since it clips them one by one.
    shape: tuple[int, ...]

    def __call__(self, achieved: np.ndarray, desired: np.ndarray, _: None) -> np.ndarray:
        goals = (goal.reshape(len(goal), *self.shape) for goal in (achieved, desired))
        infos: list[dict[str, Any]] = [{} for _ in range(len(achieved))]
        (rewards,) = self.env.env_method("compute_reward", *goals, infos, indices=[0])
        rewards = np.asarray(rewards, np.float32)
        return rewards if self.normaliser is None else self.normaliser.normalize_reward(rewards)


class OpenEpisodes:
    """Each env's unfinished episode, until it can be stored whole. `lengths` has their steps."""

    def __init__(self, fields: dict[str, Any], envs: int) -> None:
        self.lengths = np.zeros(envs, np.int64)
        self._schema = Schema(fields)
        self._envs = np.arange(envs)
        self._arrays = [np.zeros((envs, 1, *x.shape), x.dtype) for _, x in self._schema.leaves]

    def append(self, step: dict[str, Any]) -> None:
        """Copy a step of all envs. If a value does not fit, no episode grows."""
        given = values.flatten(self._schema.fields, step, [])
        if self.lengths.max() == self._arrays[0].shape[1]:
            self._arrays = [np.concatenate([array, array], axis=1) for array in self._arrays]
        for leaf, array, value in zip(self._schema.leaves, self._arrays, given, strict=True):
            array[self._envs, self.lengths] = values.convert(leaf, value, self._envs.shape)
        self.lengths += 1

    def take(self, env: int) -> dict[str, Any]:
        """Remove an env's steps. The arrays are valid until the next `append`."""
        length, self.lengths[env] = self.lengths[env], 0
        pairs = zip(self._schema.leaves, self._arrays, strict=True)
        return nested.nest((leaf.path, array[env, :length]) for leaf, array in pairs)

    def __getstate__(self) -> tuple[dict[str, Any], np.ndarray, list[np.ndarray]]:
        """Only public classes, so that the pickle outlasts changes to the others."""
        return self._schema.fields, self.lengths, self._arrays

    def __setstate__(self, state: tuple[dict[str, Any], np.ndarray, list[np.ndarray]]) -> None:
        fields, self.lengths, self._arrays = state
        self._schema, self._envs = Schema(fields), np.arange(len(self.lengths))


class _NoEpisodeError(EmptyError, RuntimeError):
    """Stable-Baselines3 raises a `RuntimeError` here, which a loop may catch."""


def _check_goals(shapes: Any, space: Any) -> None:
    achieved = shapes.get("achieved_goal") if isinstance(shapes, dict) else None
    if achieved is None or achieved != shapes.get("desired_goal"):
        raise SchemaError(
            "hindsight replay needs a Dict of observations in which 'achieved_goal' and "
            f"'desired_goal' have one shape, got {space!r:.300}. Without goals, use "
            "SharedReplayBuffer."
        )


def _strategy(given: Any) -> GoalSelectionStrategy:
    if isinstance(given, _her.GoalSelectionStrategy):
        return given
    name = given.lower() if isinstance(given, str) else given
    checks.choice("goal_selection_strategy", name, "future", "final", "episode")
    return _her.GoalSelectionStrategy[name.upper()]


def _joined(parts: tuple[Any, ...]) -> Any:
    """Nested arrays end to end. With `n_steps=1` the steps are `None`, and stay so."""
    return nested.nest(
        (path, None if first is None else np.concatenate([nested.at(x, path) for x in parts]))
        for path, first in nested.leaves(parts[0])
    )
