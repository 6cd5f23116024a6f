"""Which picklers may send a handle, and where the names in stored pickles are today."""

import functools
import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import Any

_SB3 = "shmreplay.integrations.sb3"
_ERRORS = "ClosedError CollectorError EmptyError FormatError ReplayError SchemaError"

# What the pickles of earlier releases name, by package and by the module that it was in then.
# A bare name is the package's public one. A private object has `old name=module:name`.
STORED_NAMES = {
    "shmreplay": {
        "batch": "Batch Odds=shmreplay.batch:Odds",
        "buffer": "ReplayBuffer _attach=shmreplay.buffer.replay_buffer:_attach",
        "buffer.mix": "Mix",
        "buffer.replay_buffer": "ReplayBuffer _attach=shmreplay.buffer.replay_buffer:_attach",
        "errors": _ERRORS,
        "learn.scaler": "Scaler",
        "sampling.options": "Future Hindsight",
        "sampling.rows": "UnknownIdError=shmreplay.errors:UnknownIdError",
        "schema": "Field Frames",
        "schema.fields": "Field Frames",
        "settings": "Proportional Rank RateLimit",
        "weights": "SharedWeights _attach=shmreplay.weights.shared:_attach",
        "weights.shared": "SharedWeights _attach=shmreplay.weights.shared:_attach",
    },
    _SB3: {
        "her": "SharedHerReplayBuffer",
        "open_episodes": f"OpenEpisodes={_SB3}.her:OpenEpisodes",
        "replay_buffer": "SharedReplayBuffer",
    },
}


def publish(package: str) -> None:
    """Have new pickles name a package's classes as users do, and let old ones find them."""
    for suffix, entries in STORED_NAMES[package].items():
        places = {}
        for name, _, place in (entry.partition("=") for entry in entries.split()):
            places[name] = place or f"{package}:{name}"
            if not place:
                getattr(sys.modules[package], name).__module__ = package
        path = f"{package}.{suffix}"
        if not importlib.util.find_spec(path):
            sys.modules[path] = ModuleType(path)
        vars(importlib.import_module(path))["__getattr__"] = functools.partial(_find, path, places)


def _find(module: str, places: dict[str, str], name: str) -> Any:
    if name not in places or places[name] == f"{module}:{name}":
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(places[name])


def as_handle(refusal: str, attach: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """The `__reduce__` of a handle, which is of use only to a process that runs now.

    The picklers of multiprocessing and multiprocess send it, and so does any other while a process
    is being spawned. The rest raise `TypeError(refusal)`. `copy.copy` gives another handle.
    """
    if "multiprocess.reduction" in sys.modules:  # It pickles with dill, which is slow to import.
        sys.modules["dill"].register(_Guard)(_save_with_dill)
    return _open, (_Guard(refusal), attach, arguments)


class _Guard:
    """A part of a handle's pickle that only the right picklers get past."""

    def __init__(self, refusal: str) -> None:
        self._refusal = refusal

    def __reduce__(self) -> tuple[Any, ...]:
        contexts = map(sys.modules.get, ("multiprocessing.context", "multiprocess.context"))
        if not any(context and context.get_spawning_popen() for context in contexts):
            raise TypeError(self._refusal)
        return _let_pass(self)


def _let_pass(guard: _Guard) -> tuple[Any, ...]:
    return tuple, ()


def _save_with_dill(pickler: Any, guard: _Guard) -> None:
    is_for_a_process = isinstance(pickler, sys.modules["multiprocess.reduction"].ForkingPickler)
    pickler.save_reduce(*(_let_pass(guard) if is_for_a_process else guard.__reduce__()))


def _open(guard: object, attach: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return attach(*arguments)


FOR_PROCESSES = {_Guard: _let_pass}  # A pickler with this in its dispatch table sends handles.
ForkingPickler.register(_Guard, _let_pass)
