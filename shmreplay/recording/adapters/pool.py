"""What ALE's vector env and EnvPool share: threads that take actions and answer later."""

import traceback
from typing import Any

import numpy as np

from shmreplay.recording.adapters.autoreset import AutoresetAdapter


class PoolAdapter(AutoresetAdapter):
    """With a batch smaller than the pool, each answer is from the envs that finished first.

    A pool cannot be asked whether it owes an answer. If it does and gets another action, every
    later answer comes one step late; if it does not, waiting for one hangs.
    """

    _answers_in_parts = False
    _has_begun = False
    _may_owe_answers = False

    def before_reset(self, arguments: dict[str, Any]) -> np.ndarray | None:
        if not self._can_start_over():
            self._require_known_state()
        if self._answers_in_parts and self._has_begun:
            raise RuntimeError(
                f"{self._name} with batch_size < num_envs can be reset only once: later it would "
                "pass off the steps still under way as resets. Make a new env and a new Recorder."
            )
        return None

    def lose_track(self, error: BaseException) -> None:
        super().lose_track(error)
        calls = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
        # Pools check their arguments first, so an ordinary error in `send` means nothing was sent.
        was_refused = isinstance(error, Exception) and "recv" not in calls
        was_refused &= "send" in calls or not self._has_begun
        if not was_refused and (self._answers_in_parts or calls & {"send", "recv"}):
            self._may_owe_answers = True

    def _check_step_is_due(self, ended: np.ndarray) -> None:
        self._require_known_state()

    def _require_known_state(self) -> None:
        if self._may_owe_answers:
            remedy = "Make a new env and a new Recorder."
            if self._can_start_over():
                remedy = "Call the recorder's reset() for all envs."
            raise RuntimeError(
                f"a call of {self._name} was cut short, so its answers may no longer match the "
                f"actions sent. {remedy}"
            )

    def _can_start_over(self) -> bool:
        """Whether a late answer would be noticed after a reset."""
        return False

    def _column(self, info: Any, key: str) -> np.ndarray:
        """One entry of every env's info, which `DictInfoToList` turns into a list of dicts."""
        try:
            return np.array([each[key] for each in info] if isinstance(info, list) else info[key])
        except KeyError:
            raise TypeError(
                f"Recorder needs info[{key!r}] of {self._name}; have its wrappers pass it on"
            ) from None
