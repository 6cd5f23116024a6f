"""The vector envs of Gymnasium and gym 0.26, and others that have `num_envs`."""

from typing import Any

import numpy as np

from shmreplay.recording import wrappers
from shmreplay.recording.adapters.autoreset import AutoresetAdapter
from shmreplay.recording.adapters.base import Wanted
from shmreplay.recording.adapters.modes import declared_mode, hinted_mode, masked_envs
from shmreplay.recording.adapters.pipes import Pipes
from shmreplay.recording.protocols import Mode

_FIRST_WITH_NEXT_STEP = (1, 0)
_FIRST_WITH_MODES = (1, 1)  # And with masked resets.


class VectorAdapter(AutoresetAdapter):
    """Before Gymnasium 1.1 an env declares no mode, and the library's version tells it."""

    def __init__(self, env: Any, wanted: Wanted, count: int) -> None:
        base = wrappers.layers(env)[-1]
        version = wrappers.gym_version(base) or _FIRST_WITH_MODES
        usual: Mode = "next_step" if version >= _FIRST_WITH_NEXT_STEP else "same_step"
        is_old = version < _FIRST_WITH_MODES
        stepper = getattr(type(base), "step_wait", None) or getattr(type(base), "step", None)
        is_old_built_in = is_old and wrappers.library_of(stepper) in wrappers.GYMS
        self._ignores_masks = is_old_built_in
        declared, hinted = usual if is_old_built_in else declared_mode(env), hinted_mode(env)
        super().__init__(env, wanted, count, declared, hinted or usual)
        self._pipes = Pipes(env)
        if self._is_assumed and not (is_old or hinted):
            self._assume_next_step()

    def before_reset(self, arguments: dict[str, Any]) -> np.ndarray | None:
        self._pipes.require_idle()
        return None if self._ignores_masks else masked_envs(arguments)

    def lose_track(self, error: BaseException) -> None:
        super().lose_track(error)
        self._pipes.note(error)

    def _check_step_is_due(self, ended: np.ndarray) -> None:
        self._pipes.require_idle()
        super()._check_step_is_due(ended)
