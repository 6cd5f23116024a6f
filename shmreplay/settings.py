"""What is fixed when a buffer is created, and stored in its block and its checkpoints."""

import math
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any, Literal

import numpy as np

from shmreplay.schema.leaves import Schema
from shmreplay.support import checks

MAX_CAPACITY = 2**36
MAX_ALPHA = 16
FLOAT32_MAX = float(np.finfo(np.float32).max)


def _store(instance: object, **values: Any) -> None:
    vars(instance).update(values)  # The dataclasses are frozen.


@dataclass(frozen=True)
class Proportional:
    """Prioritized experience replay (PER): draw in proportion to `(priority + eps) ** alpha`.

    Args:
        alpha: From 0, which draws uniformly, to 16.
        eps: Added to every priority. With 0, a row of priority 0 is never drawn.
        normalize: Whether weights are divided by the largest in the batch or in the buffer.
        initial: What a row that is added without a priority gets: the largest ever given and at
            least 1, or the largest now stored.

    Raises:
        ValueError: An argument is out of range.
    """

    alpha: float = 0.6
    _: KW_ONLY
    eps: float = 1e-6
    normalize: Literal["batch", "buffer"] = "batch"
    initial: Literal["max_seen", "max_stored"] = "max_seen"

    def __post_init__(self) -> None:
        _store(
            self,
            alpha=checks.number("alpha", self.alpha, 0, MAX_ALPHA),
            eps=checks.number("eps", self.eps, 0),
        )
        checks.choice("normalize", self.normalize, "batch", "buffer")
        checks.choice("initial", self.initial, "max_seen", "max_stored")


@dataclass(frozen=True)
class Rank:
    """Draw a row in proportion to `rank ** -alpha`, where rank 1 has the largest priority.

    Args:
        alpha: From 0, which draws uniformly, to 16.
        normalize: Whether weights are divided by the largest in the batch or in the buffer.
        refresh_every: After how many batches the rows are sorted anew, which takes in other
            processes' updates. New rows and this object's own updates count at once.

    Raises:
        ValueError: An argument is out of range.
    """

    alpha: float = 0.7
    _: KW_ONLY
    normalize: Literal["batch", "buffer"] = "batch"
    refresh_every: int = 1000

    def __post_init__(self) -> None:
        _store(
            self,
            alpha=checks.number("alpha", self.alpha, 0, MAX_ALPHA),
            refresh_every=checks.integer("refresh_every", self.refresh_every, 1),
        )
        checks.choice("normalize", self.normalize, "batch", "buffer")


@dataclass(frozen=True)
class RateLimit:
    """Keep the rows sampled near `samples_per_insert` times the rows added, across processes.

    With `d = samples_per_insert * (added - min_size) - sampled`, a write waits while `d > slack`
    and a draw while `d < -slack`. Writers never wait while a draw or `wait` lacks rows.

    Args:
        samples_per_insert: Rows drawn for each row added, also called the replay ratio.
        min_size: Draws wait until this many rows are stored.
        slack: How many draws either side may be ahead.
        timeout: Seconds after which a wait raises `TimeoutError`, or `None` for no limit.

    Raises:
        ValueError: An argument is out of range.
    """

    samples_per_insert: float
    _: KW_ONLY
    min_size: int = 1
    slack: float = 10_000
    timeout: float | None = None

    def __post_init__(self) -> None:
        ratio = checks.number("samples_per_insert", self.samples_per_insert, 0)
        if not ratio:
            raise ValueError("samples_per_insert must be above 0; for no limit, omit rate_limit")
        _store(
            self,
            samples_per_insert=ratio,
            min_size=checks.integer("min_size", self.min_size, 0),
            slack=checks.number("slack", self.slack, 0),
            timeout=checks.seconds("timeout", self.timeout),
        )


_PRIORITY_KINDS = {"Proportional": Proportional, "Rank": Rank}


@dataclass(frozen=True)
class Settings:
    capacity: int
    schema: Schema
    priority: Proportional | Rank | None
    rate_limit: RateLimit | None

    def __post_init__(self) -> None:
        _store(self, capacity=checks.integer("capacity", self.capacity, 1, MAX_CAPACITY))
        if not isinstance(self.priority, Proportional | Rank | None):
            raise ValueError(
                f"priority must be Proportional(), Rank() or None, got {self.priority!r}"
            )
        if not isinstance(self.rate_limit, RateLimit | None):
            raise ValueError(f"rate_limit must be a RateLimit or None, got {self.rate_limit!r}")
        if self.rate_limit and self.rate_limit.min_size > self.capacity:
            raise ValueError(
                f"the rate limit's min_size={self.rate_limit.min_size} is above "
                f"capacity={self.capacity}, so no draw would ever be admitted. Lower min_size."
            )
        if self.priority_limit < 1:
            raise ValueError(f"{self.priority} overflows float32 at priority 1. Lower eps.")

    @property
    def priority_limit(self) -> float:
        """The largest priority at which a full buffer's total mass still fits in float32."""
        if not isinstance(self.priority, Proportional) or not self.priority.alpha:
            return FLOAT32_MAX
        exponent = math.log(FLOAT32_MAX / (2 * self.capacity)) / self.priority.alpha
        limit = math.exp(min(exponent, math.log(FLOAT32_MAX) - 1e-6)) - self.priority.eps
        # A float32, so that rounding cannot carry a priority past it.
        return float(np.nextafter(np.float32(max(limit, 0)), np.float32(0)))

    def require_priorities(self, use: str) -> None:
        if self.priority is None:
            raise ValueError(
                f"{use} needs a prioritized buffer, and this one is uniform. "
                "Create it with priority=Proportional() or priority=Rank()."
            )

    def to_json(self) -> dict[str, Any]:
        return {**self.summary(), "fields": self.schema.to_json()}

    def summary(self) -> dict[str, Any]:
        """All but the fields, ready for JSON."""
        kind = "Rank" if isinstance(self.priority, Rank) else "Proportional"
        return {
            "capacity": self.capacity,
            "priority": self.priority and {"kind": kind, **asdict(self.priority)},
            "rate_limit": self.rate_limit and asdict(self.rate_limit),
        }

    @classmethod
    def from_json(cls, stored: Any) -> "Settings":
        """Rebuild settings from untrusted JSON; whatever is wrong with it is a `ValueError`."""
        try:
            priority, rate_limit = stored["priority"], stored["rate_limit"]
            if priority is not None:
                options = dict(priority)
                priority = _PRIORITY_KINDS[options.pop("kind")](**options)
            if rate_limit is not None:
                rate_limit = RateLimit(**rate_limit)
            return cls(stored["capacity"], Schema.from_json(stored["fields"]), priority, rate_limit)
        except (LookupError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError(f"the settings are malformed ({error!r})") from None
