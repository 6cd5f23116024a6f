"""`Recorder`: steps an env and stores its real transitions."""

from typing import Any, NamedTuple

import numpy as np

from shmreplay.buffer import ReplayBuffer
from shmreplay.collect.envs import snapshots
from shmreplay.collect.envs.adapters import Outcome, adapter_for
from shmreplay.collect.envs.pettingzoo import AgentAdapter
from shmreplay.collect.envs.spaces import has_agents
from shmreplay.errors import SchemaError
from shmreplay.schema.fields import Field
from shmreplay.schema.values import ShapeError

# The fields that an env's answer fills, and the part of an `Outcome` that each holds.
_ANSWERS = {
    "next_obs": "next_obs",
    "reward": "reward",
    "terminated": "terminated",
    "done": "terminated",
    "truncated": "truncated",
}
_PRIORITY = Field()


class _Request(NamedTuple):
    """The half of some envs' rows that is known before they step."""

    values: dict[str, Any]
    priority: Any


class Recorder:
    """Steps an env and stores the real transitions, in every autoreset mode.

    `env` is a Gymnasium env or vector env, or a PettingZoo parallel env. Of the fields that
    `fields_for` gives, those that the buffer declares are filled in; any other is a keyword of
    `step`. `ids` holds the last step's ids, one per env, with -1 where no row was stored.
    """

    def __init__(self, buffer: ReplayBuffer, env: Any) -> None:
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(f"Recorder takes a buffer and then an env, got {buffer!r} first")
        self._env = env
        self._adapter = AgentAdapter(env) if has_agents(env) else adapter_for(env)
        self._writer = buffer.writer(self._adapter.num_envs, autoreset=None)
        self._fields = fields = buffer.fields
        parts = {name: part for name, part in _ANSWERS.items() if name in fields}
        self._answers = [(name, Outcome._fields.index(part)) for name, part in parts.items()]
        self._extra = fields.keys() - {"obs", "action", *_ANSWERS}
        self._stores_ends = {"terminated", "truncated"} <= set(parts.values())
        self._obs: Any = None
        # For envs that answer in parts: which came last, and each one's request and place in it.
        self._env_ids: np.ndarray | None = None
        self._waiting: dict[int, tuple[_Request, int]] = {}
        self._sent: _Request | None = None
        self.ids = np.full(self._adapter.num_envs, -1, np.int64)

    def reset(self, **kwargs: Any) -> Any:
        """Return the env's `reset`, and end the open episodes of the envs that it resets."""
        if self._sent is not None:
            raise _unanswered()
        chosen = self._adapter.before_reset(kwargs.get("options"))  # The env removes the mask.
        result = obs, info = self._env.reset(**kwargs)
        self._obs = snapshots.snapshot(self._adapter.after_reset(obs, info, chosen))
        self._env_ids = self._adapter.env_ids(info)
        self._writer.end_episode(chosen)
        return result

    def step(self, action: Any, *, priority: Any = None, **extra_fields: Any) -> Any:
        """Step the env, store the transitions with `extra_fields`, and return the env's result."""
        request = self._request(action, priority, extra_fields)
        result = self._env.step(action)
        self._record(request, result)
        return result

    def send(self, action: Any, *, priority: Any = None, **extra_fields: Any) -> None:
        """The first half of `step`, for an env that has `send` and `recv`, as ALE's does."""
        request = self._request(action, priority, extra_fields)
        self._env.send(action)
        self._sent = request

    def recv(self) -> Any:
        """The second half of `step`: store the transitions of the envs that answer."""
        if self._sent is None:
            raise RuntimeError("recv() has nothing to wait for; call send() first")
        result = self._env.recv()
        request, self._sent = self._sent, None
        self._record(request, result)
        return result

    def _request(self, action: Any, priority: Any, extra_fields: dict[str, Any]) -> _Request:
        if self._obs is None:
            raise RuntimeError("call the recorder's reset() before its first step")
        if self._sent is not None:
            raise _unanswered()
        if extra_fields.keys() != self._extra:
            raise SchemaError(
                f"a step needs the buffer's other fields as keywords, {sorted(self._extra)}, but "
                f"got {sorted(extra_fields)}. The env was not stepped."
            )
        action = self._adapter.before_step(action)
        values = snapshots.snapshot(extra_fields) if extra_fields else {}
        if "obs" in self._fields:
            values["obs"] = self._obs
        if "action" in self._fields:
            values["action"] = snapshots.snapshot(action)
        return _Request(values, None if priority is None else snapshots.snapshot(priority))

    def _record(self, request: _Request, result: tuple[Any, ...]) -> None:
        outcome = self._adapter.after_step(*result)
        try:
            if outcome.was_reset is None and self._env_ids is None:
                rows, priority = request
                for name, part in self._answers:
                    rows[name] = outcome[part]
                self.ids = self._writer.add(rows, priority=priority)
            else:
                self._add_some(request, outcome, result[-1])
        except BaseException as error:
            self.ids = np.full(len(self._answering()), -1, np.int64)
            self._writer.end_episode(self._env_ids)
            if isinstance(error, ShapeError):
                remedy = "If the env gave it, declare the buffer's fields with fields_for(env)."
                raise SchemaError(f"{error} {remedy}") from None
            raise
        finally:
            # The env has moved on even if its rows were refused. Waiting requests keep their obs.
            self._obs = snapshots.renew(None if self._waiting else self._obs, outcome.obs)
        if outcome.ended is not None and not self._stores_ends:
            self._writer.end_episode(self._answering()[outcome.ended])

    def _answering(self) -> np.ndarray:
        return np.arange(self._adapter.num_envs) if self._env_ids is None else self._env_ids

    def _add_some(self, request: _Request, outcome: Outcome, info: Any) -> None:
        asked, self._env_ids = self._env_ids, self._adapter.env_ids(info)
        env_ids = self._answering()
        count = len(env_ids)
        real = np.ones(count, bool) if outcome.was_reset is None else ~outcome.was_reset
        if asked is None:
            stepped = np.flatnonzero(real)
            groups = [(request, stepped, stepped)] if len(stepped) else []
        else:
            groups = self._pair_up(request, asked, real)
        answers = {name: outcome[part] for name, part in self._answers}
        ids = np.full(count, -1, np.int64)
        for (values, priority), places_asked, places in groups:
            rows = self._pick(values, count, places_asked) | self._pick(answers, count, places)
            if priority is not None and np.size(priority) > 1:
                priority = snapshots.pick(_PRIORITY, priority, count, places_asked, "priority")
            ids[places] = self._writer.add(rows, priority=priority, env_ids=env_ids[places])
        self.ids = ids

    def _pair_up(
        self, request: _Request, asked: np.ndarray, real: np.ndarray
    ) -> list[tuple[_Request, np.ndarray, np.ndarray]]:
        """Group the envs that answered by their request, with their places in it and the answer."""
        self._waiting |= {env: (request, place) for place, env in enumerate(asked.tolist())}
        groups: dict[int, tuple[_Request, list[int], list[int]]] = {}
        for place, env in enumerate(self._answering().tolist()):
            # An env's first answer after a reset follows no request.
            if (waiting := self._waiting.pop(env, None)) and real[place]:
                _, places_asked, places = groups.setdefault(id(waiting[0]), (waiting[0], [], []))
                places_asked.append(waiting[1])
                places.append(place)
        return [(each, np.array(before), np.array(now)) for each, before, now in groups.values()]

    def _pick(self, values: dict[str, Any], count: int, places: np.ndarray) -> dict[str, Any]:
        return {
            name: snapshots.pick(self._fields[name], value, count, places, name)
            for name, value in values.items()
        }


def _unanswered() -> RuntimeError:
    return RuntimeError("the last send() has not been answered; call recv() first")
