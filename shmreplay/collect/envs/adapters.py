"""How each kind of env tells of its transitions. Gymnasium is not imported here."""

import sys
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shmreplay.collect.envs import snapshots
from shmreplay.support import checks
from shmreplay.support.arrays import to_array

# The values of Gymnasium's AutoresetMode.
NEXT_STEP = "NextStep"
SAME_STEP = "SameStep"
DISABLED = "Disabled"


class Outcome(NamedTuple):
    """What one step gave. A mask has one entry per env that answered; `None` is an empty one."""

    obs: Any  # What the next action answers.
    next_obs: Any
    reward: Any
    terminated: Any
    truncated: Any
    ended: np.ndarray | None = None
    was_reset: np.ndarray | None = None  # A reset took the step's place: there is no transition.


class EnvAdapter:
    """Reads a single Gymnasium env, and is the base for the other kinds."""

    answers_in_parts = False

    def __init__(self, num_envs: int, mode: str) -> None:
        self.num_envs = num_envs
        self._mode = mode
        self._ended: np.ndarray | None = None

    def env_ids(self, info: Any) -> np.ndarray | None:
        """Which envs answered, or `None` for all of them in order."""
        return np.array(_column(info, "env_id")) if self.answers_in_parts else None

    def before_reset(self, options: Any) -> np.ndarray | None:
        """Which envs a reset with these options resets, or `None` for all."""
        return None

    def after_reset(self, obs: Any, info: Any, chosen: np.ndarray | None) -> Any:
        """Note a reset, and return its observation."""
        if chosen is None or self._ended is None:
            self._ended = None
        else:
            self._ended[chosen] = False
        return obs

    def before_step(self, action: Any) -> Any:
        """Check that a step is due, and return the action to store."""
        return action

    def after_step(
        self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> Outcome:
        if type(obs) is not np.ndarray:
            obs = snapshots.snapshot(obs)  # For its keys.
        flags = to_array(terminated), to_array(truncated)
        # A step leaves the cache cold, which makes a ufunc far dearer than a look at the bytes.
        flagged = any(flags[0].tobytes() + flags[1].tobytes())
        if self._ended is None and not (flagged or self.answers_in_parts):
            return Outcome(obs, obs, reward, terminated, truncated)
        ended = np.logical_or(*flags).reshape(-1)
        was_reset = self._find_resets(ended, info)
        self._ended = ended if ended.any() else None
        next_obs = obs
        if was_reset is not None and self._mode == SAME_STEP:
            next_obs = snapshots.snapshot(obs)
            for index in np.flatnonzero(was_reset).tolist():
                snapshots.put(next_obs, index, _column(info, "final_obs")[index])
        dropped = was_reset if self._mode == NEXT_STEP else None
        return Outcome(obs, next_obs, reward, terminated, truncated, self._ended, dropped)

    def _find_resets(self, ended: np.ndarray, info: Any) -> np.ndarray | None:
        """Which of the envs that answered were reset during this step."""
        return ended if self._mode == SAME_STEP else self._ended


class _VectorAdapter(EnvAdapter):
    def before_reset(self, options: Any) -> np.ndarray | None:
        mask = options.get("reset_mask") if isinstance(options, Mapping) else None
        return None if mask is None else np.flatnonzero(to_array(mask))

    def before_step(self, action: Any) -> Any:
        if self._ended is not None and self._mode == DISABLED and self._ended.any():
            raise RuntimeError(
                f"the episodes of envs {np.flatnonzero(self._ended).tolist()} have ended, and "
                "autoreset is disabled. Call the recorder's reset(options={'reset_mask': ...})."
            )
        return action


class _AtariAdapter(_VectorAdapter):
    """ALE's flags do not tell of resets: with `life_loss_info` it terminates and plays on.

    Its frame counters do, since their difference is the frame on which the game began.
    """

    def __init__(self, num_envs: int, mode: str, batch_size: int) -> None:
        super().__init__(num_envs, mode)
        self.answers_in_parts = batch_size < num_envs
        self._game_starts = np.zeros(num_envs, np.int64)
        self._has_begun = False

    def before_reset(self, options: Any) -> np.ndarray | None:
        if self.answers_in_parts and self._has_begun:
            raise RuntimeError(
                "an ALE env with batch_size < num_envs can be reset only once: later it would "
                "pass off the steps still under way as resets. Make a new env and a new Recorder."
            )
        return super().before_reset(options)

    def after_reset(self, obs: Any, info: Any, chosen: np.ndarray | None) -> Any:
        self._has_begun = True
        self._new_games(info)
        return super().after_reset(obs, info, chosen)

    def _find_resets(self, ended: np.ndarray, info: Any) -> np.ndarray:
        new_games = self._new_games(info)
        # An env's first answer may be a new game too, but comes with no final observation.
        return new_games & ended if self._mode == SAME_STEP else new_games

    def _new_games(self, info: Any) -> np.ndarray:
        envs = self.env_ids(info) if self.answers_in_parts else slice(None)
        frames = to_array(_column(info, "frame_number"))
        starts = frames - to_array(_column(info, "episode_frame_number"))
        changed = starts != self._game_starts[envs]
        self._game_starts[envs] = starts
        return changed


def adapter_for(env: Any) -> EnvAdapter:
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise TypeError(f"env must be a Gymnasium env or vector env, got {env!r}")
    if not hasattr(env, "num_envs"):
        return EnvAdapter(1, NEXT_STEP if _resets_itself(env) else DISABLED)
    inner = getattr(env, "unwrapped", env)
    ale = sys.modules.get("ale_py.vector_env")
    if ale and isinstance(inner, ale.AtariVectorEnv):
        return _AtariAdapter(env.num_envs, _autoreset_mode(env, inner), inner.batch_size)
    return _VectorAdapter(env.num_envs, _autoreset_mode(env, inner))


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
