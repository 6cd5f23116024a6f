"""Where each array of a module or dict lies in one version of shared weights."""

import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from shmreplay.errors import SchemaError
from shmreplay.support import checks, nested
from shmreplay.support.arrays import is_tensor

ALIGNMENT = 64
_KINDS = "bifc"  # Bool, integer, float and complex: a value may be cast to the right only.
_NUMPY_DTYPES = {np.dtype(code).name for code in np.typecodes["All"] if code not in "SUVOMm"}


class HasStateDict(Protocol):
    """Such as a `torch.nn.Module`."""

    def state_dict(self) -> Mapping[str, Any]: ...


Weights = HasStateDict | Mapping[str, Any]


class Entry(NamedTuple):
    """One array. NumPy and torch give the dtypes that both have the same name."""

    key: str
    shape: tuple[int, ...]
    dtype: str
    kind: str
    itemsize: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


class WeightLayout:
    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.spans = []
        self.nbytes = 0
        for entry in entries:
            self.spans.append(slice(self.nbytes, self.nbytes + entry.nbytes))
            self.nbytes += -(-entry.nbytes // ALIGNMENT) * ALIGNMENT

    @classmethod
    def of(cls, source: Weights) -> "WeightLayout":
        return cls([_describe(key, value) for key, value in _state(source).items()])

    def to_json(self) -> dict[str, Any]:
        return {"entries": self.entries}

    @classmethod
    def from_json(cls, settings: dict[str, Any]) -> "WeightLayout":
        def size(value: Any) -> int:
            return checks.integer("a size", value, 0)

        return cls(
            [
                Entry(str(key), tuple(map(size, shape)), str(dtype), str(kind), size(itemsize))
                for key, shape, dtype, kind, itemsize in settings["entries"]
            ]
        )

    def values_of(self, holder: Weights, *, writable: bool) -> list[Any]:
        """The arrays of a module or dict in this layout's order, all checked before any copy."""
        state = _state(holder)
        keys = {entry.key for entry in self.entries}
        if state.keys() != keys:
            raise SchemaError(
                f"the keys differ from those first published: missing {sorted(keys - set(state))}"
                f", unknown {sorted(set(state) - keys)}. Use the same architecture on both sides."
            )
        values = [state[entry.key] for entry in self.entries]
        for entry, value in zip(self.entries, values, strict=True):
            _check_fit(entry, value, writable)
        return values


def _state(holder: Any) -> dict[str, Any]:
    has_state = hasattr(holder, "state_dict") and not isinstance(holder, type)
    state = unwrapped(holder).state_dict() if has_state else holder
    if not isinstance(state, Mapping):
        raise SchemaError(f"weights must be a torch module or a dict of arrays, got {holder!r:.80}")
    flat: dict[str, Any] = {}
    for path, value in nested.leaves(state):
        key = plain_name(".".join(path))
        if key in flat:
            raise SchemaError(f"two arrays are both called {key!r}; rename one")
        flat[key] = value
    return flat


def unwrapped(module: Any) -> Any:
    """The network inside the wrappers that usually only the trained one has."""
    module = getattr(module, "_orig_mod", module)  # torch.compile
    torch = sys.modules.get("torch")
    if torch and isinstance(
        module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel
    ):
        return unwrapped(module.module)
    return module


def plain_name(name: str) -> str:
    """A tensor's name as it would be if no part of its module were compiled."""
    return name.replace("_orig_mod.", "")


def _describe(key: str, value: Any) -> Entry:
    if is_tensor(value):
        if value.layout != sys.modules["torch"].strided or value.is_quantized or value.is_meta:
            raise SchemaError(f"{key!r} is a sparse, quantized or meta tensor; share a dense one")
        dtype = str(value.dtype).removeprefix("torch.")
        kind = "c" if value.is_complex() else "f" if value.is_floating_point() else "i"
        kind = "b" if dtype == "bool" else kind
        return Entry(key, tuple(value.shape), dtype, kind, value.element_size())
    array = np.asarray(value)
    kind = array.dtype.kind.replace("u", "i")
    if kind not in _KINDS:
        raise SchemaError(f"{key!r} must be a tensor or an array of numbers, got {value!r:.80}")
    return Entry(key, array.shape, array.dtype.name, kind, array.itemsize)


def _check_fit(entry: Entry, value: Any, writable: bool) -> None:
    key, found = entry.key, _describe(entry.key, value)
    if found.shape != entry.shape:
        raise SchemaError(f"{key!r} was published with shape {entry.shape}, got {found.shape}")
    origin, destination = (entry, found) if writable else (found, entry)
    rounds = origin.kind == destination.kind and origin.kind in "fc"
    widens = _KINDS.index(origin.kind) < _KINDS.index(destination.kind)
    if not (origin.dtype == destination.dtype or rounds or widens or _holds(origin, destination)):
        raise SchemaError(
            f"{key!r}: {origin.dtype} values do not fit {destination.dtype}; use the same dtype"
        )
    if is_tensor(value):
        return
    if entry.dtype not in _NUMPY_DTYPES and not (writable and entry.dtype == "bfloat16"):
        raise SchemaError(f"{key!r} is {entry.dtype}, which NumPy lacks; pass a torch tensor")
    if writable and not (isinstance(value, np.ndarray) and value.flags.writeable):
        raise SchemaError(f"pull() copies in place, so {key!r} must be a writable array or tensor")


def _holds(origin: Entry, destination: Entry) -> bool:
    known = {origin.dtype, destination.dtype} <= _NUMPY_DTYPES
    return known and np.can_cast(origin.dtype, destination.dtype)
