"""`Future` and `Hindsight`: what a draw takes from later rows of the same episode."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from numpy.typing import ArrayLike

from shmreplay.errors import SchemaError
from shmreplay.support import checks

Keys = Iterable[str] | None


def names_in(keys: Keys) -> tuple[str, ...] | None:
    """`keys` in a form that can be hashed, and used more than once."""
    if keys is None:
        return None
    names = tuple(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else (keys,)
    if not all(isinstance(name, str) for name in names):
        raise SchemaError(f"keys must be names of top-level fields, such as ['obs'], got {keys!r}")
    return names


@dataclass(frozen=True)
class Future:
    """Fetch with each drawn row a second one, k steps later in the same episode.

    The batch has its fields in `batch.future`, and k in `batch.offset`. k never passes the
    episode's newest stored row. Without `steps` or `discount` it is uniform from 0 to that row.

    Args:
        keys: The top-level fields to fetch from the later row, or `None` for all.
        steps: k itself.
        discount: Makes k geometric, with the chance `(1 - discount) * discount**k`.

    Raises:
        ValueError: Both `steps` and `discount` are given, or one is out of range.

    Example:
        >>> import shmreplay as sr
        >>> buffer = sr.ReplayBuffer(10, {"x": sr.Field()})
        >>> ids = buffer.extend(x=[0, 1, 2, 3])
        >>> buffer.get(ids, future=sr.Future(["x"], steps=2)).future["x"].tolist()
        [2.0, 3.0, 3.0, 3.0]
    """

    keys: Keys = None
    _: KW_ONLY
    steps: int | None = None
    discount: float | None = None

    def __post_init__(self) -> None:
        steps, discount = self.steps, self.discount
        if steps is not None and discount is not None:
            raise ValueError("steps and discount each say how far to go; give only one of them")
        vars(self).update(  # The dataclass is frozen.
            keys=names_in(self.keys),
            steps=None if steps is None else checks.integer("steps", steps, 0, 2**62),
            discount=None if discount is None else checks.number("discount", discount, 0, 1),
        )


@dataclass(frozen=True)
class Hindsight:
    """Hindsight experience replay (HER): give some drawn rows a goal that their episode reached.

    The new goal replaces `desired` in `obs` and `next_obs`, and every step of the transition is
    rewarded anew. `batch.relabelled` tells which rows those are. Flags and stored rows stay.

    Args:
        reward: Called as `reward(achieved, desired, None)` with arrays of many steps, like
            Gymnasium-Robotics' `compute_reward`. It returns the reward of each.
        share: The part of each batch to relabel, spread evenly through it.
        strategy: Whose `next_obs[achieved]` the goal is: that of a row from the drawn one on, of
            the episode's newest stored row, or of any of its stored rows.
        achieved: The key of the goal reached, inside `obs` and `next_obs`.
        desired: The key of the goal wanted.

    Raises:
        ValueError: An argument is out of range.

    Example:
        >>> import shmreplay as sr
        >>> goals = {"achieved_goal": sr.Field(), "desired_goal": sr.Field()}
        >>> buffer = sr.ReplayBuffer(10, {"reward": sr.Field(), "next_obs": goals})
        >>> steps = {"achieved_goal": [1, 2, 3], "desired_goal": [9, 9, 9]}
        >>> ids = buffer.extend(reward=[0, 0, 0], next_obs=steps)
        >>> her = sr.Hindsight(lambda a, b, info: a == b, share=1, strategy="final")
        >>> buffer.get(ids, hindsight=her)["reward"].tolist()
        [0.0, 0.0, 1.0]
    """

    reward: Callable[[Any, Any, None], ArrayLike]
    _: KW_ONLY
    share: float = 0.8
    strategy: Literal["future", "final", "episode"] = "future"
    achieved: str = "achieved_goal"
    desired: str = "desired_goal"

    def __post_init__(self) -> None:
        if not callable(self.reward):
            raise ValueError(
                "reward must be a function (achieved, desired, info), such as "
                f"env.unwrapped.compute_reward, got {self.reward!r:.80}"
            )
        vars(self)["share"] = checks.number("share", self.share, 0, 1)
        checks.choice("strategy", self.strategy, "future", "final", "episode")
        names = self.achieved, self.desired
        if self.achieved == self.desired or not all(isinstance(name, str) for name in names):
            raise ValueError(f"achieved and desired must be two different keys, got {names}")
