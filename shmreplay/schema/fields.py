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
    """One array of each row.

    Args:
        shape: The shape in one row, without the capacity. An int means one axis.
        dtype: Any NumPy bool, integer or float dtype.
        mutable: Whether `ReplayBuffer.update` can change it later. It is then stored twice, and is
            zero if it is left out of `add`.

    Raises:
        SchemaError: The shape or the dtype cannot be stored.

    Example:
        >>> import shmreplay as sr
        >>> sr.Field(3)
        Field((3,), 'float32')
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    mutable: bool = False  # The default also serves pickles that lack it.

    def __init__(
        self,
        shape: int | Iterable[int] = (),
        dtype: DTypeLike = "float32",
        *,
        mutable: bool = False,
    ) -> None:
        object.__setattr__(self, "shape", _checked_shape(shape))
        object.__setattr__(self, "dtype", _checked_dtype(dtype))
        self._switch("mutable", mutable)

    def __repr__(self) -> str:
        return f"Field({self.shape}, {self.dtype.name!r}{', mutable=True' * self.mutable})"

    def _switch(self, name: str, value: bool) -> None:
        """An option that is off leaves no trace in pickles, blocks and checkpoints."""
        try:
            if checks.flag(name, value):
                object.__setattr__(self, name, True)
        except ValueError as error:
            raise SchemaError(str(error)) from None


@dataclass(frozen=True, init=False)
class Frames(Field):
    """A stack of frames, such as images, of which each is normally stored once.

    Consecutive stacks overlap, and so do `obs` and `next_obs`. You add and get whole stacks.

    Args:
        shape: The shape of a whole stack.
        dtype: Any NumPy bool, integer or float dtype.
        stack: How many frames `shape[axis]` splits into.
        axis: The axis along which they are stacked.
        spare: Room that is reserved at the start for the extra frames of episode starts, as a
            fraction of the capacity. More is taken if they need it. Ignored with `compress`.
        compress: Store frames without loss as their differences from earlier ones. The buffer then
            starts small and takes memory as its rows need it.
        mutable: Must be False, since rows share their frames.

    Raises:
        SchemaError: An argument is out of range, or the axis does not split into `stack` frames.

    Example:
        >>> import shmreplay as sr
        >>> screen = sr.Frames((4, 84, 84), stack=4, compress=True)
        >>> sr.ReplayBuffer(10_000, {"obs": screen, "next_obs": screen}).nbytes < 2_000_000
        True
    """

    stack: int = 1
    axis: int = 0
    spare: float = 0.1
    compress: bool = False

    def __init__(
        self,
        shape: int | Iterable[int],
        dtype: DTypeLike = "uint8",
        *,
        stack: int = 1,
        axis: int = 0,
        spare: float = 0.1,
        compress: bool = False,
        mutable: bool = False,
    ) -> None:
        if mutable:
            raise SchemaError("Frames cannot be mutable, since rows share them; use a plain Field")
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
        self._switch("compress", compress)

    def __repr__(self) -> str:
        return (
            f"Frames({self.shape}, {self.dtype.name!r}, "
            f"stack={self.stack}, axis={self.axis}, spare={self.spare}"
            f"{', compress=True' * self.compress})"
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
