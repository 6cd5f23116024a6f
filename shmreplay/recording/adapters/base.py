"""The interface between the recorder and an env's convention."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shmreplay.recording import snapshots, wrappers
from shmreplay.recording.protocols import Mode
from shmreplay.support.nested import Path


class Wanted(NamedTuple):
    """What the user has told the recorder."""

    fields: dict[str, Any]
    autoreset: Mode | None


class Start(NamedTuple):
    """What one reset gave. A list of envs that is `None` means all of them, in order."""

    obs: Any
    chosen: np.ndarray | None = None  # The envs that were reset.
    env_ids: np.ndarray | None = None  # The envs that `obs` is of.


class Outcome(NamedTuple):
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


class EnvAdapter(ABC):
    """Translates one convention into `Start`s and `Outcome`s. It stores nothing.

    The recorder calls `before_reset`, `reset` and `after_reset`, or `before_step`, the env's own
    `step` (or `send` and `recv`) and `after_step`. A `before_` call that raises leaves the env and
    the adapter as they were. If anything later raises, the recorder calls `lose_track`.

    Observations and actions come back with only the parts that the buffer declares. An `obs` may
    be the env's own array. An adapter belongs to one thread.
    """

    # The envs that the coming action is for, unless it is for all, and how `step` is told so.
    asked: np.ndarray | None = None
    step_arguments: tuple[Any, ...] = ()
    takes_env_id = False
    no_final_remedy = ""  # What the user can do about an outcome with `no_final`.

    def __init__(self, env: Any, wanted: Wanted, num_envs: int) -> None:
        self.num_envs = num_envs
        self._env = env
        self._name = wrappers.name_of(env)
        self._obs_paths = snapshots.paths_of(*map(wanted.fields.get, ("obs", "next_obs")))
        self._action_paths = snapshots.paths_of(wanted.fields.get("action"))

    def before_reset(self, arguments: dict[str, Any]) -> np.ndarray | None:
        """Check that a reset is possible, and return the envs that it resets, or `None` for all."""
        return None

    def reset(self, arguments: dict[str, Any]) -> Any:
        """Return the env's own result."""
        return self._env.reset(**arguments)

    @abstractmethod
    def after_reset(self, result: Any, chosen: np.ndarray | None) -> Start: ...

    @abstractmethod
    def before_step(self, action: Any, env_id: Any) -> Any:
        """Check that a step is due, and return a snapshot of the action to store."""

    @abstractmethod
    def after_step(self, result: Any) -> Outcome:
        """Raises `TypeError` for another convention, and `ReplayError` for another mode."""

    @abstractmethod
    def info_values(self, outcome: Outcome, path: Path, places: np.ndarray) -> np.ndarray:
        """The step's values under a path of `info`, for the envs at these places of the answer."""

    @abstractmethod
    def lose_track(self, error: BaseException) -> None:
        """Forget where the envs are, since this error has cut a call short."""

    def _obs_of_reset(self, result: Any) -> Any:
        """The observation in Gymnasium's `(obs, info)`."""
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not (is_pair and isinstance(result[1], Mapping | list | None)):
            raise self._unknown("reset", result, "(obs, info)")
        return result[0]

    def _unknown(self, call: str, result: Any, expected: str) -> TypeError:
        is_tuple = isinstance(result, tuple)
        kinds = ", ".join(type(each).__name__ for each in (result if is_tuple else [result]))
        return TypeError(
            f"Recorder does not know the convention of {self._name}: its {call} returned "
            f"{f'({kinds})' if is_tuple else kinds} in place of {expected}. Wrap it as a Gymnasium "
            "env (Shimmy converts dm_env and gym before 0.26), or add its rows through "
            "buffer.writer()."
        )
