"""A writer and a prioritized learner at once, each in a process of its own, both flat out."""

from contextlib import ExitStack
from functools import partial

from benchmarks import tapes
from benchmarks.libraries import settings
from benchmarks.results import Figure
from benchmarks.run import Run
from benchmarks.timing import interleave
from benchmarks.workers import call_rates, workers

BATCH_SIZE = 256
SIDES = (("in", tapes.ENVS, 200), ("out", BATCH_SIZE, 70))  # Name, rows per call, floor.


def measure(run: Run) -> None:
    tape, capacity = tapes.small(run.sizes.small_steps), run.sizes.small_rows
    with (
        run.lineup(settings.CONCURRENT, tape, capacity, prioritized=True) as lineup,
        ExitStack() as stack,
    ):
        turns = {}
        for setting, contender in lineup.items():
            learn = partial(contender.learn, BATCH_SIZE)
            pair = stack.enter_context(workers([contender.add_steps, learn]))
            key = setting.library, setting.name
            turns[key] = partial(call_rates, pair, run.sizes.long_turn_seconds)
        rounds = interleave(turns, run.sizes.rounds)

    for index, (side, rows, floor) in enumerate(SIDES):
        work = f"writer and learner at once, rows {side}"
        figures = [
            Figure(work, *key, "rows/s", [rows * pair[index] for pair in rates])
            for key, rates in rounds.items()
        ]
        run.results.figures += figures
        run.hold_speedup(figures, floor, settings.CPPRB_MP)
