"""The steps of a Minari dataset as rows, and the fields that hold them."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmreplay.errors import FormatError, SchemaError
from shmreplay.integrations.datasets.filling import Steps, is_absent, warn_left_out, zeros
from shmreplay.recording.spaces import field_of
from shmreplay.schema.fields import Field
from shmreplay.schema.leaves import Leaf, Schema
from shmreplay.support import checks, nested
from shmreplay.support.arrays import squeezed
from shmreplay.support.nested import Path, nest

_spaces: Any = checks.optional_module("gymnasium.spaces", "minari")

_PART_OF = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "next_obs": "observations",
    "terminated": "terminations",
    "done": "terminations",
    "truncated": "truncations",
}


def episodes(dataset: Any) -> Iterator[Any]:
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


def steps_of(episode: Any, schema: Schema) -> Steps:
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
    if leaf.field.mutable and is_absent(path, found):
        return zeros(leaf, len(episode))
    if path not in found:
        raise SchemaError(
            f"fields names {[leaf.label]}, but the {part} of episode {episode.id} have "
            f"{['.'.join(other) or 'one array' for other in found]}"
        )
    return np.atleast_1d(found[path])


def usual_schema(dataset: Any) -> Schema:
    """The six usual fields less those of an empty space, widened where a value would be rounded."""
    first = next(episodes(dataset))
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
    for episode in episodes(dataset):
        for path, values in steps_of(episode, schema).items():
            if _would_round(dtypes[path], values):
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
    warn_left_out([(name, *path) for path in odd])
    return nest((path, field_of(parts[path], label=".".join((name, *path)))) for path in usable)


def _plain(space: Any) -> Any:
    """The space with dicts in place of each `Dict` and `Tuple`."""
    if isinstance(space, _spaces.Dict | _spaces.Tuple):
        return {name: _plain(part) for name, part in parts_of(space).items()}
    return space


def parts_of(space: Any) -> dict[str, Any]:
    """The spaces in a `Dict` or `Tuple`, under the names of their fields."""
    parts = space.items() if isinstance(space, _spaces.Dict) else enumerate(space)
    return {str(name): part for name, part in parts}
