"""The checked arguments of one draw."""

from typing import Any, NamedTuple

from shmreplay.sampling.options import Future, Hindsight, Keys, names_in
from shmreplay.support import checks

MAX_BATCH = 2**31

# What a batch has besides fields and weights: nothing; discount and steps; mask and first.
PLAIN, RETURNS, WINDOWS = range(3)


class Request(NamedTuple):
    shape: tuple[int, ...]  # Of the rows or windows wanted.
    kind: int
    keys: tuple[str, ...] | None
    beta: float = 0.0
    replace: bool = True
    latest: int | None = None
    seed: int | None = None
    n_step: int = 1
    gamma: float = 1.0
    future: Future | None = None
    hindsight: Hindsight | None = None
    length: int | None = None  # The rest is for windows.
    burn_in: int = 0
    by_episode: bool = False
    cross_episodes: bool = False
    pad: bool = True


def returns(n_step: Any, gamma: Any) -> tuple[int, int, float]:
    """The kind of batch, and the two arguments."""
    n_step = checks.integer("n_step", n_step, 1, MAX_BATCH)
    if gamma is not None:
        return RETURNS, n_step, checks.number("gamma", gamma, 0, 1)
    if n_step > 1:
        raise ValueError(f"n_step={n_step} needs gamma, to discount the rewards that it sums")
    return PLAIN, 1, 1.0


def for_rows(
    shape: tuple[int, ...],
    beta: Any,
    n_step: Any,
    gamma: Any,
    replace: bool,
    latest: Any,
    keys: Keys,
    seed: Any,
    future: Any,
    hindsight: Any,
) -> Request:
    if future is not None and not isinstance(future, Future):
        raise ValueError(f"future must be a Future(...) or None, got {future!r:.80}")
    if hindsight is not None and not isinstance(hindsight, Hindsight):
        raise ValueError(f"hindsight must be a Hindsight(reward) or None, got {hindsight!r:.80}")
    kind, n_step, gamma = returns(n_step, gamma)
    drawing = _drawing(keys, beta, replace, latest, seed)
    return Request(shape, kind, *drawing, n_step, gamma, future, hindsight)


def for_windows(
    batch_size: Any,
    length: Any,
    burn_in: Any,
    by: str,
    cross_episodes: bool,
    beta: Any,
    replace: bool,
    latest: Any,
    keys: Keys,
    seed: Any,
    pad: bool,
) -> Request:
    checks.choice("by", by, "step", "episode")
    pad = checks.flag("pad", pad)
    if length is not None:
        length = checks.integer("length", length, 1)
    elif by == "step" or cross_episodes or not pad:
        raise ValueError(
            "length=None means whole episodes, so it needs by='episode', cross_episodes=False and "
            f"pad=True; got by={by!r}, cross_episodes={cross_episodes} and pad={pad}"
        )
    return Request(
        (size(batch_size),),
        WINDOWS,
        *_drawing(keys, beta, replace, latest, seed),
        length=length,
        burn_in=checks.integer("burn_in", burn_in, 0),
        by_episode=by == "episode",
        cross_episodes=bool(cross_episodes),
        pad=pad,
    )


def size(batch_size: Any) -> int:
    batch_size = checks.integer("batch_size", batch_size, 1)
    if batch_size > MAX_BATCH:
        raise ValueError(f"batch_size is past the limit of {MAX_BATCH:,} rows")
    return batch_size


def _drawing(
    keys: Keys, beta: Any, replace: bool, latest: Any, seed: Any
) -> tuple[tuple[str, ...] | None, float, bool, int | None, int | None]:
    return (
        None if keys is None else names_in(keys),
        checks.number("beta", beta, 0, 1),
        bool(replace),
        None if latest is None else min(checks.integer("latest", latest, 1), 2**62),
        None if seed is None else checks.seed(seed),
    )
