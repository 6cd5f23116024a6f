"""What 3-step returns cost over single steps, on small rows."""

import itertools
from contextlib import closing

from benchmarks import tapes
from benchmarks.libraries.ours import Ours
from benchmarks.run import Run


def measure(run: Run) -> None:
    tape = tapes.small(run.sizes.small_steps)
    for kind, prioritized in (("uniform", False), ("prioritized", True)):
        with closing(Ours(tape, run.sizes.small_rows, prioritized)) as ours:
            calls = {
                "1-step": itertools.repeat(ours.reader("sample", 256)),
                "3-step": itertools.repeat(ours.reader("sample", 256, n_step=3, gamma=0.99)),
            }
            one, three = run.measure_ours(f"n-step, {kind} sample 256", calls)
            run.hold_cost(three, one, limit=1.5)
