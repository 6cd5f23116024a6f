"""ALE's `AtariVectorEnv`."""

from typing import Any

import numpy as np

from shmreplay.recording import wrappers
from shmreplay.recording.adapters.base import Start, Wanted
from shmreplay.recording.adapters.modes import declared_mode, masked_envs
from shmreplay.recording.adapters.pool import PoolAdapter


def is_vector_env(env: Any) -> bool:
    return "AtariVectorEnv" in wrappers.classes_from(getattr(env, "unwrapped", env), "ale_py")


class AtariAdapter(PoolAdapter):
    """ALE's flags do not tell of resets: with `life_loss_info` it terminates and plays on.

    Its frame counters do, since their difference is the frame on which the game began.
    """

    def __init__(self, env: Any, wanted: Wanted, count: int) -> None:
        super().__init__(env, wanted, count, declared_mode(env), "next_step")
        self._answers_in_parts = self._names_envs = env.unwrapped.batch_size < count
        self._game_starts = np.zeros(count, np.int64)

    def before_reset(self, arguments: dict[str, Any]) -> np.ndarray | None:
        super().before_reset(arguments)
        return masked_envs(arguments)

    def after_reset(self, result: Any, chosen: np.ndarray | None) -> Start:
        self._has_begun = True
        start = super().after_reset(result, chosen)
        if self._answers_in_parts:
            self._note_answer(result[1])
        self._new_games(result[1])
        return start._replace(env_ids=self.asked)

    def _note_answer(self, info: Any) -> np.ndarray:
        self.asked = self._column(info, "env_id")  # The next action is for these.
        return self.asked

    def _find_resets(
        self, obs: Any, reward: Any, info: Any, ended: np.ndarray, due: np.ndarray | None
    ) -> np.ndarray:
        new_games = self._new_games(info)
        # An env's first answer may be a new game too, but comes with no final observation.
        return new_games & ended if self._mode == "same_step" else new_games

    def _new_games(self, info: Any) -> np.ndarray:
        envs = slice(None) if self.asked is None else self.asked
        starts = self._column(info, "frame_number") - self._column(info, "episode_frame_number")
        changed = starts != self._game_starts[envs]
        self._game_starts[envs] = starts
        return changed
