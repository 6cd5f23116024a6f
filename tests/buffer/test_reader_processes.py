"""Readers beside real writers that are fast, slow, paused and killed."""

import itertools
import threading
import time
import tracemalloc

import numpy as np
import pytest
from support.processes import PATIENCE, Child, shared_array, wait_until
from support.self_checking import fields, period, rows, tape

import shmreplay as sr
from shmreplay.kernels import write
from shmreplay.kernels.layout import HEAD
from shmreplay.store import walk

STEP = {"env": sr.Field((), int), "step": sr.Field((), int), "wide": sr.Field(500, int)}


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(walk, "PATIENCE", 0.005)
    write.write_rows.run  # noqa: B018 - Once, and not in each child.


def play(buffer, env, steps=None, pause=0, at_once=8):
    wide = np.full((at_once, 500), env)
    for step in itertools.islice(itertools.count(0, at_once), steps and steps // at_once):
        buffer.extend(env=wide[:, 0], step=np.arange(step, step + at_once), wide=wide)
        if pause:
            time.sleep(pause)


class Tally:
    """Checks that each env's steps come once and in order."""

    def __init__(self):
        self.steps = {}

    def note(self, batch, burn_in=0):
        envs, steps = (batch[name].reshape(len(batch.ids), -1) for name in ("env", "step"))
        assert (batch["wide"] == batch["env"][..., None]).all()
        for env, window in zip(envs[:, -1].tolist(), steps, strict=True):
            start = self.steps.get(env, 0)
            assert window.tolist() == [max(start - burn_in + n, 0) for n in range(len(window))]
            self.steps[env] = start + len(window) - burn_in


@pytest.mark.parametrize(("length", "burn_in"), [(None, 0), (8, 2)])
def test_fast_slow_and_stopped_envs_give_each_step_once(make_buffer, length, burn_in):
    buffer, tally = make_buffer(64, STEP), Tally()
    with (
        buffer.reader(length, burn_in=burn_in) as reader,
        Child(play, buffer, 0, 2000),
        Child(play, buffer, 1, 2000),
        Child(play, buffer, 2, 32, 0.003, 1),
        Child(play, buffer, 3, 12, 0, 1),
    ):
        for _ in range(505 if length else 1011):
            tally.note(reader.take(1 if length else 4, timeout=PATIENCE), burn_in)

        assert tally.steps == {0: 2000, 1: 2000, 2: 32, 3: 8 if length else 12}
        assert reader.available() == reader.missed == 0


def through_a_closed_handle(buffer, steps):
    with sr.ReplayBuffer.attach(buffer.name) as handle:
        handle.extend(steps)


def through_a_dropped_writer(buffer, steps):
    buffer.writer(len(steps["x"]), autoreset=None).add(steps)


def from_a_thread_that_ends(buffer, steps):
    thread = threading.Thread(target=buffer.extend, args=[steps])
    thread.start()
    thread.join(PATIENCE)


def from_a_killed_process(buffer, steps):
    is_done = shared_array(1)

    def add_and_stay():
        buffer.extend(steps)
        is_done[0] = 1
        time.sleep(PATIENCE)

    with Child(add_and_stay):
        wait_until(is_done.any, "the rows")


def from_another_buffer(buffer, steps):
    with sr.ReplayBuffer(3, buffer.fields) as other:
        other.extend(steps)
        buffer.extend_from(other)


@pytest.mark.parametrize(
    "add",
    [
        through_a_closed_handle,
        through_a_dropped_writer,
        from_a_thread_that_ends,
        from_a_killed_process,
        from_another_buffer,
    ],
)
def test_the_last_steps_of_stopped_envs_do_not_pile_up_and_slow_envs_keep_theirs(make_buffer, add):
    width, wake = 100_000, shared_array(1)
    buffer = make_buffer(16, {"x": sr.Field(width, np.uint8)})
    slow, zeros = buffer.writer(1, autoreset=None), np.zeros((4, width), np.uint8)

    def sleep_inside_a_window():
        buffer.extend(x=zeros[:2] + 2)
        wait_until(wake.any, "the parent")
        buffer.extend(x=zeros[:2] + 2)

    def start_and_stop(times):
        for _ in range(times):
            add(buffer, {"x": zeros[:3] + 3})
            buffer.extend(x=zeros)
            assert not reader.take(1, timeout=PATIENCE)["x"].any()

    with buffer.reader(4) as reader, Child(sleep_inside_a_window):
        wait_until(lambda: len(buffer) == 2, "the slow process")
        slow.add(x=zeros[:1] + 1)
        start_and_stop(5)
        tracemalloc.start()
        try:
            start_and_stop(20)
            gained, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert gained < 15 * width  # Of the 60 rows that fill no window.

        for _ in range(3):
            slow.add(x=zeros[:1] + 1)
        wake[0] = 1
        assert reader.take(2, timeout=PATIENCE)["x"][..., 0].tolist() == [[1] * 4, [2] * 4]
        assert reader.missed == 0


@pytest.mark.parametrize("length", [None, 8])
def test_a_paused_or_killed_writer_stops_no_other_and_no_row_is_missed(make_buffer, length):
    buffer, tally = make_buffer(64, STEP), Tally()

    def take_a_few_laps_of(env):
        goal = tally.steps.get(env, 0) + 200
        while tally.steps.get(env, 0) < goal:
            tally.note(reader.take(8 if length else 64, timeout=PATIENCE))

    with buffer.reader(length) as reader, Child(play, buffer, 0) as steady:
        for env in range(1, 5):
            with Child(play, buffer, env) as other:
                for _ in range(2):
                    take_a_few_laps_of(env)
                    other.pause()
                    take_a_few_laps_of(0)
                    steady.pause(), other.resume()
                    take_a_few_laps_of(env)
                    steady.resume()
            take_a_few_laps_of(0)
        assert reader.missed == 0


class StoppedWriter:
    """The steps of a write, which the test makes one at a time."""

    def __init__(self, buffer):
        self.handle = sr.ReplayBuffer.attach(buffer.name)
        store = self.handle._handle.store()
        self.id, store.control[HEAD] = store.control[HEAD], store.control[HEAD] + 1
        slots = store.records(store.layout.rows, store.capacity, store.layout.slot_bytes)
        self.words = slots[self.id % store.capacity]
        self.words[0] = -1 - store.seats.own

    def commit(self, x):
        self.words[1:] = self.id << 1, self.id << 1 | 1, x
        self.words[0] = self.id + 1


@pytest.mark.parametrize("laps", [0, 1, 3])
def test_a_row_that_is_committed_laps_late_is_given(make_buffer, laps):
    buffer = make_buffer(8, {"x": sr.Field((), int)})
    with buffer.reader() as reader:
        stopped = StoppedWriter(buffer)
        with Child(lambda: [buffer.add(x=x) for x in itertools.count()]):
            taken = [reader.take(1, timeout=PATIENCE)["x"][0] for _ in range(8 * laps + 2)]
            stopped.commit(-5)
            time.sleep(0.02)  # The other writer goes as far as it may.
            taken += [reader.take(1, timeout=PATIENCE)["x"][0] for _ in range(20)]

    assert taken.count(-5) == 1 and reader.missed == 0
    assert [x for x in taken if x != -5] == list(range(len(taken) - 1))


def test_stopped_envs_are_forgotten_also_while_a_writer_is_paused_inside_a_row(make_buffer):
    buffer = make_buffer(16, {"x": sr.Field((), int)})
    with buffer.reader(2) as reader:
        StoppedWriter(buffer)
        for _ in range(60):
            buffer.writer(1, autoreset=None).add(x=[1])
            buffer.extend(x=[0, 0])
            assert not reader.take(1, timeout=PATIENCE)["x"].any()

        buffer.clear()
        assert reader.missed < 10  # The steps that it still had.


def test_a_writer_gives_back_an_id_that_the_reader_has_stopped_waiting_for(make_buffer):
    buffer = make_buffer(8, {"x": sr.Field((), int)})
    control = buffer._handle.store().control
    with buffer.reader() as reader:
        control[HEAD] = 1
        with pytest.raises(TimeoutError):
            reader.take(1, timeout=0.2)
        control[HEAD] = 0  # As if a writer had taken id 0 all that time ago.

        assert buffer.add(x=7) == 1 and reader.take(1, timeout=0)["x"] == 7


def test_writers_go_on_when_the_reader_is_killed(make_buffer):
    buffer, is_reading = make_buffer(64, STEP), shared_array(1)

    def read():
        with buffer.reader():
            is_reading[0] = 1
            time.sleep(PATIENCE)

    with Child(read) as reader:
        wait_until(lambda: is_reading[0])
        with Child(play, buffer, 0, 200) as writer:
            buffer.wait(64, timeout=PATIENCE)
            time.sleep(0.1)
            assert buffer.stats()["added"] == 64 and buffer.ids().tolist() == list(range(64))
            reader.kill()
            assert writer.join() == 0


@pytest.mark.parametrize("hold", [True, False])
@pytest.mark.parametrize("length", [None, 3])
def test_rows_stay_whole_and_in_order_beside_clear_and_a_writer_that_overtakes(
    make_buffer, length, hold
):
    buffer, last = make_buffer(64, fields(compress=True)), -1

    def write_for_ever():
        for row in itertools.cycle(tape(0)):
            buffer.add(row)

    with buffer.reader(length, hold=hold) as reader, Child(write_for_ever):
        for turn in range(60):
            batch = reader.take(5, timeout=PATIENCE)
            ids, steps = batch.ids.ravel(), batch["step"].ravel()
            for name, expected in rows(0, batch["step"]).items():
                assert np.array_equal(batch[name], expected)
            assert ids[0] > last and (np.diff(ids) > 0).all()
            assert not length or (np.diff(steps.reshape(5, 3)) % period(0) == 1).all()
            last = ids[-1]
            if turn % 20 == 10:
                wait_until(reader.available)
                buffer.clear()
        assert reader.missed > 0


def test_a_row_that_is_committed_while_export_looks_for_one_is_exported(make_buffer, monkeypatch):
    near, far = (make_buffer(1, {"x": sr.Field((), int)}) for _ in range(2))
    peek = walk.Walk.peek

    def commit_after_so_many_looks(self, *arguments):
        found = peek(self, *arguments)
        if next(looks) == 0:
            stopped.commit(x)
        return found

    with near.reader() as reader:
        monkeypatch.setattr(walk.Walk, "peek", commit_after_so_many_looks)
        for x in range(6):
            looks, stopped = itertools.count(-x), StoppedWriter(near)

            assert far.ingest(reader.export(timeout=PATIENCE)) == 1 and far.latest()["x"] == x
