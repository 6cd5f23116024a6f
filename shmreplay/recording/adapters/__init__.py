"""One adapter for each convention of envs. `base.EnvAdapter` states what each of them does."""

from typing import Any

from shmreplay.recording import spaces, wrappers
from shmreplay.recording.adapters import atari, envpool, sb3, simulator
from shmreplay.recording.adapters.base import EnvAdapter, Wanted
from shmreplay.recording.adapters.pettingzoo import AgentAdapter
from shmreplay.recording.adapters.single import SingleAdapter
from shmreplay.recording.adapters.vector import VectorAdapter


def adapter_for(env: Any, wanted: Wanted) -> EnvAdapter:
    """The adapter for an env's convention. The special ones come first, as they look general."""
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise TypeError(f"env must be a Gymnasium env or another with reset and step, got {env!r}")
    if spaces.has_agents(env):
        return AgentAdapter(env, wanted)
    if sb3.is_vec_env(env):
        return sb3.VecEnvAdapter(env, wanted)
    if envpool.is_pool(env):
        return envpool.EnvPoolAdapter(env, wanted)
    if (count := wrappers.batch_count(env)) is None:
        return SingleAdapter(env, wanted)
    if atari.is_vector_env(env):
        return atari.AtariAdapter(env, wanted, count)
    if simulator.is_simulator(env):
        return simulator.SimulatorAdapter(env, wanted, count)
    return VectorAdapter(env, wanted, count)
