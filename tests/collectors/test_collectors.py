"""Restarts, failures and the end of the block. Most tests fork, which is quick."""

import contextlib
import gc
import itertools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv
from support import collector_jobs as jobs
from support.collector_jobs import forked, is_running, next_reports
from support.processes import PATIENCE, wait_until
from support.scripted_envs import Counter

import shmreplay as sr

pytestmark = pytest.mark.filterwarnings(*jobs.EXPECTED_WARNINGS)


@pytest.fixture
def buffer(make_buffer):
    return make_buffer(64, {"x": sr.Field()})


def test_a_killed_collector_is_restarted_and_the_others_go_on():
    with forked(jobs.idle, 2) as collectors:
        next_reports(collectors, 2)
        kept, killed = collectors.pids
        os.kill(killed, signal.SIGKILL)

        (report,) = next_reports(collectors, 1)
        wait_until(lambda: collectors.pids == [kept, report["pid"]])
        assert report["restarts"] == 1 and is_running(kept)


def test_a_spawned_collector_is_restarted_with_its_arguments(buffer):
    def crash_once(collector, rows):
        rows.add(x=collector.restarts)
        if not collector.restarts:
            os.kill(os.getpid(), signal.SIGKILL)

    with sr.Collectors(crash_once, 1, args=(buffer,)) as collectors:
        collectors.join(PATIENCE)

    assert buffer.latest()["x"].tolist() == [0, 1]


@pytest.mark.parametrize("restarts", [0, 2])
def test_a_collector_that_has_used_up_its_restarts_ends_the_block(restarts):
    with (
        pytest.raises(sr.CollectorError, match=f"collector 0 .*SIGKILL.*restarts={restarts}"),
        forked(jobs.die, 1, restarts=restarts) as collectors,
    ):
        collectors.join(PATIENCE)

    assert [report["restarts"] for report in collectors.reports()] == [*range(restarts + 1)]


def seeds_of(seed):
    def die_twice(collector):
        collector.report(seed=collector.seed)
        if collector.restarts < 2:
            os.kill(os.getpid(), signal.SIGKILL)

    with forked(die_twice, 3, seed=seed) as collectors:
        collectors.join(PATIENCE)
    return sorted(report["seed"] for report in collectors.reports())


def test_seeds_repeat_and_lie_far_from_those_of_other_collectors_and_restarts():
    seeds = seeds_of(7)

    assert len(seeds) == 9 and min(np.diff(seeds)) > 10**6
    assert all(type(seed) is int and 0 <= seed < 2**31 - 10**6 for seed in seeds)
    assert seeds_of(7) == seeds
    assert not set(seeds) & set(seeds_of(8))
    assert seeds_of(None) != seeds_of(None)


def in_wait(make_buffer):
    make_buffer(8, {"x": sr.Field()}).wait(1, PATIENCE)


def in_a_loader(make_buffer):
    buffer = make_buffer(8, {"x": sr.Field()}, rate_limit=sr.RateLimit(1, timeout=PATIENCE))
    with sr.Loader(buffer, 1, device="cpu") as loader:
        next(loader)


def in_a_training_loop(make_buffer):
    buffer = make_buffer(8, {"x": sr.Field()})
    buffer.add(x=0)
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        buffer.sample(4)


def in_a_sleep(make_buffer):
    time.sleep(PATIENCE)


def fail_during(activity, make_buffer):
    pytest.importorskip("torch")  # An import is a bad place to be interrupted.
    with (
        pytest.raises(sr.CollectorError, match=r"(?s)collector 0.*in fail.*the env fell over"),
        forked(jobs.fail, 2, args=(0.2,)) as collectors,
    ):
        activity(make_buffer)
        pytest.fail("the block ran to its end")
    assert not any(map(is_running, collectors.pids))


@pytest.mark.parametrize("activity", [in_wait, in_a_loader, in_a_training_loop, in_a_sleep])
def test_an_exception_ends_the_block_with_the_childs_traceback(activity, make_buffer):
    fail_during(activity, make_buffer)


@pytest.mark.parametrize("activity", [in_wait, in_a_loader])
def test_an_exception_also_ends_the_waits_of_a_block_in_another_thread(activity, make_buffer):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fail_during, activity, make_buffer).result(PATIENCE / 2)


def test_an_error_that_the_block_swallows_is_raised_when_it_ends():
    with (
        pytest.raises(sr.CollectorError, match="fell over"),
        forked(jobs.fail, 1, args=(0.2,)),
        contextlib.suppress(sr.CollectorError),
    ):
        time.sleep(PATIENCE)


def test_a_run_that_starts_while_the_last_ones_error_is_handled_gets_its_own():
    def train():
        with forked(jobs.fail, 1, args=(0.05,)):
            time.sleep(PATIENCE / 4)
            pytest.fail("the block ran to its end")

    with pytest.raises(sr.CollectorError, match="fell over") as caught:
        try:
            train()
        except sr.CollectorError:
            train()
    assert isinstance(caught.value.__context__, sr.CollectorError)


def test_an_error_that_the_block_swallows_comes_again_in_it():
    with pytest.raises(sr.CollectorError), forked(jobs.fail, 1, args=(0.05,)):
        with contextlib.suppress(sr.CollectorError):
            time.sleep(PATIENCE)
        time.sleep(PATIENCE / 4)
        pytest.fail("the block ran to its end")


