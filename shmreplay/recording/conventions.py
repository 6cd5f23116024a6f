"""Which convention an env keeps, and the adapters of those that are close to Gymnasium's."""

from typing import Any

import numpy as np

from shmreplay.recording import pools, spaces, wrappers
from shmreplay.recording.autoreset import Adapter, Mode, Reset, Step, declared_mode, masked_envs
from shmreplay.recording.pettingzoo import PettingZooAdapter
from shmreplay.recording.wrappers import GYMS, classes_from
from shmreplay.support import nested
from shmreplay.support.arrays import to_array
from shmreplay.support.nested import Path

_RESETTING_WRAPPERS: dict[str, Mode] = {"Autoreset": "next_step", "AutoResetWrapper": "same_step"}
_DM_ENVS = {"DmControlCompatibilityV0", "BSuiteCompatibilityV0"}
_FIRST_WITH_NEXT_STEP = (1, 0)
_FIRST_WITH_MODES = (1, 1)  # And with masked resets.


def adapter_for(env: Any, fields: dict[str, Any], autoreset: Mode | None) -> Adapter:
    """The adapter for an env's convention. The special ones come first, as they look general."""
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise TypeError(f"env must be a Gymnasium env or another with reset and step, got {env!r}")
    base = wrappers.layers(env)[-1]
    if spaces.has_agents(env):
        return PettingZooAdapter(env, fields, autoreset)
    if hasattr(type(env), "step_wait") and hasattr(type(env), "env_method"):
        return VecEnvAdapter(env, fields, autoreset)
    if pools.is_envpool(base):
        return pools.EnvPoolAdapter(env, fields, autoreset)
    if (count := wrappers.batch_count(env)) is None:
        return SingleAdapter(env, fields, autoreset)
    if "AtariVectorEnv" in classes_from(getattr(env, "unwrapped", env), "ale_py"):
        return pools.AtariAdapter(env, fields, count, autoreset)
    if classes_from(base, "mani_skill") or classes_from(base, *GYMS) == {"Env"}:
        return SimulatorAdapter(env, fields, count, autoreset)
    return VectorAdapter(env, fields, count, autoreset)


class SingleAdapter(Adapter):
    """A single env of Gymnasium or gym 0.26. The user resets it, unless a wrapper does.

    Its metadata says nothing: a vector env may have written its own mode into that of the class.
    """

    default_mode = "disabled"
    is_batched = False
    _reset_call = "reset()"

    def __init__(self, env: Any, fields: dict[str, Any], autoreset: Mode | None) -> None:
        layers = wrappers.layers(env)
        kinds = set().union(*(classes_from(layer, *GYMS) for layer in layers))
        declared = next((mode for kind, mode in _RESETTING_WRAPPERS.items() if kind in kinds), None)
        super().__init__(env, fields, 1, declared, autoreset)
        # Some play on after a lost life. A dm_env starts again, unless the flag was a wrapper's.
        self.plays_on = bool(autoreset) or not classes_from(layers[-1], "shimmy") & _DM_ENVS


class VectorAdapter(Adapter):
    """The vector envs of Gymnasium and gym 0.26, and others that have `num_envs`."""

    def __init__(
        self, env: Any, fields: dict[str, Any], count: int, autoreset: Mode | None
    ) -> None:
        base = wrappers.layers(env)[-1]
        version = wrappers.gym_version(base) or _FIRST_WITH_MODES
        step = getattr(type(base), "step_wait", None) or getattr(type(base), "step", None)
        # An old library's own vector envs declare no mode, but each version has only one.
        self._is_old = version < _FIRST_WITH_MODES and wrappers.library_of(step) in GYMS
        usual: Mode = "next_step" if version >= _FIRST_WITH_NEXT_STEP else "same_step"
        declared = usual if self._is_old else declared_mode(env)
        super().__init__(env, fields, count, declared, autoreset)
        self._require_mode()
        self.needs_callers_thread = _may_render(env, fields)

    def before_reset(self, arguments: dict[str, Any]) -> np.ndarray | None:
        chosen = super().before_reset(arguments)
        return None if self._is_old else chosen


