"""Stalls, `status()`, warnings, and faults of the supervisor itself."""

import ctypes
import json
import os
import signal
import threading
import time
import warnings

import numpy as np
import pytest
from support import collector_jobs as jobs
from support.collector_jobs import forked, is_running, next_reports
from support.processes import PATIENCE, Child, shared_array, wait_until

import shmreplay as sr
from shmreplay.collectors import janitor, supervisor

pytestmark = pytest.mark.filterwarnings(*jobs.EXPECTED_WARNINGS)


@pytest.fixture
def buffer(make_buffer):
    return make_buffer(64, {"x": sr.Field()})


def hang_in_python():
    time.sleep(PATIENCE)


def hang_in_native_code():
    """Holds the GIL and never returns to Python: a mutex that is locked twice."""
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)


def hang_paused():
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize("hang", [hang_in_python, hang_in_native_code, hang_paused])
def test_a_stalled_collector_has_its_stack_printed_and_is_restarted(buffer, capfd, hang):
    def collect(collector):
        buffer.add(x=collector.restarts)
        if not collector.restarts:
            hang()
        os._exit(0)  # So that a slow exit cannot count as another stall.

    with (
        pytest.warns(RuntimeWarning, match=r"collector 0 stalled.*stall_timeout=0.3 s.*restarted"),
        forked(collect, 1, stall_timeout=0.3) as collectors,
    ):
        collectors.join(PATIENCE)

    assert buffer.latest()["x"].tolist() == [0, 1]
    assert f"in {hang.__name__}" in capfd.readouterr().err


def test_a_stall_without_a_restart_left_ends_the_block_even_if_signals_are_blocked(monkeypatch):
    def deaf(collector):
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        jobs.idle(collector)

    monkeypatch.setattr(supervisor, "_STACK_PATIENCE", 0.05)
    with (
        pytest.raises(sr.CollectorError, match=r"collector 0 stalled.*restarts=0"),
        forked(deaf, 1, stall_timeout=0.05, restarts=0),
    ):
        time.sleep(PATIENCE)


def test_a_slow_start_writes_reports_and_a_rate_limit_are_no_stall(buffer, make_buffer):
    def collect(collector):
        steps = [list, lambda: buffer.add(x=0), collector.report, lambda: paced.add(x=0)]
        while True:
            steps[collector.index]()
            time.sleep(0.01)

    paced = make_buffer(64, {"x": sr.Field()}, rate_limit=sr.RateLimit(1, slack=2))
    with forked(collect, 4, stall_timeout=0.6, restarts=0) as collectors:
        wait_until(lambda: collectors.status()[0]["idle_seconds"] > 1.2)
        status = collectors.status()

    assert [each["state"] for each in status] == ["running"] * 4 and 0 < len(paced) < 10
    assert all(each["idle_seconds"] < 0.6 for each in status[1:])


def test_a_job_that_was_suspended_as_a_whole_has_not_stalled():
    def program():
        with forked(jobs.idle, 1, stall_timeout=1, restarts=0) as collectors:
            next_reports(collectors, 1)
            wait_until(lambda: collectors.status()[0]["idle_seconds"] > 0)
            steps[0] = 1
            wait_until(lambda: steps[1])
            time.sleep(0.1)
            assert collectors.status()[0]["state"] == "running"

    steps = shared_array(2)
    with Child(program) as parent:
        wait_until(lambda: steps[0])
        parent.pause()
        time.sleep(1.1)
        steps[1] = 1
        parent.resume()
        assert parent.join() == 0


def test_status_says_what_each_collector_does(buffer):
    def collect(collector):
        buffer.extend(x=np.zeros(collector.index + 1))
        if collector.index == 2 and not collector.restarts:
            os.kill(os.getpid(), signal.SIGKILL)
        if collector.index:
            jobs.idle(collector)

    def column(key):
        return [each[key] for each in collectors.status()]

    buffer.add(x=0)  # Not a collector's row, and a fork inherits what it was counted with.
    with forked(collect, 3) as collectors:
        next_reports(collectors, 2)
        os.kill(collectors.pids[1], signal.SIGSTOP)
        wait_until(lambda: column("state") == ["finished", "stopped", "running"])
        wait_until(lambda: min(column("idle_seconds")) > 0.05)

        assert column("index") == [0, 1, 2] and column("pid") == collectors.pids
        assert column("restarts") == [0, 0, 1] and column("rows") == [1, 2, 6]
        assert len(json.loads(json.dumps(collectors.status()))[0]) == 6

    assert column("state") == ["finished", "stopped", "stopped"]


