"""Giving some rows of a batch a goal that their episode reached, and the rewards for it."""

import functools
from typing import Any

import numpy as np

from shmreplay.errors import SchemaError
from shmreplay.kernels.layout import MAX_ID
from shmreplay.kernels.positions import ANY_AHEAD, ANY_STEP, GIVEN
from shmreplay.kernels.tables import LOST, PADDING
from shmreplay.sampling.gathering import Gathering, Part
from shmreplay.sampling.request import PLAIN, Request
from shmreplay.schema import values
from shmreplay.schema.fields import Field
from shmreplay.schema.leaves import Leaf, Schema
from shmreplay.schema.roles import NEXT_PREFIX
from shmreplay.support.arrays import evenly
from shmreplay.support.nested import Path, nest

_Index = int | tuple[np.ndarray | int, np.ndarray]

_WAYS = {"future": ANY_AHEAD, "final": GIVEN, "episode": ANY_STEP}
_REWARD = ("reward",)
_FIRST_WIDTH = 8  # Steps for each row. More room is made when a transition needs it.


class Relabelling:
    """For each relabelled row it gathers what the goal's row achieved, then what each step did."""

    def __init__(self, parts: list[Part], request: Request, batch: Gathering) -> None:
        assert request.hindsight
        self._request, self._hindsight, self._batch = request, request.hindsight, batch
        self._sampler = parts[0].sampler
        names = self._hindsight.achieved, self._hindsight.desired
        first, *others = (_goal_of(part.sampler.store.settings.schema, *names) for part in parts)
        if any(other != first for other in others):
            raise SchemaError("hindsight needs the same goals in all the buffers of a Mix")
        self._name, self._goal = first
        marks = batch.attribute("relabelled").ravel()
        self._rows, self._numbers = _spread(len(marks), int(self._hindsight.share * len(marks)))
        if others:  # Spread over one buffer's rows after the other's, so that each has the share.
            order = np.concatenate([part.places for part in parts])
            self._rows, self._numbers = order[self._rows], self._numbers[order.argsort()]
        np.greater_equal(self._numbers, 0, out=marks)
        self._make_room(min(request.n_step, _FIRST_WIDTH))

    def fetch(self, part: Part, ids: np.ndarray, places: np.ndarray) -> int:
        chosen = self._numbers[places]
        chosen = chosen[chosen >= 0]
        if not len(chosen):
            return 0
        count, index = len(self._rows), part.sampler.in_episodes
        own, offsets = ids[self._rows], np.full(count, MAX_ID)
        width = self._widen_for(chosen[own[chosen] >= 0]) if self._request.n_step > 1 else 1
        index.aim(part.dice, own, chosen, _WAYS[self._hindsight.strategy], self._ids[0], offsets)
        self._ids[1] = own
        cells = (count * np.arange(1 + width)[:, None] + chosen).ravel()
        if width > 1:  # Steps past a transition's end count for nothing.
            starts, steps = np.tile(own, 1 + width), np.arange(-1, width).repeat(count)
            index.aim(part.dice, starts, cells[2 * len(chosen) :], GIVEN, self._ids.ravel(), steps)
        lost = self._achieved.gather(part.sampler, self._ids.ravel(), cells)
        if lost:
            ids[self._rows[chosen[(self._ids[: 1 + width, chosen] == LOST).any(axis=0)]]] = LOST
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

    def _make_room(self, width: int) -> None:
        """For a goal and then `width` steps of each relabelled row."""
        path = NEXT_PREFIX + self._name, self._hindsight.achieved
        blueprint = self._sampler.blueprint((1 + width, len(self._rows)), None, PLAIN, under=path)
        self._achieved, self._ids = Gathering(blueprint), np.full(blueprint.shape, PADDING)

    def _widen_for(self, chosen: np.ndarray) -> int:
        """Make room for the longest of these transitions, and return its length."""
        width = int(self._lengths()[chosen].max(initial=1))
        if width >= len(self._ids):
            narrow = self._achieved.arrays
            self._make_room(min(1 << width.bit_length(), self._request.n_step))
            for old, new in zip(narrow, self._achieved.arrays, strict=True):
                new[: len(old)] = old
        return width

    def _lengths(self) -> np.ndarray:
        return self._batch.attribute("steps").ravel()[self._rows]

    def _array(self, path: Path) -> np.ndarray:
        """One of the batch's, with one axis for the rows."""
        array = self._batch.arrays[self._batch.blueprint.fields[path]]
        return array.reshape(-1, *array.shape[len(self._request.shape) :])

    def _set(self, path: Path, new: np.ndarray) -> None:
        if path in self._batch.blueprint.fields:
            self._array(path)[self._rows] = new

    def _rewards(self, achieved: dict[Path, np.ndarray]) -> np.ndarray:
        if self._request.n_step == 1:
            return self._ask(achieved, 1, 0, len(self._rows))
        lengths = self._lengths()
        steps, rows = np.nonzero(np.arange(lengths.max())[:, None] < lengths)
        rewards = self._ask(achieved, (1 + steps, rows), (0, rows), len(rows))
        sums = np.zeros((len(lengths), *rewards.shape[1:]))
        np.add.at(sums, rows, (self._request.gamma**steps * rewards.T).T)
        return sums

    def _ask(
        self, achieved: dict[Path, np.ndarray], steps: _Index, goals: _Index, count: int
    ) -> np.ndarray:
        """The user's rewards for `count` steps and their goals."""
        reached, wanted = (
            nest((path, array[index]) for path, array in achieved.items())
            for index in (steps, goals)
        )
        result, like = self._hindsight.reward(reached, wanted, None), self._array(_REWARD)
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
    rows, numbers = evenly(count, size), np.full(size, -1)
    numbers[rows] = np.arange(count)
    return rows, numbers


@functools.lru_cache(32)
def _goal_of(schema: Schema, achieved: str, desired: str) -> tuple[str, dict[Path, Any]]:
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
            each[path][0] == shape and _fits(dtype, each[path][1])
            for path, (shape, dtype) in goal.items()
        ):
            raise SchemaError(
                f"hindsight puts {achieved!r} in the place of {desired!r}, so declare them alike; "
                f"they are {list(goal.values())} and {list(each.values())}"
            )
    return name, goal


def _fits(achieved: np.dtype, desired: np.dtype) -> bool:
    """A float may be rounded, but an integer must not wrap."""
    return np.can_cast(achieved, desired, "same_kind" if desired.kind == "f" else "safe")
