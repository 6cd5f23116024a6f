"""A new buffer that takes a whole data set, or else leaves nothing behind."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np

from shmreplay.buffer import ReplayBuffer
from shmreplay.errors import SchemaError
from shmreplay.schema.fields import Field, Frames
from shmreplay.schema.leaves import Leaf, Schema
from shmreplay.support.nested import Path, nest
from shmreplay.support.warning import warn

# Consecutive steps, as one array for each leaf of the schema.
Steps = dict[Path, np.ndarray]


@contextlib.contextmanager
def new_buffer(
    schema: Schema, steps: int, episodes: int, capacity: int | None, **options: Any
) -> Iterator[ReplayBuffer]:
    """A buffer to fill with `steps` rows. It is removed again if that fails, persistent or not."""
    fields = _with_room_for_starts(schema, episodes / steps)
    buffer = ReplayBuffer(steps if capacity is None else capacity, fields, **options)
    try:
        yield buffer
        if len(buffer) < min(steps, buffer.capacity):
            raise _shortfall(schema, f"only {len(buffer):,} of the {steps:,} steps fit")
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


def _shortfall(schema: Schema, fault: str) -> Exception:
    if any(_needs_spare(field) for _, field in schema.leaves):
        return SchemaError(
            f"{fault}, since the observations do not overlap as stack= and axis= say. Correct "
            "those, or declare a plain Field."
        )
    return MemoryError(f"{fault} in the free memory. Lower the capacity, or pass directory=.")


def _needs_spare(field: Field) -> TypeGuard[Frames]:
    return isinstance(field, Frames) and not field.compress


def _with_room_for_starts(schema: Schema, starts_per_row: float) -> dict[str, Any]:
    """An episode may start with a whole stack of new frames, and they are not evenly spread."""

    def roomy(field: Field) -> Field:
        if not _needs_spare(field):
            return field
        return replace(field, spare=max(field.spare, 2 * field.stack * starts_per_row))

    return nest((path, roomy(field)) for path, field in schema.leaves)
