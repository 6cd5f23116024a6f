"""Minari datasets into buffers, and buffers' finished episodes into datasets.

An episode of T rows is T + 1 observations there. Fields that Minari has no place for go in
`infos`, whose first entry belongs to the reset, and the declarations go in the metadata.
"""

import functools
import itertools
import math
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from shmreplay.buffer import ReplayBuffer, merge
from shmreplay.errors import EmptyError, FormatError, SchemaError
from shmreplay.integrations import filling
from shmreplay.memory.names import Directory
from shmreplay.recording.spaces import field_of
from shmreplay.schema.fields import Field
from shmreplay.schema.leaves import Leaf, Schema, is_scaled
from shmreplay.schema.roles import NUMERIC_ROLES
from shmreplay.settings import Proportional, Rank
from shmreplay.store.walk import Walk
from shmreplay.support import checks, nested
from shmreplay.support.arrays import squeezed
from shmreplay.support.nested import Path, nest
from shmreplay.support.text import printable

if TYPE_CHECKING:
    from gymnasium import Env
    from gymnasium.envs.registration import EnvSpec
    from gymnasium.vector import VectorEnv
    from minari import MinariDataset

__all__ = ["from_minari", "to_minari"]

_minari: Any = checks.optional_module("minari", "minari")
_spaces: Any = checks.optional_module("gymnasium.spaces", "minari")

_FIELDS_KEY = "shmreplay_fields"
_REQUIRED = ("obs", "action", "reward", "next_obs")
_STANDARD = {*_REQUIRED, *NUMERIC_ROLES}
_PART_OF = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "next_obs": "observations",
    "terminated": "terminations",
    "done": "terminations",
    "truncated": "truncations",
}


def from_minari(
    dataset: "MinariDataset | str",
    fields: Mapping[str, Any] | None = None,
    *,
    capacity: int | None = None,
    name: str | None = None,
    priority: Proportional | Rank | None = None,
    persist: bool = False,
    directory: Directory = None,
    seed: int | None = None,
) -> ReplayBuffer:
    """Read the steps of a Minari dataset into a new buffer, one episode at a time.

    Args:
        dataset: A `MinariDataset`, or the id of a local one. Nothing is downloaded.
        fields: The buffer's fields. By default they are those that `to_minari` wrote, or else the
            six usual ones, with float32 rewards. Parts of a nested observation that are not
            declared are left out, and other names are read from `infos`. A mutable field that is
            not there is zero.
        capacity: By default, the number of steps. A smaller one keeps the last steps.
        name: What other processes attach to the buffer by.
        priority: How to prioritize draws. By default they are uniform.
        persist: Keep the buffer after this process has closed it, until `unlink()`.
        directory: Keep the buffer in a file there, in place of shared memory.
        seed: Fixes the draws of the returned object.

    Returns:
        The new buffer. If an error is raised, none is left behind.

    Raises:
        FileNotFoundError: No local dataset has this id.
        SchemaError: A value is missing or does not fit its field. The message names the episode.
        FormatError: An episode is damaged.
        EmptyError: The dataset has no steps.
    """
    if isinstance(dataset, str):
        dataset = _local_dataset(dataset)
    if not isinstance(dataset, _minari.MinariDataset):
        raise TypeError(f"dataset must be a MinariDataset or a local one's id, got {dataset!r}")
    if not (steps := dataset.total_steps):
        raise EmptyError(f"the dataset {dataset.id!r} has no steps to read")
    schema = _schema_of(dataset) if fields is None else Schema(fields)
    where: dict[str, Any] = {"name": name, "persist": persist, "directory": directory}
    with filling.new_buffer(
        schema, steps, capacity, priority=priority, seed=seed, **where
    ) as buffer:
        for episode in _episodes(dataset):
            describe = functools.partial(_describe, episode.id)
            filling.store(buffer, _steps_of(episode, schema), describe)
            buffer.end_episode()
    return buffer


