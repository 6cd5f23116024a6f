"""The randomness of draws: a word for the kernels, and a generator for NumPy."""

import itertools

import numpy as np

from shmreplay.support.lazy import lazy

QUICK_SEEDS = 2**60  # A larger seed needs a generator, and making one outlasts a draw.


class Dice:
    def __init__(self, seed: np.random.SeedSequence | tuple[int, int]) -> None:
        """`seed` is a thread's, or a call's `seed=` with the number of the buffer in its `Mix`."""
        self._seed = seed
        if isinstance(seed, tuple) and seed[0] < QUICK_SEEDS:
            self.state = np.array([seed[0] << 3 | seed[1]], np.int64)
        else:
            self.state = np.array([self.rng.integers(2**63)])

    @lazy
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self._seed)


class Seeds:
    """Those of one handle's threads, and of its loaders, in the order of their first draws."""

    def __init__(self, seed: int | None) -> None:
        self._entropy = np.random.SeedSequence(seed).entropy
        self._count = itertools.count()
        self._loaders = itertools.count()

    def next_dice(self) -> Dice:
        return Dice(np.random.SeedSequence(self._entropy, spawn_key=[next(self._count)]))

    def next_loader_seed(self) -> int:
        sequence = np.random.SeedSequence(self._entropy, spawn_key=[0, next(self._loaders)])
        return int(np.random.default_rng(sequence).integers(QUICK_SEEDS))
