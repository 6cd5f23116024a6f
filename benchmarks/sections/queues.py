"""Each row once: unrolls beside `multiprocessing.Queue`, `take` beside `sample`, and pieces."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.queues import Queue
from time import perf_counter

import numpy as np

import shmreplay as sr
from benchmarks import tapes
from benchmarks.libraries.contender import touch
from benchmarks.libraries.ours import Ours, fields_of
from benchmarks.libraries.settings import OURS, QUEUE
from benchmarks.results import Figure
from benchmarks.run import Run
from benchmarks.sections.atari import add_fresh_steps
from benchmarks.tapes import ENVS, Rows, Tape
from benchmarks.timing import Call, Calls, interleave
from benchmarks.workers import CONTEXT, PATIENCE_SECONDS, calling, workers

UNROLL, WRITERS = 32, 2
BATCH = 32  # Of unrolls. A writer's call sends as many.
QUEUED_BATCHES = 8
TAKEN_ROWS, PIECE_ROWS = 256, 1024


def measure(run: Run) -> None:
    small = tapes.small(run.sizes.small_steps)
    work = f"unrolls of {UNROLL} small steps from {WRITERS} writers"
    figures = _unrolls(run, work, small, extend_unrolls, put_unrolls, per_message=1)
    run.hold_speedup(figures, 3, QUEUE)
    # The queue's best case, in which one pickle carries the unrolls of all of a writer's envs.
    _unrolls(run, f"{work} of {ENVS} envs", small, add_steps, put_steps, per_message=ENVS)
    _take(run, small)
    _pieces(run, tapes.pong(run.sizes.long_pong_steps))


def _in_batches(send: Callable[[Rows], object], items: Sequence[Rows], count: int) -> Calls:
    endless = itertools.cycle(items)
    return itertools.repeat(lambda: [send(item) for item in itertools.islice(endless, count)])


def _cut(tape: Tape) -> list[Rows]:
    """One env's stream, as unrolls."""
    rows = tape.rows()
    return [
        {name: np.stack([row[name] for row in rows[start : start + UNROLL]]) for name in rows[0]}
        for start in range(0, len(rows), UNROLL)
    ]


def extend_unrolls(tape: Tape, buffer: sr.ReplayBuffer) -> Calls:
    return _in_batches(buffer.extend, _cut(tape), BATCH)


def put_unrolls(tape: Tape, queue: Queue) -> Calls:
    unrolls = [{name: values[None] for name, values in unroll.items()} for unroll in _cut(tape)]
    return _in_batches(queue.put, unrolls, BATCH)


def add_steps(tape: Tape, buffer: sr.ReplayBuffer) -> Calls:
    return _in_batches(buffer.writer(ENVS, autoreset=None).add, tape.steps, BATCH // ENVS * UNROLL)


def put_steps(tape: Tape, queue: Queue) -> Calls:
    steps, example = itertools.cycle(tape.steps), tape.example

    def send() -> None:
        for _ in range(BATCH // ENVS):
            # New arrays each time, since `put` pickles them later, on a thread.
            unrolls = {x: np.empty((ENVS, UNROLL, *y.shape), y.dtype) for x, y in example.items()}
            for t, step in enumerate(itertools.islice(steps, UNROLL)):
                for name, values in step.items():
                    unrolls[name][:, t] = values
            queue.put(unrolls)

    return itertools.repeat(send)


def get_batch(queue: Queue, messages: int) -> tuple[np.ndarray, ...]:
    parts = [touch(queue.get(timeout=PATIENCE_SECONDS)) for _ in range(messages)]
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _unrolls(
    run: Run,
    work: str,
    tape: Tape,
    write: Callable[[Tape, sr.ReplayBuffer], Calls],
    put: Callable[[Tape, Queue], Calls],
    per_message: int,
) -> list[Figure]:
    """Both hold as many unrolls, and both start and end each turn empty."""
    with ExitStack() as stack:
        capacity = QUEUED_BATCHES * BATCH * UNROLL
        buffer = stack.enter_context(sr.ReplayBuffer(capacity, fields_of(tape)))
        take = partial(stack.enter_context(buffer.reader(UNROLL)).take, timeout=PATIENCE_SECONDS)
        ways = {OURS: (partial(write, tape, buffer), lambda: touch(take(BATCH)))}
        if not run.alone:
            messages = BATCH // per_message
            queue = stack.enter_context(closing(CONTEXT.Queue(QUEUED_BATCHES * messages)))
            ways[QUEUE] = partial(put, tape, queue), partial(get_batch, queue, messages)
        turns = {}
        for library, (job, receive) in ways.items():
            writers = stack.enter_context(workers([job] * WRITERS))
            for _ in writers:  # What each sent to warm up.
                receive()
            turns[library, ""] = partial(_rate, writers, receive, run.sizes.sent_batches)
        return run.measure(work, turns, "unrolls/s")


def _rate(writers: Sequence[Connection], receive: Call, batches: int) -> float:
    start = perf_counter()
    with calling(writers, batches):
        for _ in range(len(writers) * batches):
            _held = receive()
        return len(writers) * batches * BATCH / (perf_counter() - start)


def _take(run: Run, tape: Tape) -> None:
    with (
        closing(Ours(tape, run.sizes.small_rows, prioritized=False)) as ours,
        ours.buffer.reader() as reader,
    ):

        def takes() -> Calls:
            """The reader stays nearly a whole buffer behind, so its rows are not in a cache."""
            adds = ours.add_steps()
            reader.take(TAKEN_ROWS)
            while True:
                yield lambda: touch(reader.take(TAKEN_ROWS))
                for add in itertools.islice(adds, TAKEN_ROWS // ENVS):
                    add()

        calls = {"take": takes(), "sample": ours.sample(TAKEN_ROWS)}
        run.hold_cost(*run.measure_ours(f"Reader, {TAKEN_ROWS} small rows", calls), limit=2)


def _pieces(run: Run, tape: Tape) -> None:
    capacity = max(run.sizes.compressed_rows, 2 * PIECE_ROWS)
    with (
        closing(Ours(tape, capacity, prioritized=True, compress=True)) as near,
        sr.ReplayBuffer(capacity, near.buffer.fields, priority=sr.Proportional()) as far,
        near.buffer.reader() as reader,
    ):
        while piece := reader.export(PIECE_ROWS):
            far.ingest(piece)
        adds = add_fresh_steps(near)

        def one_piece() -> tuple[float, float, float]:
            adding = 0.0
            for add in itertools.islice(adds, PIECE_ROWS // ENVS):
                start = perf_counter()
                add()
                adding += perf_counter() - start
            start = perf_counter()
            piece = reader.export(PIECE_ROWS)
            rows = far.ingest(piece)
            moving = perf_counter() - start
            if rows != PIECE_ROWS:
                raise RuntimeError(f"a piece brought {rows} rows of {PIECE_ROWS}")
            return moving * 1e6, adding * 1e6, len(piece) / rows

        def whole_tape() -> np.ndarray:
            return np.mean([one_piece() for _ in range(len(tape.steps) * ENVS // PIECE_ROWS)], 0)

        moving, adding, sizes = np.transpose(interleave({"": whole_tape}, run.sizes.rounds)[""])
    work = f"compressed Pong in pieces of {PIECE_ROWS:,} rows"
    figures = [
        Figure(work, OURS, "export and ingest", "µs", moving.tolist()),
        Figure(work, OURS, "add", "µs", adding.tolist()),
    ]
    run.results.figures += figures
    run.hold_cost(*figures, limit=3)
    run.record(f"{work}, size", "bytes per row", sizes, limit=800)
