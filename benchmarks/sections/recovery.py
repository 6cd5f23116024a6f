"""What a writer's death costs the learner of the largest buffer."""

import multiprocessing
import os
import signal
import time
from contextlib import closing

import shmreplay as sr
from benchmarks import tapes
from benchmarks.libraries.ours import Ours
from benchmarks.run import Run


def write_for_ever(buffer: sr.ReplayBuffer, rows: tapes.Rows) -> None:
    while True:
        buffer.extend(rows)


def kill_a_writer_inside_a_call(ours: Ours) -> None:
    buffer, rows = ours.buffer, next(ours.tape.episodes(1))
    while not buffer._handle.store().seats.any_busy():
        before = buffer.stats()["added"]
        writer = multiprocessing.get_context("spawn").Process(
            target=write_for_ever, args=(buffer, rows)
        )
        writer.start()
        while buffer.stats()["added"] == before and writer.is_alive():
            time.sleep(0.01)
        os.kill(writer.pid, signal.SIGKILL)
        writer.join()


def measure(run: Run) -> None:
    capacity = run.sizes.capacities[-1]
    longest, totals = [], []
    with closing(Ours(tapes.small(run.sizes.small_steps), capacity, True)) as ours:
        learn = ours.learner(tapes.priorities(256))
        learn()
        for _ in range(run.sizes.rounds):
            kill_a_writer_inside_a_call(ours)
            times = []
            while ours.buffer._handle.store().seats.any_busy():
                started = time.perf_counter()
                learn()
                times.append(1e3 * (time.perf_counter() - started))
            longest.append(max(times))
            totals.append(sum(each for each in times if each > 1))
    work = f"a writer is killed in {capacity:,} prioritized rows"
    run.record(work, "ms, the learner's longest call", longest, limit=10)
    run.record(work, "ms, all its calls that took over 1 ms", totals)
