"""Stretches of code in which `Collectors` raises nothing, be it for SIGTERM or for a failure."""

import threading
import weakref


class Deferral:
    """What comes due in its `with` block is raised just after it. Ctrl-C is not held back."""

    def __enter__(self) -> None:
        _thread.deferrals.add(self)

    def __exit__(self, *exception: object) -> None:
        _thread.deferrals.discard(self)


class _Thread(threading.local):
    def __init__(self) -> None:
        # Counted by weak reference, so that a Ctrl-C in `__exit__` cannot leave one open for good.
        self.deferrals: weakref.WeakSet[Deferral] = weakref.WeakSet()


_thread = _Thread()


def deferred() -> Deferral:
    return Deferral()


def are_deferred() -> bool:
    return bool(_thread.deferrals)
