"""Joining what was known before a step with what the env answered, and storing the rows."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shmreplay.buffer import ReplayBuffer
from shmreplay.errors import SchemaError
from shmreplay.recording import snapshots
from shmreplay.recording.adapters.base import EnvAdapter, Outcome, Start
from shmreplay.recording.env_axis import EnvAxis, Waiting
from shmreplay.support import nested
from shmreplay.support.arrays import to_array
from shmreplay.support.warning import warn

# The fields that an env's answer fills, and the part of an `Outcome` that each holds.
ANSWERS = {
    "next_obs": "next_obs",
    "reward": "reward",
    "terminated": "terminated",
    "done": "terminated",
    "truncated": "truncated",
}


# What the caller gave for a step: the action and the other fields, the priority, and the envs that
# it is for unless it is for all. A plain tuple, since a named one would add 5% to a step.
Given = tuple[dict[str, Any], Any, np.ndarray | None]
Transform = Callable[[dict[str, Any], Any], Mapping[str, Any]]


class RowWriter:
    """Keeps each env's latest observation, and stores a row for each real step from it."""

    def __init__(
        self,
        buffer: ReplayBuffer,
        env: Any,
        adapter: EnvAdapter,
        info: tuple[str, ...],
        transform: Transform | None,
    ) -> None:
        self._transform = transform
        self._adapter = adapter
        self._count = adapter.num_envs
        self._writer = buffer.writer(self._count, autoreset=None)
        self._fields = fields = buffer.fields
        self._axis = EnvAxis(fields, env)
        self.waiting = Waiting(self._axis, self._count)
        parts = {name: part for name, part in ANSWERS.items() if name in fields}
        self._answers = [(name, Outcome._fields.index(part)) for name, part in parts.items()]
        self._info_paths = snapshots.paths_of({name: fields[name] for name in info})
        self._stores_ends = {"terminated", "truncated"} <= set(parts.values())
        self._all = np.arange(self._count)
        self._stores_obs = "obs" in fields
        # Whether an ordinary step's values can go to the writer as they are.
        halves = [
            snapshots.paths_of(fields[name]) for name in ("obs", "next_obs") if name in fields
        ]
        self._is_direct = (
            not info and transform is None and all(set(half) == set(halves[0]) for half in halves)
        )
        self._has_warned = False
        self._obs: Any = None
        # The envs whose state is not known, so that their next answer is no row. `None` is none.
        self._unsure: np.ndarray | None = np.ones(self._count, bool)
        self.is_behind = False  # The env may have moved since `_obs` was taken.
        self.ids = np.full(self._count, -1, np.int64)

    def start(self, start: Start) -> None:
        """Note a reset, which ends the open episodes of its envs."""
        self._writer.end_episode(start.chosen)
        self._keep(start.obs, start.env_ids)
        chosen, answered = self._mask(start.chosen), self._mask(start.env_ids)
        others = False if self._unsure is None else self._unsure
        self._set_unsure(np.where(chosen, ~answered, others))
        self.is_behind = False

    def store(self, request: Given, outcome: Outcome) -> None:
        """Store a step's rows. If they are refused, they are lost and their episodes end."""
        obs, _, _, _, _, _, ended, skipped, restarted, no_final, env_ids = outcome
        rows, priority, asked = request
        is_whole = skipped is no_final is env_ids is asked is self._unsure is None
        try:
            if is_whole and self._is_direct:
                if self._stores_obs:
                    rows["obs"] = self._obs
                for name, part in self._answers:
                    rows[name] = outcome[part]
                try:
                    self.ids = self._writer.add(rows, priority=priority)
                except SchemaError:
                    self._axis.pick(rows, self._count, np.arange(0))  # It knows more remedies.
                    raise
            else:
                self._store_some(request, outcome)
        except Exception:
            self.ids = np.full(self._count if env_ids is None else len(env_ids), -1, np.int64)
            self._writer.end_episode(env_ids)
            self._move_on(obs, env_ids)
            raise
        # A stored flag ends an episode by itself. A restart may lack its flag, or even its row.
        if (over := restarted if self._stores_ends else ended) is not None:
            self._writer.end_episode((self._all if env_ids is None else env_ids)[over])
        self._move_on(obs, env_ids)

    def lose_track(self) -> None:
        """End all episodes, since a call was cut short after the env may have moved."""
        self._unsure = np.ones(self._count, bool)
        self.ids = np.full(len(self.ids), -1, np.int64)
        self.is_behind = False
        self._writer.end_episode()

    def _move_on(self, obs: Any, env_ids: np.ndarray | None) -> None:
        old = self._obs
        arrays = env_ids is None and type(old) is type(obs) is np.ndarray
        if arrays and old.shape == obs.shape and old.dtype == obs.dtype:
            old[...] = obs  # The cache still holds this memory.
        else:
            self._keep(obs, env_ids)
        if self._unsure is not None:
            self._set_unsure(self._unsure & ~self._mask(env_ids))
        self.is_behind = False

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

    def _store_some(self, request: Given, outcome: Outcome) -> None:
        env_ids = self._all if outcome.env_ids is None else outcome.env_ids
        (places,) = self._find_rows(outcome, env_ids).nonzero()
        ids = np.full(len(env_ids), -1, np.int64)
        given, priority, asked = request
        groups = [(places, priority)]
        if asked is not None:
            given, groups = self.waiting.values, self.waiting.by_priority(env_ids, places)
        if self._transform is not None:
            everyone = np.arange(len(env_ids))
            row = self._axis.pick(given, self._count, env_ids)
            row |= self._answered(outcome, everyone, env_ids, len(env_ids))
            row |= self._transform(row, outcome.info)
            if outcome.skipped is not None:
                self._writer.end_episode(env_ids[outcome.skipped])
        for group, priority in groups:
            if not len(group):
                continue
            envs = env_ids[group]
            if self._transform is not None:
                rows = self._axis.pick(row, len(env_ids), group)
            else:
                rows = self._axis.pick(given, self._count, envs)
                rows |= self._answered(outcome, group, envs, len(env_ids))
            priority = self._axis.pick_priority(priority, self._count, envs)
            ids[group] = self._writer.add(rows, priority=priority, env_ids=envs)
        self.ids = ids

    def _find_rows(self, outcome: Outcome, env_ids: np.ndarray) -> np.ndarray:
        """A mask of the envs that answered with a transition whose every part is known."""
        real = np.ones(len(env_ids), bool) if outcome.skipped is None else ~outcome.skipped
        if self._unsure is not None:
            real &= ~self._unsure[env_ids]
        if outcome.no_final is None or "next_obs" not in self._fields:
            return real
        # Nothing bootstraps from a terminated row's `next_obs`, but a truncated one needs it.
        terminated = to_array(outcome.terminated).reshape(len(real), -1).all(axis=1)
        dropped = real & outcome.no_final & ~terminated
        if dropped.any() and not self._has_warned:
            self._has_warned = True
            warn(
                "the final observation of a truncated episode is not available, so the last step "
                f"of such episodes is not stored. {self._adapter.no_final_remedy}"
            )
        return real & ~dropped

    def _answered(
        self, outcome: Outcome, places: np.ndarray, envs: np.ndarray, count: int
    ) -> dict[str, Any]:
        """The fields that come from the env, for these places of an answer of `count` envs."""
        pick = self._axis.pick
        rows = pick({name: outcome[part] for name, part in self._answers}, count, places)
        if self._stores_obs:
            rows |= pick({"obs": self._obs}, self._count, envs)
        if outcome.no_final is not None and "next_obs" in rows:
            lost = outcome.no_final[places]
            own = pick({"next_obs": self._obs}, self._count, envs[lost])
            for path, part in nested.leaves(own):
                nested.at(rows, path)[lost] = part
        if self._info_paths:
            read = self._adapter.info_values
            rows |= nested.nest((path, read(outcome, path, places)) for path in self._info_paths)
        return rows

    def _mask(self, env_ids: np.ndarray | None) -> np.ndarray:
        mask = np.zeros(self._count, bool)
        mask[slice(None) if env_ids is None else env_ids] = True
        return mask

    def _set_unsure(self, mask: np.ndarray) -> None:
        self._unsure = mask if mask.any() else None
