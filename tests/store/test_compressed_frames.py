"""`compress=True`: the same bytes come back, and memory follows the data."""

import itertools
import os
import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import films
from support.films import assert_holds_the_end_of, record, screens
from support.insides import Insides
from support.processes import Child

import shmreplay as sr
from shmreplay.store import heap
from shmreplay.store.append import Streams, frame_caches

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@settings(max_examples=60)
@given(
    dtype=st.sampled_from(["bool", "uint8", "int16", "float32", "float64"]),
    frame=st.sampled_from([(1,), (3,), (5, 7), (255,), (32, 32, 3), (1025,), (3, 1400)]),
    stack=st.integers(1, 4),
    axis=st.sampled_from([0, -1]),
    changed=st.sampled_from([0, 0.001, 0.05, 0.5, 1]),
    flat=st.booleans(),
)
def test_any_dtype_shape_and_axis_comes_back_bit_for_bit(dtype, frame, stack, axis, changed, flat):
    rng, nbytes = np.random.default_rng(0), np.prod(frame) * np.dtype(dtype).itemsize
    top = 2 if dtype == "bool" else 256
    film = np.tile(
        rng.integers(0, top, 1 if flat else nbytes, np.uint8), (40, nbytes if flat else 1)
    )
    dots = rng.random(film.shape) < changed
    film[dots] = rng.integers(0, top, dots.sum())
    film = film.view(dtype).reshape(40, *frame)
    stacks = np.stack([np.concatenate(film[t : t + stack], axis) for t in range(41 - stack)])
    field = sr.Frames(stacks.shape[1:], dtype, stack=stack, axis=axis, compress=True)

    with sr.ReplayBuffer(25, {"obs": field, "next_obs": field}) as buffer:
        buffer.extend(obs=stacks[:-1], next_obs=stacks[1:])
        batch = buffer.latest()

    assert batch["obs"].tobytes() == stacks[-26:-1].tobytes()
    assert batch["next_obs"].tobytes() == stacks[-25:].tobytes()


def test_the_block_starts_small_and_stops_growing_once_the_ring_has_wrapped(make_buffer):
    buffer, film = make_buffer(8000, screens()), films.game(1004, envs=8)
    empty = buffer.nbytes
    sizes = [record(buffer, film).nbytes for _ in range(5)]

    assert empty < 1.5e6 and empty < sizes[0] < 8000 * 500
    assert sizes[-1] < 1.05 * sizes[2] < 8000 * 600
    assert (
        sizes[-1]
        == os.stat(f"/dev/shm/shmreplay.{buffer.name}").st_size
        == buffer.stats()["nbytes"]
    )
    assert len(buffer) == len(buffer.ids()) == 8000 and buffer.stats()["frame_ratio"] > 20
    assert_holds_the_end_of(buffer, film)


def test_a_game_that_turns_to_noise_keeps_every_row_in_little_more_than_plain_memory(make_buffer):
    buffer, plain = (make_buffer(2000, screens(compress=x)) for x in (True, False))
    still, noisy = films.game(1, envs=4).repeat(600, axis=0), films.noise(1100, envs=4)

    assert record(buffer, still).nbytes < 1e6
    for _ in range(2):
        record(buffer, noisy)

    assert len(buffer) == 2000 and buffer.nbytes <= 1.15 * plain.nbytes
    assert buffer.stats()["frame_ratio"] == pytest.approx(1, abs=0.01)
    assert_holds_the_end_of(buffer, noisy)


def test_4096_envs_need_no_spare_and_share_their_segments(make_buffer):
    film = films.game(16, envs=64)[..., :12, :12].repeat(64, axis=1)
    buffer = record(make_buffer(20_000, screens(side=12, spare=0)), film)

    assert len(buffer) == 20_000 and buffer.nbytes < 20_000 * 250
    assert_holds_the_end_of(buffer, film)


def test_one_step_episodes_whose_stacks_share_nothing_all_fit(make_buffer):
    buffer = make_buffer(100, screens() | {"done": sr.Field((), bool)})
    obs, next_obs = films.noise(2 * 250, envs=4).reshape(2, 250, 4, 84, 84)

    buffer.extend(obs=obs, next_obs=next_obs, done=np.ones(250))

    assert buffer.ids().tolist() == list(range(150, 250))
    assert np.array_equal(buffer.latest()["next_obs"], next_obs[150:])


def test_fields_of_different_sizes_share_the_heap_beside_a_plain_one(make_buffer):
    film = films.game(200)[:, 0]
    values = {"large": film, "small": film[:, :3], "plain": film[:, 3:9]}
    buffer = make_buffer(
        150, {name: sr.Frames(x.shape[1:], compress=name != "plain") for name, x in values.items()}
    )

    buffer.extend(values)

    np.testing.assert_equal(dict(buffer.latest()), {name: x[50:] for name, x in values.items()})


def test_another_handle_reads_frames_in_pages_that_came_after_it_attached(make_buffer, tmp_path):
    buffer, film = make_buffer(400, screens(), directory=tmp_path), films.noise(300)
    with sr.ReplayBuffer.attach(buffer.name, directory=tmp_path) as early:
        record(buffer, film)

        assert early.nbytes == buffer.nbytes > 300 * 84 * 84
        assert_holds_the_end_of(early, film)


