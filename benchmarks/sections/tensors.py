"""What a learner gets: batches as tensors, and the time that replay adds to a gradient step."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from operator import methodcaller
from time import perf_counter

import numpy as np
import torch

import shmreplay as sr
from benchmarks import tapes
from benchmarks.learners import Learner
from benchmarks.libraries import settings
from benchmarks.libraries.contender import Feed, touch
from benchmarks.libraries.ours import Ours
from benchmarks.libraries.settings import CPPRB, DRAW, OURS, SB3
from benchmarks.results import Figure
from benchmarks.run import FASTEST_PEER, Lineup, Run
from benchmarks.timing import Calls, background_seconds, interleave

# Each holds the floors for batches of 32 and 256.
SAMPLE, LOADER = 'sample(n).to("cpu")', "next(loader), prefetch=0"
TENSOR_FLOORS = {SAMPLE: {32: 1.8, 256: 2.2}, LOADER: {32: 1.5, 256: 2}}
ADAPTER_FLOORS = {32: 3, 256: 5}
STEP_FLOORS = {32: 1.7, 256: 3}

STEPS_PER_TURN = 8
NO_REPLAY = "no replay", ""


def measure(run: Run) -> None:
    tape, capacity = tapes.small(run.sizes.small_steps), run.sizes.small_rows
    with run.lineup(settings.TENSORS, tape, capacity, prioritized=False) as lineup:
        _draws(run, lineup)
        _seeds(run, _ours(lineup))
        _mix(run, _ours(lineup), prioritized=False)
    with run.lineup(settings.SB3_AND_ADAPTER, tape, capacity, prioritized=False) as lineup:
        for size, floor in ADAPTER_FLOORS.items():
            turns = run.turns(lineup, DRAW, methodcaller("sample", size))
            run.hold_speedup(run.measure(f"small, SB3 adapter, sample {size}", turns), floor, SB3)
    with run.lineup(settings.FEEDING, tape, capacity, prioritized=True) as lineup:
        _mix(run, _ours(lineup), prioritized=True)
        with _steady_arithmetic():
            for size, floor in STEP_FLOORS.items():
                run.hold_speedup(_gradient_steps(run, lineup, size), floor, CPPRB)
    run.results.notes.append(
        "The time added to a gradient step is the time inside the replay calls, plus how much "
        "longer the rest of the step takes than on a fixed batch in the neighbouring turn."
    )


def _ours(lineup: Lineup) -> Ours:
    return next(contender for contender in lineup.values() if isinstance(contender, Ours))


def _draws(run: Run, lineup: Lineup) -> None:
    ours = _ours(lineup)
    peers = {setting: contender for setting, contender in lineup.items() if contender is not ours}
    for size in TENSOR_FLOORS[SAMPLE]:
        with sr.Loader(ours.buffer, size, device="cpu", prefetch=0) as loader:
            turns = {
                (OURS, SAMPLE): run.turn(ours.sample_tensors(size)),
                (OURS, LOADER): run.turn(itertools.repeat(lambda x=loader: touch(next(x)))),
            }
            turns |= run.turns(peers, DRAW, methodcaller("sample_tensors", size))
            sampled, loaded, *others = run.measure(f"small, {size} rows as tensors", turns)
        for figure in (sampled, loaded):
            run.hold_speedup([figure, *others], TENSOR_FLOORS[figure.setting][size], FASTEST_PEER)


def _seeds(run: Run, ours: Ours) -> None:
    def draws(seeds: Iterator[int | None]) -> Calls:
        return (partial(ours.buffer.sample, 32, seed=seed) for seed in seeds)

    calls = {"seeded": draws(itertools.count()), "unseeded": draws(itertools.repeat(None))}
    run.hold_speed(*run.measure_ours("seeds, uniform sample 32", calls), floor=0.8)


def _mix(run: Run, one: Ours, prioritized: bool) -> None:
    with closing(Ours(one.tape, one.buffer.capacity, prioritized)) as two:
        mix = sr.Mix([one.buffer, two.buffer])
        calls = {
            "a Mix of two": itertools.repeat(lambda: touch(mix.sample(256))),
            "one buffer": one.sample(256),
        }
        work = f"Mix, {'prioritized' if prioritized else 'uniform'} sample 256"
        run.hold_speed(*run.measure_ours(work, calls), floor=0.5)


@contextmanager
def _steady_arithmetic() -> Iterator[None]:
    """One thread, and no denormal numbers, which make Adam slower as its moments decay."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


def _gradient_steps(run: Run, lineup: Lineup, size: int) -> list[Figure]:
    """Every contender trains the same network, in turns so short that the machine drifts little."""
    ours, rounds = _ours(lineup), run.sizes.rounds
    learner = Learner(ours.tape.example["obs"].shape, torch.device("cpu"))
    batch = ours.buffer.sample(size).to("cpu")
    fixed = batch.ids, dict(batch), batch.weights
    with ExitStack() as stack:
        feeds = {NO_REPLAY: Feed(lambda: fixed, lambda *_: None)}
        for setting, contender in lineup.items():
            feeds[setting.library, setting.name] = stack.enter_context(contender.feed(size))
        turns = {key: partial(_train, learner, feed) for key, feed in feeds.items()}
        times = interleave(turns, rounds * run.sizes.turns_per_round)
    by_round = {key: np.reshape(pairs, (rounds, -1, 2)) for key, pairs in times.items()}
    base = by_round.pop(NO_REPLAY)[..., 1]
    run.record(f"small, a gradient step of {size} on a fixed batch", "µs", np.median(base, 1))
    figures = [
        Figure(f"small, time added to a gradient step of {size}", *key, "µs", added(pairs, base))
        for key, pairs in by_round.items()
    ]
    run.results.figures += figures
    return figures


def _train(learner: Learner, feed: Feed) -> tuple[float, float]:
    """The microseconds of a step inside the replay calls, and outside them."""
    fetch, update = feed
    outside, start = 0.0, perf_counter()
    for _ in range(STEPS_PER_TURN):
        ids, batch, weights = fetch()
        fetched = perf_counter()
        errors = learner.step(batch, weights)
        outside += perf_counter() - fetched
        update(ids, errors)
    del batch, weights
    inside = perf_counter() - start - outside
    outside += background_seconds()  # Or the next contender would pay for them.
    return inside / STEPS_PER_TURN * 1e6, outside / STEPS_PER_TURN * 1e6


def added(pairs: np.ndarray, base: np.ndarray) -> list[float]:
    """Each round's added time, from `_train`'s pairs and the bare steps, both by round and turn.

    The calls count by their mean, so that work which comes in bursts is not lost. The rest is
    slowed by threads and by colder caches. That is a small difference of noisy times, so it is a
    median, and noise that makes it negative earns nothing.
    """
    inside, outside = np.moveaxis(pairs, -1, 0)
    return (inside.mean(1) + np.median(outside - base, 1).clip(0)).tolist()
