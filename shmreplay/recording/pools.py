"""ALE's vector env and EnvPool: threads that take actions, and answer later."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from shmreplay.errors import ReplayError
from shmreplay.recording import spaces, wrappers
from shmreplay.recording.autoreset import Adapter, Mode, Reset, Step, declared_mode, masked_envs
from shmreplay.schema.values import as_ids

_ADDRESS_KEYS = ("env_id", "players", "players.env_id")


class PoolAdapter(Adapter):
    """A pool is asynchronous if each answer is only from the envs that finished first."""

    def __init__(
        self,
        env: Any,
        fields: dict[str, Any],
        count: int,
        batch_size: int,
        declared: Mode | None,
        given: Mode | None,
    ) -> None:
        super().__init__(env, fields, count, declared, given)
        self._require_mode()
        self._has_workers = self.plays_on = True
        self._is_async = 0 < batch_size < count
        self._was_reset = False

    def before_reset(self, arguments: dict[str, Any]) -> np.ndarray | None:
        if not self._reset_would_help():
            self._require_no_answer_owed()
        if self._is_async and self._was_reset:
            raise RuntimeError(
                f"{self.name} with batch_size < num_envs can be reset only once: later it would "
                "pass off the steps still under way as resets. Make a new env and a new Recorder."
            )
        return masked_envs(arguments)

    def after_reset(self, result: Any, chosen: np.ndarray | None) -> Reset:
        self._was_reset = True
        return super().after_reset(result, chosen)

    def lose_track(self, env_answered: bool) -> None:
        # The answer that is lost may be all that says which envs wait for an action.
        super().lose_track(env_answered and not self._is_async)

    def _column(self, info: Any, key: str) -> np.ndarray:
        """One entry of every env's info, which `DictInfoToList` turns into a list of dicts."""
        try:
            return np.array([each[key] for each in info] if isinstance(info, list) else info[key])
        except KeyError:
            raise TypeError(
                f"Recorder needs info[{key!r}] of {self.name}; have its wrappers pass it on"
            ) from None


class AtariAdapter(PoolAdapter):
    """ALE's flags do not tell of resets: with `life_loss_info` it terminates and plays on.

    Its frame counters do, since their difference is the frame on which the game began.
    """

    def __init__(
        self, env: Any, fields: dict[str, Any], count: int, autoreset: Mode | None
    ) -> None:
        declared = declared_mode(env) or autoreset or "next_step"  # At first it had no other.
        super().__init__(env, fields, count, env.unwrapped.batch_size, declared, autoreset)
        self._names_envs = self._is_async
        self._game_starts = np.zeros(count, np.int64)

    def after_reset(self, result: Any, chosen: np.ndarray | None) -> Reset:
        reset = super().after_reset(result, chosen)
        if self._is_async:
            self._note_answer(result[1])
        self._new_games(result[1])
        return reset._replace(env_ids=self.action_env_ids)

    def _note_answer(self, info: Any) -> np.ndarray:
        self.action_env_ids = self._column(info, "env_id")
        return self.action_env_ids

    def _find_resets(
        self, obs: Any, reward: Any, info: Any, ended: np.ndarray, ended_before: np.ndarray | None
    ) -> np.ndarray:
        new_games = self._new_games(info)
        # An env's first answer may be a new game too, but comes with no final observation.
        return new_games & ended if self._mode == "same_step" else new_games

    def _new_games(self, info: Any) -> np.ndarray:
        envs = slice(None) if self.action_env_ids is None else self.action_env_ids
        starts = self._column(info, "frame_number") - self._column(info, "episode_frame_number")
        changed = starts != self._game_starts[envs]
        self._game_starts[envs] = starts
        return changed


def is_envpool(base: Any) -> bool:
    """Whether it has EnvPool's `send(action, env_id)`. The classes are made at run time."""
    send = getattr(base, "send", None)
    return inspect.ismethod(send) and "env_id" in inspect.signature(send).parameters


