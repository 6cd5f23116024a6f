"""Atomic access to the words of an int64 array, for Python."""

import numpy as np

from shmreplay.kernels import atomics
from shmreplay.kernels.jit import INT, INTS, kernel
from shmreplay.kernels.raw import address_of


@kernel(INTS, INT, nogil=False)
def load_word(words: np.ndarray, index: int) -> int:
    """An acquire load; pairs with `store_word`."""
    return atomics.load_acquire(address_of(words) + 8 * index)


@kernel(INTS, INT, INT, nogil=False)
def store_word(words: np.ndarray, index: int, value: int) -> None:
    """A release store; pairs with `load_word`."""
    atomics.store_release(address_of(words) + 8 * index, value)


@kernel(INTS, INT, INT, nogil=False)
def raise_word(words: np.ndarray, index: int, value: int) -> None:
    """An ordered maximum; pairs with any acquire load of the word."""
    atomics.fetch_max(address_of(words) + 8 * index, value)


@kernel(INTS, INT, INT, INT, nogil=False)
def swap_word(words: np.ndarray, index: int, expected: int, value: int) -> bool:
    """An ordered compare-and-swap."""
    return atomics.compare_and_swap(address_of(words) + 8 * index, expected, value)


@kernel(nogil=False)
def fence() -> None:
    atomics.fence_full()
