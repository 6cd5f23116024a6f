import errno
import gc
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import shmreplay as sr
from shmreplay.checkpoint import saving

FORK = multiprocessing.get_context("fork")
FIELDS = {
    "obs": sr.Frames((2, 8), "int64", stack=2, spare=0.5),
    "next_obs": sr.Frames((2, 8), "int64", stack=2, spare=0.5),
    "step": sr.Field((), "int64"),
    "reward": sr.Field(),
    "done": sr.Field((), bool),
}


def stacks(steps):
    return np.broadcast_to(steps[:, None, None] + np.arange(2)[:, None], (len(steps), 2, 8))


def add_steps(buffer, first, count):
    steps = np.arange(first, first + count)
    zeros = np.zeros(count)
    rows = {"obs": stacks(steps), "next_obs": stacks(steps + 1), "reward": zeros, "done": zeros}
    buffer.extend(rows, step=steps, priority=steps % 5 + 1)


def assert_whole(buffer):
    batch = buffer.get(buffer.ids(), n_step=3, gamma=1)
    np.testing.assert_array_equal(batch["obs"], stacks(batch["step"]))
    np.testing.assert_array_equal(batch["next_obs"], stacks(batch["step"] + batch.steps))
    np.testing.assert_array_equal(buffer.priorities(batch.ids), batch["step"] % 5 + 1)
    assert len(buffer) == len(batch.ids)


@pytest.fixture
def full(make_buffer, monkeypatch):
    """100 rows, which are saved 10 at a time."""
    buffer = make_buffer(100, FIELDS, priority=sr.Proportional())
    monkeypatch.setattr("shmreplay.store.scan.PIECE_ROWS", 10)
    add_steps(buffer, 0, 100)
    return buffer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.npz"


@pytest.fixture
def at_row(monkeypatch):
    """Run something when the save is about to copy a given row."""

    def stage(row_id, action):
        copy = saving._Saver._copy

        def copy_late(self, ids, lowest):
            if row_id in ids:
                action()
            return copy(self, ids, lowest)

        monkeypatch.setattr(saving._Saver, "_copy", copy_late)

    return stage


@pytest.mark.filterwarnings("error")
def test_writer_that_stays_behind_the_save_costs_no_row(full, path, at_row):
    at_row(50, lambda: add_steps(full, 100, 50))

    full.save(path, hold=False)

    loaded = sr.ReplayBuffer.load(path)
    assert loaded.ids().tolist() == list(range(100))
    assert_whole(loaded)


@pytest.mark.parametrize(("row_id", "lost"), [(0, 5), (0, 35), (20, 25), (20, 30), (20, 50)])
def test_a_save_without_a_hold_has_every_row_that_stayed(full, path, at_row, row_id, lost):
    at_row(row_id, lambda: add_steps(full, 100, lost))

    assert full.save(path, hold=False) == 100 - lost

    loaded = sr.ReplayBuffer.load(path)
    assert loaded.ids().tolist() == list(range(lost, 100))
    assert_whole(loaded)


def test_writers_that_pass_a_piece_while_it_is_saved_leave_no_gap(full, path, monkeypatch):
    copy = saving._Saver._copy

    def copy_slowly(self, ids, lowest):
        add_steps(full, 100, int(ids[0] == 0))
        rows = copy(self, ids, lowest)
        add_steps(full, 101, 39 * int(ids[0] == 0))
        return rows

    monkeypatch.setattr(saving._Saver, "_copy", copy_slowly)
    full.save(path, hold=False)

    assert sr.ReplayBuffer.load(path).ids().tolist() == list(range(40, 100))


@pytest.mark.filterwarnings("error")
def test_rows_are_chosen_only_once_the_save_is_ready_to_copy(full, path, monkeypatch):
    set_up = saving._Saver.__init__

    def set_up_for_a_lap(*arguments):
        add_steps(full, 100, 100)
        set_up(*arguments)

    monkeypatch.setattr(saving._Saver, "__init__", set_up_for_a_lap)
    full.save(path)

    assert sr.ReplayBuffer.load(path).ids().tolist() == list(range(100, 200))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_in_the_zip_writer_harms_no_other_file(make_buffer, path, tmp_path):
    buffer = make_buffer(4, {"x": sr.Field()})
    buffer.add(x=1)
    buffer.save(path)

    def interrupt(frame, event, _):
        if event == "call" and "zipfile" in frame.f_code.co_filename and next(countdown) == 0:
            raise KeyboardInterrupt

    gc.freeze()  # Keeps the many collections quick.
    try:
        for calls in range(40):
            countdown = itertools.count(calls, -1)
            sys.setprofile(interrupt)
            with pytest.raises(KeyboardInterrupt) as interruption:
                buffer.save(path)
            with open(tmp_path / "log", "wb"):  # It gets the descriptor that the save had.
                del interruption
                gc.collect()
            assert (tmp_path / "log").read_bytes() == b""
    finally:
        sys.setprofile(None)
        gc.unfreeze()
    assert len(sr.ReplayBuffer.load(path)) == 1


