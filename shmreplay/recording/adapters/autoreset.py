"""Gymnasium's five results, and its three ways to begin the next episode."""

from typing import Any

import numpy as np

from shmreplay.errors import ReplayError
from shmreplay.recording import infos, snapshots, wrappers
from shmreplay.recording.adapters.base import EnvAdapter, Outcome, Start, Wanted
from shmreplay.recording.adapters.finals import FinalObservations
from shmreplay.recording.adapters.modes import settle_mode
from shmreplay.recording.protocols import Mode
from shmreplay.support.arrays import to_array
from shmreplay.support.nested import Path
from shmreplay.support.warning import warn

_RESULTS = "(obs, reward, terminated, truncated, info)"


class AutoresetAdapter(EnvAdapter):
    """Follows the episodes' ends in one mode, and checks the env's results against that mode.

    Where neither the env nor the user names the mode, it is `assumed`. A final observation then
    proves that it is same-step; any other sign against the assumption raises.
    """

    _final_keys: tuple[str, ...] = ("final_obs", "final_observation", "terminal_observation")
    _plays_on = False  # Whether an env without autoreset may be stepped after a flag.
    _partial_reset = "reset(options={'reset_mask': ...})"
    _names_envs = False  # Whether an answer says which envs it is of.

    def __init__(
        self, env: Any, wanted: Wanted, count: int, declared: Mode | None, assumed: Mode
    ) -> None:
        super().__init__(env, wanted, count)
        mode = settle_mode(self._name, declared, wanted.autoreset)
        self._mode, self._is_assumed = mode or assumed, mode is None
        # A wrapper may add a bonus to the zero reward of a step that resets, or the user may
        # confirm the mode of an env that gives one.
        is_wrapped = len(wrappers.layers(env)) > 1
        self._resets_earn_nothing = not (declared and (is_wrapped or wanted.autoreset))
        self._finals = FinalObservations(env, self._obs_paths, self._final_keys)
        self.no_final_remedy = self._finals.why_missing()
        self._flat_obs = self._obs_paths == snapshots.WHOLE
        self._reset_info: Any = None
        self._ended: np.ndarray | None = None  # In their last step. `None` is the quick way.

    def after_reset(self, result: Any, chosen: np.ndarray | None) -> Start:
        obs = snapshots.declared_parts(self._obs_of_reset(result), self._obs_paths, "obs")
        self._reset_info = self._batched(result[1])
        if chosen is None or self._ended is None:
            self._ended = None
        else:
            self._ended[chosen] = False
        return Start(obs, chosen)

    def before_step(self, action: Any, env_id: Any) -> Any:
        if self._ended is not None:
            self._check_step_is_due(self._ended)
        if type(action) is np.ndarray:
            return action.copy()
        return snapshots.declared_parts(action, self._action_paths, "action")

    def after_step(self, result: Any) -> Outcome:
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise self._unknown("step", result, _RESULTS) from None
        if type(obs) is not np.ndarray or not self._flat_obs:
            obs = snapshots.declared_parts(obs, self._obs_paths, "obs")
        env_ids = self._note_answer(info) if self._names_envs else None
        is_ordinary = self._ended is None and env_ids is None
        if is_ordinary and not (terminated is truncated is False):
            # A step leaves the cache cold, which makes a ufunc far dearer than a look at the bytes.
            flag_bytes = to_array(terminated).tobytes() + to_array(truncated).tobytes()
            is_ordinary = flag_bytes.count(0) == len(flag_bytes)
        if is_ordinary and not (self._mode == "same_step" and self._finals.are_in(info)):
            return Outcome(obs, obs, reward, terminated, truncated, info)
        flags = to_array(terminated), to_array(truncated)
        count = self.num_envs if env_ids is None else len(env_ids)
        for flag in flags:
            if flag.dtype.kind not in "biuf" or flag.size % count:
                raise self._unknown("step", result, f"{_RESULTS} with flags for {count} envs")
        ended = np.logical_or(flags[0].reshape(count, -1), flags[1].reshape(count, -1))
        # With an axis of agents, an episode ends when all of them are flagged.
        ended = ended.ravel() if ended.size == count else ended.all(axis=1)

        was_reset = self._find_resets(obs, reward, info, ended, self._due(env_ids))
        next_obs, skipped, restarted, no_final = obs, None, None, None
        if self._mode == "next_step":
            skipped = _unless_empty(was_reset)
        elif self._mode == "same_step":
            next_obs, found = self._finals.put_into(obs, self._batched(info), was_reset)
            ended = ended | found  # A wrapper can clear a flag, but not undo the reset.
            restarted, no_final = _unless_empty(was_reset | found), _unless_empty(was_reset > found)
            self._is_assumed = self._is_assumed and not found.any()
        ends = self._note_ends(ended, env_ids)
        masks = ends, skipped, restarted, no_final
        return Outcome(obs, next_obs, reward, terminated, truncated, info, *masks, env_ids)

    def info_values(self, outcome: Outcome, path: Path, places: np.ndarray) -> np.ndarray:
        info = self._batched(outcome.info)
        count = self.num_envs if outcome.env_ids is None else len(outcome.env_ids)
        was_reset = np.zeros(count, bool) if outcome.restarted is None else outcome.restarted
        order = np.argsort(was_reset[places], kind="stable")
        final = ("final_info", *path)
        parts, after_reset = [], [final, path]
        if was_reset.any() and self._is_from_reset(info, path[0], was_reset):
            after_reset.pop()
        for group, sources in ((~was_reset, [path, final]), (was_reset, after_reset)):
            if len(members := places[group[places]]):
                found = (infos.values_at(info, source, members, count) for source in sources)
                if (values := next((each for each in found if each is not None), None)) is None:
                    raise infos.missing(info, path)
                parts.append(values)
        return np.concatenate(parts)[np.argsort(order)]

    def lose_track(self, error: BaseException) -> None:
        self._ended = np.zeros(self.num_envs, bool)  # Not `None`: the next step gets a full look.

    def _is_from_reset(self, info: Any, key: str, was_reset: np.ndarray) -> bool:
        """Beside a final info, a key is the new episode's, unless only an outer wrapper sets it."""
        if not infos.holders(info, "final_info", len(was_reset), was_reset).any():
            return False
        everyone = np.ones(self.num_envs, bool)
        return bool(infos.holders(self._reset_info, key, self.num_envs, everyone).any())

    def _batched(self, info: Any) -> Any:
        """The info in a form that `infos` reads."""
        return info

    def _assume_next_step(self) -> None:
        """Unlike the other assumptions, this one can store a wrong row before it is refuted."""
        self._mode = "next_step"
        warn(
            f"{self._name} does not set metadata['autoreset_mode'], so unless it gives final "
            "observations, Gymnasium's default is assumed: an env resets on the step after its "
            "episode ends. Pass autoreset='next_step', 'same_step' or 'disabled' to say which."
        )

    def _note_answer(self, info: Any) -> np.ndarray | None:
        """The envs that an answer is of, unless it is of all, in order."""
        return None

    def _check_step_is_due(self, ended: np.ndarray) -> None:
        """Called before a step that follows an episode's end or a call that was cut short."""
        if self._mode == "disabled" and not self._plays_on and ended.any():
            raise RuntimeError(
                f"the episodes of envs {np.flatnonzero(ended).tolist()} have ended, and autoreset "
                f"is disabled. Call the recorder's {self._partial_reset}."
            )

    def _due(self, env_ids: np.ndarray | None) -> np.ndarray | None:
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
        self, obs: Any, reward: Any, info: Any, ended: np.ndarray, due: np.ndarray | None
    ) -> np.ndarray:
        """Which of the envs that answered were reset during this step."""
        if self._mode != "same_step" and self._finals.differ_from(obs, self._batched(info), ended):
            if not self._is_assumed:
                raise self._contradiction(
                    "its info holds a final observation, so it has already reset. Its mode is "
                    "'same_step'"
                )
            self._mode, self._is_assumed = "same_step", False
        if due is not None and (self._mode == "next_step" or self._is_assumed):
            self._check_step_after_end(reward, ended, due)
        if self._mode == "same_step":
            return ended
        return np.zeros(len(ended), bool) if due is None else due

    def _check_step_after_end(self, reward: Any, ended: np.ndarray, due: np.ndarray) -> None:
        """A step that resets has no flag and no reward."""
        sign = "a flag" if np.count_nonzero(ended & due) else None
        if self._resets_earn_nothing and np.count_nonzero(_by_env(reward, len(due))[due]):
            sign = "a reward"
        if self._mode == "next_step" and sign:
            raise self._contradiction(
                f"the step after an episode's end has {sign}, so it was no reset. The mode is "
                "'same_step' if the env had already reset, and 'disabled' if it never does. If it "
                "rewards its resets, both declare 'next_step' and pass it"
            )
        if self._mode == "same_step":
            if not sign:
                raise self._contradiction(
                    "the step after an episode's end has no reward, so it may have been a reset. "
                    "If so the mode is 'next_step', and otherwise 'same_step'"
                )
            self._is_assumed = False

    def _contradiction(self, finding: str) -> ReplayError:
        source = "is assumed to have" if self._is_assumed else "should have"
        return ReplayError(
            f"{self._name} {source} the autoreset mode {self._mode!r}, but {finding}. This step "
            "was not stored. Give the true mode as Recorder's autoreset=, or in the env's "
            "metadata['autoreset_mode'] if it has one."
        )


def _by_env(value: Any, count: int) -> np.ndarray:
    array = to_array(value)
    return array if array.shape == (count,) else array.reshape(count, -1)


def _unless_empty(mask: np.ndarray) -> np.ndarray | None:
    return mask if np.count_nonzero(mask) else None  # Several times as fast as `any`.