def to_minari(
    buffer: ReplayBuffer,
    dataset_id: str,
    env: "Env | VectorEnv | EnvSpec | str | None" = None,
    **options: Any,
) -> "MinariDataset":
    """Write the finished episodes as a new local Minari dataset, one at a time.

    Writers may go on meanwhile. They wait before they overwrite a row that is still to be written.
    Actions that are stored scaled, for SAC or TD3, are written within the action space's bounds.

    Args:
        buffer: It needs `obs`, `action`, `reward` and `next_obs`. Other fields go in `infos`.
        dataset_id: The new dataset's id, such as `"cartpole/dqn-v0"`.
        env: The env that was recorded, or its id or spec. Without it or the options
            `observation_space` and `action_space`, each space is the widest `Box` that fits.
        **options: Passed to `minari.create_dataset_from_buffers`, such as `author`.

    Returns:
        The dataset. If an error is raised, none is left behind.

    Raises:
        FileExistsError: A dataset has this id already. It is never replaced.
        EmptyError: No finished episode is stored from its first row on.
        SchemaError: A field is missing, or does not fit the spaces.
        ValueError: `dataset_id` does not have Minari's form.
    """
    schema = Schema(buffer.fields)
    _check_transitions(schema)
    folder = _new_folder(dataset_id)
    with Walk(buffer._handle.sequential_context()) as walk:
        episodes = walk.episodes()
        if (first := next(episodes, None)) is None:
            raise EmptyError(
                f"{buffer.name!r} holds no finished episode from its first row on. Collect more, "
                "or end the open ones with end_episode()."
            )
        try:
            empty = _empty_dataset(dataset_id, schema, _env_and_spaces(env, schema) | options)
            empty.storage.update_episodes(
                _episode(merge.fetch(buffer._handle, ids), schema, empty)
                for ids in itertools.chain([first], episodes)
            )
            return _minari.MinariDataset(empty.storage)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)  # Minari would refuse the id from now on.
            raise


def _empty_dataset(dataset_id: str, schema: Schema, arguments: dict[str, Any]) -> Any:
    empty = _minari.create_dataset_from_buffers(dataset_id, [], jpeg_encoding=False, **arguments)
    _check_space(empty.observation_space, "obs", schema)
    _check_space(empty.action_space, "action", schema)
    if _is_arrow(empty):
        _check_arrow(schema, empty)
    if _unscales(schema, empty):
        schema = Schema(schema.fields | {"action": replace(schema.fields["action"])})  # Unmarked.
    empty.storage.update_metadata({_FIELDS_KEY: schema.to_json()})
    return empty


def _local_dataset(dataset_id: str) -> "MinariDataset":
    """Minari's own error advises a `download` argument, which `from_minari` does not have."""
    folder = _minari.storage.get_dataset_path(dataset_id)
    if not (folder / "data").exists():
        raise FileNotFoundError(
            f"no local dataset {dataset_id!r} is in {printable(str(folder))}. Fetch it "
            "with minari.download_dataset(), or set MINARI_DATASETS_PATH to where it is."
        )
    return _minari.load_dataset(dataset_id, download=False)


def _schema_of(dataset: Any) -> Schema:
    declared = dataset.storage.metadata.get(_FIELDS_KEY)
    return Schema.from_json(declared) if declared else _usual_schema(dataset)


def _describe(episode_id: int, step: int) -> str:
    return f"episode {episode_id}, step {step:,}"


def _episodes(dataset: Any) -> Iterator[Any]:
    """Those that have a step."""
    reader = iter(dataset)
    for index in dataset.episode_indices:
        try:
            episode = next(reader)
        except (OSError, KeyError) as error:
            raise FormatError(
                f"episode {index} of {dataset.id!r} cannot be read ({error}). Fetch the dataset "
                "again, or remove the episode from dataset.episode_indices."
            ) from error
        if len(episode):
            yield episode


def _steps_of(episode: Any, schema: Schema) -> filling.Steps:
    """The declared fields of each step. Whatever else the episode holds is not looked at."""
    count = len(episode)
    steps = {}
    for leaf in schema.leaves:
        name, *rest = leaf.path
        part, path = (_PART_OF[name], tuple(rest)) if name in _PART_OF else ("infos", leaf.path)
        array = _array_at(episode, part, path, leaf)
        # Not every dataset has an info for the reset.
        lengths = {"observations": [count + 1], "infos": [count, count + 1]}.get(part, [count])
        if len(array) not in lengths:
            raise SchemaError(
                f"episode {episode.id} has {count:,} rewards, so {leaf.label!r} needs "
                f"{lengths[-1]:,} entries in its {part}, but there are {len(array):,}. Leave the "
                "episode out with dataset.filter_episodes()."
            )
        steps[leaf.path] = array[:-1] if name == "obs" else array[-count:]
    return steps


