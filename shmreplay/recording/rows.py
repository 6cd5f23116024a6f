"""Joining what was known before a step with what the env answered, and storing the rows."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shmreplay.buffer import ReplayBuffer
from shmreplay.errors import ReplayError, SchemaError
from shmreplay.recording import spaces
from shmreplay.recording.autoreset import Adapter, Reset, Step
from shmreplay.schema import values
from shmreplay.schema.fields import Field
from shmreplay.schema.leaves import Leaf
from shmreplay.support import nested
from shmreplay.support.arrays import squeezed

# The fields that an env's results fill, and the part of a `Step` that each holds.
RESULT_FIELDS = {
    "next_obs": "next_obs",
    "reward": "reward",
    "terminated": "terminated",
    "done": "terminated",
    "truncated": "truncated",
}
_OBSERVATIONS = ("obs", "next_obs")
_SPACE_OF = {
    "obs": "observation_space",
    "next_obs": "observation_space",
    "action": "action_space",
    "reward": "reward_space",
}
_PRIORITY = Leaf(("priority",), Field((), "float64"))

# What the caller gave for a step: the action and the other fields, the priority, and the envs that
# it is for unless it is for all. A plain tuple, since a named one would add 5% to a step.
Request = tuple[dict[str, Any], Any, np.ndarray | None]
Transform = Callable[[dict[str, Any], Any], Mapping[str, Any]]


class RowWriter:
    """Keeps each env's latest observation, and stores a row for each real step from it."""

    def __init__(
        self,
        buffer: ReplayBuffer,
        env: Any,
        adapter: Adapter,
        info: tuple[str, ...],
        drop_truncated: bool,
        transform: Transform | None,
    ) -> None:
        self._adapter = adapter
        self._count = adapter.num_envs
        self._all = np.arange(self._count)
        self._writer = buffer.writer(self._count, autoreset=None)
        self._fields = fields = buffer.fields
        self._shapes = Shapes(fields, env)
        self.pending = PendingRequests(self._shapes, self._count)
        self._drop_truncated = drop_truncated
        self._transform = transform
        parts = {name: part for name, part in RESULT_FIELDS.items() if name in fields}
        self._results = [(name, Step._fields.index(part)) for name, part in parts.items()]
        self._info_leaves = [leaf for name in info for leaf in self._shapes.leaves[name]]
        self._stores_both_flags = {"terminated", "truncated"} <= set(parts.values())
        self._stores_obs = "obs" in fields
        paths = {frozenset(spaces.paths_of(fields[x])) for x in _OBSERVATIONS if x in fields}
        # Whether an ordinary step's values can go to the writer as they are.
        self._is_direct = not info and transform is None and len(paths) <= 1
        self._obs: Any = None
        # The envs whose observation is not known, so that their next answer is no row.
        self._unknown: np.ndarray | None = np.ones(self._count, bool)
        self.obs_is_stale = False  # The env may have moved since `_obs` was taken.
        self.ids = np.full(self._count, -1, np.int64)

    def start(self, reset: Reset) -> None:
        """Note a reset, which ends the open episodes of its envs."""
        self._writer.end_episode(reset.chosen)
        self._keep(reset.obs, reset.env_ids)
        others = False if self._unknown is None else self._unknown
        self._set_unknown(np.where(self._mask(reset.chosen), ~self._mask(reset.env_ids), others))
        self.obs_is_stale = False

    def store(self, request: Request, step: Step) -> None:
        """Store a step's rows. If they are refused, they are lost and their episodes end."""
        obs, _, _, _, _, _, ended, skipped, restarted, no_final, env_ids = step
        row, priority, action_env_ids = request
        is_ordinary = skipped is no_final is env_ids is action_env_ids is self._unknown is None
        try:
            if is_ordinary and self._is_direct:
                if self._stores_obs:
                    row["obs"] = self._obs
                for name, part in self._results:
                    row[name] = step[part]
                try:
                    self.ids = self._writer.add(row, priority=priority)
                except SchemaError:
                    self._shapes.with_env_axis(row, self._count)  # It knows more remedies.
                    raise
            else:
                self._store_some(request, step)
        except Exception:
            self.ids = np.full(self._count if env_ids is None else len(env_ids), -1, np.int64)
            self._writer.end_episode(env_ids)
            self._move_on(obs, env_ids)
            raise
        # A stored flag ends an episode by itself. A restart may lack its flag, or even its row.
        if (over := restarted if self._stores_both_flags else ended) is not None:
            self._writer.end_episode((self._all if env_ids is None else env_ids)[over])
        self._move_on(obs, env_ids)

    def lose_track(self) -> None:
        """End all episodes, since a call was cut short after the env may have moved."""
        self._unknown = np.ones(self._count, bool)
        self.ids = np.full(len(self.ids), -1, np.int64)
        self.obs_is_stale = False
        self._writer.end_episode()

    def _store_some(self, request: Request, step: Step) -> None:
        """Build a row for each env that answered, and store those that are transitions."""
        env_ids = self._all if step.env_ids is None else step.env_ids
        count = len(env_ids)
        is_real = np.ones(count, bool) if step.skipped is None else ~step.skipped
        if self._unknown is not None:
            is_real &= ~self._unknown[env_ids]
        ids = np.full(count, -1, np.int64)
        if self._transform is None and not np.count_nonzero(is_real):
            self.ids = ids
            return
        row = self._build_row(request, step, is_real)
        if self._transform is not None:
            row |= self._changes(self._transform, row, step.info, count)
            if step.skipped is not None:  # It may have cleared the flag before this reset.
                self._writer.end_episode(env_ids[step.skipped])
        if step.no_final is not None and "next_obs" in row:
            is_real &= ~self._rows_to_drop(row, is_real & step.no_final)

        _, priority, action_env_ids = request
        groups = [(is_real, priority)]
        if action_env_ids is not None:
            groups = self.pending.by_priority(env_ids, is_real)
        for mask, priority in groups:
            (positions,) = mask.nonzero()
            if not len(positions):
                continue
            envs = env_ids[positions]
            if priority is not None and np.size(priority) != 1:
                priority = self._shapes.fit(_PRIORITY, priority, self._count)[envs]
            rows = row if len(positions) == count else _take(row, positions)
            ids[positions] = self._writer.add(rows, priority=priority, env_ids=envs)
        self.ids = ids

    def _build_row(self, request: Request, step: Step, is_real: np.ndarray) -> dict[str, Any]:
        """The known fields of the envs that answered. The arrays may be the env's own."""
        given, _, action_env_ids = request
        if action_env_ids is not None:
            given = self.pending.values_for(step.env_ids, is_real)
        if self._stores_obs:
            given = given | {"obs": self._obs}
        row = self._shapes.with_env_axis(given, self._count)
        if step.env_ids is not None:
            row = _take(row, step.env_ids)
        results = {name: step[part] for name, part in self._results}
        row |= self._shapes.with_env_axis(results, len(is_real))
        if step.no_final is not None and "next_obs" in row:
            # A terminated step needs none, and must not show the next episode: it repeats `obs`.
            envs = self._all if step.env_ids is None else step.env_ids
            before = self._shapes.with_env_axis({"next_obs": self._obs}, self._count)
            row["next_obs"] = nested.map_leaves(np.copy, row["next_obs"])
            for path, part in nested.leaves(before):
                nested.at(row, path)[step.no_final] = part[envs[step.no_final]]
        if self._info_leaves:
            row |= nested.nest((x.path, self._info(step, x, is_real)) for x in self._info_leaves)
        return row

    def _info(self, step: Step, leaf: Leaf, is_real: np.ndarray) -> np.ndarray:
        """A field's values from `info`. An env that only reset need not give one."""

        def read(positions: np.ndarray) -> np.ndarray:
            found = self._adapter.info_values(step, leaf.path, positions)
            return self._shapes.fit(leaf, found, len(positions))

        (real,) = is_real.nonzero()
        if len(real) == len(is_real):
            return read(real)
        found = read(real) if len(real) else np.zeros((0, *leaf.field.shape), leaf.field.dtype)
        column = np.zeros((len(is_real), *leaf.field.shape), found.dtype)
        column[real] = found
        if self._transform is not None:
            with contextlib.suppress(SchemaError):
                column[~is_real] = read(np.flatnonzero(~is_real))
        return column

    def _changes(
        self, transform: Transform, row: dict[str, Any], info: Any, count: int
    ) -> dict[str, Any]:
        """The fields other than the observations, as the user's function leaves them."""
        # It gets copies, so that it can keep or edit them without touching the env's results.
        shown = {name: self._shapes.copy(name, value) for name, value in row.items()}
        observations = {name: shown[name] for name in _OBSERVATIONS if name in shown}
        frozen = dict(nested.leaves(observations))
        for array in frozen.values():
            array.flags.writeable = False
        returned = transform(shown, info)
        if not isinstance(returned, Mapping):
            raise TypeError(
                f"transform must return a mapping of the fields to change, or {{}}; got "
                f"{type(returned).__name__}. This step was not stored."
            )
        for name, value in returned.items():
            if name not in self._fields:
                raise SchemaError(
                    f"transform returned {name!r}, but the buffer's fields are "
                    f"{list(self._fields)}. This step was not stored."
                )
            if isinstance(value, Mapping) and isinstance(shown.get(name), Mapping):
                value = nested.nest([*nested.leaves(shown[name]), *nested.leaves(value)])
            shown[name] = value
        observations = {name: shown[name] for name in _OBSERVATIONS if name in shown}
        if any(value is not frozen.get(path) for path, value in nested.leaves(observations)):
            raise SchemaError(
                "transform cannot change the observations, since the policy must see what is "
                "stored. Wrap the env instead. This step was not stored."
            )
        if missing := [name for name in self._fields if name not in shown and name not in row]:
            raise SchemaError(
                f"the fields {missing} were neither passed as keywords nor returned by transform. "
                "This step was not stored."
            )
        changed = {name: value for name, value in shown.items() if name not in observations}
        return self._shapes.with_env_axis(changed, count)

    def _rows_to_drop(self, row: dict[str, Any], no_final: np.ndarray) -> np.ndarray:
        """Those of the rows without a final observation that a learner would bootstrap from."""
        terminated = row.get("terminated", row.get("done"))
        if terminated is not None:
            no_final = no_final & ~terminated.reshape(len(no_final), -1).all(axis=1)
        if no_final.any() and not self._drop_truncated:
            raise ReplayError(
                f"an episode of {self._adapter.name} was truncated, or is not stored as terminated,"
                " and its final observation is not available. This step was not stored. "
                f"{self._adapter.finals.remedy()} Or pass drop_truncated=True to leave out the "
                "last step of such episodes, with its reward."
            )
        return no_final

    def _move_on(self, obs: Any, env_ids: np.ndarray | None) -> None:
        old = self._obs
        arrays = env_ids is None and type(old) is type(obs) is np.ndarray
        if arrays and old.shape == obs.shape and old.dtype == obs.dtype:
            old[...] = obs  # The cache still holds this memory.
        else:
            self._keep(obs, env_ids)
        if self._unknown is not None:
            self._set_unknown(self._unknown & ~self._mask(env_ids))
        self.obs_is_stale = False

    def _keep(self, obs: Any, env_ids: np.ndarray | None) -> None:
        if env_ids is None:
            self._obs = obs.copy() if type(obs) is np.ndarray else obs  # Else it is a snapshot.
            return
        if self._obs is None:
            self._obs = nested.map_leaves(
                lambda part: np.zeros((self._count, *part.shape[1:]), part.dtype), obs
            )
        for path, part in nested.leaves(obs):
            nested.at(self._obs, path)[env_ids] = part

    def _mask(self, env_ids: np.ndarray | None) -> np.ndarray:
        mask = np.zeros(self._count, bool)
        mask[slice(None) if env_ids is None else env_ids] = True
        return mask

    def _set_unknown(self, mask: np.ndarray) -> None:
        self._unknown = mask if mask.any() else None


