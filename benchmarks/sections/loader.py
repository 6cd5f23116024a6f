"""The share of its time that a learner spends waiting for the `Loader`."""

import itertools
import statistics
from contextlib import closing
from time import perf_counter, sleep

import shmreplay as sr
from benchmarks import tapes
from benchmarks.libraries.contender import touch
from benchmarks.libraries.ours import Ours
from benchmarks.run import Run
from benchmarks.tapes import Tape
from benchmarks.timing import interleave

SHORTEST_STEP_SECONDS = 0.002  # About one gradient step of a small network.
STEP_OVER_GATHER = 2
WARM_BATCHES = 6


def measure(run: Run) -> None:
    sizes = run.sizes
    _measure(run, "small", tapes.small(sizes.small_steps), sizes.small_rows, 256)
    _measure(run, "Atari", tapes.pong(sizes.pong_steps), sizes.atari_rows, 512)


def _measure(run: Run, name: str, tape: Tape, capacity: int, batch_size: int) -> None:
    priorities = tapes.priorities(batch_size)
    with closing(Ours(tape, capacity, prioritized=True)) as ours:
        gathers = run.turn(itertools.repeat(ours.reader("sample", batch_size)))
        gather = statistics.median(interleave({name: gathers}, run.sizes.rounds)[name]) / 1e6
        step = max(SHORTEST_STEP_SECONDS, STEP_OVER_GATHER * gather)
        with sr.Loader(ours.buffer, batch_size) as loader:
            # The first use of each slab costs page faults, which a long run does not see again.
            list(itertools.islice(loader, WARM_BATCHES))

            def percent_waiting() -> float:
                waited, start = 0.0, perf_counter()
                while (asked := perf_counter()) < start + run.sizes.long_turn_seconds:
                    batch = next(loader)
                    touch(batch)
                    waited += perf_counter() - asked
                    sleep(step)  # Releases the GIL and the core, as waiting for a GPU does.
                    ours.buffer.update_priorities(batch.ids, priorities)
                return 100 * waited / (perf_counter() - start)

            rounds = interleave({name: percent_waiting}, run.sizes.rounds)[name]
    work = f"Loader, {name} batches of {batch_size}, {step * 1e3:.1f} ms learner step"
    run.record(work, "% of time waiting", rounds, limit=5)
