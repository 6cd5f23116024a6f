"""Processes that call a shared buffer flat out, all over the same stretch of time."""

import math
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
from time import monotonic, sleep

from benchmarks.timing import Calls

CONTEXT = multiprocessing.get_context("spawn")
PATIENCE_SECONDS = 120
HEAD_START_SECONDS = 0.02  # For the order to reach every worker before the stretch begins.


@contextmanager
def workers(jobs: Sequence[Callable[[], Calls]]) -> Iterator[list[Connection]]:
    """One idle, warmed-up process per job, as the connections that `call_rates` takes."""
    processes = []

    def start(job: Callable[[], Calls]) -> Connection:
        connection, remote = CONTEXT.Pipe()
        process = CONTEXT.Process(target=_serve, args=(job, remote), daemon=True)
        process.start()
        processes.append(process)
        remote.close()
        return connection

    try:
        with ThreadPoolExecutor(len(jobs)) as pool:  # A start waits for the child's imports.
            connections = list(pool.map(start, jobs))
        for connection in connections:
            _receive(connection)
        yield connections
    finally:
        for process in processes:
            process.kill()
            process.join()


def call_rates(connections: Sequence[Connection], seconds: float) -> list[float]:
    """Run these workers at once, and return the calls that each completed per second."""
    start = monotonic() + HEAD_START_SECONDS
    for connection in connections:
        connection.send((start, start + seconds, math.inf))
    return [_receive(connection) / seconds for connection in connections]


@contextmanager
def calling(connections: Sequence[Connection], count: int) -> Iterator[None]:
    """Have each worker make `count` calls while the block runs, and wait for them after it."""
    for connection in connections:
        connection.send((0.0, math.inf, count))
    yield
    for connection in connections:
        _receive(connection)


def _receive(connection: Connection) -> int:
    if not connection.poll(PATIENCE_SECONDS):
        raise TimeoutError(f"a benchmark worker was silent for {PATIENCE_SECONDS} s")
    return connection.recv()


def _serve(job: Callable[[], Calls], connection: Connection) -> None:
    calls = job()
    next(calls)()
    connection.send(0)
    while True:
        start, stop, most = connection.recv()
        sleep(max(0.0, start - monotonic()))
        count = 0
        # The call that straddles `stop` counts, so that a starved worker never reports zero.
        for call in calls:
            call()
            count += 1
            if monotonic() >= stop or count == most:
                break
        connection.send(count)
