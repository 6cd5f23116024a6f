"""The final observations that a same-step env hands over in `info`, once it has reset."""

from typing import Any

import numpy as np

from shmreplay.errors import SchemaError
from shmreplay.recording import infos, wrappers
from shmreplay.support import nested
from shmreplay.support.arrays import squeezed, to_array
from shmreplay.support.nested import Path

# The classes of gym and Gymnasium whose `step` changes `obs` and passes `info` on as it is.
_UNAWARE_WRAPPERS = {
    "DelayObservation",
    "FrameStack",
    "FrameStackObservation",
    "NormalizeObservation",
    "ObservationWrapper",
    "TimeAwareObservation",
    "VectorObservationWrapper",
}


class FinalObservations:
    """Finds the declared parts, `paths`, under any of the `keys` of an info that `infos` reads."""

    def __init__(self, env: Any, paths: list[Path], keys: tuple[str, ...]) -> None:
        self._paths = paths
        self._keys = keys
        self._unaware = _unaware_wrapper(env)

    def why_missing(self) -> str:
        if self._unaware:
            return (
                f"The wrapper {self._unaware} changes the observations but not the final ones; "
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
            return isinstance(info, list) and any(map(self.are_in, info))

    def put_into(self, obs: Any, info: Any, was_reset: np.ndarray) -> tuple[Any, np.ndarray]:
        """`obs` with the final observations in their places, and a mask of those places."""
        key, found = self._find(info, was_reset)
        if not key:
            return obs, found
        if self._unaware:
            return obs, np.zeros_like(found)
        places, parts = np.flatnonzero(found), []
        source: Path = ("final_info", key)  # From an env that had reset itself inside the batch.
        if not _all_have(info, source, places):
            source = (key,)
        for path in self._paths:
            batch = to_array(nested.at(obs, path))
            final = _read(info, (*source, *path), places, batch, len(found))
            batch = batch.astype(np.result_type(batch, final), order="C")
            batch.reshape(len(found), -1)[places] = final
            parts.append((path, batch))
        return nested.nest(parts), found

    def differ_from(self, obs: Any, info: Any, ended: np.ndarray) -> bool:
        """Whether an env has reset. One that has not may still repeat its observation in `info`."""
        if not (self.are_in(info) and ended.any()):
            return False
        key, found = self._find(info, ended)
        if not (key and self._paths):
            return bool(key)
        if self._unaware:
            return False
        places = np.flatnonzero(found)
        for path in self._paths:
            batch = to_array(nested.at(obs, path))
            final = _read(info, (key, *path), places, batch, len(found))
            returned = batch.reshape(len(found), -1)[places]
            if not np.array_equal(returned, final.astype(batch.dtype), equal_nan=True):
                return True
        return False

    def _find(self, info: Any, unmasked: np.ndarray) -> tuple[str, np.ndarray]:
        # A simulator may leave an old batch in its info, so one without a mask proves no reset.
        if self.are_in(info):
            for key in self._keys:
                if np.count_nonzero(found := infos.holders(info, key, len(unmasked), unmasked)):
                    return key, found
        return "", np.zeros(len(unmasked), bool)


def _all_have(info: Any, path: Path, places: np.ndarray) -> bool:
    """Whether these envs each have a dict of their own under one key, and in it the other."""
    each_env = info.get(path[0]) if isinstance(info, dict) else None
    return infos.is_by_env(each_env) and all(path[1] in (each_env[x] or ()) for x in places)


def _read(info: Any, path: Path, places: np.ndarray, batch: np.ndarray, count: int) -> np.ndarray:
    """One part of the final observations, flat for each env."""
    final = infos.values_at(info, path, places, count)
    if final is None or squeezed((count, *final.shape[1:])) != squeezed(batch.shape):
        given = "is missing" if final is None else f"has the shape {final.shape[1:]} for each env"
        raise SchemaError(
            f"{infos.label(path)} {given}, but the observation has that part with the shape "
            f"{batch.shape}. A wrapper that changes observations must change the final ones too."
        )
    return final.reshape(len(places), -1)


def _unaware_wrapper(env: Any) -> str | None:
    """The name of a wrapper that is known to leave the final observations unchanged."""
    *outer, base = wrappers.layers(env)
    base_resets = "VectorEnv" in wrappers.classes_from(base, *wrappers.GYMS)
    for layer in outer:
        step = getattr(type(layer), "step", None)
        owner = getattr(step, "__qualname__", "").partition(".")[0]
        is_foreign = wrappers.library_of(step) not in wrappers.GYMS
        if (is_foreign and not base_resets) or owner == "AutoResetWrapper":
            break  # The reset may happen here, and then it sees what the layers within give.
        if owner in _UNAWARE_WRAPPERS and not is_foreign:
            return type(layer).__name__
    return None
