"""Values as envs and callers pass them: arrays, tensors and scalars, in dicts and tuples."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shmreplay.errors import SchemaError
from shmreplay.values import to_array


def snapshot(value: Any) -> Any:
    """A copy that neither the env nor the caller can change, with the keys that fields have."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        return {str(key): snapshot(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [snapshot(part) for part in value]
    return to_array(value).copy() if hasattr(value, "detach") else value


def put(batch: Any, index: int, value: Any) -> None:
    """Set one env's part of a snapshot."""
    if isinstance(batch, dict):
        for key, part in value.items():
            put(batch[str(key)], index, part)
    elif isinstance(batch, list):
        for whole, part in zip(batch, value, strict=True):
            put(whole, index, part)
    else:
        batch[index] = value


def pick(field: Any, value: Any, count: int, chosen: np.ndarray, label: str = "") -> Any:
    """The chosen envs' part of a value for `count` envs. Keys are left for the writer to check."""
    if isinstance(field, Mapping):
        if isinstance(value, tuple | list):
            value = {str(index): part for index, part in enumerate(value)}
        if not isinstance(value, Mapping) or value.keys() != field.keys():
            return value
        prefix = f"{label}." if label else ""
        return {key: pick(field[key], value[key], count, chosen, prefix + key) for key in field}
    array, shape = to_array(value), (count, *field.shape)
    if array.shape != shape and array.squeeze().shape != tuple(n for n in shape if n != 1):
        raise SchemaError(f"{label!r} must have shape {shape} for {count} envs, got {array.shape}")
    return array.reshape(shape)[chosen]
