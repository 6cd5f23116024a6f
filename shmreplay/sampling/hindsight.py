"""Giving some rows of a batch a goal that their episode reached, and the rewards for it."""

import functools
from typing import Any

import numpy as np

from shmreplay.errors import SchemaError
from shmreplay.kernels.layout import MAX_ID
from shmreplay.kernels.positions import ANY_AHEAD, ANYWHERE, GIVEN
from shmreplay.kernels.tables import LOST, PADDING
from shmreplay.sampling.gathering import Gathering, Part
from shmreplay.sampling.options import Hindsight
from shmreplay.sampling.request import PLAIN, Request
from shmreplay.schema import values
from shmreplay.schema.fields import Field
from shmreplay.schema.leaves import Leaf, Schema
from shmreplay.schema.roles import NEXT_PREFIX
from shmreplay.support.nested import Path, nest

_WAYS = {"future": ANY_AHEAD, "final": GIVEN, "episode": ANYWHERE}
_REWARD = ("reward",)


class Relabelling:
    """For each relabelled row it gathers what the goal's row achieved, then what each step did."""

    def __init__(self, parts: list[Part], request: Request, batch: Gathering) -> None:
        assert request.hindsight
        self._request, self._hindsight, self._batch = request, request.hindsight, batch
        first = parts[0].sampler
        schema = first.store.settings.schema
        self._name, self._goal = _goal_fields(schema, self._hindsight)
        for part in parts[1:]:
            if _goal_fields(part.sampler.store.settings.schema, self._hindsight) != (
                self._name,
                self._goal,
            ):
                raise SchemaError("hindsight needs the same goals in all the buffers of a Mix")
        marks = batch.attribute("relabelled").ravel()
        self._rows, self._numbers = _spread(len(marks), int(self._hindsight.share * len(marks)))
        np.greater_equal(self._numbers, 0, out=marks)
        # No window is longer than the buffer.
        self._width = min(request.n_step, max(part.sampler.store.capacity for part in parts))
        path = NEXT_PREFIX + self._name, self._hindsight.achieved
        blueprint = first.blueprint((1 + self._width, len(self._rows)), None, PLAIN, under=path)
        self._achieved = Gathering(blueprint)
        self._ids = np.full(blueprint.shape, PADDING)

    def fetch(self, part: Part, ids: np.ndarray, places: np.ndarray) -> int:
        chosen = self._numbers[places]
        chosen = chosen[chosen >= 0]
        if not len(chosen):
            return 0
        count, index = len(self._rows), part.sampler.in_episodes
        own, offsets = ids[self._rows], np.full(count, MAX_ID)
        index.aim(part.dice, own, chosen, _WAYS[self._hindsight.strategy], self._ids[0], offsets)
        self._ids[1] = own
        for step in range(1, self._width):  # Past a window's end they count for nothing.
            offsets.fill(step)
            index.aim(part.dice, own, chosen, GIVEN, self._ids[1 + step], offsets)
        cells = (count * np.arange(1 + self._width)[:, None] + chosen).ravel()
        lost = self._achieved.gather(part.sampler, self._ids.ravel(), cells)
        if lost:
            ids[self._rows[chosen[(self._ids[:, chosen] == LOST).any(axis=0)]]] = LOST
        return lost

    def apply(self) -> None:
        if not len(self._rows):
            return
        achieved = dict(zip(self._goal, self._achieved.arrays, strict=False))
        for name in (self._name, NEXT_PREFIX + self._name):
            for path, array in achieved.items():
                self._set((name, self._hindsight.desired, *path), array[0])
        if _REWARD in self._batch.blueprint.fields:
            self._set(_REWARD, self._rewards(achieved))

    def _array(self, path: Path) -> np.ndarray:
        """One of the batch's, with one axis for the rows."""
        array = self._batch.arrays[self._batch.blueprint.fields[path]]
        return array.reshape(-1, *array.shape[len(self._request.shape) :])

    def _set(self, path: Path, new: np.ndarray) -> None:
        if path in self._batch.blueprint.fields:
            self._array(path)[self._rows] = new

    def _rewards(self, achieved: dict[Path, np.ndarray]) -> np.ndarray:
        stored = self._array(_REWARD)
        if self._width == 1:
            return self._ask(achieved, stored, 1, 0)
        lengths = self._batch.attribute("steps").ravel()[self._rows]
        steps, rows = np.nonzero(np.arange(self._width)[:, None] < lengths)
        rewards = self._ask(achieved, stored, (1 + steps, rows), (0, rows))
        sums = np.zeros((len(lengths), *stored.shape[1:]))
        np.add.at(sums, rows, (self._request.gamma**steps * rewards.T).T)
        return sums

    def _ask(
        self, achieved: dict[Path, np.ndarray], like: np.ndarray, steps: Any, goals: Any
    ) -> np.ndarray:
        reached, wanted = (
            nest((path, array[index]) for path, array in achieved.items())
            for index in (steps, goals)
        )
        count = len(self._rows) if self._width == 1 else len(steps[1])
        result = self._hindsight.reward(reached, wanted, None)
        try:
            return values.convert(_reward_leaf(like.shape[1:], like.dtype), result, (count,))
        except SchemaError as error:
            raise SchemaError(
                f"hindsight's reward function must return the reward of each of the {count} steps "
                f"that it is given, but {error}"
            ) from None


@functools.lru_cache(32)
def _reward_leaf(shape: tuple[int, ...], dtype: np.dtype) -> Leaf:
    return Leaf(_REWARD, Field(shape, dtype))


@functools.lru_cache(32)
def _spread(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """`count` even positions, and for each position which of those it is, or -1."""
    rows = (2 * np.arange(count) + 1) * size // (2 * max(count, 1))
    numbers = np.full(size, -1)
    numbers[rows] = np.arange(count)
    return rows, numbers


def _goal_fields(schema: Schema, hindsight: Hindsight) -> tuple[str, dict[Path, Any]]:
    return _checked_goal(schema, hindsight.achieved, hindsight.desired)


@functools.lru_cache(32)
def _checked_goal(schema: Schema, achieved: str, desired: str) -> tuple[str, dict[Path, Any]]:
    """The observation's name, and the shape and dtype of each array of a goal."""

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
            each[path][0] == shape and np.can_cast(dtype, each[path][1], "same_kind")
            for path, (shape, dtype) in goal.items()
        ):
            raise SchemaError(
                f"hindsight puts {achieved!r} in the place of {desired!r}, so declare them alike; "
                f"they are {list(goal.values())} and {list(each.values())}"
            )
    return name, goal
