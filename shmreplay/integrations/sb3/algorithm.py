"""The settings that an algorithm keeps from a buffer class which is not its own.

It passes `n_steps` and `gamma` only to its own class, and no argument leads from a buffer to its
algorithm. Without them a model would train on other returns than it was told to, so they are read
from the call stack: when a buffer is made or loaded, and never in a draw.
"""

import inspect
import warnings
from typing import Any

from shmreplay.support import checks
from shmreplay.support.text import warn

_algorithms: Any = checks.optional_module("stable_baselines3.common.off_policy_algorithm", "sb3")


def calling(method: str) -> Any:
    """The off-policy algorithm whose `method` is running in this thread, or `None`."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == method:
            owner = frame.f_locals.get("self")
            if isinstance(owner, _algorithms.OffPolicyAlgorithm):
                return owner
    return None


def n_steps_and_gamma(owner: Any, n_steps: int, gamma: float | None) -> tuple[int, Any]:
    """Those given to the buffer, and where it was given none, those of `owner`."""
    n_steps = checks.integer("n_steps", n_steps, 1)
    if owner is not None:
        wanted = owner.replay_buffer_kwargs.get("n_steps", owner.n_steps)
        if n_steps == 1:
            n_steps = checks.integer("n_steps", wanted, 1)
        if owner.n_steps not in (1, n_steps):
            warn(
                f"the buffer has n_steps={n_steps}, which is used in place of the algorithm's "
                f"n_steps={owner.n_steps}. Make the two agree."
            )
        if n_steps > 1 and gamma is None:
            gamma = owner.replay_buffer_kwargs.get("gamma", owner.gamma)
    if n_steps > 1 and gamma is None:
        raise ValueError(f"n_steps={n_steps} needs gamma, the discount of each step. Pass both.")
    return n_steps, None if gamma is None else checks.number("gamma", gamma, 0, 1)


def hide_warning_that_n_steps_is_ignored() -> None:
    """From 2.9 on, an algorithm says that of every other class, before it constructs it."""
    warnings.filterwarnings(
        "ignore",
        r"`n_steps=\d+` is ignored because a custom `replay_buffer_class` "
        r"\(`Shared(Her)?ReplayBuffer`\)",
        UserWarning,
        _algorithms.__name__,
    )
