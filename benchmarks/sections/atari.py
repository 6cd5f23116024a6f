"""Prioritized buffers of real Pong beside every peer, and beside a plain copy of a batch."""

import itertools
from operator import methodcaller

import numpy as np

from benchmarks import tapes
from benchmarks.libraries import settings
from benchmarks.libraries.contender import Contender
from benchmarks.libraries.settings import DRAW, STEP
from benchmarks.run import FASTEST_PEER, Run
from benchmarks.timing import Calls

PLAIN_COPY = "one plain copy"


def measure(run: Run) -> None:
    tape = tapes.pong(run.sizes.pong_steps)
    with run.lineup(settings.ATARI, tape, run.sizes.atari_rows, prioritized=True) as lineup:
        turns = run.turns(lineup, DRAW, methodcaller("learn", 32))
        figures = run.measure("Atari, prioritized sample and update 32", turns)
        run.hold_speedup(figures, 1.25, FASTEST_PEER)

        turns = run.turns(lineup, DRAW, methodcaller("learn", 512))
        batch = np.ones(512 * tape.row_bytes, np.uint8)
        turns[PLAIN_COPY, ""] = run.turn(itertools.repeat(batch.copy))
        figures = run.measure("Atari, prioritized sample and update 512", turns)
        run.hold_speedup(figures, 1.1, FASTEST_PEER)
        run.hold_speedup(figures, 0.83, PLAIN_COPY)

        # Last, since adding evens out the priorities.
        figures = run.measure("Atari, add 16 envs", run.turns(lineup, STEP, add_fresh_steps))
        run.hold_speedup(figures, 2, FASTEST_PEER)


def add_fresh_steps(contender: Contender) -> Calls:
    """Add steps whose frames are in the cache, as they are when an environment has made them."""
    steps = itertools.cycle(contender.tape.steps)
    for step, add in zip(steps, contender.add_steps(), strict=True):
        step["obs"].max()
        step["next_obs"].max()
        yield add
