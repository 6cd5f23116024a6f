"""Fill a prioritized Atari buffer of 1M rows and check it. Takes 8 GB of shared memory."""

from benchmarks.run import Run
from benchmarks.sections.memory import fill_and_check


def measure(run: Run) -> None:
    fill_and_check(run, run.sizes.million_rows)
