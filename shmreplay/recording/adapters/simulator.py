"""Simulators that step a batch of tensors in one `gymnasium.Env`, as Isaac Lab and ManiSkill do."""

from typing import Any

import numpy as np

from shmreplay.recording import snapshots, wrappers
from shmreplay.recording.adapters.autoreset import AutoresetAdapter
from shmreplay.recording.adapters.base import Outcome, Start, Wanted
from shmreplay.recording.adapters.modes import declared_mode, masked_envs
from shmreplay.recording.protocols import Mode
from shmreplay.support import nested
from shmreplay.support.arrays import is_tensor, to_array
from shmreplay.support.nested import Path


def is_simulator(env: Any) -> bool:
    base = wrappers.layers(env)[-1]
    kinds = wrappers.classes_from(base, *wrappers.GYMS)
    return bool(wrappers.classes_from(base, "mani_skill")) or kinds == {"Env"}


class SimulatorAdapter(AutoresetAdapter):
    """They reset in the same step, and give a whole batch of final observations or none."""

    _partial_reset = "reset, with the argument that names the envs to reset"

    def __init__(self, env: Any, wanted: Wanted, count: int) -> None:
        base = wrappers.layers(env)[-1]
        self._is_maniskill = bool(wrappers.classes_from(base, "mani_skill"))
        declared: Mode | None = None
        if self._is_maniskill:
            # Only its vector env resets by itself, and that one's metadata claims to either way.
            if (resets := wrappers.own(base, "auto_reset")) is not None:
                declared = "same_step" if resets else "disabled"
            self._plays_on = True  # After a success, for one.
        elif wrappers.classes_from(base, "isaaclab", "omni"):
            declared = declared_mode(env) or "same_step"
        else:
            declared = declared_mode(env)
        assumed: Mode = "disabled" if self._is_maniskill else "same_step"
        super().__init__(env, wanted, count, declared, assumed)

    def before_reset(self, arguments: dict[str, Any]) -> np.ndarray | None:
        for path in (("env_ids",), ("options", "env_idx")):  # Isaac Lab's, and ManiSkill's.
            if (index := snapshots.part(arguments, path)) is not None:
                index = index if isinstance(index, slice) else to_array(index).reshape(-1)
                return np.unique(np.arange(self.num_envs)[index])
        return None if self._is_maniskill else masked_envs(arguments)

    def after_reset(self, result: Any, chosen: np.ndarray | None) -> Start:
        start = super().after_reset(result, chosen)
        gives_tensors = any(is_tensor(leaf) for _, leaf in nested.leaves(result[0], tuples=True))
        if self._is_assumed and self._mode == "same_step" and not gives_tensors:
            self._assume_next_step()  # With arrays it is as likely a vector env made by hand.
        return start

    def info_values(self, outcome: Outcome, path: Path, places: np.ndarray) -> np.ndarray:
        if self._is_maniskill and "final_info" in outcome.info:
            # The rest of the info is that of the reset, also for the envs that play on.
            outcome = outcome._replace(info={**outcome.info, **outcome.info["final_info"]})
        return super().info_values(outcome, path, places)
