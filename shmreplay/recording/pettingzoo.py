"""PettingZoo's parallel envs.

A row holds one step of all `possible_agents`. Observations and actions are nested by agent; the
reward and the flags have an agent axis in that order. An agent that has left keeps its last
observation and flags, with a zero action and reward, so the episode ends with the last agent and an
n-step window still finds each agent's final observation. One that has not come yet is all zeros,
and terminated.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shmreplay.errors import SchemaError
from shmreplay.recording import infos, spaces
from shmreplay.recording.autoreset import Adapter, Mode, Reset, Step
from shmreplay.support import nested
from shmreplay.support.arrays import to_array
from shmreplay.support.nested import Path


class PettingZooAdapter(Adapter):
    """Fills in the agents that a step's dicts leave out."""

    is_batched = False

    def __init__(self, env: Any, fields: dict[str, Any], autoreset: Mode | None) -> None:
        self._agents = spaces.agents_of(env)
        super().__init__(env, fields, 1, "disabled", autoreset)
        self._fields = fields
        self._no_obs = self._zeros("obs", "next_obs")
        self._no_action = self._zeros("action")
        self._no_reward = np.zeros(spaces.reward_shape(env))
        self._obs = self._no_obs
        self._playing: list[Any] = []
        self._truncated = np.zeros(len(self._agents), bool)
        self._terminated = self._truncated.copy()

    def after_reset(self, result: Any, chosen: np.ndarray | None) -> Reset:
        obs = self._obs_of_reset(result)
        self._terminated[:] = self._truncated[:] = False
        self._obs = self._no_obs | _parts_of(obs, obs, self._obs_paths, "obs")
        return Reset(self._obs)

    def before_step(self, action: Any, env_id: Any) -> Any:
        present = self._env.agents
        if not present:
            raise RuntimeError("every agent has left. Call the recorder's reset() before a step.")
        if not (isinstance(action, Mapping) and action.keys() >= {*present}):
            raise SchemaError(
                f"the action must be a dict with an entry for each of {present}, got {action!r}"
            )
        return self._no_action | _parts_of(present, action, self._action_paths, "action")

    def after_step(self, result: Any) -> Step:
        if len(result) != 5:
            raise self._unknown_convention("step", result, "five dicts by agent")
        obs, reward, terminated, truncated, info = result
        self._obs = self._obs | _parts_of(obs, obs, self._obs_paths, "obs")
        self._require_finite([*terminated.values(), *truncated.values()])
        for index, agent in enumerate(self._agents):
            if agent in terminated:
                self._terminated[index] = terminated[agent]
                self._truncated[index] = truncated[agent]
            elif not self._truncated[index]:
                self._terminated[index] = True
        each = [reward.get(agent, self._no_reward) for agent in self._agents]
        rewards = np.stack(each) if self._no_reward.ndim else np.hstack(each)
        ended = None if self._env.agents else np.ones(1, bool)
        flags = self._terminated, self._truncated
        self._playing = [agent for agent in self._agents if agent in terminated]
        return Step(self._obs, self._obs, rewards, *flags, info, ended)

    def info_values(self, step: Step, path: Path, positions: np.ndarray) -> np.ndarray:
        """The env's own entry, or else each agent's along an axis, with zeros for the absent."""
        if (shared := spaces.part_at(step.info, path)) is not None:
            return to_array(shared)[None]
        given = {}
        for agent in self._playing:
            if (value := spaces.part_at(step.info, (str(agent), *path))) is None:
                raise infos.missing(step.info.get(agent), path)
            given[agent] = to_array(value)
        field = nested.at(self._fields, path)
        zero = np.zeros_like(next(iter(given.values()), np.zeros(field.shape[1:])))
        return np.stack([given.get(agent, zero) for agent in self._agents])[None]

    def _zeros(self, *names: str) -> dict[str, Any]:
        declared = [self._fields[name] for name in names if name in self._fields]
        leaves = [leaf for field in declared for leaf in nested.leaves(field)]
        agents = [str(agent) for agent in self._agents]
        if any(not path or path[0] not in agents for path, _ in leaves):
            raise SchemaError(
                f"the buffer's {names[0]!r} must be nested by agent, with keys among {agents}. "
                "Declare the fields with fields_for(env)."
            )
        return nested.nest((path, np.zeros(field.shape, field.dtype)) for path, field in leaves)


def _parts_of(agents: Iterable[Any], values: Any, paths: list[Path], label: str) -> dict[str, Any]:
    """These agents' declared parts. PettingZoo allows entries that belong to no agent."""
    names = {str(agent) for agent in agents}
    return spaces.declared_parts(values, [path for path in paths if path[0] in names], label)
