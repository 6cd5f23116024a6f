"""The one way shmreplay waits: by polling, so that no dead process can leave a waiter stuck."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from shmreplay.support.forks import register_at_fork

FIRST_PAUSE = 50e-6
LONGEST_PAUSE = 2e-3


class _Thread(threading.local):
    def __init__(self) -> None:
        self.alarms: list[Callable[[], None]] = []  # Every wait calls them, and ends if one raises.


thread = _Thread()
register_at_fork(after_in_child=lambda: setattr(thread, "alarms", []))


@contextlib.contextmanager
def alarm(check: Callable[[], None]) -> Iterator[None]:
    """Have every wait of this thread call `check`, which ends the wait by raising."""
    checks = thread.alarms
    checks.append(check)
    try:
        yield
    finally:
        checks.remove(check)


def check_alarms() -> None:
    """Raise what any alarm of this thread has to raise."""
    for check in thread.alarms:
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
