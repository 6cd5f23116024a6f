"""SIGTERM as schedulers send it. Each program is a fork, in a session of its own."""

import asyncio
import ctypes
import os
import signal
import threading
import time
import warnings
from functools import wraps

import multiprocess.forkserver
import pytest
from support import collector_jobs as jobs
from support.collector_jobs import forked, is_running, next_reports
from support.processes import PATIENCE, Child, shared_array, wait_until

import shmreplay as sr

pytestmark = pytest.mark.filterwarnings(*jobs.EXPECTED_WARNINGS)


def in_a_program(test):
    """Run the test's body in such a program."""

    @wraps(test)
    def run(**fixtures):
        def program():
            os.setsid()
            warnings.filterwarnings("error", "collector")
            test(**fixtures)

        with Child(program) as child:
            assert child.join() == 0

    return run


def to_parent(collectors):
    os.kill(os.getpid(), signal.SIGTERM)


def to_group(collectors):
    os.killpg(0, signal.SIGTERM)


def to_each_process(collectors):
    for pid in (os.getpid(), *jobs.descendants([os.getpid()])):
        os.kill(pid, signal.SIGTERM)


def to_each_process_and_the_parent_last(collectors):
    for pid in jobs.descendants([os.getpid()]):
        os.kill(pid, signal.SIGTERM)
    wait_until(lambda: not any(map(is_running, collectors.pids)))
    time.sleep(0.1)
    to_parent(collectors)


WAYS = [to_parent, to_group, to_each_process, to_each_process_and_the_parent_last]


def tidy(collector):
    try:
        jobs.idle(collector)
    finally:
        collector.report(tidied=collector.restarts)


def end_collectors(collectors):
    for pid in filter(is_running, collectors.pids):
        os.kill(pid, signal.SIGTERM)


@pytest.mark.parametrize("restarts", [0, 3])
@pytest.mark.parametrize("send", WAYS)
@in_a_program
def test_without_a_handler_the_block_ends_with_143_and_finally_clauses_run(send, restarts):
    saved = False
    with pytest.raises(SystemExit) as caught, forked(tidy, 2, restarts=restarts) as collectors:
        next_reports(collectors, 2)
        try:
            threading.Thread(target=send, args=(collectors,)).start()
            time.sleep(PATIENCE)
        finally:
            to_parent(collectors)  # A second one does not interrupt the save.
            time.sleep(0.1)
            saved = True

    assert caught.value.code == 143 and saved
    assert collectors.reports() == [{"tidied": 0}] * 2
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize(("restarts", "set_inside"), [(0, False), (3, True)])
@pytest.mark.parametrize("send", WAYS)
@in_a_program
def test_with_a_handler_nothing_is_raised_or_restarted(send, restarts, set_inside):
    def handler(number, frame):
        calls.append(number)

    calls = []
    if not set_inside:
        signal.signal(signal.SIGTERM, handler)
    with forked(tidy, 2, restarts=restarts) as collectors:
        next_reports(collectors, 2)
        if set_inside:
            signal.signal(signal.SIGTERM, handler)
        send(collectors)
        end_collectors(collectors)
        collectors.join(PATIENCE)

    assert calls == [signal.SIGTERM] and signal.getsignal(signal.SIGTERM) is handler
    assert collectors.reports() == [{"tidied": 0}] * 2
    assert [each["state"] for each in collectors.status()] == ["stopped"] * 2


@in_a_program
def test_sigterm_is_known_while_native_code_keeps_the_handler_from_running():
    def terminate_and_look():
        signal.raise_signal(signal.SIGTERM)
        end_collectors(collectors)
        collectors.join(PATIENCE)
        seen.append(list(calls))
        libc.pthread_mutex_unlock(mutex)

    calls, seen, libc, mutex = [], [], ctypes.CDLL(None), ctypes.create_string_buffer(64)
    signal.signal(signal.SIGTERM, lambda *_: calls.append(1))
    with forked(jobs.idle, 1, restarts=0) as collectors:
        next_reports(collectors, 1)
        libc.pthread_mutex_lock(mutex)
        threading.Timer(0.2, terminate_and_look).start()
        libc.pthread_mutex_lock(mutex)  # No signal ends this wait.

    assert seen == [[]] and calls == [1]


@in_a_program
def test_a_collector_that_is_killed_after_sigterm_is_named_and_not_restarted():
    signal.signal(signal.SIGTERM, lambda *_: None)
    with (
        pytest.warns(RuntimeWarning, match="SIGKILL.* is not restarted"),
        forked(jobs.idle, 1) as collectors,
    ):
        to_parent(collectors)
        os.kill(collectors.pids[0], signal.SIGKILL)
        collectors.join(PATIENCE)

    assert collectors.status()[0]["restarts"] == 0


@in_a_program
def test_a_collectors_exception_after_sigterm_does_not_interrupt_the_save():
    def fail_on_cue(collector):
        wait_until(lambda: steps[0])
        raise ValueError("the env went first")

    steps = shared_array(2)
    signal.signal(signal.SIGTERM, lambda *_: None)
    with pytest.raises(sr.CollectorError, match="went first"), forked(fail_on_cue, 1) as collectors:
        to_parent(collectors)
        steps[0] = 1
        wait_until(lambda: collectors.status()[0]["state"] == "stopped")
        time.sleep(0.1)
        steps[1] = 1

    assert steps[1]


@pytest.mark.parametrize("earlier", [sr.CollectorError, KeyboardInterrupt, SystemExit])
@in_a_program
def test_a_run_that_starts_inside_an_except_clause_ends_at_sigterm(earlier):
    try:
        raise earlier
    except earlier:
        with pytest.raises(SystemExit, match="143"), forked(jobs.idle, 1):
            to_parent(None)
            time.sleep(PATIENCE / 4)
            os._exit(2)


