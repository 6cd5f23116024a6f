"""Copies between one version's bytes and the arrays or tensors of a module or dict.

Each transfer between host and device waits for the device. So the tensors of a device are packed
or unpacked there, and cross together.
"""

import itertools
import sys
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from shmreplay.support.arrays import is_tensor
from shmreplay.weights.layout import WeightLayout

MAX_TRANSFER_BYTES = 1 << 30  # So that a huge network need not fit on its device twice.


class Version:
    """Bytes seen as a layout's arrays, through NumPy or torch as each value needs."""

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

    @cached_property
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