def test_rows_that_bring_more_frames_than_a_segment_holds_take_only_their_room(make_buffer):
    clips = np.random.default_rng(0).integers(0, 256, (200, 40, 32, 32), np.uint8)
    buffer = make_buffer(200, {"obs": sr.Frames(clips.shape[1:], stack=40, compress=True)})

    buffer.extend(obs=clips)

    assert np.array_equal(buffer.latest()["obs"], clips) and buffer.nbytes < 1.3 * clips.nbytes


def test_a_handle_for_each_episode_takes_no_more_room_than_one_for_all(make_buffer):
    film = np.zeros((8, 1, 84, 84), np.uint8)
    film[:, 0, 0, 0] = range(8)
    buffer = make_buffer(2000, screens())
    empty = buffer.nbytes

    for _ in range(100):
        with sr.ReplayBuffer.attach(buffer.name) as handle:
            record(handle, film)

    assert buffer.latest()["next_obs"][:, -1, 0, 0].tolist() == [4, 5, 6, 7] * 100
    assert buffer.nbytes == empty


@pytest.mark.parametrize("film", [films.noise, films.game])
def test_many_writers_of_large_frames_take_little_more_than_their_frames(make_buffer, film):
    frames = np.tile(film(7)[:, 0], (1, 6, 6))
    screen = sr.Frames(frames.shape[1:], compress=True)
    buffer = make_buffer(192, {"obs": screen, "next_obs": screen})
    handles = [sr.ReplayBuffer.attach(buffer.name) for _ in range(32)]

    for obs, next_obs in itertools.pairwise(frames):
        for handle in handles:
            handle.add(obs=obs, next_obs=next_obs)

    stored = 32 * (frames.nbytes if film is films.noise else frames[0].nbytes)
    assert buffer.nbytes < 1.05 * stored + (16 << 20)
    assert np.array_equal(buffer.latest()["next_obs"], frames[1:].repeat(32, axis=0))


@pytest.mark.parametrize("appended", [0, 0.5, 1], ids=["before", "halfway", "after"])
def test_a_writer_that_is_killed_while_the_block_grows_does_no_harm(make_buffer, appended):
    buffer, film = make_buffer(300, screens(), priority=sr.Proportional()), films.noise(400)

    def die_growing():
        write = os.write

        def write_and_die(descriptor, data):
            write(descriptor, data[: int(appended * len(data))])
            os.kill(os.getpid(), signal.SIGKILL)

        os.write = write_and_die
        record(buffer, film)

    with Child(die_growing) as child:
        assert child.join() == -signal.SIGKILL
    assert_holds_the_end_of(buffer, film[: len(buffer.ids()) + 4])
    with sr.ReplayBuffer.attach(buffer.name) as survivor:
        assert_holds_the_end_of(record(survivor, film), film)
        assert len(survivor.ids()) == 300 and Insides(survivor).is_mended()


def test_a_block_whose_file_has_lost_its_end_is_refused(make_buffer, tmp_path):
    buffer = record(make_buffer(300, screens(), directory=tmp_path, name="cut"), films.noise(200))
    os.truncate(tmp_path / "shmreplay.cut", buffer.nbytes - 200_000)

    with pytest.raises(sr.FormatError, match="damaged"):
        sr.ReplayBuffer.attach("cut", directory=tmp_path)


def test_unpacking_garbage_stays_inside_its_buffers(make_buffer):
    """A reader may meet any bytes in a segment that is being reused."""
    buffer, rng = record(make_buffer(300, screens()), films.game(300)), np.random.default_rng(0)
    frames = Insides(buffer).store.heap.segments()[:, heap.HEADER.itemsize :]
    whole = frames.copy()

    def read_garbage():
        for share in np.geomspace(1e-3, 1, 40):
            frames[:] = np.where(
                rng.random(whole.shape) < share,
                rng.choice([0, 1, 127, 254, 255], whole.shape),
                whole,
            )
            with sr.ReplayBuffer.attach(buffer.name) as reader:
                reader.latest()
        frames[:] = whole
        assert_holds_the_end_of(buffer, films.game(300))

    with Child(read_garbage) as child:
        assert child.join() == 0


def test_streams_that_share_their_caches_store_the_same_bytes(make_buffer):
    film = films.game(40, envs=6)
    alone, sharing = record(make_buffer(300, screens()), film), make_buffer(300, screens())
    writer = sharing.writer(6, autoreset=None)
    context = sharing._handle.appender().context
    writer._streams = Streams(context, 6, caches=frame_caches(context, 2))

    for obs, next_obs in itertools.pairwise(films.stacks_of(film)):
        writer.add(obs=obs, next_obs=next_obs)

    assert len(set(writer._streams.states["cache"])) == 2
    assert_holds_the_end_of(sharing, film)
    assert sharing.stats()["frame_ratio"] == alone.stats()["frame_ratio"] > 5
