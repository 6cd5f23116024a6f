"""Giving some rows of a batch a goal that their episode reached, with its rewards and its end."""

import functools
import math
from typing import Any

import numpy as np

from shmreplay.errors import SchemaError
from shmreplay.kernels import draw
from shmreplay.kernels.episodes import ANY_AHEAD, ANY_STEP, GIVEN
from shmreplay.kernels.layout import MAX_ID
from shmreplay.kernels.tables import LOST, PADDING
from shmreplay.sampling.draw import Part, Prepared
from shmreplay.sampling.options import GoalFunction
from shmreplay.sampling.slab import Contents, Slab
from shmreplay.schema import values
from shmreplay.schema.fields import Field
from shmreplay.schema.leaves import Leaf, Schema
from shmreplay.schema.roles import NEXT_PREFIX
from shmreplay.support.arrays import evenly
from shmreplay.support.nested import Path, nest

_WAYS = {"future": ANY_AHEAD, "final": GIVEN, "episode": ANY_STEP}
_REWARD = ("reward",)
_FIRST_WIDTH = 8  # Steps for each row. More room is made when a transition needs it.


class Relabelling:
    """A stage of one batch. It has a table with a column for each relabelled row.

    The table's first line is the row that gives the goal, and the others are the steps.
    """

    def __init__(self, plan: Prepared, parts: list[Part], slab: Slab, gamma: float) -> None:
        assert plan.options.hindsight
        self._plan, self._batch, self._gamma = plan, slab, gamma
        self._hindsight = hindsight = plan.options.hindsight
        self._n_step, self._flag = plan.options.n_step, plan.schema.terminated
        names = hindsight.achieved, hindsight.desired
        first, *others = (_goal_of(part.store.settings.schema, *names) for part in plan.parts)
        if any(other != first for other in others):
            raise SchemaError(
                "hindsight needs the same goals and flags in all the buffers of a Mix"
            )
        self._name, self._goal, _ = first
        marks = self._attribute("relabelled")
        count, remainder = divmod(round(hindsight.share * len(marks), 9), 1)
        count += bool(remainder) and draw.fraction.run(parts[0].rng.state) < remainder
        self._rows, self._columns = _spread(len(marks), int(count))
        if (
            len(parts) > 1
        ):  # Spread over one buffer's rows after the other's, so each has the share.
            order = np.concatenate([part.positions for part in parts])
            self._rows, self._columns = order[self._rows], self._columns[order.argsort()]
        np.greater_equal(self._columns, 0, out=marks)
        self._make_table(min(self._n_step, _FIRST_WIDTH))
        if callable(hindsight.terminated):
            flag_shape = self._flag.field.shape if self._flag else ()
            self._ends = np.zeros((len(self._rows), *flag_shape), bool)

    def fetch(self, part: Part, ids: np.ndarray, positions: np.ndarray) -> int:
        columns = self._columns[positions]
        columns = columns[columns >= 0]
        if not len(columns):
            return 0
        count, index = len(self._rows), part.source.episodes
        own, offsets = ids[self._rows], np.full(count, MAX_ID)
        width = self._widen_for(columns[own[columns] >= 0]) if self._n_step > 1 else 1
        index.aim(part.rng, own, columns, _WAYS[self._hindsight.strategy], self._ids[0], offsets)
        self._ids[1], table = own, self._ids.ravel()
        entries = (count * np.arange(1 + width)[:, None] + columns).ravel()
        if width > 1:  # Steps past a transition's end count for nothing.
            starts, steps = np.tile(own, 1 + width), np.arange(-1, width).repeat(count)
            index.aim(part.rng, starts, entries[2 * len(columns) :], GIVEN, table, steps)
        if lost := part.source.gather(self._layout)(self._table.address, table, entries, 1, 1.0):
            is_lost = (self._ids[: 1 + width, columns] == LOST).any(axis=0)
            ids[self._rows[columns[is_lost]]], columns = LOST, columns[~is_lost]
        if callable(self._hindsight.terminated) and len(columns):
            lost += self._find_ends(part, ids, columns, self._hindsight.terminated)
        return lost

    def apply(self) -> None:
        if not len(self._rows):
            return
        if callable(self._hindsight.terminated):
            self._set_ends()
        elif self._hindsight.terminated is None and self._flag:
            self._check_none_is_terminated(self._table.arrays[len(self._goal)])
        for name in (self._name, NEXT_PREFIX + self._name):
            for path, array in zip(self._goal, self._table.arrays, strict=False):
                self._set((name, self._hindsight.desired, *path), array[0])
        if _REWARD in self._plan.layout.fields:
            self._set(_REWARD, self._returns())

    def _make_table(self, width: int) -> None:
        under = NEXT_PREFIX + self._name, self._hindsight.achieved
        fields = [under + path for path in self._goal]
        fields += [self._flag.path] if self._flag and self._hindsight.terminated is None else []
        contents = Contents((1 + width, len(self._rows)), tuple(fields))
        self._layout = self._plan.sources.layout(self._plan.schema, contents)
        self._table, self._ids = self._layout.idle_slab(), np.full(contents.shape, PADDING)

    def _widen_for(self, columns: np.ndarray) -> int:
        """Make room for the longest of these transitions, and return its length."""
        width = int(self._lengths()[columns].max(initial=1))
        if width >= len(self._ids):
            narrow = self._table.arrays
            self._make_table(min(1 << width.bit_length(), self._n_step))
            for old, new in zip(narrow, self._table.arrays, strict=True):
                new[: len(old)] = old
        return width

    def _find_ends(
        self, part: Part, ids: np.ndarray, columns: np.ndarray, terminated: GoalFunction
    ) -> int:
        """Note each transition's flag, and fetch again those that the new goal ends sooner."""
        lengths = self._lengths()[columns]
        steps, places = np.nonzero(np.arange(lengths.max())[:, None] < lengths)
        flags = np.zeros((lengths.max(), len(columns), *self._ends.shape[1:]), bool)
        flags[steps, places] = self._ask("terminated", terminated, steps, columns[places], flags[0])
        stops = flags.reshape(len(flags), len(columns), -1).all(axis=2)
        shorter = np.where(stops.any(axis=0), stops.argmax(axis=0) + 1, lengths)
        self._ends[columns], lost = flags[shorter - 1, np.arange(len(columns))], 0
        for length in np.unique(shorter[shorter < lengths]).tolist():
            rows = np.sort(self._rows[columns[(shorter == length) & (length < lengths)]])
            lost += part.gather(self._batch.address, ids, rows, length, self._gamma)
        return lost

    def _set_ends(self) -> None:
        if self._flag:
            self._set(self._flag.path, self._ends)
        if self._plan.options.returns:
            count, discount = len(self._rows), self._attribute("discount")
            items = discount[0].size
            ends: Any = self._ends.reshape(count, -1)
            ends = (
                ends.repeat(items // ends.shape[1], 1) if items > 1 else ends.all(1, keepdims=True)
            )
            powers = self._gamma ** self._lengths()[:, None]
            discount[self._rows] = np.where(ends, 0, powers).reshape(count, *discount.shape[1:])

    def _check_none_is_terminated(self, flags: np.ndarray) -> None:
        last = flags[1] if self._n_step == 1 else flags[self._lengths(), np.arange(len(self._rows))]
        if last.any():
            raise ValueError(
                "a relabelled transition ends in a terminated row, and under its new goal the "
                "episode may not have ended there. Give Hindsight terminated=, a function like "
                "reward that tells which steps end it, or 'stored' if goals play no part in that."
            )

    def _returns(self) -> np.ndarray:
        like, reward = self._field(_REWARD), self._hindsight.reward
        if self._n_step == 1:
            return self._ask("reward", reward, 0, slice(None), like)
        lengths = self._lengths()
        steps, columns = np.nonzero(np.arange(lengths.max())[:, None] < lengths)
        rewards = self._ask("reward", reward, steps, columns, like)
        sums = np.zeros((len(lengths), *rewards.shape[1:]))
        np.add.at(sums, columns, (self._gamma**steps * rewards.T).T)
        return sums

    def _ask(
        self, name: str, function: GoalFunction, steps: Any, columns: Any, like: np.ndarray
    ) -> np.ndarray:
        """What a function of the user's says of these steps, each of which is `like[0]`."""
        goals = [*zip(self._goal, self._table.arrays, strict=False)]

        def call(steps: Any, columns: Any) -> Any:
            achieved = nest((path, array[1 + steps, columns]) for path, array in goals)
            return function(achieved, nest((path, x[0, columns]) for path, x in goals), None)

        count = len(self._rows) if isinstance(columns, slice) else len(columns)
        result = call(steps, columns)
        if name == "terminated" and np.ndim(result) == 0:  # Many envs' is for one step only.
            result = [*map(call, steps, columns)]
        try:
            return values.convert(_leaf(name, like.shape[1:], like.dtype), result, (count,))
        except SchemaError as error:
            raise SchemaError(
                f"hindsight's {name} function must return a value for each of the {count} steps "
                f"that it is given, but {error}"
            ) from None

    def _lengths(self) -> np.ndarray:
        if self._n_step == 1:
            return np.ones(len(self._rows), np.int64)
        return self._attribute("steps")[self._rows]

    def _attribute(self, name: str) -> np.ndarray:
        return self._by_row(self._plan.layout.attributes[name])

    def _field(self, path: Path) -> np.ndarray:
        return self._by_row(self._plan.layout.fields[path])

    def _by_row(self, number: int) -> np.ndarray:
        """One of the batch's arrays, with a single axis for the rows."""
        array, axes = self._batch.arrays[number], len(self._plan.options.shape)
        return (
            array
            if axes == 1
            else array.reshape(math.prod(array.shape[:axes]), *array.shape[axes:])
        )

    def _set(self, path: Path, new: np.ndarray) -> None:
        if path in self._plan.layout.fields:
            self._field(path)[self._rows] = new


@functools.lru_cache(32)
def _leaf(name: str, shape: tuple[int, ...], dtype: np.dtype) -> Leaf:
    return Leaf((name,), Field(shape, dtype))


@functools.lru_cache(32)
def _spread(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """`count` even positions, and for each position which of those it is, or -1."""
    rows, numbers = evenly(count, size), np.full(size, -1)
    numbers[rows] = np.arange(count)
    return rows, numbers


@functools.lru_cache(32)
def _goal_of(schema: Schema, achieved: str, desired: str) -> tuple[str, dict[Path, Any], Any]:
    """The observation's name, the shape and dtype of each array of a goal, and the flag."""

    def forms(*path: str) -> dict[Path, Any]:
        return {leaf.path[2:]: (leaf.field.shape, leaf.field.dtype) for leaf in schema.under(path)}

    name = schema.observation
    goal = forms(NEXT_PREFIX + name, achieved)
    wanted = [found for x in (name, NEXT_PREFIX + name) if (found := forms(x, desired))]
    if not goal or not wanted:
        inside = [leaf.label for leaf in schema.leaves if leaf.path[0].endswith(name)]
        raise SchemaError(
            f"hindsight needs the nested fields {NEXT_PREFIX}{name}[{achieved!r}] and "
            f"{name}[{desired!r}], but there are {inside}. Name them with achieved= and desired=."
        )
    for each in wanted:
        if each.keys() != goal.keys() or not all(
            each[path][0] == shape and _fits(dtype, each[path][1])
            for path, (shape, dtype) in goal.items()
        ):
            raise SchemaError(
                f"hindsight puts {achieved!r} in the place of {desired!r}, so declare them alike; "
                f"they are {list(goal.values())} and {list(each.values())}"
            )
    return name, goal, schema.terminated


def _fits(achieved: np.dtype, desired: np.dtype) -> bool:
    """A float may be rounded, but an integer must not wrap."""
    return np.can_cast(achieved, desired, "same_kind" if desired.kind == "f" else "safe")
