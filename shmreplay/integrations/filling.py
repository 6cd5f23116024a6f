"""A new buffer that takes a whole data set, or else leaves nothing behind."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from shmreplay.buffer import ReplayBuffer
from shmreplay.errors import SchemaError
from shmreplay.schema.leaves import Leaf, Schema
from shmreplay.support.nested import Path, nest
from shmreplay.support.text import warn

# Consecutive steps, as one array for each leaf of the schema.
Steps = dict[Path, np.ndarray]


@contextlib.contextmanager
def new_buffer(
    schema: Schema, steps: int, capacity: int | None, **options: Any
) -> Iterator[ReplayBuffer]:
    """A buffer to fill with `steps` rows. It is removed again if that fails, persistent or not."""
    buffer = ReplayBuffer(steps if capacity is None else capacity, schema.fields, **options)
    try:
        yield buffer
    except BaseException:
        buffer.unlink()
        buffer.close()
        raise


def store(buffer: ReplayBuffer, steps: Steps, describe: Callable[[int], str]) -> None:
    """Add the steps. An error names the first bad one, as `describe` does given its index."""
    try:
        buffer.extend(nest(steps.items()))
    except SchemaError:
        # A refused call stores nothing, so the steps can be tried one by one.
        for index in range(len(next(iter(steps.values())))):
            try:
                buffer.add(nest((path, array[index]) for path, array in steps.items()))
            except SchemaError as error:
                raise SchemaError(f"{describe(index)}: {error}") from None


def is_absent(path: Path, found: Iterable[Path]) -> bool:
    """Whether a data set has nothing under this name, not even something that is nested wrongly."""
    return not any(path[: len(other)] == other[: len(path)] for other in found)


def zeros(leaf: Leaf, count: int) -> np.ndarray:
    """The steps of a mutable field that a data set lacks."""
    return np.zeros((count, *leaf.field.shape), leaf.field.dtype)


def warn_left_out(paths: list[Path]) -> None:
    if paths:
        warn(
            f"left out {['.'.join(path) for path in paths]}, since a buffer holds only arrays of "
            "numbers. Pass fields= to choose the parts yourself."
        )