class Shapes:
    """Gives values their fields' shapes behind an env axis, or explains why they do not fit."""

    def __init__(self, fields: dict[str, Any], env: Any) -> None:
        self._fields = fields
        self._env = env
        self.leaves = {
            name: [Leaf(*leaf) for leaf in nested.leaves(field, (name,))]
            for name, field in fields.items()
        }

    def split(self, name: str, value: Any) -> list[tuple[Leaf, Any]]:
        """Each declared array of a field, with its value."""
        leaves = self.leaves[name]
        if name in _OBSERVATIONS:  # Each may declare parts that the other does not.
            parts = [spaces.part_at(value, leaf.path[1:]) for leaf in leaves]
        else:
            parts = values.flatten({name: self._fields[name]}, {name: value}, [])
        return list(zip(leaves, parts, strict=True))

    def with_env_axis(self, given: Mapping[str, Any], count: int) -> dict[str, Any]:
        row: dict[str, Any] = {}
        for name, value in given.items():
            field = self._fields[name]
            if type(field) is dict:
                parts = self.split(name, value)
                row |= nested.nest((leaf.path, self.fit(leaf, x, count)) for leaf, x in parts)
            elif type(value) is np.ndarray and value.shape == (count, *field.shape):
                row[name] = value
            else:
                row[name] = self.fit(self.leaves[name][0], value, count)
        return row

    def fit(self, leaf: Leaf, value: Any, count: int) -> np.ndarray:
        if value is values.OMITTED:
            return values.convert(leaf, value, (count,))
        array, shape = values.field_array(leaf, value), (count, *leaf.field.shape)
        if array.shape == shape or squeezed(array.shape) == squeezed(shape):
            return array.reshape(shape)
        expected = f"{shape} for {count} envs" if count > 1 else leaf.field.shape
        got = f"a {type(value).__name__}" if isinstance(value, Mapping) else array.shape
        raise SchemaError(
            f"field {leaf.label!r} expects shape {expected}, got {got}. {self._remedy(leaf)}"
        ) from None

    def copy(self, name: str, value: Any) -> Any:
        """A copy that is float where its field is, though the env gave whole numbers."""
        field = self._fields[name]
        if type(field) is dict:
            return nested.map_leaves(np.copy, value)
        is_whole = field.dtype.kind == "f" and value.dtype.kind in "biu"
        return value.astype(np.result_type(value, field.dtype)) if is_whole else value.copy()

    def _remedy(self, leaf: Leaf) -> str:
        reshape = "Reshape the value, or declare the field with the shape that one env gives."
        if leaf.path[0] not in _SPACE_OF:
            return reshape
        try:
            from_spaces = spaces.part_at(spaces.fields_for(self._env), leaf.path)
        except (SchemaError, TypeError):
            return reshape
        if getattr(from_spaces, "shape", None) != leaf.field.shape:
            return "The env's spaces differ from it; declare the fields with fields_for(env)."
        return (
            f"The field follows the env's {_SPACE_OF[leaf.path[0]]}, which the value does not fit. "
            "Correct the space or the value, or declare the field with the shape that one env "
            "gives."
        )


