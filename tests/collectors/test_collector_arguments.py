"""What `Collectors` takes, how it reaches the processes, and what is refused."""

import multiprocessing
import os
import queue
import sys
import threading
from functools import partial, wraps

import multiprocess
import numpy as np
import pytest
from support import collector_jobs as jobs
from support.collector_jobs import forked, next_reports
from support.processes import PATIENCE

import shmreplay as sr

pytestmark = pytest.mark.filterwarnings(*jobs.EXPECTED_WARNINGS)


@pytest.fixture
def buffer(make_buffer):
    return make_buffer(64, {"x": sr.Field()})


@pytest.mark.parametrize("start_method", ["spawn", "forkserver", "fork"])
def test_a_lambda_runs_in_each_process_with_its_closure_and_arguments(buffer, start_method):
    offset, lock = 10, threading.Lock()
    with sr.Collectors(
        lambda me, rows: (
            lock.acquire(),
            rows.add(x=offset + np.int64(me.index)),
            me.report(pid=os.getpid()),
        ),
        2,
        args=(buffer,),
        start_method=start_method,
    ) as collectors:
        collectors.join(PATIENCE)

    assert sorted(buffer.latest()["x"]) == [10, 11]
    assert {report["pid"] for report in collectors.reports()} == set(collectors.pids)
    assert len({os.getpid(), *collectors.pids}) == 3


def test_queues_events_and_values_of_either_library_can_be_arguments():
    def answer(collector, *groups):
        for event, answers, value in groups:
            value.value = event.wait(PATIENCE)
            answers.put("done")

    contexts = [library.get_context("spawn") for library in (multiprocessing, multiprocess)]
    groups = [(each.Event(), each.Queue(), each.Value("i")) for each in contexts]
    with sr.Collectors(answer, 1, args=groups):
        for event, answers, value in groups:
            event.set()
            assert answers.get(timeout=PATIENCE) == "done" and value.value == 1


@pytest.mark.filterwarnings("error")
def test_a_module_in_shared_memory_stays_shared_and_any_other_is_copied():
    def look(collector, shared, copied, changed):
        changed.wait(PATIENCE)
        collector.report(seen=[shared.bias.item(), copied.bias.item()])

    torch = pytest.importorskip("torch")
    shared, copied = torch.nn.Linear(1, 1).share_memory(), torch.nn.Linear(1, 1)
    shared.tied, changed = shared.bias.data[:1], multiprocessing.get_context("spawn").Event()
    shared.bias.data[:] = copied.bias.data[:] = 1
    with sr.Collectors(look, 1, args=(shared, copied, changed)) as collectors:
        shared.bias.data[:] = copied.bias.data[:] = 2
        changed.set()
        collectors.join(PATIENCE)

    assert collectors.reports() == [{"seen": [2, 1]}] and not copied.bias.is_shared()


def test_an_argument_that_cannot_be_sent_raises_at_the_start(buffer):
    writer = buffer.writer(1, autoreset=None)
    collectors = sr.Collectors(print, 2, args=(writer,))

    with pytest.raises(TypeError, match="Writer cannot be pickled"), collectors:
        pass
    assert collectors.pids == []


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"target": "collect"}, TypeError),
        ({"args": np.zeros(2)}, TypeError),
        ({"count": 0}, ValueError),
        ({"count": 10**9}, ValueError),
        ({"count": 10**400}, ValueError),
        ({"stall_timeout": 0}, ValueError),
        ({"stall_timeout": -1}, ValueError),
        ({"stall_timeout": float("nan")}, ValueError),
        ({"stall_timeout": "60"}, ValueError),
        ({"restarts": -1}, ValueError),
        ({"start_method": "thread"}, ValueError),
        ({"seed": -1}, ValueError),
    ],
)
def test_a_bad_argument_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        sr.Collectors(**{"target": print, "count": 1} | options)


def test_collectors_run_in_one_block_only():
    collectors = forked(jobs.idle, 1)
    with pytest.raises(RuntimeError, match="not started"):
        collectors.join()
    with collectors:
        pass
    with pytest.raises(RuntimeError, match="already been started"), collectors:
        pass


@pytest.mark.parametrize("target", [lambda rows: None, lambda collector, rows, weights: None])
def test_a_target_that_does_not_fit_its_arguments_is_refused_at_once(target):
    with pytest.raises(TypeError, match=r"target\(collector, \*args\) with 1 args"):
        sr.Collectors(target, 1, args=("rows",))


def test_a_decorator_may_supply_some_of_the_targets_arguments():
    def tell(collector, word):
        collector.report(word=word)

    with forked(wraps(tell)(lambda collector: tell(collector, "hi")), 1) as collectors:
        collectors.join(PATIENCE)

    assert collectors.reports() == [{"word": "hi"}]


def test_a_target_whose_call_would_run_nothing_is_refused():
    def generator(collector):
        yield

    async def coroutine(collector):
        pass

    async def both(collector):
        yield

    for target in (generator, partial(generator), coroutine, both):
        with pytest.raises(TypeError, match="plain function"):
            sr.Collectors(target, 1)


@pytest.mark.parametrize("kind", [threading.Event, queue.Queue, queue.SimpleQueue])
def test_an_event_or_queue_for_threads_is_refused(kind):
    with pytest.raises(TypeError, match=r"args\[1\].*get_context"):
        sr.Collectors(print, 1, args=(0, kind()))


def test_collectors_that_are_used_without_with_point_to_it():
    with pytest.warns(RuntimeWarning, match="no collector was started.*`with` block"):
        forked(jobs.idle, 1)

    collectors = forked(jobs.idle, 1)
    with pytest.raises(AttributeError, match=r"'start'.*`with` block"):
        collectors.start()
    with pytest.raises(RuntimeError, match="`with` block"):
        collectors.status()
    with pytest.warns(RuntimeWarning, match="`with` block"):
        assert collectors.reports() == []


@pytest.mark.filterwarnings("error")
def test_collectors_that_are_made_and_then_not_needed_do_not_warn():
    collectors = forked(jobs.idle, 1)
    del collectors


def test_a_target_is_given_a_collector():
    with forked(lambda me: me.report(fits=type(me) is sr.Collector), 1) as collectors:
        assert next_reports(collectors, 1) == [{"fits": True}]


def test_collectors_are_refused_on_another_system(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")

    with pytest.raises(sr.ReplayError, match="needs Linux"):
        sr.Collectors(print, 1)
