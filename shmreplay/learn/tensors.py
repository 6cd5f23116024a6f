"""Batches as tensors, on any device of torch's."""

import functools
from typing import Any

import numpy as np
import torch

from shmreplay.batch import Batch, map_arrays
from shmreplay.learn.transfer import Arrived, Cache, Parcel, Transfer
from shmreplay.support.arrays import is_tensor


class TensorTransfer(Transfer):
    """For the CPU, where tensors share the batch's own memory, and for any device but CUDA."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_host = device.type == "cpu"

    def room(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An array that is to travel with the batch that is being drawn."""
        return np.empty(shape, dtype)

    def admit(self, batch: Batch) -> Batch:
        return map_arrays(batch, _plain_array)

    def send(self, batch: Batch, cache: Cache | None) -> Parcel:
        sizes = []

        def arrived(array: np.ndarray) -> torch.Tensor:
            sizes.append(array.nbytes)
            tensor = torch.from_numpy(array)
            return tensor if self.on_host else tensor.to(self.device)

        tensors, _ = unpack(batch, cache, arrived)
        return Parcel(tensors, sum(sizes))


def unpack(batch: Batch, cache: Cache | None, arrived: Arrived) -> tuple[Batch, list[torch.Tensor]]:
    """The batch as tensors, and those of them that were made on the device."""
    made = cache.assemble(arrived) if cache else {}
    tensors = map_arrays(batch, lambda x: made[id(x)] if id(x) in made else arrived(x))
    return tensors, list(made.values())


@functools.cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def _plain_array(value: Any) -> np.ndarray:
    """Also for one that is flipped, broadcast or byte-swapped, which torch would not take."""
    try:
        array = value.numpy(force=True) if is_tensor(value) else np.asarray(value)
        dtype = array.dtype.newbyteorder("=")
        torch_dtype(dtype)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"the batch holds {value!r:.80}, which is not an array of numbers that both NumPy and "
            'torch know. Convert it or leave it out, or use device="numpy".'
        ) from error
    return np.require(array, dtype, ["C", "ALIGNED", "WRITEABLE"])
