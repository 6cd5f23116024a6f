"""Flat arrays under D4RL's names into a buffer.

The flags are read twice: first to count the rows and episodes, which size the buffer, and then
beside the other arrays.
"""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from shmreplay.buffer import ReplayBuffer
from shmreplay.checkpoint.contents import progress_bar
from shmreplay.errors import EmptyError
from shmreplay.integrations.datasets import columns, filling
from shmreplay.integrations.datasets.d4rl_layout import Layout
from shmreplay.integrations.datasets.filling import Steps
from shmreplay.integrations.datasets.flat_episodes import PLACE, places
from shmreplay.memory.names import Directory
from shmreplay.settings import Proportional, Rank
from shmreplay.support import checks
from shmreplay.support.warning import warn

__all__ = ["from_d4rl"]

PIECE_BYTES = 2 << 20

# Some consecutive rows: the `PLACE` of each, and their arrays.
Piece = tuple[np.ndarray, Steps]


def from_d4rl(
    source: Mapping[str, Any] | str | os.PathLike[str],
    fields: Mapping[str, Any] | None = None,
    *,
    max_episode_steps: int | None = None,
    capacity: int | None = None,
    name: str | None = None,
    priority: Proportional | Rank | None = None,
    persist: bool = False,
    directory: Directory = None,
    seed: int | None = None,
    progress: bool = False,
) -> ReplayBuffer:
    """Read flat arrays under D4RL's names into a new buffer, in bounded memory.

    It needs `observations`, `actions`, `rewards` and `terminals`. An episode is terminated at
    `terminals` and truncated at `timeouts`. If there is `episode_terminals`, that alone ends
    episodes, which are truncated unless `terminals` is set in their last row.

    Without `next_observations`, `next_obs` is the following row's observation, which an episode's
    last row lacks. If terminated, that row is kept with its own `obs`. Otherwise it is dropped and
    the row before it is marked truncated; so too at the end of the file.

    Args:
        source: The path of an HDF5 or `.npz` file, or a mapping of arrays, tensors or lists.
            Nothing is unpickled.
        fields: The buffer's fields. By default they are `obs`, `action`, `reward`, `next_obs`,
            `terminated` and `truncated`, with float64 stored as float32. Any other name is read
            from the array of that name, at the top or under `infos`. A mutable field that is
            in neither place is zero.
        max_episode_steps: Also truncate an episode after this many steps.
        capacity: By default, the number of rows. A smaller one keeps the last rows.
        name: What other processes attach to the buffer by.
        priority: How to prioritize draws. By default they are uniform.
        persist: Keep the buffer after this process has closed it, until `unlink()`.
        directory: Keep the buffer in a file there, in place of shared memory.
        seed: Fixes the draws of the returned object.
        progress: Show a progress bar, which needs tqdm.

    Returns:
        The new buffer, whose last episode is ended. If an error is raised, none is left behind.

    Raises:
        SchemaError: An array is missing, the lengths differ, a flag is NaN, or a value does not
            fit its field. The message names the array or the row.
        FormatError: The file is damaged, or has another format.
        EmptyError: There is no row to keep.

    Example:
        >>> from shmreplay.integrations.d4rl import from_d4rl
        >>> data = {"observations": [0.0, 1.0, 2.0], "actions": [1, 0, 1]}
        >>> data |= {"rewards": [0.0, 0.0, 5.0], "terminals": [False, False, True]}
        >>> with from_d4rl(data) as buffer:
        ...     buffer.latest()["next_obs"].tolist()
        [1.0, 2.0, 2.0]
    """
    if max_episode_steps is not None:
        max_episode_steps = checks.integer("max_episode_steps", max_episode_steps, 1)
    with columns.opened(source) as table:
        layout = Layout(table, fields)
        kept, episodes, strays = _count(layout, max_episode_steps)
        if not kept:
            raise EmptyError(
                f"{table.label} has no transition: each of its {layout.length:,} rows is the last "
                "of an episode that is not terminated. Add 'next_observations', or check the flags."
            )
        if strays:
            warn(
                f"{strays:,} of the 'terminals' of {table.label} lie inside an episode of its "
                "'episode_terminals', and are ignored."
            )
        where: dict[str, Any] = {"name": name, "persist": persist, "directory": directory}
        with (
            filling.new_buffer(
                layout.schema, kept, episodes, capacity, priority=priority, seed=seed, **where
            ) as buffer,
            progress_bar(progress, "reading", layout.length * layout.row_bytes) as advance,
        ):
            _fill(buffer, layout, max_episode_steps, advance)
    return buffer


