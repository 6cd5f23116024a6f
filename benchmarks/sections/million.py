"""Fill and check buffers of 1M rows of Pong, compressed and plain. The second takes 8 GB."""

from benchmarks.run import Run
from benchmarks.sections.memory import fill_and_check


def measure(run: Run) -> None:
    for compress in (True, False):
        fill_and_check(run, run.sizes.million_rows, compress)
