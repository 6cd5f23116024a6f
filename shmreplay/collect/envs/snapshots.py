"""Values as envs and callers pass them: arrays, tensors and scalars, in dicts and tuples."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shmreplay.errors import SchemaError
from shmreplay.support.arrays import squeezed, to_array


def snapshot(value: Any) -> Any:
    """A copy that neither the env nor the caller can change, with the keys that fields have."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, int | float | np.generic):
        return value
    if isinstance(value, Mapping):
        return {str(key): snapshot(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [snapshot(part) for part in value]
    return to_array(value).copy() if hasattr(value, "__array__") else value


def renew(old: Any, value: Any) -> Any:
    """A snapshot in the memory of one that is no longer needed, which the cache still holds."""
    arrays = type(old) is type(value) is np.ndarray
    if arrays and old.shape == value.shape and old.dtype == value.dtype:
        old[...] = value
        return old
    return snapshot(value)


def put(batch: Any, index: int, value: Any) -> None:
    """Set one env's part of a snapshot."""
    if isinstance(batch, dict):
        for key, part in value.items():
            put(batch[str(key)], index, part)
    elif isinstance(batch, list):
        for whole, part in zip(batch, value, strict=True):
            put(whole, index, part)
    else:
        batch[index] = to_array(value)


def pick(field: Any, value: Any, count: int, chosen: np.ndarray, label: str) -> Any:
    """The chosen envs' part of a value for `count` envs. Keys are left for the writer to check."""
    if isinstance(field, Mapping):
        if isinstance(value, tuple | list):
            value = {str(index): part for index, part in enumerate(value)}
        if not isinstance(value, Mapping) or value.keys() != field.keys():
            return value
        return {key: pick(field[key], value[key], count, chosen, f"{label}.{key}") for key in field}
    array, shape = to_array(value), (count, *field.shape)
    if array.shape != shape and squeezed(array.shape) != squeezed(shape):
        raise SchemaError(f"{label!r} expects shape {shape} for {count} envs, got {array.shape}")
    return array.reshape(shape)[chosen]