def fail_like_a_full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("mishap", ["lapped", "over half", "cleared", "full disk", "interrupted"])
@pytest.mark.parametrize("unnamed_files", [True, False])
def test_failed_save_keeps_the_previous_file(
    full, path, at_row, monkeypatch, mishap, unnamed_files
):
    if not unnamed_files:  # As on NFS: a directory cannot be opened for writing.
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)
    full.save(path)
    previous = path.read_bytes()
    action, error = {
        "lapped": (lambda: add_steps(full, 100, 100), sr.ReplayError),
        "over half": (lambda: add_steps(full, 100, 51), sr.ReplayError),
        "cleared": (full.clear, sr.ReplayError),
        "full disk": (lambda: patch.setattr(os, "write", fail_like_a_full_disk), OSError),
        "interrupted": (lambda: signal.default_int_handler(signal.SIGINT, None), KeyboardInterrupt),
    }[mishap]
    at_row(50, action)

    with monkeypatch.context() as patch, pytest.raises(error):
        full.save(path, hold=error is not sr.ReplayError)

    assert path.read_bytes() == previous
    assert list(path.parent.iterdir()) == [path]


def test_kill_in_mid_save_keeps_the_previous_file(full, path, at_row):
    full.save(path)
    previous = path.read_bytes()
    at_row(50, lambda: os.kill(os.getpid(), signal.SIGKILL))

    saver = FORK.Process(target=full.save, args=(path,))
    saver.start()
    saver.join(60)

    assert saver.exitcode == -signal.SIGKILL
    assert path.read_bytes() == previous


def write_for_ever(buffer, first):
    for step in range(first, first + 10**9, 8):
        add_steps(buffer, step, 8)


def test_saves_beside_running_writers_hold_whole_rows_and_all_that_stayed(make_buffer, path):
    buffer = make_buffer(50_000, FIELDS, priority=sr.Proportional())
    writers = [FORK.Process(target=write_for_ever, args=(buffer, n * 10**9)) for n in range(2)]
    try:
        for writer in writers:
            writer.start()
        buffer.wait(45_000, timeout=60)
        saves = 0
        while saves < 5:
            before = buffer.ids()
            try:
                buffer.save(path, hold=False)
            except sr.ReplayError:  # Descheduled for half a lap.
                assert np.isin(before, buffer.ids()).sum() < 25_000
                continue
            stayed = np.intersect1d(before, buffer.ids())
            with sr.ReplayBuffer.load(path) as loaded:
                assert np.isin(stayed, loaded.ids()).all()
                assert_whole(loaded)
            saves += 1
    finally:
        for writer in writers:
            writer.kill()
            writer.join(60)


MEASURE_MEMORY = """
    import sys, tracemalloc
    import numpy as np
    import shmreplay as sr

    fields = {"obs": sr.Frames((4, 84, 84), stack=4), "x": sr.Field(1000)}
    with sr.ReplayBuffer(47_000, fields) as buffer:
        frames = np.random.default_rng(0).integers(256, size=(503, 84, 84), dtype=np.uint8)
        stacks = np.stack([frames[shift : shift + 500] for shift in range(4)], axis=1)
        for _ in range(94):
            buffer.extend(obs=stacks, x=np.ones((500, 1000), np.float32))
        with sr.ReplayBuffer(1, fields) as small:  # Loads the kernels.
            small.add(obs=stacks[0], x=np.ones(1000))
            small.save(sys.argv[1])
        tracemalloc.start()
        buffer.save(sys.argv[1])
    loaded = sr.ReplayBuffer.load(sys.argv[1])
    print(len(loaded), tracemalloc.get_traced_memory()[1])
"""


def test_half_a_gigabyte_is_saved_and_loaded_in_little_private_memory(path):
    script = [sys.executable, "-c", textwrap.dedent(MEASURE_MEMORY), path]

    run = subprocess.run(script, capture_output=True, text=True, timeout=170)

    assert run.returncode == 0, run.stderr
    size, file_bytes = int(run.stdout.split()[0]), path.stat().st_size
    path.unlink()
    assert (size, file_bytes > 512e6) == (47_000, True)
    assert int(run.stdout.split()[1]) < 32e6