def _array_at(episode: Any, part: str, path: Path, leaf: Leaf) -> np.ndarray:
    value = getattr(episode, part)
    found = dict(nested.leaves({} if value is None else value, tuples=True))
    if leaf.field.mutable and filling.is_absent(path, found):
        return filling.zeros(leaf, len(episode))
    if path not in found:
        raise SchemaError(
            f"fields names {[leaf.label]}, but the {part} of episode {episode.id} have "
            f"{['.'.join(other) or 'one array' for other in found]}"
        )
    return np.atleast_1d(found[path])


def _usual_schema(dataset: Any) -> Schema:
    """The fields of `fields_for`, widened where a value would change.

    Rewards and actions often come as float64. They are rounded as a `Recorder` rounds them.
    """
    first = next(_episodes(dataset))
    obs = _field_of(dataset.observation_space, "obs")
    fields = {
        "obs": obs,
        "action": _field_of(dataset.action_space, "action"),
        "reward": Field(squeezed(first.rewards.shape[1:])),
        "next_obs": obs,
        "terminated": Field(squeezed(first.terminations.shape[1:]), bool),
        "truncated": Field(squeezed(first.truncations.shape[1:]), bool),
    }
    schema = Schema({name: field for name, field in fields.items() if field})
    dtypes = {leaf.path: leaf.field.dtype for leaf in schema.leaves}
    for episode in _episodes(dataset):
        for path, values in _steps_of(episode, schema).items():
            is_rounded = path[0] in ("action", "reward") and dtypes[path].kind == "f"
            if not is_rounded and _would_round(dtypes[path], values):
                dtypes[path] = np.promote_types(dtypes[path], values.dtype)
    for leaf in schema.leaves:
        if twin := schema.twin(leaf):
            both = np.promote_types(dtypes[leaf.path], dtypes[twin.path])
            dtypes[leaf.path] = dtypes[twin.path] = both
    return Schema(nest((path, Field(field.shape, dtypes[path])) for path, field in schema.leaves))


def _would_round(dtype: np.dtype, values: np.ndarray) -> bool:
    if values.dtype == dtype or values.dtype.kind not in "biuf":
        return False
    with np.errstate(all="ignore"):
        return not np.array_equal(values.astype(dtype), values, equal_nan=True)


def _field_of(space: Any, name: str) -> Any:
    """The fields for those parts of a space that hold numbers, which is `{}` if it is empty."""
    parts = dict(nested.leaves(_plain(space)))
    odd = [path for path, part in parts.items() if part.shape is None]
    usable = [path for path, part in parts.items() if path not in odd and math.prod(part.shape)]
    if not usable:
        return field_of(space, label=name)  # It refuses a space that is not empty.
    filling.warn_left_out([(name, *path) for path in odd])
    return nest((path, field_of(parts[path], label=".".join((name, *path)))) for path in usable)


def _plain(space: Any) -> Any:
    """The space with dicts in place of each `Dict` and `Tuple`."""
    if isinstance(space, _spaces.Dict | _spaces.Tuple):
        return {name: _plain(part) for name, part in _parts_of(space).items()}
    return space


def _parts_of(space: Any) -> dict[str, Any]:
    """The spaces in a `Dict` or `Tuple`, under the names of their fields."""
    parts = space.items() if isinstance(space, _spaces.Dict) else enumerate(space)
    return {str(name): part for name, part in parts}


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
            f"the dataset {dataset_id!r} exists in {printable(str(folder))}. Raise its version, "
            "or remove it with minari.delete_dataset()."
        )
    return folder


def _env_and_spaces(env: Any, schema: Schema) -> dict[str, Any]:
    if env is None:
        spaces = _widest_space(schema.fields["obs"]), _widest_space(schema.fields["action"])
        return {"observation_space": spaces[0], "action_space": spaces[1]}
    is_vector = hasattr(env, "single_observation_space")
    arguments = {} if is_vector else {"env": env}  # Minari takes no vector env.
    for argument, name in (("observation_space", "obs"), ("action_space", "action")):
        space = getattr(env, f"single_{argument}" if is_vector else argument, None)
        if space is not None:  # For an id or a spec, Minari makes the env.
            arguments[argument] = _declared_part(space, schema.fields[name])
    return arguments


def _declared_part(space: Any, field: Any) -> Any:
    """The space without the parts that the buffer leaves out."""
    if not isinstance(field, Mapping) or not isinstance(space, _spaces.Dict | _spaces.Tuple):
        return space
    parts = _parts_of(space)
    kept = [(key, _declared_part(part, field[key])) for key, part in parts.items() if key in field]
    if isinstance(space, _spaces.Tuple) and len(kept) == len(parts):
        return _spaces.Tuple(part for _, part in kept)
    return _spaces.Dict(kept) if kept else space


