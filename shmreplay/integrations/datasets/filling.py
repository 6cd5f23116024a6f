"""A new buffer that takes a whole data set, or else leaves nothing behind."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from shmreplay.buffer import ReplayBuffer
from shmreplay.errors import SchemaError
from shmreplay.schema.fields import Field, Frames
from shmreplay.schema.leaves import Schema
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
            raise SchemaError(
                f"only {len(buffer):,} of the {steps:,} steps fit, since the observations do not "
                "overlap as stack= and axis= say. Correct those, or declare a plain Field."
            )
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


def warn_left_out(paths: list[Path]) -> None:
    if paths:
        warn(
            f"left out {['.'.join(path) for path in paths]}, since a buffer holds only arrays of "
            "numbers. Pass fields= to choose the parts yourself."
        )


def _with_room_for_starts(schema: Schema, starts_per_row: float) -> dict[str, Any]:
    """An episode may start with a whole stack of new frames, and they are not evenly spread."""

    def roomy(field: Field) -> Field:
        if not isinstance(field, Frames):
            return field
        return replace(field, spare=max(field.spare, 2 * field.stack * starts_per_row))

    return nest((path, roomy(field)) for path, field in schema.leaves)
