"""Values as envs and callers pass them: arrays, tensors and scalars, in dicts and tuples."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shmreplay.errors import SchemaError
from shmreplay.support import nested
from shmreplay.support.arrays import to_array
from shmreplay.support.nested import Path

WHOLE: list[Path] = [()]  # The paths of a field that is not nested.


def snapshot(value: Any) -> Any:
    """A copy that neither the env nor the caller can change, with the keys that fields have."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, int | float | np.generic):
        return value
    if isinstance(value, Mapping):
        return nested.map_leaves(snapshot, value)
    if isinstance(value, tuple | list):  # An array or a Tuple space: only its field can tell.
        return [snapshot(part) for part in value]
    return to_array(value).copy() if hasattr(value, "__array__") else value


def paths_of(*fields: Any) -> list[Path]:
    """The paths of the arrays that any of these fields declares. `None` declares nothing."""
    declared = [field for field in fields if field is not None]
    return list(dict.fromkeys(path for field in declared for path, _ in nested.leaves(field)))


def part(value: Any, path: Path) -> Any:
    """What a field's path leads to, or `None`. It names a tuple's items and all keys as text."""
    for name in path:
        if isinstance(value, tuple | list):
            value = {str(index): item for index, item in enumerate(value)}
        elif not hasattr(value, "keys"):
            return None
        elif name not in value.keys():  # noqa: SIM118
            value = {str(key): value[key] for key in value.keys()}  # noqa: SIM118
        value = value.get(name)
    return value


def declared_parts(value: Any, paths: list[Path], label: str) -> Any:
    """A snapshot of the parts that a buffer declares. The others may be anything, such as text."""
    if paths == WHOLE:
        return snapshot(value)
    parts = [(path, part(value, path)) for path in paths]
    for path, found in parts:
        if found is None:
            given = [".".join((label, *each)) for each, _ in nested.leaves(value, tuples=True)]
            raise SchemaError(
                f"the buffer declares {'.'.join((label, *path))!r}, but the value given has only "
                f"{given!r:.200}. Correct the name, or leave the field out."
            )
    return nested.nest((path, snapshot(found)) for path, found in parts)
