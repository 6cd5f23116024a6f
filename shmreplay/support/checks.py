"""Checks of scalar arguments, and the import of optional libraries."""

import importlib
import math
import numbers
import operator
from types import ModuleType
from typing import Any


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    """Return `value` as an int within the inclusive bounds, or raise `ValueError`."""
    if type(value) is not int:
        whole = isinstance(value, float) and value.is_integer()  # 1e6 is a fine capacity.
        if isinstance(value, bool) or not (whole or isinstance(value, numbers.Integral)):
            raise ValueError(f"{name} must be an integer, got {value!r}")
        value = int(value) if whole else operator.index(value)
    if value < low or (high is not None and value > high):
        bounds = f"at least {low}" if high is None else f"between {low} and {high:,}"
        # Python refuses to print an integer of thousands of digits.
        shown = value if abs(value) < 10**40 else f"a number of {value.bit_length():,} bits"
        raise ValueError(f"{name} must be {bounds}, got {shown}")
    return value


def number(name: str, value: Any, low: float, high: float = math.inf) -> float:
    """Return `value` as a finite float within the inclusive bounds, or raise `ValueError`."""
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise ValueError(f"{name} must be a number, got {value!r}")
        try:
            value = float(value)
        except OverflowError:
            value = math.inf
    if not low <= value <= high or value == math.inf:
        bounds = f"finite and at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be {bounds}, got {value}")
    return value


def seconds(name: str, value: Any) -> float | None:
    """Return a timeout as a float, or `None` for one that never runs out."""
    return None if value is None or value == math.inf else number(name, value, 0)


def seed(value: Any) -> int | None:
    return None if value is None else integer("seed", value, 0)


def flag(name: str, value: Any) -> bool:
    """Return a bool, or raise `ValueError` for what only happens to be true, such as "False"."""
    if isinstance(value, str) or value not in (False, True):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: Any, *options: str | None) -> None:
    """Raise `ValueError` unless `value` is one of `options`."""
    if not isinstance(value, str | None) or value not in options:
        raise ValueError(f"{name} must be {' or '.join(map(repr, options))}, got {value!r}")


def optional_module(module: str, extra: str) -> ModuleType:
    """Import an optional library, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs {module}, which could not be imported ({error}). "
            f"Install shmreplay with its extra: shmreplay[{extra}]."
        ) from error
