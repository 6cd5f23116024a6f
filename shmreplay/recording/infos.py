"""Reading the `info` of several envs, in any of its forms.

It is a sequence with one dict for each env, or a dict of batches, in which `"_key"` may be a mask
of the envs that have `"key"`. A batch may itself be an object array of each env's own value.
"""

from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np

from shmreplay.errors import SchemaError
from shmreplay.recording.snapshots import part
from shmreplay.support.arrays import to_array
from shmreplay.support.nested import Path


def is_by_env(value: Any) -> TypeGuard[Any]:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object)


def holders(info: Any, key: str, count: int, unmasked: Any) -> np.ndarray:
    """A mask of the envs whose info has this key. It is `unmasked` if a batch does not say."""
    if not isinstance(info, Mapping):
        return np.array([part(each, (key,)) is not None for each in info or [None] * count])
    if (batch := info.get(key)) is None:
        return np.zeros(count, bool)
    if (mask := info.get(f"_{key}")) is not None:
        return to_array(mask).astype(bool).reshape(count)
    return np.array([each is not None for each in batch]) if is_by_env(batch) else unmasked


def values_at(info: Any, path: Path, places: np.ndarray, count: int) -> np.ndarray | None:
    """The values under a path for the envs at these places, or `None` if any of them has none."""
    rest = path
    while rest and not is_by_env(info):
        # A final info without masks of its own holds the step's values for all envs.
        is_masked = isinstance(info, Mapping) and rest[0] != "final_info"
        mask = info.get(f"_{rest[0]}") if is_masked else None
        if mask is not None and not to_array(mask)[places].all():
            return None
        info, rest = part(info, rest[:1]), rest[1:]
    if info is None:
        return None
    if not is_by_env(info):
        info = to_array(info)
    if getattr(info, "ndim", 1) == 0 or len(info) != count:
        raise SchemaError(f"{label(path)} must have one entry for each of the {count} envs")
    if not is_by_env(info):
        return info[places]
    found = [part(info[place], rest) for place in places.tolist()]
    return None if any(each is None for each in found) else np.stack([*map(to_array, found)])


def label(path: Path) -> str:
    return "info" + "".join(f"[{name!r}]" for name in path)


def missing(info: Any, path: Path) -> SchemaError:
    each_env = info if isinstance(info, list) else [info]
    keys = {str(key) for each in each_env if isinstance(each, Mapping) for key in each}
    return SchemaError(
        f"{label(path)} is missing from this step of at least one env. The keys are "
        f"{sorted(key for key in keys if key[:1] != '_')}. Correct the name in info=, or wrap the "
        "env so that every step gives the value."
    )