def test_a_spawned_collectors_rows_are_counted(buffer):
    with sr.Collectors(jobs.add_rows, 1, args=(buffer, 5)) as collectors:
        collectors.join(PATIENCE)

    assert collectors.status()[0]["rows"] == 5


def test_every_restart_warns_of_its_cause_at_the_users_line(monkeypatch):
    def end(collector):
        if collector.restarts == 0:
            os._exit(7)
        if collector.restarts < 4:
            signal.raise_signal(signal.SIGTERM if collector.restarts == 3 else signal.SIGKILL)

    monkeypatch.setattr(supervisor, "SIGTERM_PATIENCE", 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", RuntimeWarning)
        with forked(end, 1, restarts=4) as collectors:
            collectors.join(PATIENCE)

    causes = ["exit code 7", "SIGKILL", "SIGKILL", "SIGTERM"]
    for restart, (cause, each) in enumerate(zip(causes, caught, strict=True), 1):
        assert cause in str(each.message) and f"{restart} of restarts=4" in str(each.message)
        assert each.filename == __file__


def test_a_restart_goes_ahead_where_warnings_are_errors(monkeypatch):
    def die_once(collector):
        if not collector.restarts:
            jobs.die(collector)

    shown = []
    warnings.simplefilter("error")
    monkeypatch.setattr(warnings, "showwarning", lambda warning, *_: shown.append(str(warning)))
    with forked(die_once, 1) as collectors:
        collectors.join(PATIENCE)

    assert len(shown) == 1 and "SIGKILL" in shown[0]


def test_a_successor_that_hangs_before_its_first_row_is_restarted_too(buffer, monkeypatch):
    def collect(collector):
        if collector.restarts != 1:
            buffer.add(x=collector.restarts)
        if collector.restarts < 2:
            hang_in_python()

    monkeypatch.setattr(supervisor, "_START_PATIENCE", 1.5)
    with (
        pytest.warns(RuntimeWarning, match="stalled"),
        forked(collect, 1, stall_timeout=0.3) as run,
    ):
        run.join(PATIENCE)

    assert buffer.latest()["x"].tolist() == [0, 2]


def test_one_that_has_returned_is_not_run_again_however_slowly_it_exits(buffer):
    def collect(collector):
        threading.Thread(target=time.sleep, args=(1.5,), daemon=False).start()
        buffer.add(x=0)

    with forked(collect, 1, stall_timeout=0.5, restarts=0) as collectors:
        wait_until(lambda: collectors.status()[0]["state"] == "finished")
        collectors.join(PATIENCE)

    assert len(buffer) == 1


def test_a_traceback_of_any_length_and_characters_arrives():
    def fail(collector):
        raise ValueError("\0\udc80" + "long " * 10**6 + "end")

    with pytest.raises(sr.CollectorError) as caught, forked(fail, 1):
        time.sleep(PATIENCE)

    assert str(caught.value).endswith("long " * 10**6 + "end\n")


def test_an_error_in_the_supervising_thread_ends_the_block(monkeypatch):
    with (
        pytest.raises(sr.CollectorError, match=r"(?s)could not be supervised.*ZeroDivisionError"),
        forked(jobs.idle, 2) as collectors,
    ):
        monkeypatch.setattr(supervisor.Worker, "look", lambda *_, **__: 1 / 0)
        time.sleep(PATIENCE)

    assert not any(map(is_running, collectors.pids))


def test_an_error_while_the_collectors_are_ended_is_raised(monkeypatch):
    def fail(families):
        raise OSError("no such luck")

    monkeypatch.setattr(janitor, "end", fail)
    with pytest.raises(sr.CollectorError, match="no such luck"), forked(jobs.idle, 1) as collectors:
        pass

    assert not is_running(collectors.pids[0])
