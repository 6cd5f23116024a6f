"""What a run found: figures, the targets they are held to, and what could not run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class Spread(NamedTuple):
    """A median between its quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, rounds: Sequence[float] | np.ndarray) -> "Spread":
        return cls(*np.percentile(rounds, [50, 25, 75]).tolist())


@dataclass(frozen=True)
class Figure:
    """One contender's result in each round of one piece of work."""

    work: str
    library: str
    setting: str
    unit: str
    rounds: list[float]

    @property
    def spread(self) -> Spread:
        return Spread.of(self.rounds)

    @property
    def is_rate(self) -> bool:
        """Whether more is faster."""
        return self.unit.endswith("/s")

    @property
    def contender(self) -> str:
        return f"{self.library} ({self.setting})" if self.setting else self.library


def ratio(above: Figure, below: Figure) -> Spread:
    """The median and quartiles of the ratio within each round."""
    return Spread.of(np.divide(above.rounds, below.rounds))


@dataclass(frozen=True)
class Target:
    """A floor or a limit, and the value held to it; None where that was not measured."""

    work: str
    measure: str
    value: Spread | None
    floor: float | None = None
    limit: float | None = None
    against: str | None = None  # Set where the value says how many times as fast shmreplay is.

    @property
    def met(self) -> bool | None:
        if self.value is None:
            return None
        high_enough = self.floor is None or self.value.median >= self.floor
        return high_enough and (self.limit is None or self.value.median <= self.limit)


@dataclass
class Results:
    figures: list[Figure] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    not_run: dict[str, str] = field(default_factory=dict)  # What, and why not.
    notes: list[str] = field(default_factory=list)
    section_seconds: dict[str, float] = field(default_factory=dict)
