"""The randomness of draws."""

import itertools

import numpy as np

QUICK_SEEDS = 2**60  # A larger seed needs a generator, and making one outlasts a draw.


class Rng:
    """One word of `state` for the kernels, and a `generator` for NumPy."""

    def __init__(self, sequence: np.random.SeedSequence | None = None) -> None:
        """Without a sequence, it waits for `seeded`."""
        self.state = np.zeros(1, np.int64)
        self._word = self.state.data
        self._seed: np.random.SeedSequence | tuple[int, int] | None = sequence
        self._generator: np.random.Generator | None = None
        if sequence:
            self.state[0] = self.generator.integers(2**63)

    def seeded(self, seed: int, stream: int) -> "Rng":
        """Start over from a call's `seed=`, in one of eight streams."""
        self._seed, self._generator = (seed, stream), None
        is_quick = seed < QUICK_SEEDS
        self._word[0] = seed << 3 | stream if is_quick else int(self.generator.integers(2**63))
        return self

    @property
    def generator(self) -> np.random.Generator:
        if self._generator is None:
            self._generator = np.random.default_rng(self._seed)
        return self._generator


class Seeds:
    """Those of one handle's threads, and of its loaders, in the order of their first draws."""

    def __init__(self, seed: int | None) -> None:
        self._entropy = np.random.SeedSequence(seed).entropy
        self._count = itertools.count()
        self._loaders = itertools.count()

    def next_rng(self) -> Rng:
        return Rng(np.random.SeedSequence(self._entropy, spawn_key=[next(self._count)]))

    def next_loader_seed(self) -> int:
        sequence = np.random.SeedSequence(self._entropy, spawn_key=[0, next(self._loaders)])
        return int(np.random.default_rng(sequence).integers(QUICK_SEEDS))
