"""Total rows per second from 1, 2, 4 and 8 writers, and up to one a core, as memory allows."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from multiprocessing.connection import Connection

from benchmarks import machine, tapes
from benchmarks.libraries.ours import Ours
from benchmarks.libraries.settings import OURS
from benchmarks.results import Target, ratio
from benchmarks.run import Run, Turns
from benchmarks.workers import call_rates, workers
from shmreplay.memory.room import free_memory

COLLAPSE = 0.5  # Of one writer's throughput.
WRITER_BYTES = 300 << 20  # A process with NumPy and Numba.


def counts_for(cores: int, free_bytes: float) -> list[int]:
    most = max(2, int(min(max(8, cores), free_bytes / WRITER_BYTES)))
    return sorted({min(cores, most), *(2**power for power in range(most.bit_length()))})


def measure(run: Run) -> None:
    cores = machine.cores()
    counts = counts_for(cores, free_memory())
    tape = tapes.small(run.sizes.small_steps)

    def rows_per_second(writers: Sequence[Connection]) -> float:
        return tapes.ENVS * sum(call_rates(writers, run.sizes.long_turn_seconds))

    with (
        closing(Ours(tape, run.sizes.small_rows, prioritized=True)) as ours,
        workers([ours.add_steps] * counts[-1]) as writers,
    ):
        turns: Turns = {
            (OURS, f"writers={count}"): partial(rows_per_second, writers[:count])
            for count in counts
        }
        one, *several = run.measure("many writers, prioritized add 16 envs", turns, "rows/s")

    for figure in several:
        measure = f"throughput of {figure.setting} over {one.setting}"
        run.results.targets.append(Target(figure.work, measure, ratio(figure, one), COLLAPSE))
    if cores < counts[-1]:
        run.results.notes.append(
            f"With {cores} cores, the figures for more writers than that show only that "
            "nothing collapses, not that writing scales."
        )
