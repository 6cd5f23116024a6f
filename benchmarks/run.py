"""One run of the benchmark: what a section uses to fill buffers, time them and judge the result."""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import partial
from time import perf_counter

import numpy as np

from benchmarks import sections
from benchmarks.libraries.contender import Contender
from benchmarks.libraries.settings import OURS, PEERS, Setting
from benchmarks.results import Conditions, Figure, Results, Target, Visit, fastest, ratio, speedup
from benchmarks.sizes import FULL, QUICK, Sizes
from benchmarks.tapes import Tape
from benchmarks.timing import Call, Calls, interleave, microseconds_per_call

Lineup = dict[Setting, Contender]
Turns = dict[tuple[str, str], Callable[[], float]]  # By library and setting.

FASTEST_PEER = "the fastest peer"


@dataclass
class Run:
    sizes: Sizes
    alone: bool = False  # Leave the peers out.
    results: Results = field(default_factory=Results)

    @contextmanager
    def lineup(
        self, settings: Sequence[Setting], tape: Tape, capacity: int, *, prioritized: bool
    ) -> Iterator[Lineup]:
        """A full buffer for each setting. A peer that fails is listed with its error."""
        with ExitStack() as stack:
            lineup = {}
            for setting in settings:
                if self.alone and setting.library != OURS:
                    continue
                try:
                    contender = setting.build(tape, capacity, prioritized)
                except Exception as error:
                    if setting.library == OURS:
                        raise
                    missing = isinstance(error, ModuleNotFoundError)
                    name = setting.library if missing else setting.label(prioritized)
                    self.results.not_run[name] = f"{type(error).__name__}: {error}"
                else:
                    lineup[setting] = stack.enter_context(closing(contender))
            yield lineup
            lineup.clear()  # The caller's variable must not keep gigabytes alive.

    def turn(self, calls: Calls, setup: Call = lambda: None) -> Callable[[], float]:
        """One turn at `calls`, which gives the microseconds per call."""

        def take_turn() -> float:
            setup()
            return microseconds_per_call(calls, self.sizes.turn_seconds)

        return take_turn

    def turns(self, lineup: Lineup, use: str, calls: Callable[[Contender], Calls]) -> Turns:
        """A turn for each mode of each contender whose setting is fit for `use`."""
        turns = {}
        for setting, contender in lineup.items():
            if use in setting.uses:
                shared_calls = calls(contender)
                for mode, setup in contender.modes().items():
                    name = ", ".join(filter(None, [setting.name, mode]))
                    turns[setting.library, name] = self.turn(shared_calls, setup)
        return turns

    def measure(
        self, work: str, turns: Turns, unit: str = "µs", rounds: int | None = None
    ) -> list[Figure]:
        results = interleave(turns, rounds or self.sizes.rounds)
        figures = [Figure(work, *key, unit, values) for key, values in results.items()]
        self.results.figures += figures
        return figures

    def measure_ours(self, work: str, calls: Mapping[str, Calls]) -> list[Figure]:
        """Time several ways of using shmreplay against each other."""
        return self.measure(work, {(OURS, name): self.turn(calls[name]) for name in calls})

    def hold_speedup(self, figures: Sequence[Figure], floor: float, rival: str) -> None:
        """Hold shmreplay to `floor` times the speed of `rival` at its best setting."""
        if self.alone and rival in (FASTEST_PEER, *PEERS):
            return
        ours = next(figure for figure in figures if figure.library == OURS)
        libraries = PEERS if rival == FASTEST_PEER else (rival,)
        rivals = [figure for figure in figures if figure.library in libraries]
        measure = ", ".join(filter(None, [ours.setting, f"times as fast as {rival}"]))
        target = partial(Target, ours.work, measure, floor=floor)
        if rivals:
            best = fastest(rivals)
            self.results.targets.append(target(speedup(ours, best), against=best.contender))
        else:
            self.results.targets.append(target(None))

    def hold_speed(self, figure: Figure, base: Figure, floor: float) -> None:
        """Hold one way of using shmreplay to at least `floor` times the speed of another."""
        measure = f"{figure.setting}, times as fast as {base.setting}"
        self.results.targets.append(Target(figure.work, measure, speedup(figure, base), floor))

    def hold_cost(self, figure: Figure, base: Figure, limit: float) -> None:
        """Hold `figure` to at most `limit` times the cost of `base`."""
        measure = f"cost of {figure.setting} over {base.setting}"
        self.results.targets.append(Target(figure.work, measure, ratio(figure, base), limit=limit))

    def record(
        self, work: str, unit: str, rounds: Sequence[float] | np.ndarray, limit: float | None = None
    ) -> None:
        """Keep a figure of shmreplay's that was measured some other way, and hold it to `limit`."""
        figure = Figure(work, OURS, "", unit, np.asarray(rounds).tolist())
        self.results.figures.append(figure)
        if limit is not None:
            self.results.targets.append(Target(work, unit, figure.spread, limit=limit))


def measure(section: str, *, quick: bool, alone: bool) -> Results:
    run = Run(QUICK if quick else FULL, alone, Results(Conditions(quick=quick)))
    start = perf_counter()
    importlib.import_module(f"{sections.__name__}.{section}").measure(run)
    finished = datetime.now(timezone.utc).isoformat(" ", "milliseconds")
    run.results.sections[section] = Visit(finished, perf_counter() - start)
    return run.results
