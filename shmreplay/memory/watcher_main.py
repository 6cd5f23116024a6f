"""The watcher's own program. See `watcher`, and keep its imports few: every run pays for them."""

import importlib
import os
import signal
import sys

_LONGEST_ORDER = 1 << 16


def _serve() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if os.fork():  # As an orphan it is hidden from the program's `os.wait`, and leaves no zombie.
        os._exit(0)
    due: dict[tuple[str, str], set[str]] = {}
    while order := os.read(0, _LONGEST_ORDER):
        verb, module, function, argument = os.fsdecode(order).split(" ", 3)
        arguments = due.setdefault((module, function), set())
        (arguments.add if verb == "add" else arguments.discard)(argument)
    # In place of the package's `__init__`, which would import NumPy and Numba.
    package = sys.modules["shmreplay"] = type(sys)("shmreplay")
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]
    for (module, function), arguments in due.items():
        if arguments and not os.fork():  # So that none waits for another, or fails with it.
            getattr(importlib.import_module(module), function)(sorted(arguments))
            break
    os._exit(0)


if __name__ == "__main__":
    _serve()
