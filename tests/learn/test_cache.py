"""With `cache_bytes` the batches are the same, and each frame or row is sent once."""

import itertools

import numpy as np
import pytest
import torch
from support import self_checking
from support.loading import (
    FRAME_BYTES,
    PLENTY,
    SCREEN,
    Film,
    by_number,
    contents,
    goal_reward,
    on_host,
    plain_draw,
)
from support.processes import Child

import shmreplay as sr
from shmreplay.learn import cache, transfer
from shmreplay.store.context import Rings

PACKED = sr.Frames((4, 6, 8), stack=4, compress=True)
VECTOR = sr.Field(6)
N_STEP = {"n_step": 3, "gamma": 0.9}
CACHE_SIZES = [1, FRAME_BYTES, 2 * FRAME_BYTES, 30 * FRAME_BYTES, 150 * FRAME_BYTES, PLENTY]

PARTS = {
    "plain": {"screen": SCREEN},
    "compressed": {"screen": PACKED},
    "channels last": {"screen": sr.Frames((6, 8, 4), stack=4, axis=-1)},
    "colour, last, compressed": {"screen": sr.Frames((3, 5, 6), stack=2, axis=2, compress=True)},
    "middle axis": {"screen": sr.Frames((3, 4, 2), "float32", stack=2, axis=1)},
    "single odd frames": {"screen": sr.Frames((5, 3), "bool")},
    "several": {
        "left": SCREEN,
        "right": PACKED,
        "depth": sr.Frames((5, 3), "uint16", stack=3, axis=1),
        "state": sr.Frames(3, "float64", stack=3),
        "joints": sr.Field((2, 5)),
        "touch": sr.Field(11, "uint8"),
    },
    "stacked goals": dict.fromkeys(["screen", "achieved_goal", "desired_goal"], SCREEN),
    "no frames": {"state": sr.Field(3)},
    "wide goals": dict.fromkeys(["achieved_goal", "desired_goal"], sr.Field(2, "int64")),
}
SAMPLING = {
    "n-step": N_STEP,
    "padded windows": {"length": 5, "burn_in": 2},
    "whole windows": {"length": 3, "pad": False},
    "episodes": {"length": None, "by": "episode"},
    "future": {"future": sr.Future()},
    "future alone": {"keys": ["reward"], "future": sr.Future(["obs"], steps=2)},
    "hindsight": {
        "hindsight": sr.Hindsight(goal_reward, terminated="stored"),
        "n_step": 2,
        "gamma": 0.9,
    },
    "new ends": {"hindsight": sr.Hindsight(goal_reward, terminated=goal_reward), **N_STEP},
    "n-step and future": {"future": sr.Future(["next_obs"]), **N_STEP},
    "one of the twins": {"keys": ["next_obs"], "replace": False},
}


def assert_same_as_plain_draws(source, films, device, cache_bytes, rounds=8, **sampling):
    """While the ring wraps. Batches are read only at the end, when their slots are long reused."""
    pairs, options = [], {"cache_bytes": cache_bytes, "prefetch": 0, "seed": by_number}
    with sr.Loader(source, 16, device=device, **options, **sampling) as loader:
        for number in range(rounds):
            for film in films:
                film.play(1, 7, 30 + number)
            pairs.append((next(loader), plain_draw(source, 16, number, **sampling)))
    for batch, expected in pairs:
        assert contents(batch) == contents(expected)


@pytest.mark.parametrize("screen", [SCREEN, VECTOR], ids=["frames", "rows"])
@pytest.mark.parametrize("cache_bytes", CACHE_SIZES)
def test_cache_of_any_size_gives_the_plain_batches(
    make_buffer, cpu_or_lagging, cache_bytes, screen
):
    film = Film(make_buffer, priority=sr.Proportional(), screen=screen)

    assert_same_as_plain_draws(film.buffer, [film], cpu_or_lagging, cache_bytes, 12, **N_STEP)


@pytest.mark.parametrize("parts", PARTS.values(), ids=PARTS)
def test_frames_of_any_layout_are_stacked_as_declared(make_buffer, cpu_or_lagging, parts):
    film, hindsight = Film(make_buffer, **parts), SAMPLING["hindsight"]

    assert_same_as_plain_draws(film.buffer, [film], cpu_or_lagging, PLENTY, 4, **hindsight)
    assert_same_as_plain_draws(film.buffer, [film], cpu_or_lagging, 3000, 4, length=3)


