"""All the fields of a row: their nesting, and the names that have a role."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from shmreplay.errors import SchemaError
from shmreplay.schema import roles
from shmreplay.schema.fields import MAX_ROW_BYTES, Field, Frames
from shmreplay.schema.roles import FLAGS, NEXT_PREFIX, NUMERIC_ROLES, RESERVED_NAMES
from shmreplay.support.nested import Path, nest

MAX_FIELDS = 4096
MAX_NESTING = 16
MAX_NAME_LENGTH = 256


class Leaf(NamedTuple):
    """A field and the names that lead to it."""

    path: Path
    field: Field

    @property
    def label(self) -> str:
        return ".".join(self.path)

    @property
    def size(self) -> int:
        return math.prod(self.field.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.field.dtype.itemsize

    @property
    def is_compressed(self) -> bool:
        return isinstance(self.field, Frames) and self.field.compress


def scaled(field: Field) -> Field:
    """The same field, marked as holding actions that are scaled to [-1, 1].

    The mark is stored with the buffer, so that a `Recorder` in any process sees it.
    """
    marked = copy.copy(field)
    vars(marked)["scaled"] = True
    return marked


def is_scaled(field: Any) -> bool:
    return getattr(field, "scaled", False)


class Schema:
    """A checked `fields` mapping, flattened to leaves in the order of declaration."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.leaves = list(_leaves(fields, ()))
        self.fields = nest((leaf.path, leaf.field) for leaf in self.leaves)
        self.flat = all(len(leaf.path) == 1 for leaf in self.leaves)
        self.value_bytes = sum(leaf.nbytes for leaf in self.leaves)
        self.by_path = {leaf.path: leaf for leaf in self.leaves}
        self.reward = self.by_path.get(("reward",))
        self.terminated = self.by_path.get(("terminated",)) or self.by_path.get(("done",))
        self.truncated = self.by_path.get(("truncated",))
        self.flags = [flag for flag in (self.terminated, self.truncated) if flag]
        self.observation = roles.observation_name(self.fields)
        self.mutable = [leaf for leaf in self.leaves if leaf.field.mutable]
        self._check_limits()
        self._check_roles()
        self.lookalikes = roles.lookalikes(self.fields)

    def twin(self, leaf: Leaf) -> Leaf | None:
        """The `next_` field that holds the same kind of array as `leaf`, if there is one."""
        twin = self.by_path.get((NEXT_PREFIX + leaf.path[0], *leaf.path[1:]))
        if twin and (twin.field.shape, twin.field.dtype) == (leaf.field.shape, leaf.field.dtype):
            return twin
        return None

    def from_last_step(self, leaf: Leaf) -> bool:
        """Whether an n-step window takes this field from its last row."""
        return leaf.path[0].startswith(NEXT_PREFIX) or leaf in self.flags

    def select(self, keys: Iterable[str] | None) -> list[Leaf]:
        """The leaves under the given top-level names."""
        if keys is None:
            return self.leaves
        wanted = set(keys)
        if unknown := wanted - self.fields.keys():
            raise SchemaError(
                f"keys names {sorted(unknown, key=str)}, but the top-level fields are "
                f"{list(self.fields)}"
            )
        return [leaf for leaf in self.leaves if leaf.path[0] in wanted]

    def under(self, path: Path) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.path[: len(path)] == path]

    def differences(self, other: "Schema", keys: Iterable[str] | None = None) -> str:
        """Which names, shapes and dtypes only one of two schemas has, or nothing."""
        ours, theirs = (
            {
                (leaf.path, f"{leaf.label!r} as {leaf.field.dtype} of shape {leaf.field.shape}")
                for leaf in schema.leaves
                if keys is None or leaf.path[0] in keys
            }
            for schema in (self, other)
        )
        if ours == theirs:
            return ""
        first, second = (
            ", ".join(text for _, text in sorted(only)) or "nothing"
            for only in (ours - theirs, theirs - ours)
        )
        return f"only the first has {first}, and only the second {second}"

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"path": leaf.path, **vars(leaf.field), "dtype": leaf.field.dtype.name}
            for leaf in self.leaves
        ]

    @classmethod
    def from_json(cls, entries: list[dict[str, Any]]) -> "Schema":
        items = []
        for entry in entries:
            arguments = {
                key: value for key, value in entry.items() if key not in ("path", "scaled")
            }
            field = (Frames if "stack" in entry else Field)(**arguments)
            items.append((tuple(entry["path"]), scaled(field) if entry.get("scaled") else field))
        schema = cls(nest(items))
        if schema.leaves != items:
            raise SchemaError("the stored fields repeat a name or are out of order")
        return schema

    def _check_limits(self) -> None:
        if len(self.leaves) > MAX_FIELDS:
            raise SchemaError(
                f"{len(self.leaves):,} fields are declared and the limit is {MAX_FIELDS:,}. "
                "Join fields of one shape along a new axis."
            )
        if self.value_bytes > MAX_ROW_BYTES:
            raise SchemaError(
                f"a row would take {self.value_bytes:,} bytes and the limit is {MAX_ROW_BYTES:,}. "
                "A field's shape is that of one step, without the capacity."
            )

    def _check_roles(self) -> None:
        for name, field in self.fields.items():
            if name in RESERVED_NAMES:
                raise SchemaError(f"{name!r} is an argument of add(); give the field another name")
            if name in NUMERIC_ROLES and (type(field) is not Field or field.dtype.itemsize > 8):
                raise SchemaError(
                    f"{name!r} must be a plain Field of at most 64 bits a value, got {field!r}. "
                    "For several agents give it an axis: Field(agents)."
                )
        fixed = {*FLAGS, "obs", "next_obs"}
        if NEXT_PREFIX + self.observation in self.fields:  # Else "state" may be a network's.
            fixed |= {self.observation, NEXT_PREFIX + self.observation}
        for leaf in self.mutable:
            if leaf.path[0] in fixed:
                raise SchemaError(
                    f"{leaf.label!r} cannot be mutable: the flags and the observations decide "
                    "where episodes end. Keep the changing value in a field of another name."
                )
        if "done" in self.fields and "terminated" in self.fields:
            raise SchemaError("'done' and 'terminated' have the same role; declare only one")
        if len({flag.size for flag in self.flags} - {1}) > 1:
            shapes = {flag.label: flag.field.shape for flag in self.flags}
            raise SchemaError(f"the flags must have one value, or one per agent, got {shapes}")


def _leaves(fields: Any, path: Path) -> Iterator[Leaf]:
    where = f"field {'.'.join(path)!r}" if path else "fields"
    if path and isinstance(fields, Field):
        yield Leaf(path, fields)
        return
    if not isinstance(fields, Mapping) or not fields:
        expected = "a Field, Frames or a non-empty mapping" if path else "a non-empty mapping"
        raise SchemaError(f"{where} must be {expected} of names to fields, got {fields!r}")
    if len(path) == MAX_NESTING:
        raise SchemaError(f"{where} is nested deeper than the limit of {MAX_NESTING}; flatten it")
    for name, child in fields.items():
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
            raise SchemaError(
                f"names in {where} must be strings of 1 to {MAX_NAME_LENGTH} characters, "
                f"got {name!r}"
            )
        yield from _leaves(child, (*path, name))
