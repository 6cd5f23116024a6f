"""64 windows of 80 small rows, beside TorchRL's `SliceSampler` and flashbax's trajectories."""

import itertools
from contextlib import closing
from functools import partial

from benchmarks import tapes
from benchmarks.libraries.contender import WINDOW, WINDOWS, Contender
from benchmarks.libraries.ours import Ours
from benchmarks.libraries.settings import DRAW, FLASHBAX, OURS, SLICES, TORCHRL, TRAJECTORIES
from benchmarks.run import Run
from benchmarks.timing import Call, Calls


def draws(contender: Contender, draw: Call, adding: bool) -> Calls:
    if not adding:
        return itertools.repeat(draw)
    adds = contender.add_rows()
    return itertools.repeat(lambda: (next(adds)(), draw()))


def slices(contender: Contender, adding: bool) -> Calls:
    return draws(contender, contender.sampler(WINDOWS * WINDOW), adding)


def measure(run: Run) -> None:
    tape, capacity = tapes.small(run.sizes.small_steps), run.sizes.small_rows
    with (
        closing(Ours(tape, capacity, prioritized=False)) as ours,
        run.lineup(SLICES, tape, capacity, prioritized=False) as lineup,
    ):
        # By episode is the distribution of `SliceSampler`; by step is shmreplay's default.
        for adding, by in itertools.product((False, True), ("episode", "step")):
            draw = ours.reader("sample_sequences", WINDOWS, WINDOW, by=by)
            turns = {(OURS, ""): run.turn(draws(ours, draw, adding))}
            turns |= run.turns(lineup, DRAW, partial(slices, adding=adding))
            state = "an add before each draw" if adding else "at rest"
            figures = run.measure(f"small, {WINDOWS} windows of {WINDOW} by {by}, {state}", turns)
            run.hold_speedup(figures, 5, TORCHRL)
        with run.lineup(TRAJECTORIES, tape, capacity, prioritized=False) as lineup:
            draw = ours.reader("sample_sequences", WINDOWS, WINDOW, cross_episodes=True)
            turns = {(OURS, ""): run.turn(itertools.repeat(draw))}
            turns |= run.turns(lineup, DRAW, partial(slices, adding=False))
            figures = run.measure(f"small, {WINDOWS} windows of {WINDOW} across episodes", turns)
            run.hold_speedup(figures, 1.2, FLASHBAX)