def test_the_parents_own_clean_up_is_not_interrupted():
    cleaned = False
    with pytest.raises(sr.CollectorError), forked(jobs.fail, 1, args=(0.2,)):
        try:
            time.sleep(PATIENCE)
        finally:
            time.sleep(1.2)  # Past the time at which a swallowed error is raised again.
            cleaned = True
    assert cleaned


def test_the_parents_own_error_passes_through_and_nothing_is_left_behind():
    def leftovers():
        descriptors = len(os.listdir("/proc/self/fd"))
        return descriptors, signal.getsignal(signal.SIGURG), jobs.descendants([os.getpid()])

    def run():
        with pytest.raises(KeyError), forked(jobs.idle, 2) as collectors:
            next_reports(collectors, 2)
            raise KeyError

    run()  # The first starts this process's watcher.
    wait_until(lambda: all(each.name != "shmreplay-collectors" for each in threading.enumerate()))
    gc.collect()
    before = leftovers()
    run()
    wait_until(lambda: all(each.name != "shmreplay-collectors" for each in threading.enumerate()))
    gc.collect()
    assert leftovers() == before


@pytest.mark.parametrize(("code", "fails"), [(0, False), (3, True)])
def test_sys_exit_is_a_return_or_an_error_by_its_code(code, fails):
    outcome = pytest.raises(sr.CollectorError, match="SystemExit: 3")
    with (
        outcome if fails else contextlib.nullcontext(),
        forked(lambda me: (me.report(), sys.exit(code)), 1) as collectors,
    ):
        collectors.join(PATIENCE)
    assert collectors.reports() == [{}]


def test_join_times_out_naming_those_that_still_run():
    with forked(lambda me: time.sleep(PATIENCE * me.index), 2) as collectors:
        with pytest.raises(TimeoutError, match=r"1\] are still running"):
            collectors.join(0.05)
        assert is_running(collectors.pids[1])


def test_leaving_runs_finally_clauses_and_ends_every_descendant(tmp_path):
    with sr.Collectors(jobs.raise_family, 2, args=(tmp_path,)) as collectors:
        pids = [pid for report in next_reports(collectors, 2) for pid in report["pids"]]
        assert all(map(is_running, pids))
        os.kill(collectors.pids[1], signal.SIGSTOP)

    assert sorted(os.listdir(tmp_path)) == ["finally-0", "finally-1"]
    assert not any(map(is_running, pids))


def test_the_children_of_a_killed_collector_go_with_it(tmp_path):
    def raise_family_once(collector):
        if not collector.restarts:
            jobs.raise_family(collector, tmp_path, with_deaf=False)

    with forked(raise_family_once, 1) as collectors:
        pids = next_reports(collectors, 1)[0]["pids"]
        os.kill(pids[0], signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, pids)))


def test_a_collector_may_step_an_async_env_and_gets_each_published_policy(make_buffer):
    def collect(collector, buffer, weights):
        env = AsyncVectorEnv([partial(Counter, 3)] * 2, context="fork")
        recorder, policy = sr.Recorder(buffer, env), {"action": np.zeros(2, int)}
        recorder.reset(seed=collector.seed)
        while True:
            weights.pull(policy)
            recorder.step(policy["action"])

    buffer = make_buffer(64, sr.fields_for(Counter(3)))
    weights = sr.SharedWeights({"action": [1, 1]})
    with weights, forked(collect, 1, args=(buffer, weights)) as collectors:
        buffer.wait(8, PATIENCE)
        assert set(buffer.sample(32)["action"]) == {1}
        weights.publish({"action": [2, 2]})
        wait_until(lambda: set(buffer.sample(32)["action"]) == {2})
        workers = jobs.descendants(collectors.pids)

    assert len(workers) == 2 and not any(map(is_running, workers))


def test_a_collector_that_waits_for_a_rate_limit_stops_cleanly(make_buffer):
    def write(collector, buffer):
        try:
            for x in itertools.count():
                buffer.add(x=x)
        finally:
            collector.report(cleaned=True)

    buffer = make_buffer(64, {"x": sr.Field()}, rate_limit=sr.RateLimit(1, slack=4))
    with forked(write, 1, args=(buffer,)) as collectors:
        buffer.wait(5, PATIENCE)

    assert collectors.reports() == [{"cleaned": True}]


def test_a_stop_that_a_finalizer_swallows_is_repeated():
    def linger(collector):
        sys.unraisablehook = sys.__unraisablehook__  # That of pytest keeps the exception.

        class Slow:
            def __del__(self):
                jobs.idle(collector)

        try:
            Slow()
            time.sleep(PATIENCE)
        finally:
            collector.report(cleaned=True)

    with forked(linger, 1) as collectors:
        next_reports(collectors, 1)

    assert collectors.reports() == [{"cleaned": True}]


def test_a_collector_that_will_not_stop_is_killed():
    def deaf(collector):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        jobs.idle(collector)

    with forked(deaf, 1) as collectors:
        next_reports(collectors, 1)

    assert not is_running(collectors.pids[0])
