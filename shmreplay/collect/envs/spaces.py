"""Fields from an environment's spaces."""

import sys
from typing import Any

from shmreplay.errors import SchemaError
from shmreplay.schema.fields import Field, Frames
from shmreplay.support import checks

_IMAGE_AXES = 3


def fields_for(env: Any, *, stack: int | None = None, axis: int = 0) -> dict[str, Any]:
    """The fields of one transition of a Gymnasium env or vector env, or a PettingZoo parallel env.

    They are `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated`. With `stack`,
    observations of three or more axes become `Frames` that split along `axis`.
    """
    if has_agents(env):
        return agent_fields(env, stack, axis)
    prefix = "single_" if hasattr(env, "single_observation_space") else ""
    try:
        observations = getattr(env, f"{prefix}observation_space")
        actions = getattr(env, f"{prefix}action_space")
    except AttributeError:
        raise TypeError(
            f"fields_for needs an env with an observation_space and an action_space, got {env!r}"
        ) from None
    return transition_fields(observations, actions, (), stack, axis)


def transition_fields(
    observations: Any, actions: Any, reward_shape: tuple[int, ...], stack: int | None, axis: int
) -> dict[str, Any]:
    """The six fields of a transition between two spaces; the flags are shaped like the reward."""
    return {
        "obs": field_of(observations, stack, axis, label="obs"),
        "action": field_of(actions, label="action"),
        "reward": Field(reward_shape, "float32"),
        "next_obs": field_of(observations, stack, axis, label="next_obs"),
        "terminated": Field(reward_shape, "bool"),
        "truncated": Field(reward_shape, "bool"),
    }


def field_of(space: Any, stack: int | None = None, axis: int = 0, *, label: str = "a field") -> Any:
    """A `Field`, `Frames` or nested dict for one space; a Tuple gets the keys "0", "1", ...

    `label` says in errors where the space is.
    """
    spaces = checks.optional_module("gymnasium.spaces", "gymnasium")
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space.spaces):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        fields = {
            str(key): field_of(part, stack, axis, label=f"{label}.{key}") for key, part in parts
        }
        if len(fields) < len(space.spaces):
            raise SchemaError(f"{label}: the keys of {space!r} must differ as strings; rename them")
        return fields
    if not isinstance(
        space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    ):
        raise SchemaError(
            f"{label}: the {type(space).__name__} space {space!r} cannot be stored. Wrap the env "
            "so that it uses Box, Discrete, MultiDiscrete or MultiBinary spaces, alone or in a "
            "non-empty Dict or Tuple."
        )
    try:
        if stack is not None and len(space.shape) >= _IMAGE_AXES:
            return Frames(space.shape, space.dtype, stack=stack, axis=axis)
        return Field(space.shape, space.dtype)
    except SchemaError as error:
        raise SchemaError(f"{label}: the space {space!r} cannot be stored: {error}") from None


def has_agents(env: Any) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")
    return bool(pettingzoo and isinstance(env, pettingzoo.ParallelEnv | pettingzoo.AECEnv))


def agent_fields(env: Any, stack: int | None, axis: int) -> dict[str, Any]:
    """What `fields_for` gives for a parallel env."""
    if not isinstance(env, checks.optional_module("pettingzoo", "pettingzoo").ParallelEnv):
        raise TypeError(
            f"the agents of {env} take turns, but a row holds one step of all of them. Use the "
            "env's parallel_env(), or pettingzoo.utils.aec_to_parallel(env)."
        )
    agents = getattr(env, "possible_agents", None)
    if not agents:
        raise SchemaError(f"{env} must list its possible_agents, since each needs its fields")
    by_agent = checks.optional_module("gymnasium.spaces", "pettingzoo").Dict
    # Pairs keep their order; a dict would be sorted.
    observations = by_agent([(agent, env.observation_space(agent)) for agent in agents])
    actions = by_agent([(agent, env.action_space(agent)) for agent in agents])
    return transition_fields(observations, actions, (len(agents),), stack, axis)