def _widest_space(field: Any) -> Any:
    if isinstance(field, Mapping):
        return _spaces.Dict({name: _widest_space(part) for name, part in field.items()})
    low, high = (0, 1) if field.dtype.kind == "b" else (-np.inf, np.inf)
    if field.dtype.kind in "iu":
        low, high = np.iinfo(field.dtype).min, np.iinfo(field.dtype).max
    return _spaces.Box(low, high, field.shape, field.dtype)


def _check_space(space: Any, name: str, schema: Schema) -> None:
    def shapes(field: Any) -> dict[str, tuple[int, ...]]:
        return {".".join(path): part.shape for path, part in nested.leaves(field, (name,))}

    ours, theirs = shapes(schema.fields[name]), shapes(field_of(space, label=name))
    if ours != theirs:
        raise SchemaError(
            f"the buffer has the shapes {ours}, but the space given has {theirs}. Pass the env "
            "that was recorded, with its wrappers."
        )


def _is_arrow(dataset: Any) -> bool:
    return dataset.storage.FORMAT in ("arrow", "parquet")


def _check_arrow(schema: Schema, dataset: Any) -> None:
    """Those formats have one reward a step, and store each array in the dtype of its space."""
    remedy = f"which the {dataset.storage.FORMAT} format cannot hold. Pass data_format='hdf5'."
    for leaf in (schema.reward, *schema.flags):
        if leaf and leaf.size > 1:
            raise SchemaError(f"{leaf.label!r} has several values for each step, {remedy}")
    for name, space in (("obs", dataset.observation_space), ("action", dataset.action_space)):
        for path, part in nested.leaves(field_of(space), (name,)):
            leaf = schema.by_path[path]
            if not np.can_cast(leaf.field.dtype, part.dtype):
                raise SchemaError(
                    f"{leaf.label!r} is {leaf.field.dtype} in a space of {part.dtype}, {remedy}"
                )


def _unscales(schema: Schema, dataset: Any) -> bool:
    """Whether the buffer has actions in [-1, 1], as for SAC, and the dataset's space has others."""
    space = dataset.action_space
    if not (is_scaled(schema.fields["action"]) and isinstance(space, _spaces.Box)):
        return False
    return space.is_bounded() and bool(np.any(space.low != -1) or np.any(space.high != 1))


def _episode(rows: Mapping[str, Any], schema: Schema, dataset: Any) -> Any:
    actions, space = rows["action"], dataset.action_space
    if _unscales(schema, dataset):
        half = space.high / 2 - space.low / 2
        actions = np.clip(space.low + half + actions * half, space.low, space.high)
    last = nested.map_leaves(lambda array: array[-1:], rows["next_obs"])
    unset = np.zeros(len(rows["reward"]), bool)
    terminations = rows.get("terminated", rows.get("done", unset)).astype(bool)
    truncations = rows.get("truncated", unset).astype(bool)
    if not np.all(terminations[-1].ravel() | truncations[-1].ravel()):
        truncations[-1] = True  # Minari's readers find an episode's end by its flags.
    others = nested.leaves({name: value for name, value in rows.items() if name not in _STANDARD})
    infos: dict[Path, Any] = {path: np.insert(array, 0, 0, axis=0) for path, array in others}
    if is_arrow := _is_arrow(dataset):  # Minari cannot read back an info that is a flat array.
        infos = {path: list(array) if array.ndim == 1 else array for path, array in infos.items()}
    return _minari.data_collector.EpisodeBuffer(
        observations=_joined(dataset.observation_space, is_arrow, rows["obs"], last),
        actions=_joined(space, is_arrow, actions),
        rewards=rows["reward"],
        terminations=terminations,
        truncations=truncations,
        infos=nest(infos.items()),
    )


def _joined(space: Any, cast: bool, *parts: Any) -> Any:
    """The parts end to end, in the dicts and tuples that the space has, and maybe its dtype."""
    if not isinstance(space, _spaces.Dict | _spaces.Tuple):
        return np.concatenate(parts, dtype=space.dtype if cast else None, casting="unsafe")
    joined = {
        name: _joined(each, cast, *(part[name] for part in parts))
        for name, each in _parts_of(space).items()
    }
    return joined if isinstance(space, _spaces.Dict) else tuple(joined.values())
