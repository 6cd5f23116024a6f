"""Interleaved rounds, so that a slow moment of the machine falls on every contender alike."""

import ctypes
import gc
import random
from collections.abc import Callable, Hashable, Iterator, Mapping
from time import perf_counter, process_time, sleep, thread_time
from typing import Any, TypeVar

Call = Callable[[], Any]
# What the iterator does between two calls is not timed.
Calls = Iterator[Call]

Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")

WARM_CALLS = 2
FEWEST_CALLS = 3

NAP_SECONDS, MOST_NAPS = 0.0005, 200
IDLE_SHARE = 0.05  # Of a nap. Reading two clocks in a row shows a little.

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Stop glibc from handing freed batches back to the kernel.

    Otherwise a library that allocates every batch may pay a page fault for each 4 KiB of it,
    or may not, depending on what ran before.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(M_MMAP_THRESHOLD, 32 << 20)
        mallopt(M_TRIM_THRESHOLD, 512 << 20)


def interleave(turns: Mapping[Key, Callable[[], Result]], rounds: int) -> dict[Key, list[Result]]:
    """Give everyone one turn per round, in shuffled order, after a round that is not counted."""
    results: dict[Key, list[Result]] = {key: [] for key in turns}
    shuffler = random.Random(0)
    gc.collect()
    gc.disable()
    try:
        for _ in range(1 + rounds):
            for key in shuffler.sample(list(turns), len(turns)):
                results[key].append(turns[key]())
    finally:
        gc.enable()
    return {key: values[1:] for key, values in results.items()}


def background_seconds() -> float:
    """Wait until this process's other threads rest, and return the CPU time that they took."""
    first = last = process_time() - thread_time()
    for _ in range(MOST_NAPS):
        sleep(NAP_SECONDS)
        before, last = last, process_time() - thread_time()
        if last - before < IDLE_SHARE * NAP_SECONDS:
            break
    return last - first


def microseconds_per_call(calls: Calls, seconds: float) -> float:
    """The mean time of a call over about `seconds`."""
    for _ in range(WARM_CALLS):
        next(calls)()
    spent, count = 0.0, 0
    deadline = perf_counter() + seconds
    for call in calls:
        start = perf_counter()
        # As in a training loop, a batch is released only when the next has been made.
        _held = call()
        stop = perf_counter()
        spent += stop - start
        count += 1
        if stop > deadline and count >= FEWEST_CALLS:
            break
    return spent / count * 1e6
