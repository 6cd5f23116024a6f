"""Stacks come back as they were given, with each frame stored once."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.rows import EXACT, STEP, pairs, step

import shmreplay as sr


def frame_fields(shape, **options):
    frames = sr.Frames(shape, **options)
    return {**STEP, "obs": frames, "next_obs": frames}


def test_the_final_observation_survives_the_reset(make_buffer):
    buffer = make_buffer(8, frame_fields(1))
    buffer.extend(step(np.array([0, 1, 100]), truncated=[0, 1, 0]))
    assert pairs(buffer.latest()) == [(0, 1), (1, 2), (100, 101)]


@pytest.mark.filterwarnings("error")
def test_one_step_episodes_keep_their_frames_through_several_laps(make_buffer):
    buffer = make_buffer(8, frame_fields(1))
    shown = list(range(0, 250, 2))
    for count, obs in enumerate(shown, 1):
        buffer.add(step(obs, truncated=True))
        assert pairs(buffer.latest()) == [(obs, obs + 1) for obs in shown[:count][-8:]]


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("repeat", [False, True], ids=["zeros", "repeats"])
def test_stacks_keep_the_padding_that_the_env_gave(make_buffer, axis, repeat):
    def stack(frames):
        padded = [frames[0] * repeat] * 3 + frames
        return np.stack([frame * np.arange(6).reshape(2, 3) for frame in padded[-4:]], axis)

    buffer = make_buffer(8, frame_fields(stack([0]).shape, stack=4, axis=axis))
    histories = [[1, 2], [11, 12], [11, 12, 13]]
    for frames in histories:
        buffer.add(
            step(0, truncated=frames == [1, 2])
            | {"obs": stack(frames[:-1]), "next_obs": stack(frames)}
        )

    assert_array_equal(buffer.latest()["obs"], [stack(frames[:-1]) for frames in histories])
    assert_array_equal(buffer.latest()["next_obs"], [stack(frames) for frames in histories])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("channels", "stack", "axis"), [(4, 4, 0), (9, 3, 0), (4, 4, -1), (9, 3, -1)]
)
@pytest.mark.parametrize("envs", [1, 100])
def test_each_frame_is_stored_once(make_buffer, channels, stack, axis, envs):
    capacity, depth = 20_000, channels // stack
    shape = (channels, 5, 7) if axis == 0 else (5, 7, channels)
    buffer = make_buffer(capacity, frame_fields(shape, stack=stack, axis=axis))
    steps = 5 * capacity // (2 * envs)
    film = np.random.default_rng(0).integers(
        0, 256, ((steps + stack) * depth, envs, 5, 7), np.uint8
    )
    stacks = np.lib.stride_tricks.sliding_window_view(film, channels, axis=0)[::depth]
    stacks = np.moveaxis(stacks, -1, 2) if axis == 0 else stacks
    rows = step(np.zeros((steps, envs))) | {"obs": stacks[:-1], "next_obs": stacks[1:]}
    if envs == 1:
        buffer.extend(rows)
    else:
        writer = buffer.writer(envs, autoreset=None)
        for time in range(steps):
            writer.add({name: value[time] for name, value in rows.items()})

    assert len(buffer) == capacity
    assert_array_equal(buffer.latest()["obs"], rows["obs"].reshape(-1, *shape)[-capacity:])


def test_an_atari_row_takes_little_more_than_one_frame(make_buffer):
    small, large = (make_buffer(n, frame_fields((4, 84, 84), stack=4)) for n in (4000, 8000))
    assert (large.nbytes - small.nbytes) / 4000 < 8000


def test_frames_that_share_nothing_all_stay_and_take_only_their_room(make_buffer):
    buffer = make_buffer(5000, frame_fields((4, 200), stack=4), priority=EXACT)
    images = np.random.default_rng(0).integers(0, 256, (2, 5000, 4, 200), np.uint8)
    rows = step(np.zeros(5000)) | {"obs": images[0], "next_obs": images[1]}

    for _ in range(4):
        ids = buffer.extend(rows)

    assert len(buffer) == 5000 and buffer.nbytes < 1.3 * images.nbytes
    assert_array_equal(buffer.ids(), ids)
    assert_array_equal(buffer.latest()["next_obs"], images[1])
    assert buffer.stats()["frame_ratio"] == 1


@pytest.mark.parametrize(("capacity", "envs", "length"), [(2000, 1, 5), (4096, 256, 1000)])
def test_short_episodes_and_many_envs_fill_the_capacity(make_buffer, capacity, envs, length):
    frames = sr.Frames(4, "int64", stack=4)
    buffer = make_buffer(capacity, {"obs": frames, "next_obs": frames})
    writer, shown = buffer.writer(envs, autoreset=None), []
    for time in range(3 * capacity // envs):
        shown.append(10**6 * np.arange(envs)[:, None] + time + 10 * (time // length) + np.arange(4))
        writer.add(obs=shown[-1], next_obs=shown[-1] + 1)
        assert len(buffer) == min(capacity, envs * (time + 1))

    buffer.wait(capacity, timeout=0)
    assert_array_equal(buffer.latest()["obs"], np.concatenate(shown)[-capacity:])


def test_a_buffer_whose_frames_fit_its_spare_room_never_grows(make_buffer):
    buffer = make_buffer(1000, frame_fields(1, dtype="int64"))
    reserved = buffer.nbytes

    buffer.extend(step(np.arange(10_000)))

    assert buffer.nbytes == reserved


@pytest.mark.filterwarnings("error")
def test_a_slow_env_expires_no_row_of_a_fast_one(make_buffer):
    frames = sr.Frames((8, 4), stack=4, axis=-1)
    buffer = make_buffer(10_000, {"obs": frames, "next_obs": frames})
    film = np.random.default_rng(0).integers(0, 256, (40_000, 8), np.uint8)
    stacks = np.lib.stride_tricks.sliding_window_view(film, 4, axis=0)
    slow = buffer.writer(1, autoreset=None)
    for turn, start in enumerate(range(100, 36_100, 2000)):
        slow.add(obs=stacks[turn], next_obs=stacks[turn + 1])
        buffer.extend(obs=stacks[start : start + 2000], next_obs=stacks[start + 1 : start + 2001])
        assert len(buffer) == min(10_000, 2001 * (turn + 1))


def test_twins_may_be_declared_differently(make_buffer):
    buffer = make_buffer(8, {"obs": sr.Frames(2, stack=2), "next_obs": sr.Field(2, "uint8")})
    buffer.extend(obs=[[0, 1], [1, 2], [7, 7]], next_obs=[[1, 2], [2, 3], [7, 8]])
    assert buffer.latest()["next_obs"].tolist() == [[1, 2], [2, 3], [7, 8]]
    assert buffer.stats()["breaks"] == 1


@pytest.mark.parametrize("stack", [1, 4])
def test_a_static_env_among_thousands_costs_no_row(make_buffer, stack):
    def rows_kept(static):
        frames = sr.Frames(stack, "int64", stack=stack)
        buffer = make_buffer(100_000, {"obs": frames, "next_obs": frames})
        writer, kept = buffer.writer(4096, autoreset=None), []
        moves = np.arange(4096)[:, None] >= static
        for t in range(90):
            obs = 1000 * np.arange(4096)[:, None] + moves * (t + np.arange(stack))
            writer.add(obs=obs, next_obs=obs + moves)
            kept.append(len(buffer))
        return min(kept[30:])

    assert rows_kept(static=1) == rows_kept(static=0) == 100_000
