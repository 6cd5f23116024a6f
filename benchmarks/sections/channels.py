"""What (84, 84, 4) stacks cost over (4, 84, 84) ones."""

from collections.abc import Callable
from contextlib import closing
from operator import methodcaller

from benchmarks import tapes
from benchmarks.libraries.ours import Ours
from benchmarks.run import Run
from benchmarks.sections.atari import add_fresh_steps
from benchmarks.timing import Calls

WORK: dict[str, Callable[[Ours], Calls]] = {
    "prioritized sample and update 32": methodcaller("learn", 32),
    "prioritized sample and update 512": methodcaller("learn", 512),
    "add 16 envs": add_fresh_steps,
}


def measure(run: Run) -> None:
    tape, capacity = tapes.pong(run.sizes.pong_steps), run.sizes.atari_rows
    with (
        closing(Ours(tape, capacity, prioritized=True)) as first,
        closing(Ours(tapes.channels_last(tape), capacity, prioritized=True)) as last,
    ):
        for work, calls in WORK.items():
            layouts = {"channels-first": calls(first), "channels-last": calls(last)}
            base, figure = run.measure_ours(f"stack layout, {work}", layouts)
            run.hold_cost(figure, base, limit=3)
