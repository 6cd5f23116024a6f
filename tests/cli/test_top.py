"""`shmreplay top`."""

import os
import re
import signal
import subprocess

import numpy as np
from support.cli_output import lines, read_until
from support.processes import Child, shared_array, wait_until

import shmreplay as sr
from shmreplay.cli import blocks, monitor
from shmreplay.kernels.layout import LAST_ACTIVE


class Clock:
    """Stands in for the time of `top`, and does the next step in place of each sleep."""

    def __init__(self, *steps):
        self._steps, self._now = iter(steps), 0

    def monotonic(self):
        return self._now

    def sleep(self, seconds):
        self._now += seconds
        next(self._steps)()


def without_idle_time(text):
    return [re.sub(r" \d+ s$", "", line) for line in lines(text)]


def test_top_gives_fill_rates_ratio_and_processes(run, make, monkeypatch):
    buffer, _ = make("a", {"x": sr.Field()}), make("unwanted")

    def work():
        buffer.extend(x=np.zeros(10))
        buffer.sample(40)

    monkeypatch.setattr(monitor, "time", Clock(work, lambda: None))
    header = "NAME FILL ROWS IN/s OUT/s RATIO PROCESSES"

    assert without_idle_time(run("top", "a", "-n", "2", "-i", "2")) == [
        *(header, f"a 50% 10 5 20 4.00 {os.getpid()}", ""),
        *("NAME PID IN/s OUT/s IDLE", f"a {os.getpid()} 5 20"),
        *(header, f"a 50% 10 0 0 4.00 {os.getpid()}", ""),
        *("NAME PID IN/s OUT/s IDLE", f"a {os.getpid()} 0 0"),
    ]


def test_top_follows_a_name_that_is_reused_and_then_removed(run, make, monkeypatch):
    made = [make("a", {"x": sr.Field()})]

    def restart():
        made[0].unlink()
        made.append(make("a", {"x": sr.Field()}))
        made[1].add(x=1)

    monkeypatch.setattr(monitor, "time", Clock(restart, lambda: made[1].close()))

    assert without_idle_time(run("top", "-n", "2"))[1:] == [
        *(f"a 5% 1 - - 0.00 {os.getpid()}", ""),
        *("NAME PID IN/s OUT/s IDLE", f"a {os.getpid()} - -"),
        "no live buffers",
    ]


def test_top_redraws_a_terminal_until_ctrl_c_and_restores_the_cursor(start, buffer):
    ours, theirs = os.openpty()
    with open(ours), open(theirs):
        process = start(
            "top",
            "--interval=0.05",
            stdout=theirs,
            env=os.environ | {"TERM": "xterm"},
            # A test run in the background would hand down an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        assert b"game" in read_until(ours, b"\x1b[1A")  # Cursor up.
        process.send_signal(signal.SIGINT)
        read_until(ours, b"\x1b[?25h")
        assert (process.wait(60), process.stderr.read()) == (0, b"")


def test_top_ends_quietly_when_its_reader_leaves(start, buffer):
    process = start("top", "--interval=0.01", stdout=subprocess.PIPE)
    read_until(process.stdout.fileno(), b"game")
    process.stdout.close()

    process.wait(60)
    assert process.stderr.read() == b""


def test_top_opens_only_the_buffers_it_was_asked_for(run, make, buffer, monkeypatch):
    make("other")
    opened, examine = set(), blocks.examine
    monkeypatch.setattr(blocks, "examine", lambda name, d: opened.add(name) or examine(name, d))

    assert "other" not in run("top", "game", "-n", "1", "-i", "0.01")
    assert opened == {"game"}


def test_top_adds_up_the_handles_of_a_process_however_they_come_and_go(
    run, make, folder, monkeypatch
):
    first = make("a", {"x": sr.Field()}, 100)
    first.extend(x=np.zeros(50))
    others = []

    def attach_and_add(rows):
        others.append(sr.ReplayBuffer.attach("a", directory=folder))
        others[-1].extend(x=np.zeros(rows))

    def both():
        attach_and_add(30)
        first.extend(x=np.zeros(10))
        others[-1].sample_sequences(8, 2)

    def reopen():
        others.pop().close()
        attach_and_add(1)

    monkeypatch.setattr(monitor, "time", Clock(both, reopen, lambda: others.pop().close()))
    pid = os.getpid()

    printed = lines(run("top", "-n", "3", "-i", "4"))

    assert [line.split()[2:4] for line in printed if line.startswith(f"a {pid} ")] == [
        ["10", "2"],
        ["0.2", "0"],
        ["0", "0"],
    ]
    assert printed[1].split()[6:] == [str(pid)]


def test_top_puts_a_stuck_process_first_and_drops_a_killed_one(run, make, monkeypatch):
    buffer = make("a", {"x": sr.Field()})

    def get_stuck():
        buffer.add(x=1)
        seats = buffer._handle.store().seats
        seats.table[seats.own, LAST_ACTIVE] -= 3600 * 10**9
        buffer_is_written[0] = 1
        signal.pause()

    buffer_is_written = shared_array(1)
    with Child(get_stuck) as child:
        wait_until(buffer_is_written.any)
        monkeypatch.setattr(monitor, "time", Clock(lambda: buffer.sample(6), child.kill))
        printed = [line.split() for line in lines(run("top", "-n", "2"))]

    stuck, learner = printed[4:6]
    assert stuck[:4] == ["a", str(child.pid), "0", "0"] and stuck[4].startswith("3,6")
    assert learner[:4] == ["a", str(os.getpid()), "0", "6"] and int(learner[4]) < 100
    assert [line[1] for line in printed[10:]] == [str(os.getpid())]
