"""What a killed run leaves goes at once, and the process that sees to that disturbs nobody."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest
from support.collector_jobs import is_running
from support.processes import PATIENCE, Child, python, run, shared_array, wait_until
from support.rows import NUMBER

import shmreplay as sr

MARK = "WATCHED_BY_TEST"


def watchers(mark):
    """Those of the processes that had this in their environment."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_watcher = b"watcher_main" in (folder / "cmdline").read_bytes()
            if is_watcher and f"{MARK}={mark}\0".encode() in (folder / "environ").read_bytes():
                found.append(int(folder.name))
    return found


@pytest.fixture
def creator(tmp_path):
    """Starts a process that keeps what `make()` returns, and gives it with its watchers."""

    def program(make):
        os.setsid()
        os.environ[MARK] = str(tmp_path)
        _kept = make()
        ready[0] = 1
        time.sleep(PATIENCE)

    def start(make):
        children.append(Child(program, make))
        wait_until(lambda: ready[0])
        return children[-1], watchers(tmp_path)

    ready, children = shared_array(1), []
    yield start
    for child in children:
        child.kill()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_killed_run_leaves_only_what_persists(creator, tmp_path, number):
    child, (watcher,) = creator(
        lambda: (
            sr.ReplayBuffer(4, NUMBER, name="two words", directory=tmp_path),
            sr.ReplayBuffer(4, NUMBER, name="kept", directory=tmp_path, persist=True),
            sr.SharedWeights({"w": 1.0}, directory=tmp_path),
        )
    )
    os.kill(watcher, signal.SIGTERM)  # A scheduler sends it to every process.

    os.killpg(child.pid, number)

    wait_until(lambda: os.listdir(tmp_path) == ["shmreplay.kept"])
    wait_until(lambda: not watchers(tmp_path))


def test_a_new_buffer_of_the_same_name_is_never_touched(creator, make_buffer, tmp_path):
    child, (watcher,) = creator(lambda: sr.ReplayBuffer(4, NUMBER, name="run", directory=tmp_path))
    os.kill(watcher, signal.SIGSTOP)
    try:
        child.kill()
        make_buffer(9, NUMBER, name="run", directory=tmp_path)
    finally:
        os.kill(watcher, signal.SIGCONT)

    wait_until(lambda: not is_running(watcher))
    wait_until(lambda: not watchers(tmp_path))  # Its fork, which does the work.
    with sr.ReplayBuffer.attach("run", directory=tmp_path) as found:
        assert found.capacity == 9


def test_a_fork_that_lives_on_keeps_nothing_alive(creator, tmp_path):
    def make():
        buffer = sr.ReplayBuffer(4, NUMBER, directory=tmp_path)
        if not (pid := os.fork()):
            time.sleep(PATIENCE)
            os._exit(0)
        fork[0] = pid
        return buffer

    fork = shared_array(1)
    creator(make)[0].kill()
    try:
        wait_until(lambda: not os.listdir(tmp_path))
        assert is_running(fork[0])
    finally:
        os.kill(fork[0], signal.SIGKILL)


def test_the_watcher_holds_no_file_of_the_program_and_no_heavy_library(creator, tmp_path):
    _, (watcher,) = creator(lambda: sr.ReplayBuffer(4, NUMBER, directory=tmp_path))

    files = [os.readlink(each) for each in sorted(Path(f"/proc/{watcher}/fd").iterdir())]
    assert files[0].startswith("socket:") and files[1:] == [os.devnull] * 2
    assert "site-packages" not in Path(f"/proc/{watcher}/maps").read_text()


def test_a_program_sees_no_child_and_no_warning_and_its_watcher_ends_with_it(tmp_path):
    source = f"""
        import os, sys, warnings
        warnings.simplefilter("error")
        os.environ["{MARK}"] = sys.argv[1]
        import shmreplay as sr
        buffer = sr.ReplayBuffer(4, dict(x=sr.Field()), directory=sys.argv[1])
        try:
            os.wait()
        except ChildProcessError:
            print("no child")
    """
    done = run(python(source, tmp_path))

    assert (done.stdout, done.stderr) == ("no child\n", "")
    wait_until(lambda: not watchers(tmp_path))
