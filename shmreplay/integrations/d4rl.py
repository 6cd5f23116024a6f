"""Flat arrays under D4RL's names into a buffer.

The flags are read twice: first to count the rows, which size the buffer, and then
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
from shmreplay.errors import EmptyError, SchemaError
from shmreplay.integrations import columns, filling
from shmreplay.integrations.columns import Column
from shmreplay.integrations.d4rl_layout import D4RL_FLAGS, Layout
from shmreplay.integrations.filling import Steps
from shmreplay.memory.names import Directory
from shmreplay.settings import Proportional, Rank
from shmreplay.support import checks
from shmreplay.support.text import warn

__all__ = ["from_d4rl"]

PIECE_BYTES = 2 << 20

# What the flags say about one row. With `leads_on`, the following row has its next observation.
# `stray` is a set `terminals` that ends no episode.
PLACE = np.dtype(
    [(name, np.int64) for name in ("row", "episode", "step")]
    + [(name, bool) for name in ("terminated", "truncated", "leads_on", "dropped", "stray")]
)

# Some consecutive rows: the `PLACE` of each, and their arrays.
Piece = tuple[np.ndarray, Steps]
# Their flags, by the kinds of `Layout.flags`. "any_end" joins those that mark a last row.
Flags = dict[str, np.ndarray]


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

    It needs `observations`, `actions` and an array that ends episodes. An episode is terminated at
    `terminals` and truncated at `timeouts`. Other usual names are read too, in any letter case and
    also under `infos`, such as `obs`, `dones`, `truncations`, `episode_starts`, `masks` and
    `episode_lengths`. Without `rewards` the buffer has no reward, and `terminals` only truncates.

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
        SchemaError: An array is missing or unclear, the lengths differ, a flag is NaN, or a value
            does not fit its field. The message names the array or the row.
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
        kept, strays = _count(layout, max_episode_steps)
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
                layout.schema, kept, capacity, priority=priority, seed=seed, **where
            ) as buffer,
            progress_bar(progress, "reading", layout.length * layout.row_bytes) as advance,
        ):
            _fill(buffer, layout, max_episode_steps, advance)
    return buffer


def _count(layout: Layout, max_steps: int | None) -> tuple[int, int]:
    """The rows to keep, and the `terminals` that end no episode."""
    kept = strays = 0
    for place in _places(layout, max_steps, max(1, PIECE_BYTES // PLACE.itemsize)):
        kept += int((~place["dropped"]).sum())
        strays += int(place["stray"].sum())
    return kept, strays


def _fill(
    buffer: ReplayBuffer, layout: Layout, max_steps: int | None, advance: Callable[[int], object]
) -> None:
    rows = max(1, PIECE_BYTES // (layout.row_bytes + PLACE.itemsize))
    readers = [column.pieces(rows) for column in layout.columns.values()]
    pieces = (
        (place, dict(zip(layout.columns, arrays, strict=True)))
        for place, *arrays in zip(_places(layout, max_steps, rows), *readers, strict=True)
    )
    for piece, following in _with_following(pieces):
        _store(buffer, layout, *_transitions(layout, piece, following))
        advance(rows * layout.row_bytes)
    buffer.end_episode()


def _with_following(pieces: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
    """Each piece and the next. After the last comes `None`."""
    return itertools.pairwise(itertools.chain(pieces, [None]))


def _places(layout: Layout, max_steps: int | None, rows: int) -> Iterator[np.ndarray]:
    """The `PLACE` of each row, `rows` at a time."""
    row = episode = step = played = 0  # Of the next row.
    for given, ahead in _flags(layout, rows):
        terminated, truncated, over = _ends(given, ahead, layout.has_reward)
        stray = np.zeros_like(over)
        if "episode_terminals" in given:
            stray = terminated & ~over & ("masks" not in given)
            terminated, truncated = terminated & ~stray, truncated & over
        elif max_steps is not None and max_steps <= layout.length:
            steps, played = _steps_since(over, played)
            truncated = truncated | (steps % max_steps == max_steps - 1)
        valid = given.get("valids", np.ones_like(over))
        before_gap = ~ahead.get("valids", valid)
        # OGBench keeps a final observation in a row that is not valid, and flags both rows.
        has_final = before_gap & (~over | ahead["any_end"])
        leads_on = ~(terminated | truncated | over) | has_final
        piece = np.empty(len(over), PLACE)
        piece["row"] = row + np.arange(len(over))
        leads_on &= piece["row"] < layout.length - 1
        is_last = ~valid | before_gap | over | (~leads_on & (not layout.has_next))
        piece["terminated"], piece["truncated"] = terminated, truncated | is_last & ~terminated
        piece["leads_on"], piece["stray"] = leads_on, stray
        piece["dropped"] = ~valid | ~(leads_on | terminated | layout.has_next)
        ends = terminated | piece["truncated"]
        piece["episode"] = episode + np.cumsum(ends) - ends
        piece["step"], step = _steps_since(ends, step)
        row, episode = row + len(ends), episode + int(ends.sum())
        yield piece


def _ends(given: Flags, ahead: Flags, has_reward: bool) -> tuple[np.ndarray, ...]:
    """The rows that are terminated, those that timed out, and those that end a trajectory."""
    unset = np.zeros_like(given["any_end"])
    timeouts = given.get("timeouts", unset)
    over = given["any_end"] | ahead.get("starts", unset) | ~given.get("valids", ~unset)
    if "episode_ids" in given:
        over |= given["episode_ids"] != ahead["episode_ids"]
    if "masks" in given:
        terminated = ~given["masks"]
        if given.keys() <= {"masks", "timeouts", "any_end"}:
            over |= terminated
    elif has_reward:
        terminated = given.get("terminals", given.get("dones", unset) & ~timeouts)
    else:
        terminated = unset
    return terminated, timeouts, given.get("episode_terminals", over)


def _steps_since(ends: np.ndarray, first: int) -> tuple[np.ndarray, int]:
    """Each row's step in its episode, given that of the first, and that of the row after them."""
    index = np.arange(len(ends) + 1)
    steps = index - np.maximum.accumulate(np.where(np.append(False, ends), index, -first))
    return steps[:-1], int(steps[-1])


