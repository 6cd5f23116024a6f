"""The steps of each env's unfinished episode, which wait here until it can be stored whole."""

from typing import Any

import numpy as np

from shmreplay.schema import values
from shmreplay.schema.leaves import Schema
from shmreplay.support.nested import nest


class OpenEpisodes:
    """`lengths` has the number of steps that each env has waiting."""

    def __init__(self, fields: dict[str, Any], envs: int) -> None:
        self.lengths = np.zeros(envs, np.int64)
        self._schema = Schema(fields)
        self._envs = np.arange(envs)
        self._arrays = [np.zeros((envs, 1, *x.shape), x.dtype) for _, x in self._schema.leaves]

    def append(self, step: dict[str, Any]) -> None:
        """Copy a step of all envs. If a value does not fit, no episode grows."""
        given = values.flatten(self._schema.fields, step, [])
        if self.lengths.max() == self._arrays[0].shape[1]:
            self._arrays = [np.concatenate([array, array], axis=1) for array in self._arrays]
        for leaf, array, value in zip(self._schema.leaves, self._arrays, given, strict=True):
            array[self._envs, self.lengths] = values.convert(leaf, value, self._envs.shape)
        self.lengths += 1

    def take(self, env: int) -> dict[str, Any]:
        """Remove an env's steps. The arrays are valid until the next `append`."""
        length, self.lengths[env] = self.lengths[env], 0
        pairs = zip(self._schema.leaves, self._arrays, strict=True)
        return nest((leaf.path, array[env, :length]) for leaf, array in pairs)

    def __getstate__(self) -> tuple[dict[str, Any], np.ndarray, list[np.ndarray]]:
        """Only public classes, so that the pickle outlasts changes to the others."""
        return self._schema.fields, self.lengths, self._arrays

    def __setstate__(self, state: tuple[dict[str, Any], np.ndarray, list[np.ndarray]]) -> None:
        fields, self.lengths, self._arrays = state
        self._schema, self._envs = Schema(fields), np.arange(len(self.lengths))
