"""Which version each target of a pull in this process holds.

A module is known by its identity. A dict is known by its arrays, which it may swap or share with
another dict. An entry lasts as long as its object, so a new one at that address has none.
"""

import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from shmreplay.support import nested
from shmreplay.support.arrays import is_tensor
from shmreplay.support.nested import Path

# By an object's id and a tensor's offset in it: the version, and the keys that it was written for,
# which are several for tied weights. The reference is there for its callback.
_held: dict[tuple[int, int], tuple[object, set[Path], weakref.ref[Any]]] = {}


def note(target: Any, version: object) -> None:
    """Note what a valid target holds. `None` is no whole version."""
    for path, owner, offset in _owners(target):
        key = id(owner), offset
        entry = _held.get(key)
        if entry is None or entry[0] is not version:
            entry = _held[key] = version, set(), weakref.ref(owner, partial(_held.pop, key))
        entry[1].add(path)


def holds(target: Any, version: object, arrays: int) -> bool:
    """Whether all of a version's arrays were last copied into this target, under the same keys."""
    count = 0
    for path, owner, offset in _owners(target):
        entry = _held.get((id(owner), offset))
        if entry is None or entry[0] is not version or path not in entry[1]:
            return False
        count += 1 if path else arrays
    return count == arrays


def _owners(target: Any) -> Iterator[tuple[Path, Any, int]]:
    if hasattr(target, "state_dict") and not isinstance(target, type):
        if hasattr(target, "__weakref__"):
            yield (), target, 0
            return
        target = target.state_dict()
    for name, part in target.items() if isinstance(target, Mapping) else [("", target)]:
        if type(part) is np.ndarray:  # The walk would cost several times as much, at every step.
            yield (name,), part, 0
            continue
        for path, value in nested.leaves(part, (name,)):
            # Each `state_dict()` makes new tensors, over the same storage.
            if is_tensor(value) and str(value.layout) == "torch.strided":
                yield path, value.untyped_storage(), value.storage_offset()
            else:
                yield path, value, 0
