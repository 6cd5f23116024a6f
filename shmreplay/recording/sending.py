"""A step in two halves, so that the caller can work while the env does."""

import copy
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from shmreplay.recording import wrappers
from shmreplay.support.arrays import is_tensor


def send(env: Any, action: Any, *env_ids: Any) -> Callable[[], Any]:
    """Start a step, and return the function that waits for its result."""
    # Not `hasattr(env, ...)`: an old wrapper would forward the call, and so be left out of it.
    if wrappers.own(env, "send") and wrappers.own(env, "recv"):
        env.send(action, *env_ids)
        return env.recv
    action = action.clone() if is_tensor(action) else copy.deepcopy(action)
    answer: Future[Any] = Future()

    def step() -> None:
        try:
            answer.set_result(env.step(action, *env_ids))
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=step, name="shmreplay-step").start()
    return answer.result
