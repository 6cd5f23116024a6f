"""The arguments of a draw: `Future` and `Hindsight`, and all of them checked, as `Options`."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from shmreplay.errors import SchemaError
from shmreplay.support import checks

Keys = Iterable[str] | None
GoalFunction = Callable[[Any, Any, None], ArrayLike]

MAX_BATCH = 2**31


def frozen(keys: Any) -> Any:
    """`keys` in a form that can be hashed, and used more than once."""
    if type(keys) is list or (np.iterable(keys) and not isinstance(keys, str)):
        return tuple(keys)
    return (keys,)


def names_in(keys: Keys) -> tuple[str, ...] | None:
    names = None if keys is None else frozen(keys)
    if not all(isinstance(name, str) for name in names or ()):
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
    rewarded anew. `batch.relabelled` tells which rows those are. Stored rows stay as they are.

    Args:
        reward: Called as `reward(achieved, desired, None)` with arrays of many steps, like
            Gymnasium-Robotics' `compute_reward`. It returns the reward of each.
        share: The part of each batch to relabel, spread evenly through it. A fraction of a row is
            rounded at random.
        strategy: Whose `next_obs[achieved]` the goal is: that of a row from the drawn one on, of
            the episode's newest stored row, or of any of its stored rows.
        achieved: The key of the goal reached, inside `obs` and `next_obs`.
        desired: The key of the goal wanted.
        terminated: For an env that terminates. A function like `reward` that tells which steps end
            the episode under the new goal, or "stored" to keep the stored flags. With `None`, a
            draw raises `ValueError` if a relabelled transition ends in a terminated row.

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

    reward: GoalFunction
    _: KW_ONLY
    share: float = 0.8
    strategy: Literal["future", "final", "episode"] = "future"
    achieved: str = "achieved_goal"
    desired: str = "desired_goal"
    terminated: GoalFunction | Literal["stored"] | None = None

    def __post_init__(self) -> None:
        if not callable(self.reward):
            raise ValueError(
                "reward must be a function (achieved, desired, info), such as "
                f"env.unwrapped.compute_reward, got {self.reward!r:.80}"
            )
        if not (callable(self.terminated) or self.terminated in ("stored", None)):
            raise ValueError(
                "terminated must be a function (achieved, desired, info), 'stored' or None, got "
                f"{self.terminated!r:.80}"
            )
        vars(self)["share"] = checks.number("share", self.share, 0, 1)
        checks.choice("strategy", self.strategy, "future", "final", "episode")
        names = self.achieved, self.desired
        if self.achieved == self.desired or not all(isinstance(name, str) for name in names):
            raise ValueError(f"achieved and desired must be two different keys, got {names}")


@dataclass(frozen=True, slots=True)
class Options:
    """What a plan is made for. `beta`, `gamma` and the seed are arguments of each run."""

    shape: tuple[int, ...]  # Of the rows or windows wanted.
    keys: tuple[str, ...] | None
    replace: bool = True
    latest: int | None = None
    starts: bool = False  # Whether only first rows of episodes are drawn.
    returns: bool = False  # Whether there is a `gamma`.
    n_step: int = 1
    future: Future | None = None
    hindsight: Hindsight | None = None
    windows: bool = False  # The rest is for those.
    length: int | None = None
    burn_in: int = 0
    by_episode: bool = False
    cross_episodes: bool = False
    pad: bool = True


def for_ids(
    shape: tuple[int, ...],
    keys: Keys,
    n_step: Any = 1,
    returns: bool = False,
    future: Any = None,
    hindsight: Any = None,
) -> Options:
    if future is not None and not isinstance(future, Future):
        raise ValueError(f"future must be a Future(...) or None, got {future!r:.80}")
    if hindsight is not None and not isinstance(hindsight, Hindsight):
        raise ValueError(f"hindsight must be a Hindsight(reward) or None, got {hindsight!r:.80}")
    n_step = checks.integer("n_step", n_step, 1, MAX_BATCH)
    if n_step > 1 and not returns:
        raise ValueError(f"n_step={n_step} needs gamma, to discount the rewards that it sums")
    return Options(
        shape, names_in(keys), returns=returns, n_step=n_step, future=future, hindsight=hindsight
    )


def for_rows(
    batch_size: Any,
    keys: Keys,
    n_step: Any,
    returns: bool,
    future: Any,
    hindsight: Any,
    replace: Any,
    latest: Any,
) -> Options:
    options = for_ids((checked_size(batch_size),), keys, n_step, returns, future, hindsight)
    replace = checks.flag("replace", replace)
    return dataclasses.replace(options, replace=replace, latest=_latest(latest))


def for_starts(batch_size: Any, keys: Keys) -> Options:
    return Options((checked_size(batch_size),), names_in(keys), starts=True)


def for_windows(
    batch_size: Any,
    keys: Keys,
    length: Any,
    burn_in: Any,
    by: Any,
    cross_episodes: Any,
    pad: Any,
    replace: Any,
    latest: Any,
) -> Options:
    checks.choice("by", by, "step", "episode")
    cross_episodes, pad = checks.flag("cross_episodes", cross_episodes), checks.flag("pad", pad)
    if length is not None:
        length = checks.integer("length", length, 1)
    elif by == "step" or cross_episodes or not pad:
        raise ValueError(
            "length=None means whole episodes, so it needs by='episode', cross_episodes=False and "
            f"pad=True; got by={by!r}, cross_episodes={cross_episodes} and pad={pad}"
        )
    return Options(
        (checked_size(batch_size),),
        names_in(keys),
        checks.flag("replace", replace),
        _latest(latest),
        windows=True,
        length=length,
        burn_in=checks.integer("burn_in", burn_in, 0),
        by_episode=by == "episode",
        cross_episodes=cross_episodes,
        pad=pad,
    )


def checked_size(batch_size: Any) -> int:
    batch_size = checks.integer("batch_size", batch_size, 1)
    if batch_size > MAX_BATCH:
        raise ValueError(f"batch_size is past the limit of {MAX_BATCH:,} rows")
    return batch_size


def _latest(latest: Any) -> int | None:
    return None if latest is None else min(checks.integer("latest", latest, 1), 2**62)
