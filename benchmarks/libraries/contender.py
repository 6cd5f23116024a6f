"""What the benchmark asks of a library."""

import itertools
import operator
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from benchmarks import tapes
from benchmarks.tapes import Rows, Tape
from benchmarks.timing import Call, Calls

ALPHA = 0.6
BETA = 0.4
WINDOWS, WINDOW = 64, 80  # A batch of sequences, and the length of each.

# Fetches every field of a batch that is keyed like the tape.
touch = operator.itemgetter("obs", "next_obs", "action", "reward", "terminated", "truncated")


class Feed(NamedTuple):
    """What a training loop calls before and after its step."""

    fetch: Callable[
        [], tuple[Any, Mapping[str, Any], Any]
    ]  # Ids, then fields and weights as tensors.
    update: Callable[[Any, Any], Any]  # Takes the ids, and a tensor of new priorities.


class Contender:
    """A full buffer of one library, at one setting.

    An adapter's methods return the call to be timed. Putting the inputs into the library's own
    container happens before that, so no peer is charged for it. A draw returns every field of
    its batch, `obs` and `next_obs` first, so that nothing is left to be gathered lazily.
    """

    def __init__(self, tape: Tape) -> None:
        self.tape = tape

    def row_adder(self, row: Rows) -> Call:
        """Add one row."""
        raise NotImplementedError

    def step_adder(self, step: Rows) -> Call:
        """Add one step of every environment."""
        raise NotImplementedError

    def sampler(self, batch_size: int) -> Call:
        """Draw uniformly."""
        raise NotImplementedError

    def learner(self, priorities: np.ndarray) -> Call:
        """Draw by priority, with weights, and give the rows these new priorities."""
        raise NotImplementedError

    def tensor_sampler(self, batch_size: int) -> Call:
        """Draw uniformly, as torch tensors. A library that gives NumPy arrays overrides it."""
        return self.sampler(batch_size)

    def feed(self, batch_size: int) -> AbstractContextManager[Feed]:
        """Draw by priority for a real learner."""
        raise NotImplementedError

    def modes(self) -> dict[str, Call]:
        """Switches that need no second buffer, by name. Each is measured."""
        return {"": lambda: None}

    def close(self) -> None:
        """Release what garbage collection would not."""

    def add_rows(self) -> Calls:
        return itertools.cycle([self.row_adder(row) for row in self.tape.rows()])

    def add_steps(self) -> Calls:
        return itertools.cycle([self.step_adder(step) for step in self.tape.steps])

    def sample(self, batch_size: int) -> Calls:
        return itertools.repeat(self.sampler(batch_size))

    def sample_tensors(self, batch_size: int) -> Calls:
        return itertools.repeat(self.tensor_sampler(batch_size))

    def learn(self, batch_size: int) -> Calls:
        return itertools.repeat(self.learner(tapes.priorities(batch_size)))

    def fill_by_steps(self, capacity: int) -> None:
        """Play whole laps of the tape, so that the next step to add is its first."""
        steps = self.tape.laps(capacity) * len(self.tape.steps)
        for add in itertools.islice(self.add_steps(), steps):
            add()