@in_a_program
def test_a_run_that_follows_a_real_sigterm_gets_its_own_failure_and_sigterm():
    try:
        with forked(jobs.idle, 1):
            to_parent(None)
    except SystemExit:
        with pytest.raises(SystemExit, match="143"), forked(jobs.fail, 1, args=(0.05,)):
            try:
                time.sleep(PATIENCE / 4)
            except sr.CollectorError:
                to_parent(None)
            os._exit(2)
    else:
        os._exit(3)


@in_a_program
def test_a_handler_that_calls_the_earlier_one_decides_when_the_program_ends():
    def as_lightning_does(number, frame):
        calls.append(number)
        earlier(number, frame)

    calls = []
    with forked(jobs.idle, 1) as collectors:
        earlier = signal.signal(signal.SIGTERM, as_lightning_does)
        to_parent(collectors)
        end_collectors(collectors)
        collectors.join(PATIENCE)
        signal.signal(signal.SIGTERM, earlier)

    assert calls == [signal.SIGTERM] and collectors.status()[0]["restarts"] == 0


@in_a_program
def test_blocks_may_end_in_any_order_and_sigterm_interrupts_join():
    first = forked(jobs.idle, 1).__enter__()
    with pytest.raises(SystemExit, match="143"), forked(jobs.idle, 1) as second:
        first.__exit__(None, None, None)
        threading.Timer(0.05, to_parent, (second,)).start()
        second.join(PATIENCE)

    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and signal.set_wakeup_fd(-1) == -1


@in_a_program
def test_a_forked_childs_sigterm_is_not_the_parents():
    with pytest.raises(sr.CollectorError, match="SIGKILL"), forked(jobs.idle, 1, restarts=0) as run:
        for _ in range(5):
            child = Child(time.sleep, PATIENCE)
            os.kill(child.pid, signal.SIGTERM)
            assert child.join() == -signal.SIGTERM
        os.kill(run.pids[0], signal.SIGKILL)
        run.join(PATIENCE)


@in_a_program
def test_asyncios_signal_handlers_go_on_working_in_and_after_the_block():
    async def main():
        heard = asyncio.Queue()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, heard.put_nowait, None)
        with forked(jobs.idle, 1, restarts=0) as collectors:
            to_parent(collectors)
            await heard.get()
            end_collectors(collectors)
            collectors.join(PATIENCE)
        to_parent(collectors)
        await heard.get()

    asyncio.run(asyncio.wait_for(main(), PATIENCE / 2))


@in_a_program
def test_a_fork_server_that_gets_sigterm_too_causes_no_error():
    signal.signal(signal.SIGTERM, lambda *_: None)
    multiprocess.forkserver._forkserver.__init__()  # This fork cannot use its parent's.
    with sr.Collectors(jobs.idle, 1, restarts=0, start_method="forkserver") as collectors:
        next_reports(collectors, 1)
        to_each_process_and_the_parent_last(collectors)
        collectors.join(PATIENCE)

    assert collectors.status()[0]["state"] == "stopped"


@in_a_program
def test_a_sleeping_parent_is_woken_by_a_sigterm_that_went_to_another_thread():
    with pytest.raises(SystemExit, match="143"), forked(jobs.idle, 1):
        threading.Timer(0.05, signal.raise_signal, (signal.SIGTERM,)).start()
        deadline = time.monotonic() + PATIENCE / 4
        time.sleep(PATIENCE / 2)

    assert time.monotonic() < deadline


def test_a_sleeping_collector_is_woken_by_a_stop_that_went_to_another_thread():
    def sleep(collector):
        threading.Thread(target=time.sleep, args=(PATIENCE,), daemon=True).start()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            collector.report()
            time.sleep(PATIENCE)
        finally:
            collector.report(tidied=True)

    with forked(sleep, 1) as collectors:
        next_reports(collectors, 1)

    assert collectors.reports() == [{"tidied": True}]


@in_a_program
def test_a_forked_collector_never_runs_the_parents_handler():
    calls = shared_array(1)
    signal.signal(signal.SIGTERM, lambda *_: calls.fill(1))
    os.register_at_fork(after_in_child=lambda: signal.raise_signal(signal.SIGTERM))
    with forked(jobs.idle, 1) as collectors:
        wait_until(lambda: calls[0] or collectors.status()[0]["state"] == "stopped")

    assert not calls[0]


@in_a_program
def test_a_running_save_is_finished_first(tmp_path):
    sync = os.fsync
    os.fsync = lambda descriptor: (to_parent(None), time.sleep(0.1), sync(descriptor))

    with sr.ReplayBuffer(4, {"x": sr.Field()}) as buffer:
        buffer.add(x=1)
        with pytest.raises(SystemExit), forked(jobs.idle, 1):
            buffer.save(tmp_path / "last.npz")
            time.sleep(PATIENCE)

    with sr.ReplayBuffer.load(tmp_path / "last.npz") as loaded:
        assert len(loaded) == 1


@pytest.mark.parametrize("through_loader", [False, True])
@in_a_program
def test_a_handler_that_only_sets_a_flag_is_not_held_up_by_pacing(through_loader):
    signal.signal(signal.SIGTERM, lambda *_: None)
    limit = sr.RateLimit(1, slack=0, timeout=PATIENCE)
    with sr.ReplayBuffer(4, {"x": sr.Field()}, rate_limit=limit) as buffer:
        buffer.add(x=1), buffer.sample(8)
        with forked(jobs.idle, 2) as collectors, sr.Loader(buffer, 8, device="numpy") as loader:
            next_reports(collectors, 2)
            threading.Timer(0.1, to_each_process, [collectors]).start()

            assert len((next(loader) if through_loader else buffer.sample(8)).ids) == 8
