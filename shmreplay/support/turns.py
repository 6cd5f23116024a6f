"""Calls that threads take in turns, and that neither Ctrl-C nor a signal handler can deadlock."""

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


class Turns:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # It knows its owner, so a needless release does no harm.
        self._threads: set[int] = set()

    def take(
        self, call: Callable[..., Result], nested: Callable[[], Result], *arguments: object
    ) -> Result:
        """`call(*arguments)`, or `nested()` in a signal handler that interrupted such a call."""
        thread = threading.get_ident()
        if thread in self._threads:
            return nested()
        try:
            self._threads.add(thread)
            self._lock.acquire()
            result = call(*arguments)
            self._lock.release()
            self._threads.discard(thread)
            return result
        except BaseException:  # Not `finally`, which Ctrl-C can cut short after a good call.
            with contextlib.suppress(RuntimeError):
                self._lock.release()
            self._threads.discard(thread)
            raise
