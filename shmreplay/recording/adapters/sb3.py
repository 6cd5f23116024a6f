"""Stable-Baselines3's `VecEnv`, with any of its wrappers."""

from typing import Any

import numpy as np

from shmreplay.recording.adapters.autoreset import AutoresetAdapter
from shmreplay.recording.adapters.base import Outcome, Start, Wanted
from shmreplay.recording.adapters.pipes import Pipes
from shmreplay.support.arrays import to_array


def is_vec_env(env: Any) -> bool:
    return all(hasattr(type(env), name) for name in ("step_wait", "env_method"))


class VecEnvAdapter(AutoresetAdapter):
    """It resets in the same step, gives one `done`, and keeps the rest in a list of infos."""

    _final_keys = ("terminal_observation",)

    def __init__(self, env: Any, wanted: Wanted) -> None:
        super().__init__(env, wanted, env.num_envs, "same_step", "same_step")
        self._pipes = Pipes(env)

    def before_reset(self, arguments: dict[str, Any]) -> np.ndarray | None:
        self._pipes.require_idle()
        return None

    def reset(self, arguments: dict[str, Any]) -> Any:
        if (seed := arguments.pop("seed", None)) is not None:
            self._env.seed(seed)
        if (options := arguments.pop("options", None)) is not None:
            self._env.set_options(options)
        return self._env.reset(**arguments)

    def after_reset(self, result: Any, chosen: np.ndarray | None) -> Start:
        return super().after_reset((result, None), chosen)

    def before_step(self, action: Any, env_id: Any) -> Any:
        self._pipes.require_idle()
        return super().before_step(action, env_id)

    def after_step(self, result: Any) -> Outcome:
        if len(result) != 4:
            raise self._unknown("step", result, "(obs, rewards, dones, infos)")
        obs, reward, done, info = result
        done = to_array(done).astype(bool).reshape(-1)
        timeout = np.array([each.get("TimeLimit.truncated", False) for each in info], bool)
        return super().after_step((obs, reward, done & ~timeout, done & timeout, list(info)))

    def lose_track(self, error: BaseException) -> None:
        super().lose_track(error)
        self._pipes.note(error)
