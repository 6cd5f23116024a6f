"""Where the episodes lie in flat arrays, from D4RL's flags, some rows at a time."""

from collections.abc import Iterator

import numpy as np

from shmreplay.errors import SchemaError
from shmreplay.integrations.datasets.columns import Column

# What the flags say about one row. `stray` is a set `terminals` that ends no episode.
PLACE = np.dtype(
    [(name, np.int64) for name in ("row", "episode", "step")]
    + [(name, bool) for name in ("terminated", "truncated", "stray")]
)


def places(
    flags: dict[str, Column], max_steps: int | None, cut_last: bool, rows: int
) -> Iterator[np.ndarray]:
    """The `PLACE` of each row, `rows` at a time. `cut_last` truncates an open last episode."""
    length = flags["terminals"].shape[0]
    readers = {name: _as_bools(name, column, rows) for name, column in flags.items()}
    episode = step = 0  # Of the next row.
    for start in range(0, length, rows):
        given = {name: next(reader) for name, reader in readers.items()}
        terminals = given["terminals"]
        timeouts = given.get("timeouts", np.zeros_like(terminals))
        if "episode_terminals" in given:
            ends = given["episode_terminals"]
            steps = _steps_since(ends, step)
        else:
            steps = _steps_since(terminals | timeouts, step)
            if max_steps is not None and max_steps <= length:
                steps %= max_steps
                timeouts = timeouts | (steps == max_steps - 1)
            ends = terminals | timeouts
        piece = np.empty(len(ends), PLACE)
        piece["terminated"] = ends & terminals
        piece["truncated"] = ends & (timeouts | ~terminals)
        piece["stray"] = terminals & ~ends
        piece["row"] = start + np.arange(len(ends))
        piece["episode"] = episode + np.cumsum(ends) - ends
        piece["step"] = steps
        if cut_last and start + rows >= length and not ends[-1]:
            piece["truncated"][-1] = True
        episode, step = episode + int(ends.sum()), 0 if ends[-1] else int(steps[-1]) + 1
        yield piece


def _steps_since(ends: np.ndarray, first: int) -> np.ndarray:
    """Each row's distance from the row after the latest end, given that of the first row."""
    index = np.arange(len(ends))
    starts = np.where(np.append(False, ends[:-1]), index, -first)
    return index - np.maximum.accumulate(starts)


def _as_bools(name: str, column: Column, rows: int) -> Iterator[np.ndarray]:
    for number, piece in enumerate(column.pieces(rows)):
        if len(unknown := np.flatnonzero(np.isnan(piece))):
            raise SchemaError(
                f"row {number * rows + unknown[0]:,} of {name!r} is NaN, so it is unknown whether "
                "an episode ends there. Make each flag 0 or 1."
            )
        yield piece.ravel() != 0
