"""What writes and draws share with `Collectors`: signs of life, and whether all have ended."""

import numpy as np

from shmreplay.support.forks import register_at_fork

ROWS = 0  # Added to any buffer. The write kernel counts them.
BEATS = 1  # Rises while a write or draw waits for its turn.
WORD_COUNT = 2

# By these a supervisor tells a stuck collector from a busy one.
words = np.zeros(WORD_COUNT, np.int64)

# For each open `Collectors` of this process whose collectors have all ended: whether SIGTERM came.
ended: dict[object, bool] = {}
register_at_fork(after_in_child=ended.clear)


def share(memory: np.ndarray) -> None:
    """Count in this int64 array from now on. Call it before the process first writes."""
    global words
    words = memory


def beat() -> None:
    words[BEATS] += 1