def _count(layout: Layout, max_steps: int | None) -> tuple[int, int, int]:
    """The rows to keep, the episodes, and the `terminals` that end no episode."""
    kept = episodes = strays = 0
    for place in _places(layout, max_steps, max(1, PIECE_BYTES // PLACE.itemsize)):
        kept += len(place) - (0 if layout.has_next else int(_lacks_next(place).sum()))
        episodes += int((place["step"] == 0).sum())
        strays += int(place["stray"].sum())
    return kept, episodes, strays


def _fill(
    buffer: ReplayBuffer, layout: Layout, max_steps: int | None, advance: Callable[[int], object]
) -> None:
    rows = max(1, PIECE_BYTES // (layout.row_bytes + PLACE.itemsize))
    readers = [column.pieces(rows) for column in layout.columns.values()]
    pieces = (
        (place, dict(zip(layout.columns, arrays, strict=True)))
        for place, *arrays in zip(_places(layout, max_steps, rows), *readers, strict=True)
    )
    for piece, following in itertools.pairwise(itertools.chain(pieces, [None])):
        assert piece is not None
        _store(buffer, layout, *_transitions(layout, piece, following or piece))
        advance(rows * layout.row_bytes)
    buffer.end_episode()


def _places(layout: Layout, max_steps: int | None, rows: int) -> Iterator[np.ndarray]:
    return places(layout.flags, max_steps, not layout.has_next, rows)


def _lacks_next(place: np.ndarray) -> np.ndarray:
    return place["truncated"] & ~place["terminated"]


def _transitions(layout: Layout, piece: Piece, following: Piece) -> Piece:
    """The rows to store, by field. Past the file's last row, any row may stand as `following`."""
    (place, arrays), (later_place, later_arrays) = piece, following
    steps = {path: arrays[origin] for path, origin in layout.origins.items()}
    steps |= {leaf.path: filling.zeros(leaf, len(place)) for leaf in layout.absent}
    terminated, truncated = place["terminated"], place["truncated"]
    kept: Any = np.s_[:]
    if not layout.has_next:
        goes_on = ~(terminated | truncated)
        for path, origin in layout.origins.items():
            if path[0] == "next_obs":
                steps[path] = np.concatenate([arrays[origin][1:], later_arrays[origin][:1]])
                steps[path][~goes_on] = arrays[origin][~goes_on]
        dropped = _lacks_next(place)
        truncated = truncated | goes_on & np.append(dropped[1:], _lacks_next(later_place[:1]))
        kept = ~dropped
    for name, flag in (("terminated", terminated), ("done", terminated), ("truncated", truncated)):
        if name in layout.schema.fields:
            steps[name,] = flag
    return place[kept], {path: array[kept] for path, array in steps.items()}


def _store(buffer: ReplayBuffer, layout: Layout, place: np.ndarray, steps: Steps) -> None:
    # Without both flag fields, the buffer cannot see every end.
    starts = np.flatnonzero(place["step"] == 0) if len(layout.schema.flags) < 2 else ()
    for start, stop in itertools.pairwise(sorted({0, *starts, len(place)})):
        if place["step"][start] == 0:
            buffer.end_episode()
        stretch = {path: array[start:stop] for path, array in steps.items()}
        filling.store(buffer, stretch, functools.partial(_describe, place[start:]))


def _describe(place: np.ndarray, index: int) -> str:
    row, episode, step = place[["row", "episode", "step"]][index].tolist()
    return f"row {row:,} (episode {episode:,}, step {step:,})"
