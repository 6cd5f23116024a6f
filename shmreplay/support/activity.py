"""What buffers and `Collectors` know of each other, although the buffers lie in a lower layer."""

import sys
import time
from dataclasses import dataclass

import numpy as np

from shmreplay.support.forks import register_at_fork

ROWS = 0  # Added to any buffer. The write kernel counts them.
BEATS = 1  # Rises while a write or draw waits for its turn.
WORD_COUNT = 2

# By these a supervisor tells a stuck collector from a busy one.
words = np.zeros(WORD_COUNT, np.int64)

is_loading_target = False  # In a spawned collector.


@dataclass(eq=False)
class Run:
    """One `with Collectors(...)` block."""

    began: int  # As `time.monotonic_ns` counts.
    has_ended: bool = False  # No collector is left, or will be restarted.
    had_sigterm: bool = False  # This process has, since the block began.
    left: int = sys.maxsize  # When the program left the block.

    def leave(self) -> None:
        self.has_ended, self.left = True, time.monotonic_ns()
        last_left[:] = [self]
        runs.discard(self)


runs: set[Run] = set()  # The open ones.
last_left: list[Run] = []  # At most one.
register_at_fork(after_in_child=runs.clear)
register_at_fork(after_in_child=last_left.clear)


def share(memory: np.ndarray) -> None:
    """Count in this int64 array from now on. Call it before the process first writes."""
    global words
    words = memory


def beat() -> None:
    words[BEATS] += 1


def is_repeating_imports() -> bool:
    """Whether this is a spawned process that is still importing what its parent had imported."""
    libraries = filter(None, map(sys.modules.get, ("multiprocessing", "multiprocess")))
    is_starting = is_loading_target or any(
        getattr(library.current_process(), "_inheriting", False) for library in libraries
    )
    # It also unpickles its arguments then, and a buffer that one of those makes is its own.
    return is_starting and (
        sys.modules.get("__mp_main__") is not sys.modules["__main__"]
        or any(
            getattr(getattr(module, "__spec__", None), "_initializing", False)
            for module in list(sys.modules.values())
        )
    )
