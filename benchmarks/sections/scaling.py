"""The cost of each way of drawing from 10,000 to 10M rows, with an add between draws."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

import shmreplay as sr
from benchmarks import tapes
from benchmarks.libraries.contender import ALPHA
from benchmarks.libraries.ours import Ours
from benchmarks.run import Run
from benchmarks.timing import Call, Calls

Work = dict[str, Callable[[Ours], Calls]]


def after_adds(ours: Ours, draw: Call) -> Calls:
    """Draws, each after an untimed add: an index that an add invalidates would be rebuilt."""
    for add in ours.add_steps():
        add()
        yield draw


def reading(method: str, *args: Any, **options: Any) -> Callable[[Ours], Calls]:
    return lambda ours: after_adds(ours, ours.reader(method, *args, **options))


def learning(ours: Ours) -> Calls:
    return after_adds(ours, ours.learner(tapes.priorities(256)))


def getting(ours: Ours) -> Calls:
    rng = np.random.default_rng(0)
    for add in ours.add_steps():
        ids = add()[0] - rng.integers(ours.buffer.capacity // 2, size=256)
        yield ours.reader("get", ids)


UNIFORM: Work = {
    "uniform sample 256": reading("sample", 256),
    "uniform, replace=False": reading("sample", 256, replace=False),
    "uniform, n_step=3": reading("sample", 256, n_step=3, gamma=0.99),
    "uniform, latest=1000": reading("sample", 256, latest=1000),
    "64 windows of 80 by step": reading("sample_sequences", 64, 80),
    "64 windows of 80 by episode": reading("sample_sequences", 64, 80, by="episode"),
    "sample_starts 256": reading("sample_starts", 256),
    "get 256": getting,
    "latest 256": reading("latest", 256),
    "add 16 envs": Ours.add_steps,
}
PROPORTIONAL: Work = {
    "prioritized sample and update 256": learning,
    "prioritized, replace=False": reading("sample", 256, replace=False),
    "prioritized, 64 windows of 80": reading("sample_sequences", 64, 80),
    "prioritized add 16 envs": Ours.add_steps,
}
EXTREMES: Work = {
    'normalize="buffer", sample and update 256': learning,
    'initial="max_stored", add 16 envs': Ours.add_steps,
}
RANK: Work = {"Rank between sorts": learning}


def measure(run: Run) -> None:
    _measure(run, UNIFORM, None)
    _measure(run, PROPORTIONAL, sr.Proportional(ALPHA))
    _measure(run, EXTREMES, sr.Proportional(ALPHA, normalize="buffer", initial="max_stored"))
    # The only sort falls in the round that is not counted.
    _measure(run, RANK, sr.Rank(refresh_every=10**9))


def _measure(run: Run, work: Work, rule: Any) -> None:
    tape = tapes.small(run.sizes.small_steps)
    with ExitStack() as stack:
        buffers = {
            f"{capacity:,} rows": stack.enter_context(
                closing(Ours(tape, capacity, rule is not None, rule))
            )
            for capacity in run.sizes.capacities
        }
        for name, make_calls in work.items():
            calls = {size: make_calls(ours) for size, ours in buffers.items()}
            *_, smaller, largest = run.measure_ours(f"capacity, {name}", calls)
            run.hold_cost(largest, smaller, limit=3)
            for ours in buffers.values():
                ours.writer.end_episode()  # The next piece of work starts the tape again.