class EnvPoolAdapter(PoolAdapter):
    """It resets in the next step. Calls name the envs they are for, and answers those they are of.

    An action without names is for the envs that answered last, or for all of a synchronous pool.
    """

    takes_env_id = True
    _names_envs = True

    def __init__(self, env: Any, fields: dict[str, Any], autoreset: Mode | None) -> None:
        *outer, pool = wrappers.layers(env)
        config = getattr(pool, "config", {})
        count = config.get("num_envs") or getattr(pool, "num_envs", None) or len(pool)
        # Another pool with the same calls need not reset in the same way.
        declared = "next_step" if "batch_size" in config else declared_mode(env)
        super().__init__(env, fields, count, config.get("batch_size", 0), declared, autoreset)
        is_dm_env = "DMEnvPoolMixin" in wrappers.classes_from(pool, "envpool")
        if is_dm_env or config.get("max_num_players", 1) > 1:
            raise TypeError(
                f"Recorder does not know the convention of {self.name}. It takes an EnvPool with "
                "env_type='gymnasium' or 'gym', and one player in each env."
            )
        self._drops_env_id = next((each for each in outer if not _takes_env_id(each)), None)
        self._all = np.arange(count)
        self._answered = self._all
        self._under_way = np.zeros(count, bool)
        self._elapsed = np.full(count, -1)
        self._is_out_of_step = False

    def before_reset(self, arguments: dict[str, Any]) -> np.ndarray | None:
        chosen = super().before_reset(arguments)
        if (env_id := arguments.get("env_id")) is not None:
            chosen = self._checked(env_id)
        if chosen is not None:
            self._require_no_answer_owed()
        return chosen

    def after_reset(self, result: Any, chosen: np.ndarray | None) -> Reset:
        reset = super().after_reset(result, chosen)
        self._under_way[self._all if chosen is None else chosen] = True
        env_ids = self._note_answer(result[1])
        self._is_async |= bool(self._under_way.any())
        self._count_steps(result[1])
        if self._may_owe_answers and (self._elapsed > 0).any():
            raise self._out_of_step("a reset with a step")
        self._may_owe_answers = False
        return reset._replace(env_ids=env_ids)

    def before_step(self, action: Any, env_id: Any) -> Any:
        self._require_no_answer_owed()
        if isinstance(action, Mapping):
            env_id = action.get("env_id") if env_id is None else env_id
            action = {key: part for key, part in action.items() if key not in _ADDRESS_KEYS}
            if self._action_paths == spaces.WHOLE and len(action) == 1:
                (action,) = action.values()
        envs = self._answered if self._is_async else None
        if env_id is not None:
            envs = self._checked(env_id)
            self._require_idle(envs)
        stored = super().before_step(action, env_id)
        # Wrappers seldom pass the names on, so they are given only where they are needed.
        if envs is not None and np.array_equal(envs, self._all):
            envs = None
        if envs is not None and self._drops_env_id is not None:
            raise TypeError(
                f"the step of the wrapper {type(self._drops_env_id).__name__} takes no env_id, so "
                "it cannot step only some envs of a pool. Record the pool without it."
            )
        self.action_env_ids = envs
        self.step_arguments = () if envs is None else (envs.astype(np.int32),)
        return stored

    def after_step(self, result: Any) -> Step:
        self._under_way[self._all if self.action_env_ids is None else self.action_env_ids] = True
        step = super().after_step(result)
        moved_on = self._count_steps(step.info)
        for resets in (step.skipped, step.restarted):
            if resets is not None:
                moved_on |= resets
        if not moved_on.all():
            raise self._out_of_step("an action with a reset")
        return step

    def lose_track(self, env_answered: bool) -> None:
        super().lose_track(env_answered)
        self._elapsed[:] = -1
        self._under_way &= self._is_async

    def _check_resetting_step(self, reward: Any, ended: np.ndarray, resets: np.ndarray) -> None:
        """Nothing follows from the reward: the dm_control tasks give one for a reset."""

    def _reset_would_help(self) -> bool:
        return not (self._is_async or self._is_out_of_step)  # By the step counters.

    def _out_of_step(self, answer: str) -> ReplayError:
        self._may_owe_answers = self._is_out_of_step = True
        return ReplayError(
            f"{self.name} answered {answer}, so a call was cut short or made past the recorder. "
            "Nothing was stored. Make a new env and a new Recorder."
        )

    def _note_answer(self, info: Any) -> np.ndarray | None:
        self._answered = self._column(info, "env_id").astype(np.int64)
        self._under_way[self._answered] = False
        return None if np.array_equal(self._answered, self._all) else self._answered

    def _count_steps(self, info: Any) -> np.ndarray:
        """Which of the envs that answered have moved on, as every step but a reset does."""
        if (elapsed := spaces.part_at(info, ("elapsed_step",))) is None:
            return np.ones(len(self._answered), bool)
        moved_on = elapsed > self._elapsed[self._answered]
        self._elapsed[self._answered] = elapsed
        return moved_on

    def _checked(self, env_id: Any) -> np.ndarray:
        """EnvPool checks no names, and aborts the process on a wrong one."""
        envs = as_ids("env_id", env_id).flatten()
        if not 0 < len(envs) == len(np.intersect1d(envs, self._all)):
            raise ValueError(
                f"env_id must be distinct and between 0 and {self.num_envs - 1}, got {envs}"
            )
        return envs

    def _require_idle(self, envs: np.ndarray) -> None:
        idle = np.flatnonzero(~self._under_way)
        too_few = self._under_way.sum() + len(envs) < len(self._answered)
        if self._under_way[envs].any() or (self._is_async and too_few):
            raise ValueError(
                f"env_id must name envs that wait for an action, and enough of them to fill the "
                f"next batch. Those that wait are {idle}, got {envs}. Leave env_id out to answer "
                "the last batch."
            )


def _takes_env_id(wrapper: Any) -> bool:
    kinds = [each.kind for each in inspect.signature(wrapper.step).parameters.values()]
    return len(kinds) > 1 or inspect.Parameter.VAR_POSITIONAL in kinds
