"""Ctrl-C, a signal handler and a fork, before each line of the Python paths in turn."""

import gc
import itertools
import os
import threading
from pathlib import Path

import numpy as np
import pytest
from support.insides import Insides
from support.interrupts import at_every_line, interrupted_at_every_line
from support.processes import Child
from support.self_checking import GAMMA, check, fields, notes, rows

import shmreplay as sr
from shmreplay.store import holds

EPISODE = rows(0, np.arange(9))
TINY = {"x": sr.Field(), "screen": sr.Frames(2, compress=True)}

DRAWS = {
    "rows": lambda buffer: buffer.sample(4, n_step=2, gamma=GAMMA),
    "distinct": lambda buffer: buffer.sample(4, replace=False),
    "later_rows": lambda buffer: buffer.sample(4, future=sr.Future(["step"])),
    "whole_windows": lambda buffer: buffer.sample_sequences(2, 3, pad=False),
    "episodes": lambda buffer: buffer.sample_sequences(2, None, by="episode"),
    "mix": lambda buffer: sr.Mix([buffer, buffer]).sample(4),
}

# An exception in a finalizer is reported and dropped, as Python does with a real Ctrl-C.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture
def buffer(request, make_buffer):
    priority = getattr(request, "param", sr.Proportional())
    buffer = make_buffer(90, fields(compress=True, mutable=True), priority=priority)
    for _ in range(12):
        buffer.extend(EPISODE)
    for draw in DRAWS.values():  # So that no kernel is loaded in the middle of a test.
        draw(buffer)
    return buffer


def check_draw(batch):
    check(batch)
    assert ((batch.weights > 0) & (batch.weights <= 1 + 1e-6)).all()
    assert not batch.future or np.array_equal(batch.future["step"], batch["step"] + batch.offset)


def resources():
    mappings = Path("/proc/self/maps").read_text().count("/dev/shm/")
    return len(os.listdir("/proc/self/fd")), mappings


@pytest.fixture
def assert_nothing_leaked():
    gc.collect()
    gc.freeze()  # Makes the collections below quick.
    before = []

    def assert_it(place):
        before.append(before[0] if before else resources())
        if resources() != before[0]:
            gc.collect()
        assert resources() == before[0], place

    yield assert_it
    gc.unfreeze()


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("buffer", [sr.Rank(refresh_every=2)], indirect=True, ids=["rank"])
def test_after_ctrl_c_in_a_draw_the_next_is_right(buffer, draw):
    for _ in interrupted_at_every_line(lambda: draw(buffer)):
        check_draw(draw(buffer))
        buffer.extend(EPISODE)


def test_after_ctrl_c_in_a_write_the_stream_goes_on(buffer):
    writer, steps = buffer.writer(1, autoreset=None), itertools.count()

    def write():
        buffer.add(rows(1, next(steps)))
        ids = writer.add(rows(np.array([2]), next(steps)))
        buffer.update(ids, salt=[0])
        buffer.update_priorities(ids, [3.0])

    write()
    for _ in interrupted_at_every_line(write):
        ids = buffer.extend(EPISODE)
        check(buffer.get(buffer.ids(), n_step=3, gamma=GAMMA))
        assert np.isin(ids, buffer.ids()).all() and Insides(buffer).is_mended()


def test_after_ctrl_c_in_a_repair_the_next_probe_finishes_it(buffer, assert_nothing_leaked):
    insides = Insides(buffer)

    def leave_a_dead_writer():
        insides.stop_inside_write(3, seat=100)
        insides.store.seats.next_probe = 0

    leave_a_dead_writer()
    assert_nothing_leaked("the start")
    for place in interrupted_at_every_line(lambda: buffer.add(rows(1, 0))):
        insides.store.seats.next_probe = 0
        buffer.extend(EPISODE)
        assert insides.is_mended(), place
        assert_nothing_leaked(place)
        leave_a_dead_writer()


