"""The one way shmreplay waits: by polling, so that no dead process can leave a waiter stuck."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar, copy_context
from typing import TypeVar

from shmreplay.support.forks import register_at_fork

FIRST_PAUSE = 50e-6
LONGEST_PAUSE = 2e-3

_alarms: dict[int, list[Callable[[], None]]] = {}
register_at_fork(after_in_child=_alarms.clear)
_call_alarms: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("alarms", default=())

Result = TypeVar("Result")


@contextlib.contextmanager
def alarm(check: Callable[[], None]) -> Iterator[None]:
    """Have every wait of this thread call `check`, which ends the wait by raising."""
    thread = threading.get_ident()
    checks = _alarms.setdefault(thread, [])
    checks.append(check)
    try:
        yield
    finally:
        checks.remove(check)
        if not checks:
            _alarms.pop(thread, None)


def call_with_alarm(check: Callable[[], None], call: Callable[[], Result]) -> Result:
    """`alarm` for one call. It has a context of its own, so no Ctrl-C leaves the alarm set."""
    context = copy_context()
    context.run(_call_alarms.set, (*_call_alarms.get(), check))
    return context.run(call)


def check_alarms() -> None:
    """Raise what any alarm of this thread has to raise."""
    for check in (*_alarms.get(threading.get_ident(), ()), *_call_alarms.get()):
        check()


def poll(ready: Callable[[], bool], timeout: float | None) -> bool:
    """Wait until `ready()`; return False if `timeout` seconds pass first."""
    started = time.monotonic()
    pause = FIRST_PAUSE
    while not ready():
        check_alarms()
        if timeout is not None and time.monotonic() - started >= timeout:
            return False
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE)
    return True
