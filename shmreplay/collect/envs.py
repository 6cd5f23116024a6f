"""How each kind of env tells of its transitions. Gymnasium is not imported here."""

import sys
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shmreplay import checks
from shmreplay.collect import nested
from shmreplay.collect.spaces import pettingzoo_support
from shmreplay.values import to_array

# The values of Gymnasium's AutoresetMode.
NEXT_STEP = "NextStep"
SAME_STEP = "SameStep"
DISABLED = "Disabled"


class Outcome(NamedTuple):
    """What one step gave. Observations are snapshots; masks have one entry per env that answered."""

    obs: Any  # What the next action answers.
    next_obs: Any
    reward: Any
    terminated: Any
    truncated: Any
    ended: np.ndarray
    was_reset: np.ndarray  # The env was reset in place of a step, so there is no transition.


class Reader:
    """Reads a single Gymnasium env, and is the base for the other kinds."""

    def __init__(self, num_envs: int, mode: str) -> None:
        self.num_envs = num_envs
        self._mode = mode
        self._ended = np.zeros(num_envs, bool)

    def env_ids(self, info: Any) -> np.ndarray | None:
        """Which envs answered, or `None` for all of them in order."""
        return None

    def chosen_for_reset(self, options: Any) -> np.ndarray | None:
        """Which envs a reset with these options resets, or `None` for all."""
        return None

    def after_reset(self, obs: Any, info: Any, chosen: np.ndarray | None) -> Any:
        """Note a reset, and return a snapshot of its observation."""
        self._ended[slice(None) if chosen is None else chosen] = False
        return nested.snapshot(obs)

    def before_step(self, action: Any) -> Any:
        """Check that a step is due, and return a snapshot of its action."""
        if self._mode == DISABLED and self._ended.any():
            which = f" of envs {np.flatnonzero(self._ended).tolist()}" if self.num_envs > 1 else ""
            raise RuntimeError(
                f"the episode{which} has ended and the env does not reset itself. "
                "Call the recorder's reset() before the next step."
            )
        return nested.snapshot(action)

    def after_step(
        self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> Outcome:
        obs = next_obs = nested.snapshot(obs)
        ended = np.logical_or(to_array(terminated), to_array(truncated)).reshape(-1)
        was_reset = self._note_resets(ended, info)
        if self._mode == SAME_STEP:
            if was_reset.any():
                next_obs = nested.snapshot(obs)
                final_obs = _column(info, "final_obs")
                for index in np.flatnonzero(was_reset):
                    nested.put(next_obs, index, final_obs[index])
            was_reset = np.zeros_like(ended)
        return Outcome(obs, next_obs, reward, terminated, truncated, ended, was_reset)

    def _note_resets(self, ended: np.ndarray, info: Any) -> np.ndarray:
        """Which of the envs that answered were reset during this step."""
        ended_before, self._ended = self._ended, ended
        return ended if self._mode == SAME_STEP else ended_before


class _VectorReader(Reader):
    def chosen_for_reset(self, options: Any) -> np.ndarray | None:
        mask = options.get("reset_mask") if isinstance(options, Mapping) else None
        return None if mask is None else np.flatnonzero(to_array(mask))


class _AtariReader(_VectorReader):
    """ALE's flags do not tell of resets: with `life_loss_info` it terminates and plays on.

    Its frame counters do, since their difference is the frame on which the game began.
    """

    def __init__(self, num_envs: int, mode: str, batch_size: int) -> None:
        super().__init__(num_envs, mode)
        self._answers_in_part = batch_size < num_envs
        self._game_starts = np.zeros(num_envs, np.int64)

    def env_ids(self, info: Any) -> np.ndarray | None:
        return np.array(_column(info, "env_id")) if self._answers_in_part else None

    def after_reset(self, obs: Any, info: Any, chosen: np.ndarray | None) -> Any:
        self._new_games(info)
        return super().after_reset(obs, info, chosen)

    def _note_resets(self, ended: np.ndarray, info: Any) -> np.ndarray:
        new_games = self._new_games(info)
        # An env's first answer may be a new game too, but comes with no final observation.
        return new_games & ended if self._mode == SAME_STEP else new_games

    def _new_games(self, info: Any) -> np.ndarray:
        envs = self.env_ids(info) if self._answers_in_part else slice(None)
        frames = to_array(_column(info, "frame_number"))
        starts = frames - to_array(_column(info, "episode_frame_number"))
        changed = starts != self._game_starts[envs]
        self._game_starts[envs] = starts
        return changed


def reader_for(env: Any) -> Reader:
    if pettingzoo := pettingzoo_support(env):
        return pettingzoo.AgentReader(env)
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise TypeError(f"env must be a Gymnasium env or vector env, got {env!r}")
    if not hasattr(env, "num_envs"):
        return Reader(1, NEXT_STEP if _resets_itself(env) else DISABLED)
    inner = getattr(env, "unwrapped", env)
    ale = sys.modules.get("ale_py.vector_env")
    if ale and isinstance(inner, ale.AtariVectorEnv):
        return _AtariReader(env.num_envs, _autoreset_mode(env, inner), inner.batch_size)
    return _VectorReader(env.num_envs, _autoreset_mode(env, inner))


def _resets_itself(env: Any) -> bool:
    wrappers = sys.modules.get("gymnasium.wrappers")
    while wrappers and env is not None:
        if isinstance(env, wrappers.Autoreset):
            return True
        env = getattr(env, "env", None)
    return False


def _autoreset_mode(env: Any, inner: Any) -> str:
    # The attribute comes first: all of ALE's vector envs share one metadata dict.
    mode = getattr(inner, "autoreset_mode", None) or getattr(env, "metadata", {}).get(
        "autoreset_mode"
    )
    if mode is None:
        warnings.warn(
            f"{type(inner).__name__} does not set metadata['autoreset_mode'], so Gymnasium's "
            "default is assumed: an env resets on the step after its episode ends.",
            stacklevel=4,
        )
        return NEXT_STEP
    mode = getattr(mode, "value", mode)
    checks.choice("the env's autoreset mode", mode, NEXT_STEP, SAME_STEP, DISABLED)
    return mode


def _column(info: Any, key: str) -> Any:
    """One entry of every env's info, which `DictInfoToList` turns into a list of dicts."""
    return [each.get(key) for each in info] if isinstance(info, list) else info[key]
