"""Reading the `info` of several envs, and the final observations that a same-step env puts there.

An info is a sequence with one dict for each env, or a dict of batches, in which `"_key"` may be a
mask of the envs that have `"key"`. A batch may itself be an object array of each env's own value.
"""

from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np

from shmreplay.errors import SchemaError
from shmreplay.recording import wrappers
from shmreplay.recording.spaces import part_at
from shmreplay.support import nested
from shmreplay.support.arrays import squeezed, to_array
from shmreplay.support.nested import Path

# The classes of gym and Gymnasium whose `step` changes `obs` and passes `info` on as it is.
_WRAPPERS_THAT_MISS_FINALS = {
    "DelayObservation",
    "FrameStack",
    "FrameStackObservation",
    "NormalizeObservation",
    "ObservationWrapper",
    "TimeAwareObservation",
    "VectorObservationWrapper",
}


def _is_by_env(value: Any) -> TypeGuard[Any]:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object)


def envs_with(info: Any, key: str, count: int, unmasked: Any) -> np.ndarray:
    """A mask of the envs whose info has this key. It is `unmasked` if a batch does not say."""
    if not isinstance(info, Mapping):
        return np.array([part_at(each, (key,)) is not None for each in info or [None] * count])
    if (batch := info.get(key)) is None:
        return np.zeros(count, bool)
    if (mask := info.get(f"_{key}")) is not None:
        return to_array(mask).astype(bool).reshape(count)
    return np.array([each is not None for each in batch]) if _is_by_env(batch) else unmasked


def values_at(info: Any, path: Path, positions: np.ndarray, count: int) -> np.ndarray | None:
    """The values under a path for the envs at these positions, or `None` if one has none."""
    rest = path
    while rest and not _is_by_env(info):
        # A final info without masks of its own holds the step's values for all envs.
        is_masked = isinstance(info, Mapping) and rest[0] != "final_info"
        mask = info.get(f"_{rest[0]}") if is_masked else None
        if mask is not None and not to_array(mask)[positions].all():
            return None
        info, rest = part_at(info, rest[:1]), rest[1:]
    if info is None:
        return None
    if not _is_by_env(info):
        info = to_array(info)
    if getattr(info, "ndim", 1) == 0 or len(info) != count:
        raise SchemaError(f"{_label(path)} must have one entry for each of the {count} envs")
    if not _is_by_env(info):
        return info[positions]
    found = [part_at(info[position], rest) for position in positions.tolist()]
    return None if any(each is None for each in found) else np.stack([*map(to_array, found)])


def _label(path: Path) -> str:
    return "info" + "".join(f"[{name!r}]" for name in path)


def missing(info: Any, path: Path) -> SchemaError:
    each_env = info if isinstance(info, list) else [info]
    keys = {str(key) for each in each_env if isinstance(each, Mapping) for key in each}
    return SchemaError(
        f"{_label(path)} is missing from this step of at least one env. The keys are "
        f"{sorted(key for key in keys if key[:1] != '_')}. Correct the name in info=, or wrap the "
        "env so that every step gives the value."
    )


class FinalObservations:
    """Finds the declared parts, `paths`, under any of the `keys` of an info."""

    def __init__(self, env: Any, paths: list[Path], keys: tuple[str, ...]) -> None:
        self._paths = paths
        self._keys = keys
        self._missed_by = _wrapper_that_misses_finals(env)

    def remedy(self) -> str:
        if self._missed_by:
            return (
                f"The wrapper {self._missed_by} changes the observations but not the final ones; "
                "apply it before the env is batched or made to reset itself."
            )
        return (
            f"Have the env put it in info[{self._keys[0]!r}] before it resets; in Isaac Lab, set "
            "compute_final_obs=True."
        )

    def are_in(self, info: Any) -> bool:
        """A quick look at whether any env has the keys."""
        try:
            return not info.keys().isdisjoint(self._keys)
        except AttributeError:
            return isinstance(info, list | tuple) and any(map(self.are_in, info))

    def put_into(self, obs: Any, info: Any, was_reset: np.ndarray) -> tuple[Any, np.ndarray]:
        """`obs` with the final observations put in, and a mask of the envs that had one."""
        key, found = self._find(info, was_reset)
        if not key:
            return obs, found
        if self._missed_by:
            return obs, np.zeros_like(found)
        positions, parts = np.flatnonzero(found), []
        source: Path = ("final_info", key)  # From an env that had reset itself inside the batch.
        if not _all_have(info, source, positions):
            source = (key,)
        for path in self._paths:
            batch = to_array(nested.at(obs, path))
            final = _read(info, (*source, *path), positions, batch, len(found))
            batch = batch.astype(np.result_type(batch, final), order="C")
            batch.reshape(len(found), -1)[positions] = final
            parts.append((path, batch))
        return nested.nest(parts), found

    def differ_from(self, obs: Any, info: Any, ended: np.ndarray) -> bool:
        """Whether an env has reset. One that has not may still repeat its observation in `info`."""
        key, found = self._find(info, ended)
        if not (key and self._paths):
            return bool(key)
        if self._missed_by:
            return False
        positions = np.flatnonzero(found)
        for path in self._paths:
            batch = to_array(nested.at(obs, path))
            final = _read(info, (key, *path), positions, batch, len(found))
            returned = batch.reshape(len(found), -1)[positions]
            if not np.array_equal(returned, final.astype(batch.dtype), equal_nan=True):
                return True
        return False

    def _find(self, info: Any, unmasked: np.ndarray) -> tuple[str, np.ndarray]:
        # A simulator may leave an old batch in its info, so one without a mask proves no reset.
        if self.are_in(info):
            for key in self._keys:
                if np.count_nonzero(found := envs_with(info, key, len(unmasked), unmasked)):
                    return key, found
        return "", np.zeros(len(unmasked), bool)


def _all_have(info: Any, path: Path, positions: np.ndarray) -> bool:
    """Whether these envs each have a dict of their own under one key, and in it the other."""
    each_env = info.get(path[0]) if isinstance(info, dict) else None
    return _is_by_env(each_env) and all(path[1] in (each_env[x] or ()) for x in positions)


def _read(
    info: Any, path: Path, positions: np.ndarray, batch: np.ndarray, count: int
) -> np.ndarray:
    """One part of the final observations, flat for each env."""
    final = values_at(info, path, positions, count)
    if final is None or squeezed((count, *final.shape[1:])) != squeezed(batch.shape):
        given = "is missing" if final is None else f"has the shape {final.shape[1:]} for each env"
        raise SchemaError(
            f"{_label(path)} {given}, but the observation has that part with the shape "
            f"{batch.shape}. A wrapper that changes observations must change the final ones too."
        )
    return final.reshape(len(positions), -1)


def _wrapper_that_misses_finals(env: Any) -> str | None:
    """The name of a wrapper that is known to leave the final observations unchanged."""
    *outer, base = wrappers.layers(env)
    base_resets = "VectorEnv" in wrappers.classes_from(base, *wrappers.GYMS)
    for layer in outer:
        step = getattr(type(layer), "step", None)
        owner = getattr(step, "__qualname__", "").partition(".")[0]
        is_foreign = wrappers.library_of(step) not in wrappers.GYMS
        if (is_foreign and not base_resets) or owner == "AutoResetWrapper":
            break  # The reset may happen here, and then it sees what the layers within give.
        if owner in _WRAPPERS_THAT_MISS_FINALS and not is_foreign:
            return type(layer).__name__
    return None
