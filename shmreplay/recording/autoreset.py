"""Gymnasium's convention: its five results, and its three ways to begin the next episode."""

import sys
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from shmreplay.errors import ReplayError, SchemaError
from shmreplay.recording import infos, spaces, wrappers
from shmreplay.support import checks
from shmreplay.support.arrays import to_array
from shmreplay.support.nested import Path

Mode = Literal["next_step", "same_step", "disabled"]

_GYMNASIUM_MODES: dict[str, Mode] = {
    "NextStep": "next_step",
    "SameStep": "same_step",
    "Disabled": "disabled",
}
_RESULTS = "(obs, reward, terminated, truncated, info)"
_NAME_THE_MODE = (
    "Pass Recorder autoreset='next_step' if it resets in the step after an episode's end, "
    "'same_step' if in the step that ends it, or 'disabled' if never."
)


class Reset(NamedTuple):
    """What one reset gave. A list of envs that is `None` means all of them, in order."""

    obs: Any
    chosen: np.ndarray | None = None  # The envs that were reset.
    env_ids: np.ndarray | None = None  # The envs that `obs` is of.


class Step(NamedTuple):
    """What one step gave. A mask has one entry per env that answered; `None` is an empty one."""

    obs: Any  # What the next action answers.
    next_obs: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: Any
    ended: np.ndarray | None = None  # Their episodes are over.
    skipped: np.ndarray | None = None  # A reset took the step's place: there is no transition.
    restarted: np.ndarray | None = None  # A reset followed the step, so `obs` is no `next_obs`.
    no_final: np.ndarray | None = None  # Restarted, and `next_obs` is gone.
    env_ids: np.ndarray | None = None  # The envs that answered, unless all did, in order.


