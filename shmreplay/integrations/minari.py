"""Minari datasets into buffers, and buffers' finished episodes into datasets.

An episode of T rows is T + 1 observations there. Fields that Minari has no place for go in
`infos`, whose first entry belongs to the reset, and the declarations go in the metadata.
"""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from shmreplay.buffer import ReplayBuffer
from shmreplay.collect.envs.spaces import field_of, fields_for
from shmreplay.errors import EmptyError, SchemaError
from shmreplay.kernels.tables import ENDED, FIRST
from shmreplay.memory.names import Directory
from shmreplay.schema.fields import Field, Frames
from shmreplay.schema.leaves import NUMERIC_ROLES, Schema
from shmreplay.settings import Proportional, Rank
from shmreplay.store import scan
from shmreplay.support import checks, nested
from shmreplay.support.nested import nest
from shmreplay.support.warning import warn

__all__ = ["from_minari", "to_minari"]

_minari: Any = checks.optional_module("minari", "minari")
_spaces: Any = checks.optional_module("gymnasium.spaces", "minari")

_FIELDS_KEY = "shmreplay_fields"
_REQUIRED = ("obs", "action", "reward", "next_obs")
_STANDARD = {*_REQUIRED, *NUMERIC_ROLES}


def from_minari(
    dataset: Any,
    fields: Mapping[str, Any] | None = None,
    *,
    capacity: int | None = None,
    name: str | None = None,
    priority: Proportional | Rank | None = None,
    persist: bool = False,
    directory: Directory = None,
    seed: int | None = None,
) -> ReplayBuffer:
    """A new buffer with the steps of a `MinariDataset`, or of the local one with this id.

    By default `fields` are those that `to_minari` wrote, or else those of `fields_for(dataset)`,
    widened where a value would be rounded. Other names are looked up in the episodes' `infos`.
    `capacity` defaults to the number of steps. The other arguments are those of `ReplayBuffer`.
    """
    if isinstance(dataset, str):
        dataset = _local_dataset(dataset)
    if not isinstance(dataset, _minari.MinariDataset):
        raise TypeError(f"dataset must be a MinariDataset or a local one's id, got {dataset!r}")
    if not (steps := dataset.total_steps):
        raise EmptyError(f"the dataset {dataset.id!r} has no steps to read")
    schema = _schema_of(dataset) if fields is None else Schema(fields)
    buffer = ReplayBuffer(
        steps if capacity is None else capacity,
        _with_room_for_starts(schema, dataset.total_episodes / steps),
        name=name,
        priority=priority,
        persist=persist,
        directory=directory,
        seed=seed,
    )
    try:
        for episode in dataset:
            buffer.extend(_rows(episode, schema))
            buffer.end_episode()
        if len(buffer) < min(steps, buffer.capacity):
            raise SchemaError(
                f"only {len(buffer):,} of the {steps:,} steps fit, since the observations do not "
                "overlap as stack= and axis= say. Correct those, or declare a plain Field."
            )
    except BaseException:
        buffer.unlink()
        buffer.close()
        raise
    return buffer


def to_minari(buffer: ReplayBuffer, dataset_id: str, env: Any = None, **options: Any) -> Any:
    """Write the finished episodes as a new local `MinariDataset`, one at a time, and return it.

    The spaces are those of `env`, or `observation_space` and `action_space`, or else the widest
    boxes that fit the fields. `options` go to `minari.create_dataset_from_buffers`.
    """
    schema = Schema(buffer.fields)
    _check_transitions(schema)
    folder = _new_folder(dataset_id)
    episodes = _finished_episodes(buffer)
    if not episodes:
        raise EmptyError(
            f"{buffer.name!r} holds no finished episode from its first row on. Collect more, or "
            "end the open ones with end_episode()."
        )
    try:
        arguments = _env_and_spaces(env, schema) | options
        empty = _minari.create_dataset_from_buffers(
            dataset_id, [], jpeg_encoding=False, **arguments
        )
        _check_space(empty.observation_space, "obs", schema)
        _check_space(empty.action_space, "action", schema)
        empty.storage.update_metadata({_FIELDS_KEY: schema.to_json()})
        empty.storage.update_episodes(_those_left(buffer, episodes, empty))
        dataset = _minari.MinariDataset(empty.storage)
        if not dataset.total_episodes:
            raise EmptyError("every episode was overwritten before its turn. Stop the writers.")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # Minari would refuse the id from now on.
        raise
    if missed := len(episodes) - dataset.total_episodes:
        warn(f"{missed:,} of {len(episodes):,} episodes were overwritten before their turn.")
    return dataset


