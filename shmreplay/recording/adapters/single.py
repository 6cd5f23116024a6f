"""A single env of Gymnasium or gym 0.26."""

from typing import Any

from shmreplay.recording import wrappers
from shmreplay.recording.adapters.autoreset import AutoresetAdapter
from shmreplay.recording.adapters.base import Wanted
from shmreplay.recording.protocols import Mode

_RESETTING_WRAPPERS: dict[str, Mode] = {"Autoreset": "next_step", "AutoResetWrapper": "same_step"}


class SingleAdapter(AutoresetAdapter):
    """The user resets it, unless a wrapper does.

    Its metadata says nothing: a vector env may have written its own mode into that of the class.
    """

    _plays_on = True  # As after a lost life.

    def __init__(self, env: Any, wanted: Wanted) -> None:
        kinds = [wrappers.classes_from(layer, *wrappers.GYMS) for layer in wrappers.layers(env)]
        modes = [mode for kind, mode in _RESETTING_WRAPPERS.items() if kind in set().union(*kinds)]
        super().__init__(env, wanted, 1, modes[0] if modes else None, "disabled")

    def _batched(self, info: Any) -> Any:
        return [info]