class PendingRequests:
    """What the caller gave for each env of a pool whose step is under way."""

    def __init__(self, shapes: Shapes, count: int) -> None:
        self._shapes = shapes
        self._count = count
        self._values: dict[str, Any] = {}
        self._has_value: dict[str, np.ndarray] = {}  # A field that `transform` fills may lack one.
        self._priorities = np.zeros(count)
        self._has_priority = np.zeros(count, bool)

    def put(self, env_ids: np.ndarray, given: Mapping[str, Any], priority: Any) -> None:
        for name, value in given.items():
            if name not in self._values:
                self._has_value[name] = np.zeros(self._count, bool)
                self._values |= nested.nest(
                    (path, np.zeros((self._count, *field.shape), field.dtype))
                    for path, field in self._shapes.leaves[name]
                )
            for leaf, part in self._shapes.split(name, value):
                array = values.convert(leaf, part, env_ids.shape)
                nested.at(self._values, leaf.path)[env_ids] = array
        for name, mask in self._has_value.items():
            mask[env_ids] = name in given
        self._has_priority[env_ids] = priority is not None
        if priority is not None:
            rows = () if np.size(priority) == 1 else env_ids.shape
            self._priorities[env_ids] = values.convert(_PRIORITY, priority, rows)

    def values_for(self, env_ids: np.ndarray | None, is_real: np.ndarray) -> dict[str, Any]:
        """All envs' values of the fields that were given for each real step of an answer."""
        envs = is_real if env_ids is None else env_ids[is_real]
        return {name: x for name, x in self._values.items() if self._has_value[name][envs].all()}

    def by_priority(self, env_ids: np.ndarray, mask: np.ndarray) -> list[tuple[np.ndarray, Any]]:
        """The part of a mask that got no priority, and the rest with all envs' priorities."""
        has_one = self._has_priority[env_ids]
        return [(mask & ~has_one, None), (mask & has_one, self._priorities)]


def _take(row: dict[str, Any], positions: np.ndarray) -> dict[str, Any]:
    return {
        name: _take(value, positions) if type(value) is dict else value.take(positions, axis=0)
        for name, value in row.items()
    }
