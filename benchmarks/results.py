"""What a run found: figures, the targets they are held to, and what could not run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from benchmarks import machine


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
    def speed(self) -> Spread:
        """The figure in a form of which more is faster."""
        median, low, high = spread = self.spread
        return spread if self.is_rate else Spread(1 / median, 1 / high, 1 / low)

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


def speedup(figure: Figure, rival: Figure) -> Spread:
    """How many times as fast as `rival` the contender of `figure` is."""
    return ratio(figure, rival) if figure.is_rate else ratio(rival, figure)


def fastest(figures: Iterable[Figure]) -> Figure:
    return max(figures, key=lambda figure: figure.speed.median)


@dataclass(frozen=True)
class Conditions:
    """What figures must have in common to stand in one report."""

    hardware: str = field(default_factory=machine.hardware)
    versions: dict[str, str] = field(default_factory=machine.versions)
    quick: bool = False


@dataclass(frozen=True)
class Visit:
    """When a section finished, in UTC, and how long it took."""

    finished: str
    seconds: float


@dataclass
class Results:
    conditions: Conditions = field(default_factory=Conditions)
    figures: list[Figure] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    not_run: dict[str, str] = field(default_factory=dict)  # What, and why not.
    notes: list[str] = field(default_factory=list)
    sections: dict[str, Visit] = field(default_factory=dict)

    def add(self, part: "Results") -> None:
        self.figures += part.figures
        self.targets += part.targets
        self.not_run |= part.not_run
        self.notes += part.notes
        self.sections |= part.sections