def _local_dataset(dataset_id: str) -> Any:
    """Minari's own error advises a `download` argument, which `from_minari` does not have."""
    folder = _minari.storage.get_dataset_path(dataset_id)
    if not (folder / "data").exists():
        raise FileNotFoundError(
            f"no local dataset {dataset_id!r} is in {folder}. Fetch it with "
            "minari.download_dataset(), or set MINARI_DATASETS_PATH to where it is."
        )
    return _minari.load_dataset(dataset_id, download=False)


def _schema_of(dataset: Any) -> Schema:
    if declared := dataset.storage.metadata.get(_FIELDS_KEY):
        return Schema.from_json(declared)
    schema = Schema(fields_for(dataset))
    dtypes = {leaf.path: leaf.field.dtype for leaf in schema.leaves}
    for episode in dataset:
        for path, values in nested.leaves(_rows(episode, schema)):
            if path in dtypes and not _holds(dtypes[path], values):
                dtypes[path] = np.promote_types(dtypes[path], values.dtype)
    for leaf in schema.leaves:
        if twin := schema.twin(leaf):
            both = np.promote_types(dtypes[leaf.path], dtypes[twin.path])
            dtypes[leaf.path] = dtypes[twin.path] = both
    return Schema(nest((path, Field(field.shape, dtypes[path])) for path, field in schema.leaves))


def _holds(dtype: np.dtype, values: np.ndarray) -> bool:
    if values.dtype == dtype:
        return True
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(dtype), values, equal_nan=True)


def _with_room_for_starts(schema: Schema, starts_per_row: float) -> dict[str, Any]:
    """An episode may start with a whole stack of new frames, and they are not evenly spread."""

    def roomy(field: Field) -> Field:
        if not isinstance(field, Frames):
            return field
        return replace(field, spare=max(field.spare, 2 * field.stack * starts_per_row))

    return nest((path, roomy(field)) for path, field in schema.leaves)


def _rows(episode: Any, schema: Schema) -> dict[str, Any]:
    standard = {
        "obs": _sliced(episode.observations, np.s_[:-1]),
        "action": episode.actions,
        "reward": episode.rewards,
        "next_obs": _sliced(episode.observations, np.s_[1:]),
        "terminated": episode.terminations,
        "done": episode.terminations,
        "truncated": episode.truncations,
    }
    infos = episode.infos or {}
    if missing := [name for name in schema.fields if name not in standard and name not in infos]:
        raise SchemaError(
            f"fields names {missing}, but the infos of episode {episode.id} have {list(infos)}"
        )
    last_steps = np.s_[-len(episode) :]  # Not every dataset has an info for the reset.
    return {
        name: standard[name] if name in standard else _sliced(infos[name], last_steps)
        for name in schema.fields
    }


def _sliced(value: Any, steps: slice) -> Any:
    return nested.map_leaves(lambda array: np.asarray(array)[steps], value, tuples=True)


def _check_transitions(schema: Schema) -> None:
    if missing := [name for name in _REQUIRED if name not in schema.fields]:
        raise SchemaError(f"a Minari dataset needs the fields {list(_REQUIRED)}; add {missing}")
    if {schema.twin(leaf) for leaf in schema.select(["obs"])} != {*schema.select(["next_obs"])}:
        raise SchemaError("Minari has one array for 'obs' and 'next_obs'; declare them alike")
    for leaf in schema.leaves:
        if any("/" in name or name == "." for name in leaf.path):
            raise SchemaError(f"Minari would take the name {leaf.label!r} for a path; rename it")


def _new_folder(dataset_id: str) -> Any:
    """Minari makes the folder before it looks at the id."""
    try:
        _minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise ValueError(
            "dataset_id must look like 'name-v0' or 'namespace/name-v0', of letters, digits, '-' "
            f"and '_', with two or more in a namespace; got {dataset_id!r}"
        ) from None
    folder = _minari.storage.get_dataset_path(dataset_id)
    if folder.exists():
        raise FileExistsError(
            f"the dataset {dataset_id!r} exists in {folder}. Raise its version, or remove it "
            "with minari.delete_dataset()."
        )
    return folder


