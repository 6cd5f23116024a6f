"""`save(hold=True)`, and what a save without it does for the file that it replaces."""

import threading
import time

import numpy as np
import pytest
from support import films
from support.processes import Child, shared_array, wait_until
from support.self_checking import GAMMA, check, fields, rows

import shmreplay as sr
from shmreplay.checkpoint import contents, saving
from shmreplay.kernels.ring import HOLDS, MAX_HOLDS
from shmreplay.store import holds

CAPACITY = 900
EPISODES = rows(0, np.arange(36))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.npz"


@pytest.fixture
def make_full(make_buffer, monkeypatch):
    """Full, and saved in about ten pieces."""
    monkeypatch.setattr(contents, "MEMBER_BYTES", 20_000)

    def make(**options):
        buffer = make_buffer(CAPACITY, fields(**options), priority=sr.Proportional())
        for _ in range(2 * CAPACITY // 36):
            buffer.extend(EPISODES)
        return buffer

    return make


@pytest.fixture
def before_each_piece(monkeypatch):
    def stage(action):
        copy = saving._Saver._copy
        monkeypatch.setattr(
            saving._Saver, "_copy", lambda self, ids: (action(ids), copy(self, ids))[1]
        )

    return stage


def write_for_ever(buffer):
    while True:
        buffer.extend(EPISODES)


@pytest.mark.parametrize(
    "options",
    [{}, {"compress": True, "mutable": True}, {"spare": 0}],
    ids=["plain", "compressed", "little_spare"],
)
@pytest.mark.filterwarnings("ignore:the frames need more room", "error:writers overtook")
def test_a_slow_save_beside_fast_writers_has_every_row(make_full, path, before_each_piece, options):
    buffer, stored = make_full(**options), []
    before_each_piece(lambda ids: (stored.append(ids), time.sleep(0.005)))

    with Child(write_for_ever, buffer), Child(write_for_ever, buffer):
        wait_until(lambda: buffer.stats()["added"] > 5 * CAPACITY)
        saved = buffer.save(path, hold=True)
        after = buffer.stats()["added"]
        wait_until(lambda: buffer.stats()["added"] > after + 2 * CAPACITY)

    with sr.ReplayBuffer.load(path) as loaded:
        ids = np.concatenate(stored)
        assert len(ids) - 2 * 36 <= saved == len(loaded) and len(ids) > 0.9 * CAPACITY
        assert np.isin(ids[: -4 * 36], loaded.ids()).all()
        check(loaded.get(loaded.ids(), n_step=3, gamma=GAMMA))


def test_a_writer_waits_only_for_rows_that_are_not_saved_yet(make_full, path, before_each_piece):
    buffer, go = make_full(), threading.Event()
    lowest, seen = buffer.ids()[0], []
    writer = threading.Thread(
        target=lambda: go.wait(60) and buffer.extend(rows(1, np.arange(CAPACITY)))
    )

    def note_the_writer(ids):
        go.set()
        wait_until(lambda: (buffer.latest()["stream"] == 1).sum() >= ids[0] - lowest, "the writer")
        time.sleep(0.01)
        seen.append(((buffer.latest()["stream"] == 1).sum(), ids[0] - lowest))

    before_each_piece(note_the_writer)
    writer.start()
    assert buffer.save(path, hold=True) == CAPACITY
    writer.join(60)

    assert len(seen) > 5 and all(written == saved for written, saved in seen)
    assert buffer.ids().tolist() == list(range(lowest + CAPACITY, lowest + 2 * CAPACITY))


def test_rows_that_are_cleared_during_a_held_save_are_in_the_file(
    make_full, path, before_each_piece
):
    buffer = make_full(compress=True)
    before_each_piece(lambda ids: buffer.clear())

    assert buffer.save(path, hold=True) == check(sr.ReplayBuffer.load(path).latest()) == CAPACITY


@pytest.mark.parametrize("harm", ["kill", "pause"])
def test_the_hold_lapses_when_its_saver_stops(
    make_full, path, before_each_piece, monkeypatch, harm
):
    buffer, reached = make_full(), shared_array(2)
    monkeypatch.setattr(holds, "LAPSE_SECONDS", 0.3)

    def stall(ids):
        reached[0] = 1
        wait_until(lambda: reached[1])

    def save():
        with pytest.warns(UserWarning, match="hold lapsed"):
            buffer.save(path, hold=True)

    before_each_piece(stall)
    with Child(save) as saver:
        wait_until(lambda: reached[0])
        getattr(saver, harm)()
        assert len(buffer.extend(rows(1, np.arange(360)))) == 360
        if harm == "pause":
            reached[1] = 1
            saver.resume()
            assert saver.join() == 0
            assert check(sr.ReplayBuffer.load(path).latest()) == CAPACITY - 360


def test_the_promised_two_seconds_are_kept():
    assert holds.LAPSE_SECONDS < 2


def test_a_save_that_stalls_on_its_disk_keeps_its_hold(
    make_full, path, before_each_piece, monkeypatch
):
    buffer = make_full()
    monkeypatch.setattr(holds, "LAPSE_SECONDS", 0.6)
    writer = threading.Thread(target=buffer.extend, args=(EPISODES,))
    before_each_piece(lambda ids: writer.ident or (writer.start(), time.sleep(1)))

    assert buffer.save(path, hold=True) == CAPACITY
    writer.join(60)


def test_a_signal_handler_that_adds_does_not_wait_for_the_save_it_interrupted(
    make_full, path, before_each_piece
):
    buffer, pending = make_full(), [360]
    before_each_piece(lambda ids: pending and buffer.extend(rows(1, np.arange(pending.pop()))))

    with pytest.warns(UserWarning, match="signal handler"):
        assert buffer.save(path, hold=True) == CAPACITY - 360


def test_writers_that_ignore_the_hold_are_noticed(make_full, path, before_each_piece):
    buffer, pending = make_full(), [720]
    buffer.save(path)
    control = buffer._handle.store().control

    def write_as_the_first_release(ids):
        if pending:
            held, control[HOLDS] = control[HOLDS], 0
            buffer.extend(rows(1, np.arange(pending.pop())))
            control[HOLDS] = held

    before_each_piece(write_as_the_first_release)
    with pytest.warns(UserWarning, match="holds 180 of the 900"):
        buffer.save(path, hold=True)

    assert len(sr.ReplayBuffer.load(f"{path}.previous")) == CAPACITY


def test_a_piece_of_compressed_rows_counts_their_frames(make_buffer, path, before_each_piece):
    buffer, pieces = films.record(make_buffer(2000, films.screens()), films.noise(2004)), []
    before_each_piece(pieces.append)

    buffer.save(path, hold=True)

    assert max(map(len, pieces)) * buffer.nbytes / 2000 < 1.2 * contents.MEMBER_BYTES


def test_holds_beyond_the_limit_are_refused(make_full, path, before_each_piece):
    buffer, depth = make_full(), []

    def nest_another(ids):
        depth.append(1)
        buffer.save(path, hold=True)

    before_each_piece(nest_another)
    with pytest.raises(sr.ReplayError, match="limit"):
        buffer.save(path, hold=True)

    assert len(depth) == MAX_HOLDS and holds.first_held(buffer._handle.store()) is None


@pytest.fixture
def overtaken(make_full, path, before_each_piece):
    """Saves again while writers add that many rows, and returns the result and the warning."""
    buffer, pending = make_full(compress=True), []
    assert buffer.save(path) == CAPACITY
    before_each_piece(lambda ids: pending and buffer.extend(rows(1, np.arange(pending.pop()))))

    def save(count):
        pending.append(count)
        with pytest.warns(UserWarning, match="overtook") as caught:
            saved = buffer.save(path)
        return saved, str(caught[0].message)

    return save


def test_a_save_that_kept_less_than_half_leaves_the_good_file_beside_it(overtaken, path):
    saved, warning = overtaken(720)

    assert saved == check(sr.ReplayBuffer.load(path).latest()) == 180
    assert len(sr.ReplayBuffer.load(f"{path}.previous")) == CAPACITY
    assert f"{path}.previous" in warning and "hold=True" in warning


def test_a_second_poor_save_does_not_displace_the_good_file(overtaken, path):
    overtaken(720), overtaken(756)

    assert len(sr.ReplayBuffer.load(path)) == 144
    assert len(sr.ReplayBuffer.load(f"{path}.previous")) == CAPACITY


def test_a_good_file_displaces_a_larger_one_of_an_earlier_run(overtaken, path, make_buffer):
    earlier = make_buffer(9000, {"x": sr.Field()})
    earlier.extend(x=np.zeros(9000))
    earlier.save(f"{path}.previous")

    overtaken(720)

    assert len(sr.ReplayBuffer.load(f"{path}.previous")) == CAPACITY


def test_a_save_that_kept_half_just_replaces_the_file(overtaken, path):
    saved, warning = overtaken(450)

    assert saved == 450 and "previous" not in warning and list(path.parent.iterdir()) == [path]
