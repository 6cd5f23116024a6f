"""What an env, or its user, says about when it resets by itself."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shmreplay.recording import snapshots, wrappers
from shmreplay.recording.protocols import Mode
from shmreplay.support import checks
from shmreplay.support.arrays import to_array

_GYMNASIUM_MODES: dict[str, Mode] = {
    "NextStep": "next_step",
    "SameStep": "same_step",
    "Disabled": "disabled",
}


def declared_mode(env: Any) -> Mode | None:
    """The mode that a batched env declares as Gymnasium 1.1 asks, or a wrapper in its place."""
    *outer, base = wrappers.layers(env)
    inner = _metadata(base)
    for layer in outer:
        mode = _metadata(layer).get("autoreset_mode")
        if mode not in (None, inner.get("autoreset_mode")):
            return _named(mode)
    # The attribute comes first, since the envs of one class may share their metadata.
    if (mode := getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)) is not None:
        return _named(mode)
    roots = [kind for kind in type(base).__mro__ if kind.__name__ in ("Env", "VectorEnv")]
    is_everyones = any(
        wrappers.library_of(kind) in wrappers.GYMS and vars(kind).get("metadata") is inner
        for kind in roots
    )
    return None if is_everyones else hinted_mode(base)


def hinted_mode(env: Any) -> Mode | None:
    """The mode in the metadata. If that is the base class's dict, any env may have written it."""
    mode = _metadata(env).get("autoreset_mode")
    return None if mode is None else _named(mode)


def settle_mode(name: str, declared: Mode | None, given: Mode | None) -> Mode | None:
    """The mode that the env declares or the user gives."""
    if declared and given and declared != given:
        raise ValueError(
            f"autoreset={given!r} contradicts {name}, whose mode is {declared!r}. Leave the "
            "argument out; it is for an env that does not declare its mode."
        )
    return declared or given


def masked_envs(arguments: Mapping[str, Any]) -> np.ndarray | None:
    """The envs that Gymnasium's `reset(options={"reset_mask": mask})` names, if it is given."""
    mask = snapshots.part(arguments, ("options", "reset_mask"))
    return None if mask is None else np.flatnonzero(to_array(mask))


def _metadata(layer: Any) -> Mapping[str, Any]:
    metadata = getattr(layer, "metadata", None)
    return metadata if isinstance(metadata, Mapping) else {}


def _named(mode: Any) -> Mode:
    mode = getattr(mode, "value", mode)
    checks.choice("the env's autoreset mode", mode, *_GYMNASIUM_MODES, *_GYMNASIUM_MODES.values())
    return _GYMNASIUM_MODES.get(mode, mode)