class Adapter:
    """Turns an env's results into `Reset`s and `Step`s. Each other convention is a subclass.

    The recorder calls `before_reset`, `reset` and `after_reset`, or `before_step`, the env's own
    `step` and `after_step`. A `before_` call that raises leaves the env and the adapter as they
    were. If anything later raises, the recorder calls `lose_track`.

    Observations and actions come back with only the parts that the buffer declares. An `obs` may
    be the env's own array.

    The mode is the one that the env has `declared` or the user has `given`, and results that
    contradict it raise. With neither, a final observation proves that it is same-step. Until then
    it is `default_mode`, and without that the end of an episode raises.
    """

    default_mode: Mode | None = None
    plays_on = False  # Whether an env without autoreset may be stepped after a flag.
    is_batched = True
    needs_callers_thread = False
    takes_env_id = False
    # The envs that the coming action is for, unless it is for all, and how `step` is told so.
    action_env_ids: np.ndarray | None = None
    step_arguments: tuple[Any, ...] = ()

    _final_keys: tuple[str, ...] = ("final_obs", "final_observation", "terminal_observation")
    _reset_call = "reset(options={'reset_mask': ...})"
    _names_envs = False  # Whether an answer says which envs it is of.

    def __init__(
        self,
        env: Any,
        fields: dict[str, Any],
        num_envs: int,
        declared: Mode | None,
        given: Mode | None,
    ) -> None:
        self.num_envs = num_envs
        self.name = wrappers.name_of(env)
        if declared and given and declared != given:
            raise ValueError(
                f"autoreset={given!r} contradicts {self.name}, whose mode is {declared!r}. Leave "
                "the argument out; it is for an env that does not declare its mode."
            )
        self._env = env
        self._mode = declared or given or self.default_mode
        self._mode_is_stated = bool(declared or given)
        # A wrapper may add a bonus to the zero reward of a step that resets, or the user may
        # confirm the mode of an env that gives one.
        is_wrapped = len(wrappers.layers(env)) > 1
        self._resets_earn_nothing = not (declared and (is_wrapped or given))
        self._obs_paths = spaces.paths_of(fields.get("obs"), fields.get("next_obs"))
        self._action_paths = spaces.paths_of(fields.get("action"))
        self._obs_is_flat = self._obs_paths == spaces.WHOLE
        self.finals = infos.FinalObservations(env, self._obs_paths, self._final_keys)
        self._reset_info: Any = None
        self._ended: np.ndarray | None = None  # In their last step. `None` is the quick way.
        # Workers cannot be asked whether they owe an answer. If they do and get another action,
        # every later answer comes one step late; if they do not, waiting for one hangs.
        self._has_workers = wrappers.has_subprocesses(env)
        self._may_owe_answers = False

    def before_reset(self, arguments: dict[str, Any]) -> np.ndarray | None:
        """Check that a reset is possible, and return the envs that it resets, or `None` for all."""
        self._require_no_answer_owed()
        return masked_envs(arguments) if self.is_batched else None

    def reset(self, arguments: dict[str, Any]) -> Any:
        """Return the env's own result."""
        return self._env.reset(**arguments)

    def after_reset(self, result: Any, chosen: np.ndarray | None) -> Reset:
        obs = spaces.declared_parts(self._obs_of_reset(result), self._obs_paths, "obs")
        self._reset_info = self._batched(result[1])
        if chosen is None or self._ended is None:
            self._ended = None
        else:
            self._ended[chosen] = False
        return Reset(obs, chosen)

    def before_step(self, action: Any, env_id: Any) -> Any:
        """Check that a step is due, and return a copy of the action to store."""
        if self._ended is not None:
            self._require_no_answer_owed()
            if self._mode == "disabled" and not self.plays_on and self._ended.any():
                raise RuntimeError(
                    f"the episodes of envs {np.flatnonzero(self._ended).tolist()} have ended, and "
                    f"autoreset is disabled. Call the recorder's {self._reset_call}."
                )
        if type(action) is np.ndarray:
            return action.copy()
        return spaces.declared_parts(action, self._action_paths, "action")

    def after_step(self, result: Any) -> Step:
        """Raises `TypeError` for another convention, and `ReplayError` for another mode."""
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise self._unknown_convention("step", result, _RESULTS) from None
        if type(obs) is not np.ndarray or not self._obs_is_flat:
            obs = spaces.declared_parts(obs, self._obs_paths, "obs")
        env_ids = self._note_answer(info) if self._names_envs else None
        is_ordinary = self._ended is None and env_ids is None
        if is_ordinary and not (terminated is truncated is False):
            # A step leaves the cache cold, which makes a ufunc far dearer than a look at the bytes.
            flag_bytes = to_array(terminated).tobytes() + to_array(truncated).tobytes()
            is_ordinary = flag_bytes.count(0) == len(flag_bytes)
        if is_ordinary and not (self._mode in ("same_step", None) and self.finals.are_in(info)):
            return Step(obs, obs, reward, terminated, truncated, info)
        flags = to_array(terminated), to_array(truncated)
        count = self.num_envs if env_ids is None else len(env_ids)
        for flag in flags:
            if flag.dtype.kind not in "biuf" or flag.size % count:
                expected = f"{_RESULTS} with flags for {count} envs"
                raise self._unknown_convention("step", result, expected)
            if flag.dtype.kind == "f":
                self._require_finite(flag)
        ended = np.logical_or(flags[0].reshape(count, -1), flags[1].reshape(count, -1))
        # With an axis of agents, an episode ends when all of them are flagged.
        ended = ended.ravel() if ended.size == count else ended.all(axis=1)

        was_reset = self._find_resets(obs, reward, info, ended, self._ended_before(env_ids))
        next_obs, skipped, restarted, no_final = obs, None, None, None
        if self._mode == "next_step":
            skipped = _unless_empty(was_reset)
        elif self._mode == "same_step":
            next_obs, found = self.finals.put_into(obs, self._batched(info), was_reset)
            ended = ended | found  # A wrapper can clear a flag, but not undo the reset.
            restarted, no_final = _unless_empty(was_reset | found), _unless_empty(was_reset > found)
        masks = self._note_ends(ended, env_ids), skipped, restarted, no_final
        return Step(obs, next_obs, reward, terminated, truncated, info, *masks, env_ids)

    def info_values(self, step: Step, path: Path, positions: np.ndarray) -> np.ndarray:
        """The step's values under a path of `info`, for the envs at these positions of it."""
        info = self._batched(step.info)
        count = self.num_envs if step.env_ids is None else len(step.env_ids)
        was_reset = np.zeros(count, bool) if step.restarted is None else step.restarted
        order = np.argsort(was_reset[positions], kind="stable")
        final = ("final_info", *path)
        parts, after_reset = [], [final, path]
        if was_reset.any() and self._is_from_reset(info, path[0], was_reset):
            after_reset.pop()
        for group, sources in ((~was_reset, [path, final]), (was_reset, after_reset)):
            if len(members := positions[group[positions]]):
                found = (infos.values_at(info, source, members, count) for source in sources)
                if (values := next((each for each in found if each is not None), None)) is None:
                    raise infos.missing(info, path)
                parts.append(values)
        return np.concatenate(parts)[np.argsort(order)]

    def lose_track(self, env_answered: bool) -> None:
        """Forget where the envs are, since a call was cut short, before or after they answered."""
        self._ended = np.zeros(self.num_envs, bool)  # Not `None`: the next step gets a full look.
        self._may_owe_answers |= self._has_workers and not env_answered

    def _require_mode(self) -> None:
        if self._mode is None:
            raise ValueError(
                f"{self.name} does not declare when it resets by itself, as by an 'autoreset_mode' "
                f"in a metadata dict of its own. {_NAME_THE_MODE}"
            )

    def _require_no_answer_owed(self) -> None:
        if self._may_owe_answers:
            remedy = "Make a new env and a new Recorder."
            if self._reset_would_help():
                remedy = "Call the recorder's reset() for all envs."
            raise RuntimeError(
                f"a call of {self.name} was cut short by an error or Ctrl-C, so its workers could "
                f"answer each action with the result of the one before. {remedy}"
            )

    def _reset_would_help(self) -> bool:
        """Whether a late answer would be noticed after a reset."""
        return False

    def _require_finite(self, flags: Any) -> None:
        if not np.isfinite(flags).all():
            raise SchemaError(
                f"the flags that end an episode must be true or false, but {self.name} returned "
                f"{flags}. This step was not stored."
            )

    def _obs_of_reset(self, result: Any) -> Any:
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not (is_pair and isinstance(result[1], Mapping | list | None)):
            raise self._unknown_convention("reset", result, "(obs, info)")
        return result[0]

    def _batched(self, info: Any) -> Any:
        """The info in a form that `infos` reads."""
        return info if self.is_batched else [info]

    def _is_from_reset(self, info: Any, key: str, was_reset: np.ndarray) -> bool:
        """Beside a final info, a key is the new episode's, unless only an outer wrapper sets it."""
        if not infos.envs_with(info, "final_info", len(was_reset), was_reset).any():
            return False
        everyone = np.ones(self.num_envs, bool)
        return bool(infos.envs_with(self._reset_info, key, self.num_envs, everyone).any())

    def _note_answer(self, info: Any) -> np.ndarray | None:
        """The envs that an answer is of, unless it is of all, in order."""
        return None

    def _ended_before(self, env_ids: np.ndarray | None) -> np.ndarray | None:
        """Which of the envs that answered had ended in their last step."""
        if self._ended is None:
            return None
        return _unless_empty(self._ended if env_ids is None else self._ended[env_ids])

    def _note_ends(self, ended: np.ndarray, env_ids: np.ndarray | None) -> np.ndarray | None:
        if env_ids is None:
            self._ended = _unless_empty(ended)
            return self._ended
        if self._ended is None:
            self._ended = np.zeros(self.num_envs, bool)
        self._ended[env_ids] = ended
        return _unless_empty(ended)

    def _find_resets(
        self, obs: Any, reward: Any, info: Any, ended: np.ndarray, ended_before: np.ndarray | None
    ) -> np.ndarray:
        """Which of the envs that answered were reset during this step."""
        # While the mode is unknown, a reset may also lack its flag, which a wrapper has cleared.
        looks = self._mode != "same_step" and self.finals.are_in(info)
        looks = looks and (self._mode is None or bool(ended.any()))
        if looks and self.finals.differ_from(obs, self._batched(info), ended):
            if self._mode_is_stated:
                raise self._contradiction(
                    "its info holds a final observation, so it has already reset. Its mode is "
                    "'same_step'"
                )
            self._mode = "same_step"
        if self._mode == "same_step":
            return ended
        if self._mode is None and ended.any():
            raise ReplayError(
                f"an episode of {self.name} has ended, and it neither declares an autoreset mode "
                f"nor shows one by a final observation. This step was not stored. {_NAME_THE_MODE}"
            )
        if self._mode != "next_step" or ended_before is None:
            return np.zeros(len(ended), bool)
        self._check_resetting_step(reward, ended, ended_before)
        return ended_before

    def _check_resetting_step(self, reward: Any, ended: np.ndarray, resets: np.ndarray) -> None:
        """A step that resets has no flag and no reward."""
        sign = "a flag" if np.count_nonzero(ended & resets) else None
        if self._resets_earn_nothing:
            rewards = to_array(reward).reshape(len(resets), -1)
            sign = "a reward" if np.count_nonzero(rewards[resets]) else sign
        if sign:
            raise self._contradiction(
                f"the step after an episode's end has {sign}, so it was no reset. The mode is "
                "'same_step' if the env had already reset, and 'disabled' if it never does. If it "
                "rewards its resets, both declare 'next_step' and pass it"
            )

    def _contradiction(self, finding: str) -> ReplayError:
        return ReplayError(
            f"{self.name} should have the autoreset mode {self._mode!r}, but {finding}. This step "
            "was not stored. Give the true mode as Recorder's autoreset=, or in the env's "
            "metadata['autoreset_mode'] if it has one."
        )

    def _unknown_convention(self, call: str, result: Any, expected: str) -> TypeError:
        is_tuple = isinstance(result, tuple)
        kinds = ", ".join(type(each).__name__ for each in (result if is_tuple else [result]))
        return TypeError(
            f"Recorder does not know the convention of {self.name}: its {call} returned "
            f"{f'({kinds})' if is_tuple else kinds} in place of {expected}. Wrap it as a Gymnasium "
            "env (Shimmy converts dm_env and gym before 0.26), or add its rows through "
            "buffer.writer()."
        )


