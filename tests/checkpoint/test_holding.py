"""The hold that keeps writers from overtaking a save."""

import threading
import time

import numpy as np
import pytest
from support import films
from support.processes import Child, shared_array, wait_until
from support.self_checking import GAMMA, check, fields, rows

import shmreplay as sr
from shmreplay.checkpoint import contents, saving
from shmreplay.kernels.layout import HOLD_NUMBERS
from shmreplay.store import holds
from shmreplay.store.walk import Walk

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
            saving._Saver,
            "_copy",
            lambda self, ids, *rest: (action(ids), copy(self, ids, *rest))[1],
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
def test_a_slow_save_beside_fast_writers_has_every_row(make_full, path, before_each_piece, options):
    buffer, stored = make_full(**options), []
    before_each_piece(lambda ids: (stored.append(ids), time.sleep(0.005)))

    with Child(write_for_ever, buffer), Child(write_for_ever, buffer):
        wait_until(lambda: buffer.stats()["added"] > 5 * CAPACITY)
        saved = buffer.save(path)
        after = buffer.stats()["added"]
        wait_until(lambda: buffer.stats()["added"] > after + 2 * CAPACITY)

    with sr.ReplayBuffer.load(path) as loaded:
        ids = np.concatenate(stored)
        assert CAPACITY - 2 * 36 <= saved == len(loaded)  # Each writer may be inside a call.
        assert np.array_equal(ids, loaded.ids())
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
    assert buffer.save(path) == CAPACITY
    writer.join(60)

    assert len(seen) > 5 and all(written == saved for written, saved in seen)
    assert buffer.ids().tolist() == list(range(lowest + CAPACITY, lowest + 2 * CAPACITY))


def test_rows_that_are_cleared_during_a_held_save_are_in_the_file(
    make_full, path, before_each_piece
):
    buffer = make_full(compress=True)
    before_each_piece(lambda ids: buffer.clear())

    assert buffer.save(path) == check(sr.ReplayBuffer.load(path).latest()) == CAPACITY


@pytest.mark.parametrize("harm", ["kill", "pause"])
def test_a_hold_lasts_until_its_saver_finishes_or_dies(make_full, path, before_each_piece, harm):
    buffer, reached = make_full(), shared_array(2)
    writer = threading.Thread(target=buffer.extend, args=(rows(1, np.arange(360)),), daemon=True)

    def stall(ids):
        reached[0] = 1
        wait_until(lambda: reached[1])

    before_each_piece(stall)
    with Child(buffer.save, path) as saver:
        wait_until(lambda: reached[0])
        saver.pause()
        writer.start()
        writer.join(0.2)
        assert writer.is_alive() and buffer.stats()["added"] == 2 * CAPACITY
        reached[1] = 1
        saver.kill() if harm == "kill" else saver.resume()
        wait_until(lambda: not writer.is_alive())
        if harm == "pause":
            assert saver.join() == 0
            assert check(sr.ReplayBuffer.load(path).latest()) == CAPACITY
    assert buffer.stats()["added"] == 2 * CAPACITY + 360


def test_a_signal_handler_that_would_wait_for_its_own_save_gets_an_error(
    make_full, path, before_each_piece
):
    buffer = make_full()

    def handle(ids):
        with pytest.raises(sr.ReplayError, match="own thread"):
            buffer.extend(rows(1, np.arange(CAPACITY)))

    before_each_piece(handle)

    assert buffer.save(path) == check(sr.ReplayBuffer.load(path).latest()) == CAPACITY
    assert len(buffer.extend(rows(1, np.arange(CAPACITY)))) == CAPACITY


def test_a_child_that_is_forked_during_a_save_does_not_end_the_hold(make_full):
    buffer = make_full()
    with Walk(buffer._handle.sequential_context()) as walk:
        with Child(walk.close) as child:
            child.join()
        assert holds.first_held(buffer._handle.store()) == CAPACITY


def test_what_an_earlier_release_left_in_the_words_of_holds_stops_nobody(
    make_full, path, before_each_piece
):
    buffer = make_full()
    words = np.asarray(buffer._handle.store().control)
    words[24:28], words[33:37] = 1, time.monotonic_ns()

    buffer.extend(EPISODES)
    save = iter(range(15))
    before_each_piece(lambda ids: next(save, None) is None or buffer.save(path))
    assert buffer.save(path) == CAPACITY
    buffer.extend(EPISODES)


@pytest.mark.parametrize("action", ["save", "load"])
def test_escape_codes_in_a_path_are_shown_as_text(make_full, tmp_path, action):
    (folder := tmp_path / "a\x1b[2J").mkdir()
    (folder / "cut").write_bytes(b"x")
    call = make_full().save if action == "save" else sr.ReplayBuffer.load

    for path in (folder, folder / ("none/file" if action == "save" else "cut")):
        with pytest.raises((OSError, sr.FormatError), match=r"x1b\[2J"):
            call(path)


def test_a_piece_of_compressed_rows_counts_their_frames(make_buffer, path, before_each_piece):
    buffer, pieces = films.record(make_buffer(2000, films.screens()), films.noise(2004)), []
    before_each_piece(pieces.append)

    buffer.save(path)

    assert max(map(len, pieces)) * buffer.nbytes / 2000 < 1.2 * contents.MEMBER_BYTES


def test_holds_beyond_the_limit_are_refused(make_full, path, before_each_piece):
    buffer, depth = make_full(), []

    def nest_another(ids):
        depth.append(1)
        buffer.save(path)

    before_each_piece(nest_another)
    with pytest.raises(sr.ReplayError, match="limit"):
        buffer.save(path)

    assert len(depth) == len(HOLD_NUMBERS) >= 16
    assert holds.first_held(buffer._handle.store()) is None