@pytest.mark.parametrize("unnamed_files", [True, False])
def test_ctrl_c_in_a_save_leaves_a_whole_file_and_no_hold(
    make_buffer, tmp_path, monkeypatch, assert_nothing_leaked, unnamed_files
):
    buffer, path = make_buffer(2, TINY), tmp_path / "saved.npz"
    buffer.add(x=1, screen=[1, 2])
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    if not unnamed_files:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)
    buffer.save(path)
    whole = path.read_bytes()
    assert_nothing_leaked("the start")

    for place in interrupted_at_every_line(lambda: buffer.save(path)):
        assert holds.first_held(Insides(buffer).store) is None, place
        assert_nothing_leaked(place)
        assert path.read_bytes() == whole and list(tmp_path.iterdir()) == [path], place


@pytest.mark.parametrize("way", ["create", "attach", "load"])
def test_ctrl_c_while_a_buffer_opens_or_closes_leaks_nothing(
    make_buffer, tmp_path, assert_nothing_leaked, unique_name, way
):
    buffer = make_buffer(2, {"x": sr.Field()})
    buffer.add(x=1)
    buffer.save(tmp_path / "saved.npz")
    opener = {
        "create": lambda: sr.ReplayBuffer(2, {"x": sr.Field()}, name=unique_name),
        "attach": lambda: sr.ReplayBuffer.attach(buffer.name),
        "load": lambda: sr.ReplayBuffer.load(tmp_path / "saved.npz", name=unique_name),
    }[way]
    opener().close()
    assert_nothing_leaked("the start")

    for place in interrupted_at_every_line(lambda: opener().close(), repeats=3):
        assert_nothing_leaked(place)
        assert buffer.stats()["handles"] == 1
    with opener() as again:
        assert again.capacity == 2


def test_a_close_that_was_interrupted_can_be_repeated(unique_name):
    def make():
        return sr.ReplayBuffer(2, {"x": sr.Field()}, name=unique_name)

    buffers = [make()]
    for _ in interrupted_at_every_line(lambda: buffers[0].close()):
        buffers[0].close()
        assert not os.path.exists(f"/dev/shm/shmreplay.{unique_name}")
        buffers[0] = make()


def test_an_add_returns_its_own_id_although_a_signal_handler_adds(buffer):
    own, handlers = rows(1, 0), rows(2, 0)

    for row_id in at_every_line(lambda: buffer.add(own), lambda: buffer.add(handlers)):
        assert buffer.get([row_id])["stream"] == 1


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_draw_is_right_although_a_signal_handler_adds_and_draws(buffer, draw):
    handlers = []

    def handle():
        buffer.extend(EPISODE)
        handlers.append(draw(buffer))

    for batch in at_every_line(lambda: draw(buffer), handle):
        check_draw(batch), check_draw(handlers.pop())


def test_a_signal_handler_can_save_in_the_middle_of_any_call(buffer, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    saved = []

    def work():
        batch = buffer.sample(2)
        buffer.update(batch.ids, notes(0, batch["step"], 5))
        buffer.extend(EPISODE)

    for _ in at_every_line(work, lambda: saved.append(buffer.save(tmp_path / "saved.npz"))):
        assert saved.pop() >= 81
    check(sr.ReplayBuffer.load(tmp_path / "saved.npz").latest())


def test_a_child_that_another_thread_forks_at_any_line_can_write_and_draw(buffer):
    insides = Insides(buffer)

    def use():
        buffer.extend(EPISODE)
        check(buffer.sample(2))

    def fork():
        with Child(use) as child:
            codes.append(child.join())

    def work():
        insides.store.seats.next_probe = 0
        buffer.add(rows(1, 0))
        buffer.sample(2)

    def fork_from_another_thread():
        threads.append(threading.Thread(target=fork))
        threads[-1].start()
        threads[-1].join(0.2)  # A fork waits while this thread opens a file for its locks.

    codes, threads = [], []
    for _ in at_every_line(work, fork_from_another_thread):
        threads.pop().join(60)
        assert codes.pop() == 0