def declared_mode(env: Any) -> Mode | None:
    """The mode that a batched env declares as Gymnasium 1.1 asks, or a wrapper in its place."""
    *outer, base = wrappers.layers(env)
    inner = _mode_in_metadata(base)
    for layer in outer:
        if (mode := _mode_in_metadata(layer)) not in (None, inner):
            return _named(mode)
    # The attribute comes first, since the envs of one class may share their metadata.
    if (mode := getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)) is not None:
        return _named(mode)
    return None if inner is None or _has_borrowed_metadata(base) else _named(inner)


def masked_envs(arguments: Mapping[str, Any]) -> np.ndarray | None:
    """The envs that Gymnasium's `reset(options={"reset_mask": mask})` names, if it is given."""
    mask = spaces.part_at(arguments, ("options", "reset_mask"))
    return None if mask is None else np.flatnonzero(to_array(mask))


def _mode_in_metadata(layer: Any) -> Any:
    metadata = getattr(layer, "metadata", None)
    return metadata.get("autoreset_mode") if isinstance(metadata, Mapping) else None


def _has_borrowed_metadata(env: Any) -> bool:
    """Any vector env may have written its mode into the dict of a base class or a single env."""
    inner = wrappers.own(env, "envs")
    owners = list(inner[:1]) if isinstance(inner, list | tuple) else []
    for library in filter(None, map(sys.modules.get, wrappers.GYMS)):
        owners += [library.Env, library.vector.VectorEnv]
    return any(getattr(owner, "metadata", None) is env.metadata for owner in owners)


def _named(mode: Any) -> Mode:
    mode = getattr(mode, "value", mode)
    checks.choice("the env's autoreset mode", mode, *_GYMNASIUM_MODES, *_GYMNASIUM_MODES.values())
    return _GYMNASIUM_MODES.get(mode, mode)


def _unless_empty(mask: np.ndarray) -> np.ndarray | None:
    return mask if np.count_nonzero(mask) else None  # Several times as fast as `any`.
