"""Real signals: after Ctrl-C a loader closes cleanly, and a handler cannot make it hang."""

import contextlib
import itertools
import signal
import threading

import numpy as np
import pytest
import torch
from support.loading import loader_threads
from support.rows import EXACT

import shmreplay as sr
from shmreplay.support import waiting

ROWS = np.arange(4)

WAYS = {
    "ahead": {},
    "on demand, cache": {"prefetch": 0, "cache_bytes": 500, "threads": 2},
    "own code": {"transform": lambda batch: batch.take([0, 1])},
}


@pytest.fixture
def buffer(make_buffer, any_batch_is_shared):
    buffer = make_buffer(30, {"obs": sr.Frames((2, 8), "int64", stack=2)}, priority=EXACT)
    buffer.extend(obs=stacks_of(np.arange(30)))
    yield buffer
    assert waiting.thread.alarms == []


def stacks_of(ids):
    return (ids[:, None, None] + np.arange(1, 3)[:, None]).repeat(8, axis=2)


def assert_true_rows(batch):
    assert np.array_equal(torch.as_tensor(batch["obs"]).cpu(), stacks_of(batch.ids))


@contextlib.contextmanager
def signal_after(seconds, handler):
    """Of this process's own time on a core, so that it strikes while the loader works."""
    previous = signal.signal(signal.SIGVTALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 0.05)  # Again, if a finalizer ate it.
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
def test_loader_closes_cleanly_after_ctrl_c(buffer, any_size, options):
    before = set(loader_threads())
    for attempt in range(1, 5):
        with sr.Loader(buffer, 2, device="cpu", **options) as loader:
            held = list(itertools.islice(loader, 3))
            with (
                pytest.raises(KeyboardInterrupt),
                signal_after(attempt / 1e3, signal.default_int_handler),
            ):
                for batch in loader:
                    loader.update_priorities(batch.ids, [1, 1])

        assert set(loader_threads()) <= before
        for batch in held:
            assert_true_rows(batch)


@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
def test_handler_that_closes_the_loader_ends_the_loop(buffer, any_size, options):
    loader = sr.Loader(buffer, 2, device="cpu", **options)
    next(loader)

    with pytest.raises(sr.ClosedError), signal_after(0.002, lambda *_: loader.close()):
        for batch in loader:
            assert_true_rows(batch)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_close_winds_down_all_threads_and_frees_the_device(gpu, buffer, any_size, prefetch):
    before = set(loader_threads())
    with sr.Loader(buffer, 2, prefetch=prefetch, threads=2, cache_bytes=500) as loader:
        batch = next(loader)
        loader.update_priorities(ROWS, gpu.compute([2.0] * 4))

    assert buffer.priorities(ROWS).tolist() == [2] * 4
    assert set(loader_threads()) <= before
    assert_true_rows(batch)
    assert gpu.unpinned == len(gpu.pinned)
    assert sum(block.marks is None for block in gpu.blocks.values()) <= 2  # Those of `batch`.


def test_caller_hears_if_no_thread_can_be_started(buffer, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)

    loader = sr.Loader(buffer, 2, transform=lambda batch: batch)
    with loader, pytest.raises(RuntimeError, match="can't start"):
        next(loader)


def test_handler_inside_an_objects_own_sample_keeps_its_batch(gpu, buffer):
    own = []

    class Interrupted:
        def sample(self, batch_size):
            own.append(buffer.sample(batch_size))  # As a handler would, before the real draw.
            return buffer.sample(batch_size)

    with sr.Loader(Interrupted(), 2, prefetch=0) as loader:
        for batch in [*list(itertools.islice(loader, 6)), *own]:
            assert_true_rows(batch)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_transform_that_asks_its_own_loader_is_refused(buffer, prefetch):
    loader = sr.Loader(buffer, 2, prefetch=prefetch, transform=lambda batch: next(loader))

    with loader, pytest.raises(RuntimeError, match="inside this Loader's own"):
        next(loader)
