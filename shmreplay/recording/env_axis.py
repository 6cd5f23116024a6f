"""Values with one entry for each of several envs: taking some of them, and keeping them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shmreplay.errors import SchemaError
from shmreplay.recording import snapshots, spaces
from shmreplay.schema import values
from shmreplay.schema.fields import Field
from shmreplay.schema.leaves import Leaf
from shmreplay.support import nested
from shmreplay.support.arrays import squeezed
from shmreplay.support.nested import Path

_PRIORITY = Leaf(("priority",), Field((), "float64"))
_FROM_SPACES = {
    "obs": "observation_space",
    "next_obs": "observation_space",
    "action": "action_space",
    "reward": "reward_space",
}
_OBSERVATIONS = ("obs", "next_obs")


class EnvAxis:
    """Takes some envs' values out of those of a step, and explains a value that does not fit."""

    def __init__(self, fields: dict[str, Any], env: Any) -> None:
        self._fields = fields
        self._env = env
        self._leaves = {
            name: [Leaf(*leaf) for leaf in nested.leaves(field, (name,))]
            for name, field in fields.items()
        }

    def leaves(self, given: Mapping[str, Any]) -> list[tuple[Leaf, Any]]:
        """Each declared array of the named fields, with its value."""
        pairs: list[tuple[Leaf, Any]] = []
        for name, value in given.items():
            leaves = self._leaves[name]
            if name in _OBSERVATIONS:  # Each may declare parts that the other does not.
                parts = [snapshots.part(value, leaf.path[1:]) for leaf in leaves]
            else:
                parts = values.flatten({name: self._fields[name]}, {name: value}, [])
            pairs += zip(leaves, parts, strict=True)
        return pairs

    def pick(self, given: Mapping[str, Any], count: int, places: np.ndarray) -> dict[str, Any]:
        """Copies of the entries at `places`, from values for `count` envs."""
        picked = {}
        for name, value in given.items():
            field = self._fields[name]
            is_flat = type(value) is np.ndarray and type(field) is not dict
            if is_flat and value.shape == (count, *field.shape):
                picked[name] = value.take(places, axis=0)
            else:
                picked |= nested.nest(
                    (leaf.path, self._shaped(leaf, part, count)[places])
                    for leaf, part in self.leaves({name: value})
                )
        return picked

    def pick_priority(self, priority: Any, count: int, places: np.ndarray) -> Any:
        if priority is None or np.size(priority) == 1:
            return priority
        return self._shaped(_PRIORITY, priority, count)[places]

    def _shaped(self, leaf: Leaf, value: Any, count: int) -> np.ndarray:
        if value is values.OMITTED:
            return values.convert(leaf, value, (count,))
        array, shape = values.field_array(leaf, value), (count, *leaf.field.shape)
        if array.shape == shape or squeezed(array.shape) == squeezed(shape):
            return array.reshape(shape)
        expected = f"{shape} for {count} envs" if count > 1 else leaf.field.shape
        got = f"a {type(value).__name__}" if isinstance(value, Mapping) else array.shape
        raise SchemaError(
            f"field {leaf.label!r} expects shape {expected}, got {got}. "
            + self._remedy(leaf.path, leaf.field)
        ) from None

    def _remedy(self, path: Path, field: Field) -> str:
        reshape = "Reshape the value, or declare the field with the shape that one env gives."
        if path[0] not in _FROM_SPACES:
            return reshape
        try:
            from_spaces = snapshots.part(spaces.fields_for(self._env), path)
        except (SchemaError, TypeError):
            return reshape
        if getattr(from_spaces, "shape", None) != field.shape:
            return "The env's spaces differ from it; declare the fields with fields_for(env)."
        return (
            f"The field follows the env's {_FROM_SPACES[path[0]]}, which the value does not fit. "
            "Correct the space or the value, or declare the field with the shape that one env "
            "gives."
        )


class Waiting:
    """What the caller gave for each env whose step is under way, as values for all envs."""

    def __init__(self, axis: EnvAxis, count: int) -> None:
        self._axis = axis
        self._count = count
        self._priorities = np.zeros(count)
        self._has_priority = np.zeros(count, bool)
        self.values: dict[str, Any] = {}

    def put(self, env_ids: np.ndarray, given: Mapping[str, Any], priority: Any) -> None:
        leaves = self._axis.leaves(given)
        if not self.values:
            self.values = nested.nest(
                (path, np.zeros((self._count, *field.shape), field.dtype))
                for (path, field), _ in leaves
            )
        for leaf, value in leaves:
            nested.at(self.values, leaf.path)[env_ids] = values.convert(leaf, value, env_ids.shape)
        self._has_priority[env_ids] = priority is not None
        if priority is not None:
            rows = () if np.size(priority) == 1 else env_ids.shape
            self._priorities[env_ids] = values.convert(_PRIORITY, priority, rows)

    def by_priority(self, env_ids: np.ndarray, places: np.ndarray) -> list[tuple[np.ndarray, Any]]:
        """The places whose envs got no priority, and the others with all envs' priorities."""
        has_one = self._has_priority[env_ids[places]]
        return [(places[~has_one], None), (places[has_one], self._priorities)]