@pytest.mark.parametrize("sampling", SAMPLING.values(), ids=SAMPLING)
@pytest.mark.parametrize("cache_bytes", [40 * FRAME_BYTES, PLENTY])
def test_every_way_of_drawing_gives_the_plain_batches(
    make_buffer, cpu_or_lagging, sampling, cache_bytes
):
    film = Film(make_buffer, **PARTS["several"])

    assert_same_as_plain_draws(film.buffer, [film], cpu_or_lagging, cache_bytes, 3, **sampling)


@pytest.mark.parametrize("sampling", [{}, *(SAMPLING[x] for x in ("future", "episodes"))])
@pytest.mark.parametrize(
    "other", [SCREEN, PACKED, sr.Frames((4, 6, 8), stack=2), sr.Field((4, 6, 8), "u1")]
)
def test_buffers_of_a_mix_keep_their_frames_apart(make_buffer, other, sampling):
    films = [Film(make_buffer), Film(make_buffer, seed=1, screen=other)]
    mix = sr.Mix([films[0].buffer, films[1].buffer, films[0].buffer])

    assert_same_as_plain_draws(mix, films, "cpu", PLENTY, 4, **sampling)


@pytest.mark.parametrize("sampling", [N_STEP, {"length": 3}, {"future": sr.Future()}])
def test_buffers_of_a_mix_keep_their_rows_apart(make_buffer, cpu_or_lagging, sampling):
    films = [Film(make_buffer, seed=seed, state=VECTOR) for seed in (0, 1)]
    mix = sr.Mix([films[0].buffer, films[1].buffer, films[0].buffer])

    assert_same_as_plain_draws(mix, films, cpu_or_lagging, 9000, 4, **sampling)


@pytest.mark.parametrize("sampling", [{}, N_STEP, {"length": 3}])
def test_mutable_fields_and_summed_rewards_travel_with_each_batch(
    make_buffer, cpu_or_lagging, sampling
):
    fields = {"obs": VECTOR, "reward": sr.Field(3), "done": sr.Field((), bool)}
    buffer, rng = (
        make_buffer(20, fields | {"state": sr.Field(5, mutable=True)}),
        np.random.default_rng(0),
    )
    ids = buffer.extend(
        obs=rng.random((20, 6)),
        reward=rng.random((20, 3)),
        done=np.zeros(20),
        state=np.zeros((20, 5)),
    )
    options = {"device": cpu_or_lagging, "prefetch": 0, "cache_bytes": PLENTY, "seed": by_number}

    with sr.Loader(buffer, 16, **options, **sampling) as loader:
        for number in range(3):
            buffer.update(ids, state=rng.random((20, 5)))
            assert contents(next(loader)) == contents(plain_draw(buffer, 16, number, **sampling))
    with pytest.raises(ValueError, match="would keep nothing"):
        sr.Loader(buffer, 16, keys=["state", "reward"], gamma=0.9, **options)


def test_each_row_is_sent_once_while_the_ring_wraps(make_buffer):
    film, episode = Film(make_buffer, 1000, state=sr.Field(100), touch=sr.Field(9, "u1")), 100
    film.play(*[episode] * 10)
    options = {"device": "cpu", "prefetch": 0, "cache_bytes": PLENTY, **N_STEP}

    with sr.Loader(film.buffer, 200, **options) as loader:

        def rows_sent_for(episodes):
            before = loader.stats()["bytes_sent"]
            for _ in range(episodes):
                film.play(episode)
                list(itertools.islice(loader, 4))
            # Two indexes, four goals, the reward, the flag, the weight, the discount and the steps.
            beside_rows = 4 * episodes * 200 * (2 * 8 + 4 * 8 + 4 + 1 + 4 + 4 + 8)
            return (loader.stats()["bytes_sent"] - before - beside_rows) / (2 * 409 + 8)

        rows_sent_for(15)
        assert rows_sent_for(20) / (20 * episode) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("cache_bytes", [10 * FRAME_BYTES, PLENTY])
