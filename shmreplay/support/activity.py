"""This process's signs of life, by which a supervisor tells a stuck collector from a busy one."""

import numpy as np

ROWS = 0  # Added to any buffer. The write kernel counts them.
BEATS = 1  # Rises while a write or draw waits for its turn.
WORDS = 2

words = np.zeros(WORDS, np.int64)


def share(memory: np.ndarray) -> None:
    """Count in this int64 array from now on. Call it before the process first writes."""
    global words
    words = memory


def beat() -> None:
    words[BEATS] += 1
