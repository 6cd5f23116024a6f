"""`export` and `ingest`: one buffer's rows in another, as if its envs had written there."""

import gc
import itertools
import multiprocessing
import random
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from support import films
from support.processes import PATIENCE, Child
from support.self_checking import GAMMA, check, fields, notes, rows

import shmreplay as sr
from shmreplay.store import holds

X = {"x": sr.Field((), int), "done": sr.Field((), bool)}
STORAGE = {
    "plain": fields(mutable=True),
    "compressed": fields(compress=True, mutable=True),
    "whole": fields(mutable=True) | dict.fromkeys(["obs", "next_obs"], sr.Field((2, 8), int)),
}


def streams_in(buffer):
    """The `x` of each stream, with a bar before each episode that begins in it."""
    drawn = buffer.sample_sequences(len(buffer), 50, burn_in=1, cross_episodes=True, replace=False)
    return sorted(
        "".join(
            "|" * first + str(x) for x, first in zip(xs[mask], firsts[mask].tolist(), strict=True)
        )
        for xs, mask, firsts in zip(drawn["x"], drawn.mask, drawn.first, strict=True)
        if not mask[0]
    )


def bytes_kept_by(call, times=50):
    """For each call after the first."""
    call()
    tracemalloc.start()
    try:
        for _ in range(times):
            call()
        gc.collect()
        return tracemalloc.get_traced_memory()[0] / times
    finally:
        tracemalloc.stop()


@pytest.fixture
def three_pieces(make_buffer):
    near = make_buffer(10, X)
    near.extend(x=range(6), done=[0] * 6)
    with near.reader() as reader:
        return [reader.export(2) for _ in range(3)]


@pytest.mark.parametrize(("source", "target"), [*itertools.product(STORAGE, repeat=2)])
def test_streams_go_on_across_pieces_of_any_size(make_buffer, source, target):
    near = make_buffer(30, STORAGE[source], priority=sr.Proportional())
    far, direct = (make_buffer(500, STORAGE[target], priority=sr.Rank()) for _ in range(2))
    writers = {buffer: buffer.writer(3, autoreset=None) for buffer in (near, direct)}
    rng, envs = random.Random(0), np.arange(3)
    with near.reader() as reader:
        for step in range(36):
            for buffer, writer in writers.items():
                ids = writer.add(rows(1000 * envs, step), priority=1 + envs + step)
                buffer.update(ids, notes(1000 * envs, step, step))
            while step % 4 == 3 and (piece := reader.export(rng.randint(1, 9))):
                assert far.ingest(piece) > 0

    ours, theirs = (x.get(x.ids(), n_step=5, gamma=GAMMA) for x in (far, direct))
    assert check(ours) == 108
    np.testing.assert_equal(ours.to_dict(), theirs.to_dict())
    assert np.array_equal(far.priorities(far.ids()), direct.priorities(direct.ids()))
    assert all(far.stats()[key] == direct.stats()[key] for key in ("added", "episodes", "breaks"))


@pytest.mark.parametrize("compress", [False, True])
def test_nested_fields_in_another_order_and_frames_on_the_last_axis_arrive(make_buffer, compress):
    screen = sr.Frames((5, 7, 3), stack=3, axis=-1, compress=compress)
    declared = {
        "obs": {"screen": screen, "side": sr.Frames(9, "float32")},
        "flag": sr.Field(3, bool),
    }
    near, far = make_buffer(9, declared), make_buffer(9, dict(reversed(declared.items())))
    rng = np.random.default_rng(0)
    obs = {"screen": rng.integers(0, 3, (9, 5, 7, 3)), "side": rng.random((9, 9))}
    near.extend(obs=obs, flag=rng.integers(0, 2, (9, 3)))

    assert far.ingest(memoryview(b"odd" + near.reader().export())[3:]) == 9

    np.testing.assert_equal(dict(far.latest()), dict(near.latest()))


def test_an_episode_that_is_ended_between_pieces_ends_there_too(make_buffer):
    near, far = make_buffer(10, X), make_buffer(10, X)
    with near.reader() as reader:
        for x in range(2):
            near.add(x=x, done=False)
            far.ingest(reader.export())
            near.end_episode()

    assert streams_in(far) == ["|0|1"] and far.stats()["breaks"] == 0