@pytest.mark.parametrize("sampling", [N_STEP, {"length": 3}, SAMPLING["future"]])
def test_row_is_drawn_anew_if_it_goes_before_its_wide_fields_are_read(
    make_buffer, monkeypatch, cache_bytes, sampling
):
    film, assign, laps = Film(make_buffer, 40, state=VECTOR), cache._Table.assign, [25]

    def overtaken(*arguments):
        film.play(*laps)
        laps.clear()
        return assign(*arguments)

    film.play(40)
    monkeypatch.setattr(cache._Table, "assign", overtaken)
    options = {"device": "cpu", "prefetch": 0, "cache_bytes": cache_bytes}
    with sr.Loader(film.buffer, 16, **options, **sampling) as loader:
        batches = [on_host(next(loader)) for _ in range(3)]

    for batch in batches:
        real = batch.ids >= 0
        stored = film.buffer.get(batch.ids[real], **(N_STEP if sampling is N_STEP else {}))
        for name in ("obs", "next_obs"):
            assert np.array_equal(batch[name]["state"][real], stored[name]["state"])
        if batch.future:
            later = film.buffer.get(batch.ids + batch.offset)
            assert np.array_equal(batch.future["obs"]["state"], later["obs"]["state"])


@pytest.mark.parametrize("prefetch", [0, 2])
def test_nothing_that_was_kept_before_a_clear_comes_after_it(
    make_buffer, cpu_or_lagging, threaded, prefetch
):
    film = Film(make_buffer, 40, **PARTS["several"])
    options = {"device": cpu_or_lagging, "cache_bytes": PLENTY, "seed": by_number, **N_STEP}

    with sr.Loader(film.buffer, 16, prefetch=prefetch, **options) as loader:
        for number in range(4):
            film.play(5, 9)
            batch = next(loader)
            assert contents(batch) == contents(film.buffer.get(batch.ids, **N_STEP)), number
            film.buffer.clear()