def _env_and_spaces(env: Any, schema: Schema) -> dict[str, Any]:
    if env is None:
        spaces = _widest_space(schema.fields["obs"]), _widest_space(schema.fields["action"])
    elif hasattr(env, "single_observation_space"):  # Minari takes no vector env.
        spaces = env.single_observation_space, env.single_action_space
    else:
        return {"env": env}
    return {"observation_space": spaces[0], "action_space": spaces[1]}


def _widest_space(field: Any) -> Any:
    if isinstance(field, Mapping):
        return _spaces.Dict({name: _widest_space(part) for name, part in field.items()})
    low, high = (0, 1) if field.dtype.kind == "b" else (-np.inf, np.inf)
    if field.dtype.kind in "iu":
        low, high = np.iinfo(field.dtype).min, np.iinfo(field.dtype).max
    return _spaces.Box(low, high, field.shape, field.dtype)


def _check_space(space: Any, name: str, schema: Schema) -> None:
    def shapes(field: Any) -> dict[str, tuple[int, ...]]:
        return {leaf.label: leaf.field.shape for leaf in Schema({name: field}).leaves}

    ours, theirs = shapes(schema.fields[name]), shapes(field_of(space, label=name))
    if ours != theirs:
        raise SchemaError(
            f"the buffer has the shapes {ours}, but the space given has {theirs}. Pass the env "
            "that was recorded, with its wrappers."
        )


def _finished_episodes(buffer: ReplayBuffer) -> list[np.ndarray]:
    """The ids of each whole episode, oldest first. Sampling them would count, and be paced."""
    context = buffer._threads.sampler().context
    finished: list[np.ndarray] = []
    open_after: dict[int, list[int]] = {}  # By the id of the last row so far.
    for ids, links in scan.live_rows(context, *context.store.live_range()):
        for row_id, (previous, marks) in zip(
            ids.tolist(), links[["previous", "marks"]].tolist(), strict=True
        ):
            episode = [] if marks & FIRST else open_after.pop(previous, None)
            if episode is None:
                continue
            episode.append(row_id)
            if marks & ENDED:
                finished.append(np.array(episode))
            else:
                open_after[row_id] = episode
    return sorted(finished, key=lambda episode: episode[0])


def _those_left(buffer: ReplayBuffer, episodes: list[np.ndarray], dataset: Any) -> Iterator[Any]:
    keys = [name for name in buffer.fields if name != "next_obs"]
    for ids in episodes:
        try:
            rows, last = buffer.get(ids, keys=keys), buffer.get(ids[-1:], keys=["next_obs"])
        except KeyError:
            continue
        yield _episode(rows, last, dataset)


def _episode(rows: Mapping[str, Any], last: Mapping[str, Any], dataset: Any) -> Any:
    unset = np.zeros(len(rows["reward"]), bool)
    terminations = rows.get("terminated", rows.get("done", unset)).astype(bool)
    truncations = rows.get("truncated", unset).astype(bool)
    if not np.all(terminations[-1].ravel() | truncations[-1].ravel()):
        truncations[-1] = True  # Minari's readers find an episode's end by its flags.
    extras = nested.leaves({name: value for name, value in rows.items() if name not in _STANDARD})
    return _minari.data_collector.EpisodeBuffer(
        observations=_joined(dataset.observation_space, rows["obs"], last["next_obs"]),
        actions=_joined(dataset.action_space, rows["action"]),
        rewards=rows["reward"],
        terminations=terminations,
        truncations=truncations,
        infos=nest((path, np.insert(array, 0, 0, axis=0)) for path, array in extras),
    )


def _joined(space: Any, *parts: Any) -> Any:
    """The parts end to end, in the dicts and tuples that the space has."""
    if isinstance(space, _spaces.Dict):
        return {key: _joined(space[key], *(part[key] for part in parts)) for key in space}
    if isinstance(space, _spaces.Tuple):
        return tuple(
            _joined(each, *(part[str(index)] for part in parts)) for index, each in enumerate(space)
        )
    return np.concatenate(parts)
