"""Envs that send each action down a pipe to a process: `AsyncVectorEnv` and `SubprocVecEnv`."""

import traceback
from typing import Any

from shmreplay.recording import wrappers


class Pipes:
    """A call that is cut short among them leaves some processes one answer ahead, for good."""

    def __init__(self, env: Any) -> None:
        base = wrappers.layers(env)[-1]
        has_pipes = wrappers.own(base, "parent_pipes") or wrappers.own(base, "remotes")
        self._env = base if has_pipes else None
        self._is_out_of_step = False

    def note(self, error: BaseException) -> None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if self._env else []
        calls = [x.f_code.co_name for x in frames if x.f_locals.get("self") is self._env]
        was_refused = isinstance(error, Exception) and "reset_async" in calls  # It checks first.
        self._is_out_of_step |= bool(calls) and not was_refused

    def require_idle(self) -> None:
        if self._is_out_of_step or getattr(self._env, "waiting", False):
            raise RuntimeError(
                f"a call of {type(self._env).__name__} was cut short, so its workers could answer "
                "each action with the result of the one before. Make a new env and a new Recorder."
            )
