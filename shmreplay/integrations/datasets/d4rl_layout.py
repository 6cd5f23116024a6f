"""Which array of a D4RL table fills which field, checked before a row is read."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from shmreplay.errors import EmptyError, SchemaError
from shmreplay.integrations.datasets.columns import Column, DataSet
from shmreplay.integrations.datasets.filling import is_absent, warn_left_out
from shmreplay.schema.fields import Field
from shmreplay.schema.leaves import Leaf, Schema
from shmreplay.support.arrays import squeezed
from shmreplay.support.nested import Path, nest
from shmreplay.support.warning import warn

_ARRAY_OF = {"obs": "observations", "action": "actions", "reward": "rewards"}
_NEEDED = [*_ARRAY_OF.values(), "terminals"]
_FLAG_ARRAYS = ("terminals", "timeouts", "episode_terminals")
_FLAG_FIELDS = ("terminated", "done", "truncated")
_NEXT_ROLES = ("next_obs", "next_observation", "next_observations", "next_state", "next_states")
_MOST_KEYS_SHOWN = 20


class Layout:
    """The fields to fill, and the `columns` and `flags` to read for them.

    `origins` maps the path of each field to that of its column. It has neither the flags nor the
    `absent` fields, which are the mutable ones that the table lacks.
    """

    def __init__(self, table: DataSet, fields: Mapping[str, Any] | None) -> None:
        self._table = table
        self._found: dict[str, dict[Path, Column]] = {}
        if missing := [name for name in _NEEDED if not self._under(name)]:
            raise self._refusal(f"lacks {missing}")
        self.flags = {name: self._flag(name) for name in _FLAG_ARRAYS if self._under(name)}
        self.length = self.flags["terminals"].shape[0]
        if not self.length:
            raise EmptyError(f"{table.label} has no rows to read")
        self.has_next = bool(self._under("next_observations"))
        self.schema = Schema(self._usual_fields() if fields is None else fields)
        self.absent = [leaf for leaf in self.schema.mutable if self._lacks(leaf)]
        self.origins = {
            leaf.path: self._origin(leaf.path)
            for leaf in self.schema.leaves
            if leaf.path[0] not in _FLAG_FIELDS and leaf not in self.absent
        }
        self.columns = {origin: self._column(origin) for origin in self.origins.values()}
        self.row_bytes = sum(column.row_bytes for column in self.columns.values())
        self.row_bytes += sum(leaf.nbytes for leaf in self.absent)
        self._check_lengths()
        if self.flags.keys() == {"terminals"}:
            self._warn_of_other_names("timeouts", ["truncated"], "its episodes run together")
        if not self.has_next:
            self._warn_of_other_names("next_observations", _NEXT_ROLES, "it is not read")

    def _warn_of_other_names(self, wanted: str, meanings: Iterable[str], harm: str) -> None:
        spellings = {"truncations", "timeout"} if wanted == "timeouts" else meanings
        for name in sorted({str(key).split("/")[0] for key in self._table.keys}):
            if name.lower() in spellings:
                warn(
                    f"{self._table.label} has {name!r} but no {wanted!r}, so {harm}. If it means "
                    f"the same, pass a mapping in which it is called {wanted!r}."
                )

    def _under(self, name: str) -> dict[Path, Column]:
        if name not in self._found:
            self._found[name] = self._table.columns(name)
        return self._found[name]

    def _column(self, path: Path) -> Column:
        label, found = repr("/".join(path)), self._under(path[0])
        if path not in found:
            inside = ["/".join(other) for other in found]
            hint = f" (only the fields {[*_ARRAY_OF, 'next_obs']} read D4RL's own arrays)"
            hint = f", but {inside}" * bool(inside) + hint * (path[0] == "infos")
            raise self._refusal(f"has no array {label}{hint}")
        column = found[path]
        if not column.has_rows_of_numbers or not column.row_bytes:
            raise self._refusal(
                f"has {column.dtype} values of shape {column.shape} in {label}, which is not a row "
                "of numbers for each step (nothing is unpickled; to nest arrays, use keys like "
                "'observations/image')"
            )
        return column

    def _flag(self, name: str) -> Column:
        column = self._column((name,))
        if math.prod(column.shape[1:]) != 1:
            raise self._refusal(
                f"has {name!r} of shape {column.shape}, but a step has one flag (lay episodes or "
                "envs end to end along the first axis)"
            )
        return column

    def _origin(self, path: Path) -> Path:
        name, *rest = path
        if name == "next_obs":
            return ("next_observations" if self.has_next else "observations", *rest)
        if name in _ARRAY_OF:
            return (_ARRAY_OF[name], *rest)
        return path if self._under(name) or name == "infos" else ("infos", *path)

    def _lacks(self, leaf: Leaf) -> bool:
        origin = self._origin(leaf.path)
        # An `infos` that is a single array has no entry of any name.
        found = [path for path in self._under(origin[0]) if path != ("infos",) or path == origin]
        return is_absent(origin, found)

    def _usual_fields(self) -> dict[str, Any]:
        obs, action = self._field_of("observations"), self._field_of("actions")
        if isinstance(action, Field) and action.dtype.kind != "f" and action.shape == (1,):
            action = Field((), action.dtype)  # A discrete action, saved as a column.
        return {
            "obs": obs,
            "action": action,
            "reward": Field(squeezed(self._column(("rewards",)).shape[1:])),
            "next_obs": obs,
            "terminated": Field((), bool),
            "truncated": Field((), bool),
        }

    def _field_of(self, name: str) -> Any:
        """The field for an array, or the fields for those arrays of a group that can be stored."""
        found = self._under(name)
        odd = [path for path, column in found.items() if not column.has_rows_of_numbers]
        usable = [path for path, column in found.items() if path not in odd and column.row_bytes]
        fields = []
        for path in usable or found:  # With none, `_column` says what is wrong.
            column = self._column(path)
            is_wide = column.dtype.kind == "f" and column.dtype.itemsize > 4
            fields.append(
                (path[1:], Field(column.shape[1:], "float32" if is_wide else column.dtype))
            )
        warn_left_out(odd)
        return nest(fields)

    def _check_lengths(self) -> None:
        lengths = {"/".join(path): column.shape[0] for path, column in self.columns.items()}
        lengths |= {name: column.shape[0] for name, column in self.flags.items()}
        if len(set(lengths.values())) > 1:
            raise self._refusal(f"has arrays of unequal lengths, {lengths}")

    def _refusal(self, fault: str) -> SchemaError:
        keys = self._table.keys
        more = f" and {len(keys) - _MOST_KEYS_SHOWN:,} more" if len(keys) > _MOST_KEYS_SHOWN else ""
        return SchemaError(
            f"{self._table.label} {fault}. Its keys are {keys[:_MOST_KEYS_SHOWN]}{more}. D4RL's "
            f"layout needs {_NEEDED}, each with one row for every step. For another layout, pass "
            "a mapping of those names to your arrays."
        )
