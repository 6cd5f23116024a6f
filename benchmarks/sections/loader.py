"""The host's side of the `Loader`: the learner's wait, the frame cache, and copying in threads."""

import itertools
import statistics
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from time import perf_counter, sleep
from unittest import mock

import torch

import shmreplay as sr
from benchmarks import machine, tapes
from benchmarks.libraries.contender import touch
from benchmarks.libraries.ours import Ours
from benchmarks.libraries.settings import OURS
from benchmarks.results import Target, ratio
from benchmarks.run import Run
from benchmarks.tapes import Tape
from benchmarks.timing import Calls, interleave

SHORTEST_STEP_SECONDS = 0.002  # About one gradient step of a small network.
STEP_OVER_GATHER = 2
WARM_BATCHES = 6

ATARI_BATCH = 512
DRAWS_PER_ROW = 8
WHOLE_BUFFER = 2**40  # As `cache_bytes`. The cache takes only what the buffer can fill.


def measure(run: Run) -> None:
    sizes, atari = run.sizes, tapes.noise(run.sizes.pong_steps)
    _measure_waiting(run, "small", tapes.small(sizes.small_steps), sizes.small_rows, 256)
    _measure_waiting(run, "Atari", atari, sizes.atari_rows, ATARI_BATCH)
    _measure_cache(run, atari)
    _measure_threads(run, atari)


def with_new_rows(ours: Ours, batch_size: int) -> Iterator[None]:
    """Each time, add the rows that one batch may draw at `DRAWS_PER_ROW`."""
    adds, owed = ours.add_steps(), 0.0
    while True:
        owed += batch_size / DRAWS_PER_ROW
        while owed >= tapes.ENVS:
            next(adds)()
            owed -= tapes.ENVS
        yield


def batches_to_fill_the_cache(capacity: int, batch_size: int) -> int:
    """Each frame is in five rows, so by then all but e ** -10 of them have been drawn."""
    return 2 * capacity // batch_size + WARM_BATCHES


def _measure_waiting(run: Run, name: str, tape: Tape, capacity: int, batch_size: int) -> None:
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


@contextmanager
def _device_that_does_no_work(tape: Tape) -> Iterator[None]:
    """The CPU, without the two calls that a GPU runs beside the host and outside its caches."""
    stacks = torch.zeros((ATARI_BATCH, tape.example["obs"].nbytes // 8), dtype=torch.int64)
    with (
        mock.patch.object(torch.Tensor, "index_copy_", lambda *_: None),
        mock.patch.object(torch.Tensor, "index_select", lambda *_: stacks),
    ):
        yield


def _measure_cache(run: Run, tape: Tape) -> None:
    capacity, options = run.sizes.atari_rows, {"device": "cpu", "prefetch": 0}

    def draws(ours: Ours, loader: sr.Loader) -> Calls:
        return (loader.__next__ for _ in with_new_rows(ours, ATARI_BATCH))

    def bytes_per_batch(calls: Calls, loader: sr.Loader) -> float:
        before = loader.stats()["bytes_sent"]
        for call in itertools.islice(calls, WARM_BATCHES):
            call()
        return (loader.stats()["bytes_sent"] - before) / WARM_BATCHES

    with (
        closing(Ours(tape, capacity, prioritized=True)) as one,
        closing(Ours(tape, capacity, prioritized=True)) as other,
        sr.Loader(one.buffer, ATARI_BATCH, cache_bytes=WHOLE_BUFFER, **options) as cached,
        sr.Loader(other.buffer, ATARI_BATCH, **options) as plain,
        _device_that_does_no_work(tape),
    ):
        loaders = {"cache_bytes": cached, "no cache": plain}
        calls = {"cache_bytes": draws(one, cached), "no cache": draws(other, plain)}
        # Until the ring has wrapped, so that the cache is also dropping frames.
        for call in itertools.islice(calls["cache_bytes"], DRAWS_PER_ROW * capacity // ATARI_BATCH):
            call()
        work = f"Loader, Atari batch of {ATARI_BATCH}, {DRAWS_PER_ROW} draws for each new row"
        turns = {(OURS, x): partial(bytes_per_batch, calls[x], loaders[x]) for x in calls}
        sent = run.measure(f"{work}, sent", turns, "bytes")
        spent = run.measure_ours(f"{work}, the host's time", calls)
    for (lean, full), measure, floor in (sent, "times fewer", 25), (spent, "times less", 8):
        run.results.targets.append(
            Target(lean.work, f"{measure} with the cache", ratio(full, lean), floor)
        )
    run.results.notes.append(
        "The host's time with the cache leaves out the device's own work, which is one indexed "
        "copy of the new frames and one indexed read for each stack."
    )


def _measure_threads(run: Run, tape: Tape) -> None:
    options = {"device": "cpu", "prefetch": 0}
    with (
        closing(Ours(tape, run.sizes.atari_rows, prioritized=True)) as ours,
        sr.Loader(ours.buffer, ATARI_BATCH, threads=2, **options) as two,
        sr.Loader(ours.buffer, ATARI_BATCH, **options) as one,
    ):
        calls = {
            "threads=2": itertools.repeat(two.__next__),
            "threads=1": itertools.repeat(one.__next__),
        }
        shared, alone = run.measure_ours(f"Loader, Atari batch of {ATARI_BATCH}", calls)
    value = ratio(alone, shared) if machine.cores() > 1 else None
    run.results.targets.append(Target(shared.work, "times as fast with threads=2", value, 1.3))
