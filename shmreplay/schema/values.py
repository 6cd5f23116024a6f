"""Turning what callers pass into the exact arrays that kernels take, or into a clear error."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shmreplay.errors import SchemaError
from shmreplay.schema.leaves import Leaf, Schema
from shmreplay.support.arrays import FLOAT64, INT64, squeezed, to_array
from shmreplay.support.nested import Path

# What a field takes. A tensor counts as array-like, and a nested field takes a mapping.
Value = ArrayLike | Mapping[str, Any]

OMITTED = object()  # In place of the value of a mutable field, which is then zero.

_EXACT_FLOATS = 2**53


class ShapeError(SchemaError):
    """A value has the wrong shape, or the wrong number of rows."""


def flatten(fields: dict[str, Any], given: Any, values: list[Any], path: Path = ()) -> list[Any]:
    """Append the values of a nested row to `values`, in the order of the schema's leaves."""
    if type(given) is not dict:
        given = _as_dict(fields, given, path)
    if given.keys() != fields.keys():
        optional = {name: blank for name, field in fields.items() if (blank := _omitted(field))}
        given = optional | given
        if given.keys() != fields.keys():
            raise _wrong_keys(fields, given, path)
    for name, field in fields.items():
        if type(field) is dict:
            flatten(field, given[name], values, (*path, name))
        else:
            values.append(given[name])
    return values


def _omitted(field: Any) -> Any:
    """What stands for a field that is left out, or `None` if it must be given."""
    if type(field) is not dict:
        return OMITTED if field.mutable else None
    parts = {name: _omitted(part) for name, part in field.items()}
    return parts if all(parts.values()) else None


def _as_dict(fields: dict[str, Any], given: Any, path: Path) -> dict[str, Any]:
    if hasattr(given, "keys"):
        return {name: given[name] for name in given.keys()}  # noqa: SIM118
    if path and isinstance(given, tuple | list) and "0" in fields:  # A Tuple space.
        return {str(index): value for index, value in enumerate(given)}
    subject = f"field {'.'.join(path)!r}" if path else "a row"
    raise SchemaError(
        f"{subject} must be a mapping with the keys {list(fields)}, got {type(given).__name__}"
    )


def _wrong_keys(fields: dict[str, Any], given: dict[Any, Any], path: Path) -> SchemaError:
    def labels(names: dict[Any, Any], known: dict[Any, Any]) -> list[str]:
        return [".".join((*path, str(name))) for name in names if name not in known]

    faults = {"missing": labels(fields, given), "unknown": labels(given, fields)}
    listed = " and ".join(f"{fault} fields {names}" for fault, names in faults.items() if names)
    return SchemaError(f"{listed}: pass exactly {labels(fields, {})}")