class VecEnvAdapter(Adapter):
    """Stable-Baselines3's `VecEnv` resets in the same step, and gives one `done`."""

    _final_keys = ("terminal_observation",)

    def __init__(self, env: Any, fields: dict[str, Any], autoreset: Mode | None) -> None:
        super().__init__(env, fields, env.num_envs, "same_step", autoreset)
        self._base = wrappers.layers(env)[-1]
        self.needs_callers_thread = _may_render(env, fields)

    def before_reset(self, arguments: dict[str, Any]) -> np.ndarray | None:
        self._require_no_answer_owed()
        return None

    def reset(self, arguments: dict[str, Any]) -> Any:
        if (seed := arguments.pop("seed", None)) is not None:
            self._env.seed(seed)
        if (options := arguments.pop("options", None)) is not None:
            self._env.set_options(options)
        return self._env.reset(**arguments)

    def after_reset(self, result: Any, chosen: np.ndarray | None) -> Reset:
        return super().after_reset((result, None), chosen)

    def before_step(self, action: Any, env_id: Any) -> Any:
        self._require_no_answer_owed()
        return super().before_step(action, env_id)

    def after_step(self, result: Any) -> Step:
        if len(result) != 4:
            raise self._unknown_convention("step", result, "(obs, rewards, dones, infos)")
        obs, reward, done, info = result
        done = to_array(done).reshape(-1)
        timeout = np.array([each.get("TimeLimit.truncated", False) for each in info], bool)
        return super().after_step((obs, reward, done * ~timeout, done * timeout, info))

    def _batched(self, info: Any) -> Any:
        return list(info or ())  # That of `SubprocVecEnv` is a tuple.

    def _require_no_answer_owed(self) -> None:
        # Unlike Gymnasium's, it takes a second action while it is `waiting` for an answer.
        if self._has_workers and getattr(self._base, "waiting", False):
            self._may_owe_answers = True
        super()._require_no_answer_owed()


class SimulatorAdapter(Adapter):
    """A batch of tensors in one `gymnasium.Env`, as in Isaac Lab and ManiSkill.

    Those that reset in the same step give a whole batch of final observations, or none.
    """

    needs_callers_thread = True  # Torch keeps the current device and inference mode by thread.
    _reset_call = "reset, with the argument that names the envs to reset"

    def __init__(
        self, env: Any, fields: dict[str, Any], count: int, autoreset: Mode | None
    ) -> None:
        base = wrappers.layers(env)[-1]
        self._is_maniskill = bool(classes_from(base, "mani_skill"))
        declared: Mode | None = None
        if self._is_maniskill:
            # Only its vector env resets by itself, and that one's metadata claims to either way.
            if (resets := wrappers.own(base, "auto_reset")) is not None:
                declared = "same_step" if resets else "disabled"
            self.default_mode = "disabled"
            self.plays_on = True  # After a success, for one.
        elif classes_from(base, "isaaclab", "omni"):
            declared = declared_mode(env) or "same_step"
        else:
            declared = declared_mode(env)
        super().__init__(env, fields, count, declared, autoreset)

    def before_reset(self, arguments: dict[str, Any]) -> np.ndarray | None:
        for path in (("env_ids",), ("options", "env_idx")):  # Isaac Lab's, and ManiSkill's.
            if (index := spaces.part_at(arguments, path)) is not None:
                index = index if isinstance(index, slice) else to_array(index).reshape(-1)
                return np.unique(np.arange(self.num_envs)[index])
        return None if self._is_maniskill else masked_envs(arguments)

    def info_values(self, step: Step, path: Path, positions: np.ndarray) -> np.ndarray:
        if self._is_maniskill and "final_info" in step.info:
            # The rest of the info is that of the reset, also for the envs that play on.
            step = step._replace(info={**step.info, **step.info["final_info"]})
        return super().info_values(step, path, positions)


def _may_render(env: Any, fields: dict[str, Any]) -> bool:
    """Whether a step may draw in this process. An OpenGL context belongs to one thread."""
    if wrappers.has_subprocesses(env):
        return False
    base = wrappers.layers(env)[-1]
    observations = {name: fields[name] for name in ("obs", "next_obs") if name in fields}
    has_images = any(len(field.shape) > 1 for _, field in nested.leaves(observations))
    holds_single_envs = wrappers.own(base, "envs") is not None
    return getattr(base, "render_mode", None) is not None or (has_images and holds_single_envs)
