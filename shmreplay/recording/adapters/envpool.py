"""EnvPool, in its gym and Gymnasium flavours."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from shmreplay.errors import ReplayError
from shmreplay.recording import snapshots, wrappers
from shmreplay.recording.adapters.base import Outcome, Start, Wanted
from shmreplay.recording.adapters.modes import masked_envs
from shmreplay.recording.adapters.pool import PoolAdapter
from shmreplay.schema.values import as_ids

_ADDRESS_KEYS = ("env_id", "players", "players.env_id")


def is_pool(env: Any) -> bool:
    """Whether it has EnvPool's `send(action, env_id)`. The classes are made at run time."""
    send = getattr(wrappers.layers(env)[-1], "send", None)
    return inspect.ismethod(send) and "env_id" in inspect.signature(send).parameters


def _passes_names(wrapper: Any) -> bool:
    kinds = [each.kind for each in inspect.signature(wrapper.step).parameters.values()]
    return len(kinds) > 1 or inspect.Parameter.VAR_POSITIONAL in kinds


class EnvPoolAdapter(PoolAdapter):
    """It resets in the next step. Calls name the envs they are for, and answers those they are of.

    An action without names is for the envs that answered last, or for all of a synchronous pool.
    """

    takes_env_id = True
    _names_envs = True
    _is_out_of_step = False

    def __init__(self, env: Any, wanted: Wanted) -> None:
        *outer, pool = wrappers.layers(env)
        config = getattr(pool, "config", {})
        count = config.get("num_envs") or getattr(pool, "num_envs", None) or len(pool)
        super().__init__(env, wanted, count, "next_step", "next_step")
        if config.get("max_num_players", 1) > 1 or "DMEnvPoolMixin" in wrappers.classes_from(
            pool, "envpool"
        ):
            raise TypeError(
                f"Recorder does not know the convention of {self._name}. It takes an EnvPool with "
                "env_type='gymnasium' or 'gym', and one player in each env."
            )
        self._answers_in_parts = 0 < config.get("batch_size", 0) < count
        self._blocker = next((each for each in outer if not _passes_names(each)), None)
        self._all = np.arange(count)
        self._answered = self._all
        self._under_way = np.zeros(count, bool)
        self._elapsed = np.full(count, -1)

    def before_reset(self, arguments: dict[str, Any]) -> np.ndarray | None:
        super().before_reset(arguments)
        env_id = arguments.get("env_id")
        chosen = masked_envs(arguments) if env_id is None else self._checked(env_id)
        if chosen is not None:
            self._require_known_state()
        return chosen

    def after_reset(self, result: Any, chosen: np.ndarray | None) -> Start:
        self._has_begun = True
        start = super().after_reset(result, chosen)
        self._under_way[self._all if chosen is None else chosen] = True
        env_ids = self._note_answer(result[1])
        self._answers_in_parts |= bool(self._under_way.any())
        self._count_steps(result[1])
        if self._may_owe_answers and (self._elapsed > 0).any():
            raise self._out_of_step("a reset with a step")
        self._may_owe_answers = False
        return start._replace(env_ids=env_ids)

    def before_step(self, action: Any, env_id: Any) -> Any:
        self._require_known_state()
        if isinstance(action, Mapping):
            env_id = action.get("env_id") if env_id is None else env_id
            action = {key: part for key, part in action.items() if key not in _ADDRESS_KEYS}
            if self._action_paths == snapshots.WHOLE and len(action) == 1:
                (action,) = action.values()
        asked = self._answered if self._answers_in_parts else None
        if env_id is not None:
            asked = self._checked(env_id)
            self._require_answer(asked)
        stored = super().before_step(action, env_id)
        # Wrappers seldom pass the names on, so they are given only where they are needed.
        is_all = asked is None or np.array_equal(asked, self._all)
        if not is_all and self._blocker is not None:
            raise TypeError(
                f"the step of the wrapper {type(self._blocker).__name__} takes no env_id, so it "
                "cannot step only some envs of a pool. Record the pool without it."
            )
        self.asked = None if is_all else asked
        self.step_arguments = () if self.asked is None else (self.asked.astype(np.int32),)
        return stored

    def after_step(self, result: Any) -> Outcome:
        self._under_way[self._all if self.asked is None else self.asked] = True
        outcome = super().after_step(result)
        moved_on = self._count_steps(outcome.info)
        if not (moved_on if outcome.skipped is None else moved_on | outcome.skipped).all():
            raise self._out_of_step("an action with a reset")
        return outcome

    def lose_track(self, error: BaseException) -> None:
        super().lose_track(error)
        self._elapsed[:] = -1
        self._under_way &= self._answers_in_parts

    def _check_step_after_end(self, reward: Any, ended: np.ndarray, due: np.ndarray) -> None:
        """Nothing follows from the reward: the dm_control tasks give one for a reset."""

    def _can_start_over(self) -> bool:
        return not (self._answers_in_parts or self._is_out_of_step)  # By the step counters.

    def _out_of_step(self, answer: str) -> ReplayError:
        self._may_owe_answers = self._is_out_of_step = True
        return ReplayError(
            f"{self._name} answered {answer}, so a call was cut short or made past the recorder. "
            "Nothing was stored. Make a new env and a new Recorder."
        )

    def _note_answer(self, info: Any) -> np.ndarray | None:
        self._answered = self._column(info, "env_id").astype(np.int64)
        self._under_way[self._answered] = False
        return None if np.array_equal(self._answered, self._all) else self._answered

    def _count_steps(self, info: Any) -> np.ndarray:
        """Which of the envs that answered have moved on, as every step but a reset does."""
        if (elapsed := snapshots.part(info, ("elapsed_step",))) is None:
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

    def _require_answer(self, asked: np.ndarray) -> None:
        idle = np.flatnonzero(~self._under_way)
        too_few = self._under_way.sum() + len(asked) < len(self._answered)
        if self._under_way[asked].any() or (self._answers_in_parts and too_few):
            raise ValueError(
                f"env_id must name envs that wait for an action, and enough of them to fill the "
                f"next batch. Those that wait are {idle}, got {asked}. Leave env_id out to answer "
                "the last batch."
            )
