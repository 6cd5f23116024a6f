"""64 windows of 80 small rows, beside TorchRL's `SliceSampler` on a buffer at rest."""

import itertools
from contextlib import closing
from operator import methodcaller

from benchmarks import tapes
from benchmarks.libraries.contender import WINDOW, WINDOWS
from benchmarks.libraries.ours import Ours
from benchmarks.libraries.settings import DRAW, OURS, SLICES, TORCHRL
from benchmarks.run import Run


def measure(run: Run) -> None:
    tape, capacity = tapes.small(run.sizes.small_steps), run.sizes.small_rows
    with (
        closing(Ours(tape, capacity, prioritized=False)) as ours,
        run.lineup(SLICES, tape, capacity, prioritized=False) as lineup,
    ):
        # By episode is the distribution of `SliceSampler`; by step is shmreplay's default.
        for by in ("episode", "step"):
            draw = ours.reader("sample_sequences", WINDOWS, WINDOW, by=by)
            turns = {(OURS, ""): run.turn(itertools.repeat(draw))}
            turns |= run.turns(lineup, DRAW, methodcaller("sample", WINDOWS * WINDOW))
            figures = run.measure(f"small, {WINDOWS} windows of {WINDOW} by {by}", turns)
            run.hold_speedup(figures, 5, TORCHRL)
