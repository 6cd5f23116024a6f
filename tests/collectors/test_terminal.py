"""Collectors of a program that runs in a terminal, which here is a pseudo-terminal."""

import fcntl
import os
import signal
import subprocess
import termios
import time
from functools import partial

import pytest
from support import collector_jobs as jobs
from support.collector_jobs import forked, is_running, next_reports
from support.processes import PATIENCE, Child, shared_array, wait_until

import shmreplay as sr

pytestmark = pytest.mark.filterwarnings(*jobs.EXPECTED_WARNINGS)


@pytest.fixture
def terminal():
    """Runs a function as the foreground job, and gives the keyboard's end."""
    keyboard, device = os.openpty()

    def in_foreground(program):
        os.setsid()
        fcntl.ioctl(device, termios.TIOCSCTTY, 0)
        os.dup2(device, 0)
        program()

    yield partial(Child, in_foreground), partial(os.write, keyboard)
    os.close(keyboard)
    os.close(device)


def read_as_a_debugger_does():
    with open("/dev/tty") as file:
        return file.readline()


def read_in_a_subprocess():
    return subprocess.check_output("head -n 1 </dev/tty", shell=True, text=True)


def reset_and_read():
    subprocess.run(["stty", "sane"], check=True)
    return read_as_a_debugger_does()


@pytest.mark.parametrize("use", [read_as_a_debugger_does, read_in_a_subprocess, reset_and_read])
def test_a_collector_may_use_the_terminal(terminal, use):
    def program():
        with forked(lambda me: me.report(line=use()), 1) as collectors:
            collectors.join(PATIENCE / 4)
        assert collectors.reports() == [{"line": "next\n"}]

    start, type_in = terminal
    with start(program) as job:
        type_in(b"next\n")
        assert job.join() == 0


def start_a_child(collector):
    child = subprocess.Popen(["sleep", str(PATIENCE)])
    collector.report(pids=[os.getpid(), child.pid])
    child.wait()


def test_in_a_terminal_too_the_children_of_a_killed_collector_go_with_it(terminal):
    def program():
        with pytest.raises(sr.CollectorError), forked(start_a_child, 1, restarts=0) as collectors:
            family[:] = next_reports(collectors, 1)[0]["pids"]
            wait_until(lambda: len(collectors._supervisor.workers[0].tree._members) == 2)
            os.kill(family[0], signal.SIGKILL)
            collectors.join(PATIENCE)

    start, family = terminal[0], shared_array(2)
    with start(program) as job:
        assert job.join() == 0 and not any(map(is_running, family))


def test_ctrl_c_in_the_terminal_interrupts_the_parent_alone(terminal):
    def program():
        with forked(start_a_child, 1, restarts=0) as collectors:
            family = next_reports(collectors, 1)[0]["pids"]
            with pytest.raises(KeyboardInterrupt):
                type_in(b"\x03")
                time.sleep(PATIENCE / 4)
            time.sleep(0.1)
            assert all(map(is_running, family))
        assert not any(map(is_running, family))

    start, type_in = terminal
    with start(program) as job:
        assert job.join() == 0
