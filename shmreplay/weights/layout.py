"""Where each array of a module or dict lies in one version of shared weights, and copying them."""

import itertools
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from shmreplay.errors import SchemaError
from shmreplay.support import checks, nested
from shmreplay.support.arrays import is_tensor
from shmreplay.support.lazy import lazy

ALIGNMENT = 64
MAX_TRANSFER_BYTES = 1 << 30  # So that a huge network need not fit on its device twice.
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


class Version:
    """Bytes seen as a layout's arrays, through NumPy or torch as each value needs.

    Each transfer between host and device waits for the device. So the tensors of a device are
    packed or unpacked there, and cross together.
    """

    def __init__(self, layout: WeightLayout, memory: np.ndarray) -> None:
        self.memory = memory
        self._layout = layout

    def read_from(self, values: list[Any]) -> None:
        on_host, on_devices = _split(values)
        for group in self._groups(values, on_devices):
            host, packed, parts = self._stage(values, group)
            for index, part in zip(group, parts, strict=True):
                part.copy_(values[index].detach())
            host.copy_(packed)
        for index in on_host:  # Last, since a transfer also overwrites what lies between its parts.
            if is_tensor(values[index]):
                self._tensors[index].copy_(values[index].detach())
            else:
                np.copyto(self._array(index), values[index], casting="unsafe")

    def write_to(self, values: list[Any]) -> None:
        on_host, on_devices = _split(values)
        for group in self._groups(values, on_devices):
            host, packed, parts = self._stage(values, group)
            packed.copy_(host)
            for index, part in zip(group, parts, strict=True):
                _overwrite(values[index], part)
        for index in on_host:
            if is_tensor(values[index]):
                _overwrite(values[index], self._tensors[index])
            else:
                np.copyto(values[index], self._array(index), casting="unsafe")

    def _groups(self, values: list[Any], indices: list[int]) -> Iterator[list[int]]:
        """Neighbours on one device, which make one transfer."""
        spans = self._layout.spans
        for _, (first, *others) in itertools.groupby(indices, lambda index: values[index].device):
            group = [first]
            for index in others:
                if spans[index].stop - spans[group[0]].start > MAX_TRANSFER_BYTES:
                    yield group
                    group = []
                group.append(index)
            yield group

    def _stage(self, values: list[Any], group: list[int]) -> tuple[Any, Any, list[Any]]:
        """A group's bytes here, room for them on its device, and that room seen as its tensors."""
        torch, spans = sys.modules["torch"], self._layout.spans
        start, stop = spans[group[0]].start, spans[group[-1]].stop
        packed = values[group[0]].new_empty(stop - start, dtype=torch.uint8)
        parts = [self._view(packed, index, start) for index in group]
        return torch.from_numpy(self.memory[start:stop]), packed, parts

    def _array(self, index: int) -> np.ndarray:
        entry, raw = self._layout.entries[index], self.memory[self._layout.spans[index]]
        if entry.dtype == "bfloat16":  # The upper half of a float32; this is a copy, for reading.
            return (raw.view(np.uint16).astype(np.uint32) << 16).view("f4").reshape(entry.shape)
        return raw.view(entry.dtype).reshape(entry.shape)

    @lazy
    def _tensors(self) -> list[Any]:
        torch = sys.modules["torch"]
        with torch.inference_mode(False):  # These outlive the mode of the call that makes them.
            memory = torch.from_numpy(self.memory)
            return [self._view(memory, index, 0) for index in range(len(self._layout.entries))]

    def _view(self, memory: Any, index: int, start: int) -> Any:
        """One entry, in a tensor of the version's bytes from `start` on."""
        entry, span = self._layout.entries[index], self._layout.spans[index]
        raw = memory[span.start - start : span.stop - start]
        return raw.view(getattr(sys.modules["torch"], entry.dtype)).view(entry.shape)


def _split(values: list[Any]) -> tuple[list[int], list[int]]:
    """The indices of the values in host memory, and of those on devices."""
    sides: tuple[list[int], list[int]] = [], []
    for index, value in enumerate(values):
        sides[is_tensor(value) and not value.is_cpu].append(index)
    return sides


def _overwrite(tensor: Any, source: Any) -> None:
    # Unlike no_grad, this also allows writing to tensors made in inference mode.
    with sys.modules["torch"].inference_mode():
        tensor.copy_(source)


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