def field_array(leaf: Leaf, value: Any) -> np.ndarray:
    try:
        array = to_array(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise SchemaError(
            f"field {leaf.label!r} takes an array of numbers of shape {leaf.field.shape}, but "
            f"the {type(value).__name__} given is not one ({error})"
        ) from None
    rounded = array.dtype.kind == "f" and leaf.field.dtype.kind != "f"
    if rounded and isinstance(value, list | tuple) and (abs(array) >= _EXACT_FLOATS).any():
        return np.array(value, dtype=object)  # NumPy made floats of large integers.
    return array


def convert(leaf: Leaf, value: Any, rows: tuple[int, ...]) -> np.ndarray:
    """`value` as an aligned, contiguous array of shape `rows + shape` and the field's own dtype."""
    shape, dtype = rows + leaf.field.shape, leaf.field.dtype
    array = np.zeros(shape, dtype) if value is OMITTED else field_array(leaf, value)
    if array.shape != shape and array.dtype.kind in "biuf" + "O" * array.ndim:
        if squeezed(array.shape) != squeezed(shape) and not (array.size == 0 and 0 in rows):
            each = f", which is {math.prod(rows)} rows of {leaf.field.shape}" if rows else ""
            remedy = "Nothing is broadcast or transposed; reshape the value."
            if not rows and array.ndim and squeezed(array.shape[1:]) == squeezed(shape):
                remedy = (
                    "add() takes one row. For a step of a vector env use "
                    f"buffer.writer({len(array)}, autoreset=...).add(), and for consecutive steps "
                    "of one env extend()."
                )
            raise ShapeError(
                f"field {leaf.label!r} expects shape {shape}{each}, got {array.shape}. {remedy}"
            )
        array = array.reshape(shape)
    if array.dtype != dtype:
        array = _cast(leaf, array)
    elif not (array.flags.c_contiguous and array.flags.aligned):
        array = array.copy()
    return array if array.dtype is dtype else array.view(dtype)  # Long is not long long.


def _cast(leaf: Leaf, array: np.ndarray) -> np.ndarray:
    dtype = leaf.field.dtype
    if array.dtype.kind not in "biuf":
        for item in array.flat:
            if array.dtype.kind != "O" or not isinstance(item, numbers.Real | np.bool_):
                raise SchemaError(
                    f"field {leaf.label!r} expects {dtype} numbers of shape {leaf.field.shape}, "
                    f"got {item!r:.80} ({type(item).__name__})"
                )
    if dtype.kind != "f":
        if array.size and not np.can_cast(array.dtype, dtype):
            _require_exact(leaf, array)
    elif array.dtype.kind == "O" or dtype.itemsize < max(4, array.dtype.itemsize):
        try:
            with np.errstate(all="ignore", over="raise"):
                return array.astype(dtype, order="C")
        except (FloatingPointError, OverflowError):
            raise SchemaError(
                f"field {leaf.label!r} is {dtype}, and a {array.dtype} value given is too large "
                "for it. Declare a wider dtype, or scale the value."
            ) from None
    return array.astype(dtype, order="C")


def _require_exact(leaf: Leaf, array: np.ndarray) -> None:
    dtype = leaf.field.dtype
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if array.dtype.kind == "O":
        suspects = array.ravel().tolist()
    else:
        suspects = [array.min().item(), array.max().item()]  # Python compares them exactly.
        if array.dtype.kind == "f":
            suspects += array[array != np.trunc(array)][:1].tolist()
    for value in suspects:
        if not low <= value <= high or value != int(value):
            raise SchemaError(
                f"field {leaf.label!r} is {dtype}, which cannot hold the {array.dtype} value "
                f"{value!r} exactly. Declare another dtype, or convert the value first."
            )


def as_ids(name: str, value: Any) -> np.ndarray:
    """Integers as an int64 array of the same shape."""
    array = to_array(value)
    if array.dtype is INT64:
        return array
    if array.size and (array.dtype.kind not in "iu" or int(array.max()) >= 2**63):
        hint = " For a mask, pass np.flatnonzero(mask)." if array.dtype.kind == "b" else ""
        raise ValueError(f"{name} must be integers that fit int64, got {array.dtype} values.{hint}")
    return array.astype(INT64)


def as_priorities(name: str, value: Any) -> np.ndarray:
    """Numbers as a contiguous float64 array of the same shape."""
    array = to_array(value)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be finite numbers of at least 0, got {value!r:.80}")
    return array.astype(FLOAT64, "C")


def bad_flag(schema: Schema, listed: list[Any]) -> SchemaError:
    flags = {flag.label: to_array(listed[schema.leaves.index(flag)]) for flag in schema.flags}
    label = next(label for label, flag in flags.items() if not np.isfinite(flag).all())
    return SchemaError(
        f"field {label!r} ends episodes, and has NaN or infinity, which is neither set nor unset. "
        "Nothing was stored. Pass 0 for a step that has no flag, as np.nan_to_num() does."
    )


def bad_priority(priorities: np.ndarray, limit: float) -> ValueError:
    value = priorities[~((priorities >= 0) & (priorities <= limit))][0]
    remedy = "Pass the absolute TD error."
    if not value < 0:
        remedy = "Check the loss for divergence, or clip the priorities."
    return ValueError(
        f"a priority must be finite and between 0 and {limit:.3g}, past which this buffer's "
        f"sums overflow; got {value}. Nothing was changed. {remedy}"
    )
