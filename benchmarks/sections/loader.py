"""The host's side of the `Loader`: the cache of frames and of rows, and copying in threads."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache, partial
from unittest import mock

import torch

import shmreplay as sr
from benchmarks import machine, tapes
from benchmarks.libraries.ours import Ours
from benchmarks.libraries.settings import OURS
from benchmarks.results import Figure, Target, ratio
from benchmarks.run import Run
from benchmarks.tapes import Tape
from benchmarks.timing import Calls

WARM_BATCHES = 6

ATARI_BATCH = 512
DRAWS_PER_ROW = 8
WHOLE_BUFFER = 2**40  # As `cache_bytes`. The cache takes only what the buffer can fill.

ENVS = 4096
STEPS_KEPT = 64
BATCHES_PER_STEP = 2
N_STEP = {"n_step": 3, "gamma": 0.99}
ACTOR, CRITIC, ACTION = 103, 216, 29  # The floats of a humanoid, as in FastTD3.
EPISODE_STEPS = 500
INDEX_BYTES = 8


def measure(run: Run) -> None:
    atari = tapes.noise(run.sizes.pong_steps)
    with _device_that_does_no_work():
        _measure_frames(run, atari)
        _measure_rows(run)
    run.results.notes.append(
        "The host's time with the cache leaves out the device's own work, which for each field is "
        "one indexed copy of what is new and one indexed read."
    )
    _measure_threads(run, atari)


class Simulator:
    """Steps of many envs, as tensors on a device. Each row is drawn 16 times in its life."""

    def __init__(self, envs: int, device: torch.device | str = "cpu") -> None:
        self.envs, self.capacity, self.batch_size = envs, STEPS_KEPT * envs, 8 * envs
        self.title = f"{envs:,} envs, 3-step batch of {self.batch_size:,}"
        seen = [
            {"obs": torch.randn(envs, ACTOR), "critic_obs": torch.randn(envs, CRITIC)}
            for _ in range(4)
        ]
        self.steps = []
        for now, following in itertools.pairwise([*seen, seen[0]]):
            step = now | {f"next_{name}": value for name, value in following.items()}
            step |= {"action": torch.randn(envs, ACTION), "reward": torch.randn(envs)}
            step["terminated"] = torch.rand(envs) < 1 / EPISODE_STEPS
            step["truncated"] = torch.zeros(envs, dtype=torch.bool)
            self.steps.append({name: value.to(device) for name, value in step.items()})

    def full_buffer(self) -> tuple[sr.ReplayBuffer, Iterator[object]]:
        """With an iterator that adds a step for every so many batches."""
        example = {name: value[0].cpu().numpy() for name, value in self.steps[0].items()}
        fields = {name: sr.Field(value.shape, value.dtype) for name, value in example.items()}
        buffer = sr.ReplayBuffer(self.capacity, fields, seed=0)
        adds = map(buffer.writer(self.envs, autoreset=None).add, itertools.cycle(self.steps))
        list(itertools.islice(adds, STEPS_KEPT))
        return buffer, (ids for ids in adds for _ in range(BATCHES_PER_STEP))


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


@contextmanager
def _device_that_does_no_work() -> Iterator[None]:
    """The CPU, without the two calls that a GPU runs beside the host and outside its caches."""
    result = cache(lambda rows, width, dtype: torch.empty((rows, width), dtype=dtype))

    def index_select(tensor: torch.Tensor, _: int, index: torch.Tensor) -> torch.Tensor:
        return result(index.shape[0], tensor.shape[1], tensor.dtype)

    with (
        mock.patch.object(torch.Tensor, "index_copy_", lambda *_: None),
        mock.patch.object(torch.Tensor, "index_select", index_select),
    ):
        yield


def _measure_frames(run: Run, tape: Tape) -> None:
    capacity, options = run.sizes.atari_rows, {"device": "cpu", "prefetch": 0}
    with (
        closing(Ours(tape, capacity, prioritized=True)) as one,
        closing(Ours(tape, capacity, prioritized=True)) as other,
        sr.Loader(one.buffer, ATARI_BATCH, cache_bytes=WHOLE_BUFFER, **options) as cached,
        sr.Loader(other.buffer, ATARI_BATCH, **options) as plain,
    ):
        ways = {
            "cache_bytes": (cached, with_new_rows(one, ATARI_BATCH)),
            "no cache": (plain, with_new_rows(other, ATARI_BATCH)),
        }
        work = f"Loader, Atari batch of {ATARI_BATCH}, {DRAWS_PER_ROW} draws for each new row"
        _compare(run, work, ways, DRAWS_PER_ROW * capacity // ATARI_BATCH, floors=(25, 8))


def _measure_rows(run: Run) -> None:
    simulator = Simulator(min(ENVS, run.sizes.small_rows // STEPS_KEPT))
    (buffer, rows), size = simulator.full_buffer(), simulator.batch_size
    options, work = {"device": "cpu", "prefetch": 0, **N_STEP}, f"Loader, {simulator.title}"
    with (
        buffer,
        sr.Loader(buffer, size, cache_bytes=WHOLE_BUFFER, **options) as cached,
        sr.Loader(buffer, size, **options) as plain,
    ):
        # New rows cost nothing without the cache, and would pile up for the loader that has one.
        ways = {"cache_bytes": (cached, rows), "no cache": (plain, itertools.repeat(None))}
        sent = _compare(run, work, ways, 2 * STEPS_KEPT * BATCHES_PER_STEP, floors=(10, 2.5))
        batch = buffer.sample(1, **N_STEP).to_dict()
    del batch["ids"]
    wide = sum(array.nbytes for array in batch.values() if array.nbytes > INDEX_BYTES)
    narrow = sum(array.nbytes for array in batch.values()) - wide + 2 * INDEX_BYTES
    new = (wide + INDEX_BYTES) * simulator.envs / BATCHES_PER_STEP
    sends = [(nbytes - size * narrow) / new for nbytes in sent.rounds]
    run.record(f"{work}, sends of each row", "times", sends, limit=1.05)


def _compare(
    run: Run,
    work: str,
    ways: Mapping[str, tuple[sr.Loader, Iterator[object]]],
    warm_batches: int,
    floors: tuple[float, float],
) -> Figure:
    """Each way has a loader, and what adds the rows for a batch. Return the first one's bytes."""

    def draws(loader: sr.Loader, rows: Iterator[object]) -> Calls:
        return (loader.__next__ for _ in rows)

    def bytes_per_batch(name: str) -> float:
        loader, _ = ways[name]
        before = loader.stats()["bytes_sent"]
        for call in itertools.islice(calls[name], WARM_BATCHES):
            call()
        return (loader.stats()["bytes_sent"] - before) / WARM_BATCHES

    calls = {name: draws(*way) for name, way in ways.items()}
    # Until the ring has wrapped, so that the cache is also dropping what has expired.
    for call in itertools.islice(calls["cache_bytes"], warm_batches):
        call()
    turns = {(OURS, name): partial(bytes_per_batch, name) for name in ways}
    sent = run.measure(f"{work}, sent", turns, "bytes")
    spent = run.measure_ours(f"{work}, the host's time", calls)
    measures = "times fewer with the cache", "times less with the cache"
    for (lean, full), measure, floor in zip((sent, spent), measures, floors, strict=True):
        run.results.targets.append(Target(lean.work, measure, ratio(full, lean), floor))
    return sent[0]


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