@pytest.mark.parametrize(
    ("order", "added", "streams", "episodes"),
    [
        ([0, 0, 1, 0, 2, 1], [2, 0, 2, 0, 2, 0], ["|012345"], 0),
        ([0, 2, 2], [2, 2, 0], ["45", "|01"], 1),
        ([0, 2, 1, 1], [2, 2, 2, 0], ["23", "45", "|01"], 2),
        ([1, 2], [2, 2], ["2345"], 0),
    ],
    ids=["twice", "missing", "late", "first_missing"],
)
def test_pieces_out_of_turn_add_each_row_once_and_join_nothing(
    make_buffer, three_pieces, order, added, streams, episodes
):
    far = make_buffer(10, X)

    assert [far.ingest(three_pieces[number]) for number in order] == added

    assert streams_in(far) == streams and far.stats()["episodes"] == episodes


def test_rows_that_the_reader_missed_end_the_episode(make_buffer):
    near, far = make_buffer(2, X), make_buffer(10, X)
    with near.reader(hold=False) as reader:
        for xs in ([0, 1], [2, 3, 4]):
            near.extend(x=xs, done=[0] * len(xs))
            far.ingest(reader.export())
        assert reader.export() is reader.export(timeout=0.01) is None

    assert streams_in(far) == ["34", "|01"] and far.stats()["episodes"] == 1


def test_a_piece_whose_call_raised_can_be_given_again(make_buffer, three_pieces, monkeypatch):
    monkeypatch.setattr(holds, "HANDOVER_SECONDS", 0)
    far = make_buffer(3, X)
    with far.reader(2) as reader:
        far.ingest(three_pieces[0])
        with pytest.raises(sr.ReplayError, match="same thread"):
            far.ingest(three_pieces[1])
        assert reader.take(1)["x"].tolist() == [[0, 1]]

        assert far.ingest(three_pieces[1]) == 1

        assert reader.take(1, timeout=0)["x"].tolist() == [[2, 3]]


def test_a_piece_after_missed_rows_ends_the_episodes_only_once(make_buffer, monkeypatch):
    monkeypatch.setattr(holds, "HANDOVER_SECONDS", 0)
    near, far = make_buffer(4, X), make_buffer(3, X)
    with near.reader(hold=False) as sender, far.reader(2) as reader:
        near.extend(x=range(5), done=[0] * 5)
        piece = sender.export()
        with pytest.raises(sr.ReplayError, match="same thread"):
            far.ingest(piece)
        assert reader.take(1)["x"].tolist() == [[1, 2]]

        assert [far.ingest(piece), far.ingest(piece)] == [1, 0]

        assert reader.take(1, timeout=0)["x"].tolist() == [[3, 4]]


def test_ingest_obeys_a_rate_limit(make_buffer, three_pieces):
    far = make_buffer(10, X, rate_limit=sr.RateLimit(1, min_size=1, slack=0.5, timeout=0.01))
    far.ingest(three_pieces[0])
    with pytest.raises(TimeoutError):
        far.ingest(three_pieces[1])
    far.sample(2)

    assert far.ingest(three_pieces[1]) == 2 and far.latest()["x"].tolist() == [0, 1, 2, 3]


def test_what_is_no_piece_for_this_buffer_is_refused(make_buffer, three_pieces):
    far = make_buffer(10, X | {"y": sr.Field()})

    with pytest.raises(ValueError, match=r"same fields.*'y'"):
        far.ingest(three_pieces[0])
    with pytest.raises(TypeError, match="None if no row came"):
        far.ingest(None)
    assert len(far) == 0


@pytest.mark.parametrize("storage", ["plain", "compressed"])
def test_a_damaged_piece_adds_nothing_and_a_forged_one_crashes_nothing(make_buffer, storage):
    near, far = (make_buffer(50, STORAGE[storage], priority=sr.Rank()) for _ in range(2))
    near.extend(rows(0, np.arange(4)))
    piece, rng, outcomes = near.reader().export(), random.Random(0), set()

    for length in (0, 7, 40, len(piece) - 8):
        with pytest.raises(sr.FormatError):
            far.ingest(piece[:length])
    for _ in range(1000):
        changed, place = bytearray(piece), rng.randrange(len(piece))
        changed[place] ^= rng.choice([1, 8, 128, 255])
        added = far.stats()["added"]
        with pytest.raises(sr.FormatError):
            far.ingest(changed)
        if place >= 38:  # After the reader's name, which is made new so that the piece counts.
            changed[14:30] = rng.randbytes(16)
            struct.pack_into("<I", changed, 8, zlib.crc32(changed[12:]))
            try:
                added += far.ingest(changed)
                outcomes.add(len(far.latest(4).ids))
            except (sr.FormatError, ValueError) as error:
                outcomes.add(type(error))
        assert far.stats()["added"] == added
    assert {4, sr.FormatError} <= outcomes


