"""The declaration of one array of a row."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shmreplay.errors import SchemaError
from shmreplay.support import checks

MAX_AXES = 16
MAX_STACK = 1024
MAX_ROW_BYTES = 2**30


@dataclass(frozen=True, init=False)
class Field:
    """One array of each row: a shape (an int means one axis) and a bool, integer or float dtype."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def __init__(self, shape: int | Iterable[int] = (), dtype: DTypeLike = "float32") -> None:
        object.__setattr__(self, "shape", _checked_shape(shape))
        object.__setattr__(self, "dtype", _checked_dtype(dtype))

    def __repr__(self) -> str:
        return f"Field({self.shape}, {self.dtype.name!r})"


@dataclass(frozen=True, init=False)
class Frames(Field):
    """A field whose `shape[axis]` splits into `stack` frames, each normally stored once.

    `spare` is the extra frame room for episode starts, as a fraction of the capacity.
    """

    stack: int
    axis: int
    spare: float

    def __init__(
        self,
        shape: int | Iterable[int],
        dtype: DTypeLike = "uint8",
        *,
        stack: int = 1,
        axis: int = 0,
        spare: float = 0.1,
    ) -> None:
        super().__init__(shape, dtype)
        axes = len(self.shape)
        if not axes:
            raise SchemaError("Frames needs a shape with at least one axis; use Field for a scalar")
        try:
            stack = checks.integer("stack", stack, 1, MAX_STACK)
            axis = checks.integer("axis", axis, -axes, axes - 1)
            spare = checks.number("spare", spare, 0, 2 * MAX_STACK)
        except ValueError as error:
            raise SchemaError(f"Frames of shape {self.shape}: {error}") from None
        if self.shape[axis] % stack:
            raise SchemaError(
                f"axis {axis} of shape {self.shape} does not split into stack={stack} frames. "
                "Pass the axis that the frames are stacked on, such as axis=-1 for channels last."
            )
        object.__setattr__(self, "stack", stack)
        object.__setattr__(self, "axis", axis)
        object.__setattr__(self, "spare", spare)

    def __repr__(self) -> str:
        return (
            f"Frames({self.shape}, {self.dtype.name!r}, "
            f"stack={self.stack}, axis={self.axis}, spare={self.spare})"
        )


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(shape) if np.iterable(shape) else (shape,)
        checks.integer("the number of axes", len(lengths), 0, MAX_AXES)
        return tuple(checks.integer("each axis", length, 1, MAX_ROW_BYTES) for length in lengths)
    except ValueError as error:
        raise SchemaError(f"{shape!r} is not a field's shape: {error}") from None


def _checked_dtype(dtype: Any) -> np.dtype:
    try:
        checked = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        checked = None
    if checked is None or checked.kind not in "biuf":
        raise SchemaError(f"a field needs a NumPy bool, integer or float dtype, got {dtype!r}")
    return np.dtype(checked.name)  # Native, and one name for equal types.
