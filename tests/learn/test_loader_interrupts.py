"""Ctrl-C, and a signal handler that uses the loader or its buffer, at every line of each call."""

import contextlib
import itertools
import threading

import numpy as np
import pytest
import torch
from support.interrupts import at_every_line, at_line, interrupted_at_every_line
from support.loading import loader_threads
from support.rows import EXACT

import shmreplay as sr
from shmreplay.sampling import destination, gathering
from shmreplay.support import waiting

ROWS = np.arange(4)

WAYS = {
    "ahead": {},
    "on demand, cache": {"prefetch": 0, "cache_bytes": 500, "threads": 2},
    "on demand, own code": {"prefetch": 0, "transform": lambda batch: batch.take([0, 1])},
}


@pytest.fixture
def buffer(make_buffer, monkeypatch):
    monkeypatch.setattr(gathering, "_SHARED_BYTES", 1)
    before = set(loader_threads())
    buffer = make_buffer(30, {"obs": sr.Frames((2, 8), "int64", stack=2)}, priority=EXACT)
    buffer.extend(obs=stacks_of(np.arange(30)))
    yield buffer
    assert set(loader_threads()) <= before
    assert destination.pending.get() is None
    waiting.check_alarms()


def stacks_of(ids):
    return (ids[:, None, None] + np.arange(1, 3)[:, None]).repeat(8, axis=2)


def assert_true_rows(batch):
    assert np.array_equal(torch.as_tensor(batch["obs"]).cpu(), stacks_of(batch.ids))


@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
def test_loader_goes_on_after_ctrl_c_at_any_line_of_next(gpu, buffer, options):
    before = set(loader_threads())
    with sr.Loader(buffer, 2, **options) as loader:
        next(loader)
        threads = set(loader_threads()) - before
        for _ in interrupted_at_every_line(lambda: next(loader)):
            assert_true_rows(next(loader))
            assert set(loader_threads()) - before == threads

    assert gpu.unpinned == len(gpu.pinned)
    assert all(block.marks is not None for block in gpu.blocks.values())


def test_ctrl_c_at_any_line_of_the_first_next_leaves_one_thread(buffer):
    loaders, before = [], set(loader_threads())

    def first_next():
        next(loaders[-1])

    loaders.append(sr.Loader(buffer, 2, device="numpy"))
    for _ in interrupted_at_every_line(first_next):
        with loaders.pop() as loader:
            assert_true_rows(next(loader))
            assert len(set(loader_threads()) - before) == 1
        loaders.append(sr.Loader(buffer, 2, device="numpy"))
    loaders.pop().close()


def test_caller_runs_no_line_of_starting_a_thread_and_hears_if_that_fails(buffer, monkeypatch):
    def refuse(thread):
        raise RuntimeError(f"can't start new thread, asked by {threading.get_ident()}")

    monkeypatch.setattr(threading.Thread, "start", refuse)

    with sr.Loader(buffer, 2) as loader, pytest.raises(RuntimeError, match="can't start") as raised:
        next(loader)
    assert str(threading.get_ident()) not in str(raised.value)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_updates_stay_in_order_after_ctrl_c_at_any_line(gpu, buffer, on_gpu):
    values, loaders = gpu.compute if on_gpu else np.array, [sr.Loader(buffer, 2)]

    def update():
        loaders[-1].update_priorities(ROWS, values([2.0] * 4))

    for _ in interrupted_at_every_line(update):
        with loaders.pop() as loader:
            loader.update_priorities(ROWS[2:], [3, 3])
        assert buffer.priorities(ROWS).tolist() in ([1, 1, 3, 3], [2, 2, 3, 3])
        buffer.update_priorities(ROWS, np.ones(4))
        loaders.append(sr.Loader(buffer, 2))
    loaders.pop().close()


def busy_loader(gpu, buffer, options):
    """With all its threads, a batch on its way up and priorities on their way down."""
    buffer.update_priorities(ROWS, np.ones(4))
    loader = sr.Loader(buffer, 2, **{"threads": 2, **options})
    batch = next(loader)
    loader.update_priorities(ROWS, gpu.compute([2.0] * 4))
    return loader, batch


def assert_wound_down(gpu, buffer, batch, threads_before):
    assert buffer.priorities(ROWS).tolist() == [2] * 4
    assert set(loader_threads()) <= threads_before
    assert_true_rows(batch)
    assert sum(block.marks is None for block in gpu.blocks.values()) <= 2  # Those of `batch`.


@pytest.mark.parametrize("prefetch", [0, 2])
def test_close_finishes_after_ctrl_c_at_any_line_of_an_earlier_one(gpu, buffer, prefetch):
    options, before = {"prefetch": prefetch, "cache_bytes": 500}, set(loader_threads())
    loader, batch = busy_loader(gpu, buffer, options)

    for _ in interrupted_at_every_line(lambda: loader.close()):  # noqa: B023 - The latest.
        loader.close()
        assert_wound_down(gpu, buffer, batch, before)
        loader, batch = busy_loader(gpu, buffer, options)


def test_handler_may_close_at_any_line_of_close(gpu, buffer):
    before = set(loader_threads())
    loader, batch = busy_loader(gpu, buffer, {})

    def handler():
        loader.close()
        assert buffer.priorities(ROWS).tolist() == [2] * 4

    for _ in at_every_line(lambda: loader.close(), handler):  # noqa: B023 - The latest.
        assert_wound_down(gpu, buffer, batch, before)
        loader, batch = busy_loader(gpu, buffer, {})


@pytest.mark.parametrize("options", [*WAYS.values()][:2], ids=[*WAYS][:2])
def test_handler_may_close_at_any_line_of_next(gpu, buffer, options):
    for line in itertools.count(0, 11 if options else 1):
        loader, _ = busy_loader(gpu, buffer, options)
        with contextlib.suppress(sr.ClosedError):
            with at_line(line, loader.close) as reached:
                batch = next(loader)
            assert_true_rows(batch)
        if not reached:
            break
        assert buffer.priorities(ROWS).tolist() == [2] * 4
    loader.close()


def test_update_that_a_handlers_close_overtakes_is_applied_or_refused(gpu, buffer):
    for line in itertools.count():
        buffer.update_priorities(ROWS, np.ones(4))
        loader = sr.Loader(buffer, 2)
        with contextlib.suppress(sr.ClosedError):
            with loader, at_line(line, loader.close) as reached:
                loader.update_priorities(ROWS, gpu.compute([2.0] * 4))
            assert buffer.priorities(ROWS).tolist() == [2] * 4
        if not reached:
            break


@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
def test_handler_inside_next_gets_right_batches_or_a_refusal(gpu, buffer, options):
    own, refusals = [], []

    def handler():
        own.append(buffer.sample(2))
        loader.update_priorities(ROWS, np.ones(4))
        try:
            assert_true_rows(next(loader))
        except RuntimeError as error:
            refusals.append(str(error))

    with sr.Loader(buffer, 2, **options) as loader:
        for batch in at_every_line(lambda: next(loader), handler):
            assert_true_rows(batch)

    assert refusals and all("signal handler" in refusal for refusal in refusals)
    for batch in own:
        assert_true_rows(batch)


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