def _flags(layout: Layout, rows: int) -> Iterator[tuple[Flags, Flags]]:
    """The flags of some rows, and those of the row after each. The last row follows itself."""
    readers = [_joined(kind, columns, rows) for kind, columns in layout.flags.items()]

    def pieces() -> Iterator[Flags]:
        for arrays in zip(*readers, strict=True):
            given = dict(zip(layout.flags, arrays, strict=True))
            given["any_end"] = np.zeros(len(arrays[0]), bool)
            for kind in given.keys() & {"terminals", "timeouts", "dones", "ends"}:
                given["any_end"] |= given[kind]
            yield given

    for given, later in _with_following(pieces()):
        ahead = {k: np.append(x[1:], later[k][0] if later else x[-1]) for k, x in given.items()}
        if not later and "starts" in ahead:
            ahead["starts"][-1] = False
        yield given, ahead


def _joined(kind: str, columns: dict[str, Column], rows: int) -> Iterator[np.ndarray]:
    """Several arrays of one kind as one. Each may add ends, but they must agree on the rest."""
    row = 0
    for pieces in zip(*(column.pieces(rows) for column in columns.values()), strict=True):
        arrays = [piece.ravel() for piece in pieces]
        if kind != "episode_ids":
            arrays = [_as_bools(*pair, row) for pair in zip(columns, arrays, strict=True)]
        if kind in ("timeouts", "dones", "ends", "starts"):
            arrays = [np.any(arrays, axis=0)]
        if len(differing := np.flatnonzero(np.not_equal(arrays, arrays[0]).any(axis=0))):
            raise SchemaError(
                f"{list(columns)} differ in row {row + differing[0]:,}, so it is unclear which "
                "to follow. Pass a mapping with only one of them."
            )
        row += len(arrays[0])
        yield arrays[0]


def _as_bools(label: str, values: np.ndarray, row: int) -> np.ndarray:
    """Under another name than D4RL's, values other than 0 and 1 may mean something else."""
    odd = np.isnan(values) if label in D4RL_FLAGS else ~np.isin(values, (0, 1, 255))
    if odd.any():
        index = int(odd.argmax())
        raise SchemaError(
            f"row {row + index:,} of {label!r} is {str(values[index]).replace('nan', 'NaN')}, so "
            "it is unknown whether an episode ends there. Make each flag 0 or 1, or pass a "
            "mapping without that array."
        )
    return values != 0


def _transitions(layout: Layout, piece: Piece, following: Piece | None) -> Piece:
    """The rows to store, by field."""
    (place, arrays), (later_place, later_arrays) = piece, following or piece
    steps = {path: arrays[origin] for path, origin in layout.origins.items()}
    steps |= {leaf.path: filling.zeros(leaf, len(place)) for leaf in layout.absent}
    terminated, truncated, dropped = place["terminated"], place["truncated"], place["dropped"]
    kept: Any = ~dropped if dropped.any() else np.s_[:]
    if not layout.has_next:
        leads_on = place["leads_on"]
        for path, origin in layout.origins.items():
            if path[0] == "next_obs":
                steps[path] = np.concatenate([arrays[origin][1:], later_arrays[origin][:1]])
                steps[path][~leads_on] = arrays[origin][~leads_on]
        truncated = truncated | ~terminated & np.append(dropped[1:], later_place["dropped"][0])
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
