"""Which array of a flat data set means what, and fills which field, before a row is read."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from shmreplay.errors import EmptyError, FormatError, SchemaError
from shmreplay.integrations.columns import BY_EPISODE, Column, DataSet
from shmreplay.integrations.filling import is_absent, warn_left_out
from shmreplay.schema import roles
from shmreplay.schema.fields import Field
from shmreplay.schema.leaves import Leaf, Schema
from shmreplay.schema.roles import plain_name, spellings
from shmreplay.support.arrays import squeezed
from shmreplay.support.nested import Path, nest

D4RL_FLAGS = ("terminals", "timeouts", "episode_terminals")

# For each field, D4RL's name for its array and the other spellings.
_ARRAYS = {
    "obs": ("observations", frozenset(roles.OBSERVATIONS)),
    "action": ("actions", spellings("actions action acts act acs")),
    "reward": ("rewards", roles.REWARDS),
}
# The kinds of arrays with one number for each step that tell of episodes. `d4rl` reads them.
_FLAGS = {
    "terminals": roles.TERMINATIONS,
    "timeouts": roles.TRUNCATIONS,
    "dones": roles.DONES,
    "ends": roles.LASTS - spellings("is_last episode_terminals"),
    "episode_terminals": spellings("episode_terminals"),
    "starts": roles.STARTS,
    "masks": roles.NOT_DONES | {"masks"},
    "valids": spellings("valids valid"),
    "episode_ids": spellings(
        "episode_id episode_ids episode_index traj_id traj_ids trajectory_id trajectory_ids"
    ),
}
# One number for each episode: its length, or where it stops.
_LENGTHS = spellings(
    "lengths episode_length episode_lengths ep_len ep_lens ep_lengths traj_lens traj_lengths "
    "trajectory_lengths path_lengths episode_ends"
)
_STEP_COUNTERS = spellings("timestep timesteps episode_step episode_steps frame_index")
# Names with several meanings, and the kinds of flags beside which they do not matter.
_UNCLEAR = [
    (spellings("is_last"), {"timeouts", "episode_terminals"}),
    (spellings("mask discount discounts cont continue continues"), {"terminals", "masks"}),
]
_MOST_KEYS_SHOWN = 20


class Layout:
    """The fields to fill, and the `columns` and `flags` to read for them.

    `flags` has the columns of each kind in `_FLAGS`, by label. `origins` maps the path of each
    field to that of its column. It has neither the flags nor the `absent` fields, which are the
    mutable ones that the table lacks.
    """

    def __init__(self, table: DataSet, fields: Mapping[str, Any] | None) -> None:
        self._table = table
        self._found: dict[Path, dict[Path, Column]] = {}
        self._names: list[Path] = [(name,) for name in table.names_in()]
        self._infos = next(iter(self._called(("infos", "info"), "infos")), ("infos",))
        self._names += [(*self._infos, name) for name in table.names_in(self._infos)]
        self._arrays = self._find_arrays()
        self.has_next, self.has_reward = "next_obs" in self._arrays, "reward" in self._arrays
        self.flags = self._find_flags()
        self.schema = Schema(self._usual_fields() if fields is None else fields)
        self.absent = [leaf for leaf in self.schema.mutable if self._lacks(leaf)]
        self.origins = {
            leaf.path: self._origin(leaf.path)
            for leaf in self.schema.leaves
            if leaf.path[0] not in roles.FLAGS and leaf not in self.absent
        }
        self.columns = {origin: self._column(origin) for origin in self.origins.values()}
        self.row_bytes = sum(column.row_bytes for column in self.columns.values())
        self.row_bytes += sum(leaf.nbytes for leaf in self.absent)
        self.length = self._checked_length()

    def _called(self, known: Collection[str], usual: str | None = None) -> list[Path]:
        """The arrays with one of these spellings, or only the one with exactly the usual name."""
        found = [path for path in self._names if plain_name(path[-1]) in known]
        return [(usual,)] if usual and (usual,) in found else found

    def _find_arrays(self) -> dict[str, Path]:
        found = {name: self._called(known, usual) for name, (usual, known) in _ARRAYS.items()}
        if missing := [_ARRAYS[name][0] for name in ("obs", "action") if not found[name]]:
            groups = [*self._table.names_in(), *self._table.names_in(("data",))]
            if any(name[-1:].isdigit() for name in groups):
                raise self._refusal(f"seems to have arrays for each episode. {BY_EPISODE}")
            raise self._refusal(f"lacks {missing}")
        rewards = ["/".join(path) for path in self._names if "reward" in plain_name(path[-1])]
        if rewards and not found["reward"]:  # As goal data, it would lose its terminations too.
            raise self._refusal(f"lacks ['rewards'], and it is unclear whether {rewards} has them")
        # Where `states` is not the observation, `next_states` is not the next one.
        others = {plain_name(path[-1]) for path in self._names if path != found["obs"][0]}
        stems = {*roles.OBSERVATIONS} - others | {plain_name(found["obs"][0][-1])}
        following = {name for stem in stems for name in roles.next_spellings(stem)}
        found["next_obs"] = self._called(following, "next_observations")
        for name, paths in found.items():
            found[name] = [path for path in paths if len(path) == len(paths[0])]  # The top first.
            if len(found[name]) > 1:
                labels = ["/".join(path) for path in found[name]]
                raise self._refusal(f"has {labels}, and it is unclear which of them is {name!r}")
        return {name: paths[0] for name, paths in found.items() if paths}

    def _find_flags(self) -> dict[str, dict[str, Column]]:
        listed = dict(self._listed_ends())
        flags = {"ends": dict(listed)} if listed else {}
        for kind, known in _FLAGS.items():
            for path in self._called(known):
                if (label := "/".join(path)) in listed:
                    continue
                # A single number is a setting, and a vector of masks is for actions.
                is_clear = kind not in ("masks", "valids", "episode_ids") and self._has_rows(path)
                if label in D4RL_FLAGS or is_clear or self._has_one_number_a_row(path):
                    flags.setdefault(kind, {})[label] = self._flag(path)
        if not self.has_next and flags.keys() <= {"terminals"}:  # Nothing else shows a time-out.
            for path in filter(self._has_one_number_a_row, self._called(_STEP_COUNTERS)):
                flags.setdefault("starts", {})["/".join(path)] = _is_zero(self._flag(path))
        for known, others in _UNCLEAR:
            for path in [] if others & flags.keys() else self._called(known):
                if self._has_one_number_a_row(path):
                    raise self._refusal(
                        f"has {'/'.join(path)!r}, and it is unclear what that says about the ends "
                        "of episodes"
                    )
        if not flags:
            raise self._refusal("lacks ['terminals'], or another array that ends episodes")
        return flags

    def _listed_ends(self) -> Iterator[tuple[str, Column]]:
        """Flags from the episodes' lengths or stops, if those add up to the number of rows."""
        steps = next(iter(self._under(self._arrays["action"]).values()), None)
        rows = steps.shape[0] if steps and steps.shape else 0
        for path in self._called(_LENGTHS):
            column = self._under(path).get(path)
            if not (column and column.has_rows_of_numbers and column.is_written):
                continue
            if 0 < column.shape[0] == math.prod(column.shape) < rows:
                values = np.concatenate([*column.pieces(column.shape[0])]).ravel()
                for stops in (np.cumsum(values, dtype=np.float64), values):
                    if stops[-1] == rows and (stops[1:] >= stops[:-1]).all():
                        yield "/".join(path), _ends_before(stops, rows)

    def _has_rows(self, path: Path) -> bool:
        return any(column.shape for column in self._under(path).values())

    def _has_one_number_a_row(self, path: Path) -> bool:
        column, steps = self._under(path).get(path), self._under(self._arrays["action"]).values()
        if column is None or not column.has_rows_of_numbers or math.prod(column.shape[1:]) != 1:
            return False
        return any(each.shape[:1] == column.shape[:1] for each in steps)

    def _under(self, path: Path) -> dict[Path, Column]:
        if path not in self._found:
            self._found[path] = self._table.columns(path)
        return self._found[path]

    def _column(self, path: Path) -> Column:
        label, found = repr("/".join(path)), self._beside(path)
        if path not in found:
            inside = ["/".join(other) for other in found]
            hint = f" (only the fields {[*_ARRAYS, 'next_obs']} read D4RL's own arrays)"
            hint = f", but {inside}" * bool(inside) + hint * (path[:1] == self._infos)
            raise self._refusal(f"has no array {label}{hint}")
        column = found[path]
        if not column.has_rows_of_numbers or not column.row_bytes:
            raise self._refusal(
                f"has {column.dtype} values of shape {column.shape} in {label}, which is not a row "
                "of numbers for each step (nothing is unpickled; to nest arrays, use keys like "
                "'observations/image')"
            )
        return column

    def _beside(self, path: Path) -> dict[Path, Column]:
        """The columns of the member that would hold this one. Each of `infos` is a member."""
        return self._under(path[: 2 if path[:1] == self._infos else 1])

    def _flag(self, path: Path) -> Column:
        column = self._column(path)
        if math.prod(column.shape[1:]) != 1:
            raise self._refusal(
                f"has {'/'.join(path)!r} of shape {column.shape}, but a step has one flag (lay "
                "episodes or envs end to end along the first axis)"
            )
        return column

    def _origin(self, path: Path) -> Path:
        name = "obs" if path[0] == "next_obs" and not self.has_next else path[0]
        if name in self._arrays:
            return self._arrays[name] + path[1:]
        if name in _ARRAYS:
            return (_ARRAYS[name][0], *path[1:])
        return path if (name,) in self._names or name == "infos" else self._infos + path

    def _lacks(self, leaf: Leaf) -> bool:
        origin = self._origin(leaf.path)
        return is_absent(origin, self._beside(origin))

    def _usual_fields(self) -> dict[str, Any]:
        obs, action = self._field_of(self._arrays["obs"]), self._field_of(self._arrays["action"])
        if isinstance(action, Field) and action.dtype.kind != "f" and action.shape == (1,):
            action = Field((), action.dtype)  # A discrete action, saved as a column.
        fields = {"obs": obs, "action": action}
        if self.has_reward:
            fields["reward"] = Field(squeezed(self._column(self._arrays["reward"]).shape[1:]))
        flag = Field((), bool)
        return fields | {"next_obs": obs, "terminated": flag, "truncated": flag}

    def _field_of(self, name: Path) -> Any:
        """The field for an array, or the fields for those arrays of a group that can be stored."""
        found = self._under(name)
        odd = [path for path, column in found.items() if not column.has_rows_of_numbers]
        usable = [path for path, column in found.items() if path not in odd and column.row_bytes]
        fields = []
        for path in usable or found:  # With none, `_column` says what is wrong.
            column = self._column(path)
            is_wide = column.dtype.kind == "f" and column.dtype.itemsize > 4
            fields.append(
                (path[len(name) :], Field(column.shape[1:], "float32" if is_wide else column.dtype))
            )
        warn_left_out(odd)
        return nest(fields)

    def _checked_length(self) -> int:
        lengths = {"/".join(path): column.shape[0] for path, column in self.columns.items()}
        for columns in self.flags.values():
            lengths |= {label: column.shape[0] for label, column in columns.items()}
        length, *others = set(lengths.values())
        if others:
            raise self._refusal(f"has arrays of unequal lengths, {lengths}")
        if not length:
            raise EmptyError(f"{self._table.label} has no rows to read")
        for path, column in self._under(self._arrays["obs"]).items():
            if not column.is_written:
                raise FormatError(
                    f"{'/'.join(path)!r} of {self._table.label} declares {length:,} rows, but the "
                    "file does not hold them all. Fetch it again, or pass a mapping of the rows "
                    "that were written."
                )
        return length

    def _refusal(self, fault: str) -> SchemaError:
        keys = self._table.keys
        more = f" and {len(keys) - _MOST_KEYS_SHOWN:,} more" if len(keys) > _MOST_KEYS_SHOWN else ""
        return SchemaError(
            f"{self._table.label} {fault.removesuffix('.')}. Its keys are "
            f"{keys[:_MOST_KEYS_SHOWN]}{more}. D4RL's layout needs ['observations', 'actions', "
            "'rewards', 'terminals'], each with one row for every step, and may have 'timeouts' "
            "and 'next_observations'. For another layout, pass a mapping of those names to your "
            "arrays."
        )


def _is_zero(column: Column) -> Column:
    return column._replace(pieces=lambda count: (piece == 0 for piece in column.pieces(count)))


def _ends_before(stops: np.ndarray, rows: int) -> Column:
    def pieces(count: int) -> Iterator[np.ndarray]:
        for start in range(0, rows, count):
            following = np.arange(start, min(start + count, rows)) + 1
            yield stops[stops.searchsorted(following)] == following

    return Column((rows,), np.dtype(bool), pieces)
