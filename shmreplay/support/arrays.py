"""Arrays and tensors as NumPy arrays, without importing torch."""

import sys
from typing import Any

import numpy as np

INT64, FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)
NO_INTS, NO_FLOATS = np.empty(0, INT64), np.empty(0, FLOAT64)


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")  # Whoever has a tensor has imported it.
    return torch is not None and isinstance(value, torch.Tensor)


def to_array(value: Any) -> np.ndarray:
    """Any array-like, tensors included, as a NumPy array."""
    if type(value) is np.ndarray:
        return value
    if is_tensor(value):
        return tensor_to_array(value)
    if _hides_values(value):
        raise ValueError("it is a masked array that hides values; pass its filled(value)")
    try:
        return np.asarray(value)
    except (RuntimeError, TypeError):
        if not isinstance(value, list | tuple):
            raise
        return np.asarray([to_array(item) for item in value])  # Tensors, with grad or on a GPU.


def tensor_to_array(tensor: Any) -> np.ndarray:
    try:
        return tensor.numpy(force=True)
    except TypeError:  # NumPy has no bfloat16.
        if not tensor.is_floating_point():
            raise
        return tensor.float().numpy(force=True)


def _hides_values(value: Any) -> bool:
    masked = sys.modules.get("numpy.ma")  # Whoever has a masked array has imported it.
    if masked and isinstance(value, list | tuple):
        kinds = (list, tuple, masked.MaskedArray)
        return any(_hides_values(item) for item in value if isinstance(item, kinds))
    return masked is not None and isinstance(value, masked.MaskedArray) and masked.is_masked(value)


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def evenly(count: int, size: int) -> np.ndarray:
    """`count` positions below `size`, each in the middle of an equal stretch."""
    return ((2 * np.arange(count) + 1) * size - 1) // (2 * max(count, 1))


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def aligned_zeros(nbytes: int, alignment: int = 64) -> np.ndarray:
    memory = np.zeros(nbytes + alignment, np.uint8)
    return memory[-address_of(memory) % alignment :][:nbytes]