def test_count_of_batches_may_run_out_and_start_again(make_buffer, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BATCHES", 2)
    film = Film(make_buffer)

    assert_same_as_plain_draws(film.buffer, [film], "cpu", 70 * FRAME_BYTES, 12)


def test_threads_share_the_reading_of_missing_frames(make_buffer, cpu_or_lagging, monkeypatch):
    monkeypatch.setattr(transfer, "_SHARED_BYTES", 64)
    buffer = Film(make_buffer, **PARTS["several"]).play(50, 50)
    options = {"device": cpu_or_lagging, "cache_bytes": 5000, "threads": 3, "seed": by_number}

    with sr.Loader(buffer, 16, **options) as loader:
        for number in range(4):
            assert contents(next(loader)) == contents(plain_draw(buffer, 16, number))


@pytest.mark.parametrize("compress", [False, True])
def test_each_frame_is_sent_once_while_the_ring_wraps(make_buffer, compress):
    film = Film(make_buffer, 1000, screen=sr.Frames((4, 32, 32), stack=4, compress=compress))
    frame, episode = 32 * 32, 100
    film.play(*[episode] * 10)

    with sr.Loader(film.buffer, 200, device="cpu", prefetch=0, cache_bytes=1150 * frame) as loader:

        def frames_sent_for(episodes):
            before = loader.stats()["bytes_sent"]
            for _ in range(episodes):
                film.play(episode)
                list(itertools.islice(loader, 4))  # 8 draws for each new row.
            beside_frames = 4 * episodes * 200 * (2 * (4 * 8 + 16) + 9)
            return (loader.stats()["bytes_sent"] - before - beside_frames) / (frame + 8)

        frames_sent_for(5)
        assert frames_sent_for(20) / (20 * (episode + 4)) == pytest.approx(1, abs=0.05)


def test_cache_takes_no_more_than_it_is_given_or_can_fill(make_buffer, gpu):
    buffer = Film(make_buffer, 10_000, **PARTS["several"]).play(5)

    def device_bytes(cache_bytes, **sampling):
        gpu.blocks.clear()
        with sr.Loader(buffer, 1, prefetch=0, cache_bytes=cache_bytes, **sampling) as loader:
            next(loader)
            held = sum(len(x.bytes) for x in gpu.blocks.values() if x.marks is None)
        assert all(block.marks is not None for block in gpu.blocks.values())
        return held

    assert 99_000 < device_bytes(100_000) < 100_000 + 6 * 512  # The allocator rounds up.
    assert device_bytes(2**40) < 10_000 * (10 * 2 * FRAME_BYTES + 1.1 * 2 * 51)


@pytest.mark.parametrize("screen", [SCREEN, PACKED], ids=["plain", "compressed"])
@pytest.mark.parametrize("cache_bytes", [10 * FRAME_BYTES, PLENTY])
@pytest.mark.parametrize("sampling", [{}, {"length": 3}, SAMPLING["future"]])
def test_row_is_drawn_anew_if_its_frames_go_after_it_was_read(
    make_buffer, monkeypatch, screen, cache_bytes, sampling
):
    film, read_frames, lost = Film(make_buffer, 40, screen=screen), Rings.read_frames, []

    def overtaken(*arguments):
        if not lost:
            film.play(*[40] * 50)  # Enough for compressed frames to be overwritten too.
        lost.append(read_frames(*arguments))
        return lost[-1]

    film.play(40)
    monkeypatch.setattr(Rings, "read_frames", overtaken)
    with sr.Loader(
        film.buffer, 16, device="cpu", prefetch=0, cache_bytes=cache_bytes, **sampling
    ) as loader:
        batches = [on_host(next(loader)) for _ in range(3)]

    assert lost[0] > 0
    for batch in batches:
        real = batch.ids >= 0
        stored = film.buffer.get(batch.ids[real])
        assert np.array_equal(batch["next_obs"]["screen"][real], stored["next_obs"]["screen"])
        if batch.future:
            later = film.buffer.get(batch.ids + batch.offset)
            assert np.array_equal(batch.future["obs"]["screen"], later["obs"]["screen"])


def test_frame_that_was_read_torn_is_not_kept(make_buffer, monkeypatch):
    buffer, read_frames, calls = Film(make_buffer).play(20), Rings.read_frames, itertools.count()

    def tear_one(rings, number, ids, target, stride):
        read_frames(rings, number, ids, target, stride)
        if next(calls):
            return 0
        ids[3], target[3 * stride : 4 * stride] = -2, 0
        return 1

    monkeypatch.setattr(Rings, "read_frames", tear_one)
    with sr.Loader(buffer, 64, device="cpu", prefetch=0, cache_bytes=PLENTY) as loader:
        for batch in itertools.islice(loader, 3):
            assert contents(batch) == contents(buffer.get(batch.ids))


def test_frames_of_a_draw_that_failed_are_not_taken_for_sent(make_buffer, cpu_or_lagging):
    buffer, calls = Film(make_buffer).play(60), itertools.count()

    def fails_once(achieved, desired, info):
        return goal_reward(achieved, desired, info) if next(calls) != 1 else 1 / 0

    options = {"device": cpu_or_lagging, "cache_bytes": PLENTY, "seed": by_number}
    with sr.Loader(
        buffer, 8, hindsight=sr.Hindsight(fails_once, terminated="stored"), **options
    ) as loader:
        next(loader)
        with pytest.raises(ZeroDivisionError):
            next(loader)

        for number in (1, 2, 3):
            expected = buffer.sample(
                8, seed=number, hindsight=sr.Hindsight(goal_reward, terminated="stored")
            )
            assert contents(next(loader)) == contents(expected)


def test_editing_a_batch_leaves_the_cache_alone_whatever_mode_began_it(make_buffer):
    buffer = Film(make_buffer).play(9)

    with sr.Loader(buffer, 2, device="cpu", prefetch=0, cache_bytes=PLENTY) as loader:
        with torch.inference_mode():
            next(loader)
        for batch in itertools.islice(loader, 10):
            assert contents(batch) == contents(buffer.get(batch.ids))
            batch["obs"]["screen"].zero_()


@pytest.mark.parametrize(
    "frames",
    [sr.Frames((2, 8), "int64", stack=2, compress=x) for x in (False, True)]
    + [sr.Field((2, 8), "int64")],
    ids=["plain", "compressed", "rows"],
)
@pytest.mark.parametrize(
    ("sampling", "cache_bytes"),
    [({"n_step": 3, "gamma": self_checking.GAMMA}, PLENTY), ({"length": 4, "burn_in": 1}, 3000)],
)
def test_no_wrong_row_beside_a_process_that_laps_the_ring(
    make_buffer, cpu_or_lagging, threaded, frames, sampling, cache_bytes
):
    buffer = make_buffer(256, self_checking.fields() | {"obs": frames, "next_obs": frames})
    period = self_checking.rows(1, np.arange(self_checking.period(1)))
    buffer.extend(period)

    def write():
        while True:
            buffer.extend(period)

    options = {"device": cpu_or_lagging, "cache_bytes": cache_bytes, **sampling}
    with Child(write) as writer, sr.Loader(buffer, 32, **options) as loader:
        laps, newest = 0, 0
        while laps < 15:
            assert writer.is_running()
            batch = on_host(next(loader))
            self_checking.check(batch)
            if batch.ids.max() > newest + 256:
                laps, newest = laps + 1, batch.ids.max()