def test_frames_are_in_a_piece_once_and_stay_compressed(make_buffer):
    film = films.game(68, envs=4)
    sizes = {}
    for compress in (False, True):
        near = films.record(make_buffer(256, films.screens(compress=compress)), film)
        far, piece = make_buffer(256, films.screens()), near.reader().export()
        far.ingest(piece)
        films.assert_holds_the_end_of(far, film)
        sizes[compress] = len(piece)

    assert sizes[False] < 1.02 * film.nbytes and sizes[True] < film[0].nbytes + 256 * 200


def test_senders_that_take_turns_store_their_own_frames_and_each_once(make_buffer):
    played = [films.game(24, envs=2, seed=seed) for seed in range(3)]
    readers = [films.record(make_buffer(40, films.screens()), film).reader() for film in played]
    far, direct = (make_buffer(120, films.screens()) for _ in range(2))
    for _, reader in itertools.product(range(20), readers):
        far.ingest(reader.export(2))

    films.assert_holds_the_end_of(far, film := np.hstack(played))
    assert far.stats()["frame_ratio"] == films.record(direct, film).stats()["frame_ratio"] > 5


@pytest.mark.parametrize(
    ("declared", "allowed"),
    [
        (films.screens(), 0),
        (dict.fromkeys(["obs", "next_obs"], sr.Field((4, 84, 84), np.uint8)), 4 * 84 * 84),
    ],
    ids=["frames", "whole"],
)
def test_an_env_that_has_gone_leaves_at_most_its_last_observation(make_buffer, declared, allowed):
    near = films.record(make_buffer(32, declared), films.game(6, envs=16))
    far = make_buffer(64, declared)

    def join_and_leave():
        with near.reader() as reader:
            assert far.ingest(reader.export()) == 32

    assert bytes_kept_by(join_and_leave) < 16 * (allowed + 1024)


def test_a_sender_that_keeps_missing_rows_takes_no_more_memory(make_buffer):
    near, far = make_buffer(2, X), make_buffer(10, X)
    with near.reader(hold=False) as reader:

        def miss_a_row():
            near.extend(x=[0, 1, 2], done=[0] * 3)
            assert far.ingest(reader.export()) == 2

        assert bytes_kept_by(miss_a_row, times=1000) < 16


def test_pieces_from_other_processes_hold_their_writers_back_and_lose_nothing(make_buffer):
    far = make_buffer(1000, fields(compress=True))
    pipes = [multiprocessing.Pipe() for _ in range(2)]

    def play(near, stream):
        for step in itertools.count():
            near.add(rows(stream, step))

    def node(stream, pipe):
        with sr.ReplayBuffer(32, fields(compress=True)) as near, near.reader() as reader:
            with Child(play, near, stream):
                while pipe.recv():
                    pipe.send_bytes(reader.export(20, timeout=PATIENCE))
            assert near.stats()["added"] <= near.stats()["sampled"] + 32

    with Child(node, 0, pipes[0][1]) as first, Child(node, 1000, pipes[1][1]) as second:
        for pipe, _ in pipes * 15:
            pipe.send(True)
            assert pipe.poll(PATIENCE) and far.ingest(pipe.recv_bytes())
        for pipe, _ in pipes:
            pipe.send(False)
        assert first.join() == second.join() == 0

    batch = far.get(far.ids(), n_step=3, gamma=GAMMA)
    check(batch)
    for stream, episode in ((0, 9), (1000, 10)):
        own = batch["stream"] == stream
        steps = np.arange(own.sum())
        assert np.array_equal(batch["step"][own], steps % (4 * episode))
        assert np.array_equal(batch.steps[own][:-2], np.minimum(3, episode - steps % episode)[:-2])
