"""Small rows beside every peer: adding, uniform draws, and prioritized draws with updates."""

from operator import methodcaller

from benchmarks import tapes
from benchmarks.libraries import settings
from benchmarks.libraries.contender import Contender
from benchmarks.libraries.settings import CPPRB, CPPRB_MP, DRAW, ROW, SB3, STEP
from benchmarks.run import FASTEST_PEER, Run


def measure(run: Run) -> None:
    tape, capacity = tapes.small(run.sizes.small_steps), run.sizes.small_rows

    with run.lineup(settings.SMALL_UNIFORM, tape, capacity, prioritized=False) as lineup:
        figures = run.measure("small, add 1 row", run.turns(lineup, ROW, Contender.add_rows))
        run.hold_speedup(figures, 8, CPPRB_MP)
        run.hold_speedup(figures, 1, CPPRB)

        figures = run.measure("small, add 16 envs", run.turns(lineup, STEP, Contender.add_steps))
        run.hold_speedup(figures, 6, CPPRB_MP)
        run.hold_speedup(figures, 1, CPPRB)
        run.hold_speedup(figures, 1, SB3)

        turns = run.turns(lineup, DRAW, methodcaller("sample", 256))
        run.hold_speedup(run.measure("small, uniform sample 256", turns), 4, FASTEST_PEER)

    with run.lineup(settings.SMALL_PRIORITIZED, tape, capacity, prioritized=True) as lineup:
        for batch_size, floor in ((32, 6.5), (256, 8)):
            turns = run.turns(lineup, DRAW, methodcaller("learn", batch_size))
            figures = run.measure(f"small, prioritized sample and update {batch_size}", turns)
            run.hold_speedup(figures, floor, FASTEST_PEER)
