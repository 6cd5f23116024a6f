"""PettingZoo's parallel envs.

A row holds one step of all `possible_agents`. Observations and actions are nested by agent; the
reward and the flags have an agent axis in that order. An agent that has left keeps its last
observation and flags, with a zero action and reward, so the episode ends with the last agent and an
n-step window still finds each agent's final observation. One that has not come yet is all zeros,
and terminated.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shmreplay.collect.envs import adapters, snapshots, spaces
from shmreplay.errors import SchemaError
from shmreplay.support import nested


class AgentAdapter(adapters.EnvAdapter):
    """Fills in the agents that a step's dicts leave out."""

    def __init__(self, env: Any) -> None:
        super().__init__(1, adapters.DISABLED)
        fields = spaces.agent_fields(env, None, 0)
        self._env = env
        self._agents = list(env.possible_agents)
        self._no_obs = _zeros(fields["obs"])
        self._no_action = _zeros(fields["action"])
        self._obs = self._no_obs
        self._truncated = np.zeros(len(self._agents), bool)
        self._terminated = self._truncated.copy()

    def after_reset(self, obs: Any, info: Any, chosen: np.ndarray | None) -> Any:
        self._terminated[:] = self._truncated[:] = False
        self._obs = self._no_obs | self._of_agents(obs)
        return self._obs

    def before_step(self, action: Any) -> Any:
        present = self._env.agents
        if not present:
            raise RuntimeError("every agent has left. Call the recorder's reset() before a step.")
        if not (isinstance(action, Mapping) and action.keys() >= {*present}):
            raise SchemaError(
                f"the action must be a dict with an entry for each of {present}, got {action!r}"
            )
        return self._no_action | {str(agent): action[agent] for agent in present}

    def after_step(
        self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> adapters.Outcome:
        self._obs = self._obs | self._of_agents(obs)
        for index, agent in enumerate(self._agents):
            if agent in terminated:
                self._terminated[index] = terminated[agent]
                self._truncated[index] = truncated[agent]
            elif not self._truncated[index]:
                self._terminated[index] = True
        rewards = np.hstack([reward.get(agent, 0.0) for agent in self._agents])
        ended = None if self._env.agents else np.ones(1, bool)
        return adapters.Outcome(
            self._obs, self._obs, rewards, self._terminated, self._truncated, ended
        )

    def _of_agents(self, obs: Mapping[Any, Any]) -> dict[str, Any]:
        """A snapshot without the entries that belong to no agent, which PettingZoo allows."""
        return snapshots.snapshot({agent: obs[agent] for agent in self._agents if agent in obs})


def _zeros(fields: Any) -> Any:
    return nested.map_leaves(lambda field: np.zeros(field.shape, field.dtype), fields)
