"""`Mix`: exact shares, even spreading, and each buffer's own way of drawing."""

import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.processes import Child, wait_until
from support.rows import EXACT, NUMBER, STEP, assert_distribution, episode
from support.self_checking import GAMMA, check, fields, rows

import shmreplay as sr

SOURCE = 2**60


@pytest.fixture
def pair(make_buffer):
    """A prioritized buffer that observes 0 to 3, and a uniform one with two episodes from 100."""
    online, demos = (
        make_buffer(8, STEP, priority=EXACT),
        make_buffer(50, dict(reversed(STEP.items()))),
    )
    online.extend(episode(0, 4), priority=[1, 2, 3, 4])
    demos.extend(episode(100, 2)), demos.extend(episode(110, 7))
    return online, demos


@settings(max_examples=40)
@given(st.lists(st.integers(0, 9), min_size=2, max_size=7).filter(any), st.integers(1, 200))
def test_counts_are_exact_and_every_stretch_of_the_batch_has_the_shares(shares, size):
    buffers = [sr.ReplayBuffer(1, NUMBER) for _ in shares]
    for number, buffer in enumerate(buffers):
        buffer.add(x=number)

    batch = sr.Mix(buffers, shares).sample(size)

    assert np.array_equal(batch["x"], batch.source)
    assert np.array_equal(batch.ids, (batch.source + 1) * SOURCE)
    counts, exact = (
        np.bincount(batch.source, minlength=len(shares)),
        np.multiply(shares, size) / sum(shares),
    )
    assert (np.abs(counts - exact) < 1).all()
    so_far = np.cumsum(batch.source[:, None] == np.arange(len(shares)), axis=0)
    assert np.abs(so_far - np.outer(np.arange(1, size + 1), counts / size)).max() <= min(
        len(shares) / 2, 2
    )
    assert [buffer.stats()["sampled"] for buffer in buffers] == counts.tolist()


def test_each_buffer_draws_its_own_part_and_all_are_weighed_together(pair):
    batch = sr.Mix(pair).sample(20_000, beta=1)

    online, demos = batch.take(batch.source == 0), batch.take(batch.source == 1)
    assert_distribution(online["obs"], {0: 1, 1: 2, 2: 3, 3: 4})
    assert_distribution(demos["obs"], dict.fromkeys([100, 101, *range(110, 117)], 1))
    np.testing.assert_allclose(online.weights, 1 / (online["obs"] + 1), rtol=1e-6)
    np.testing.assert_allclose(demos.weights, 1 / 2.5, rtol=1e-6)  # As a row of mean priority.


def test_ranks_are_weighed_against_a_uniform_buffer(pair, make_buffer):
    ranked = make_buffer(8, STEP, priority=sr.Rank(1))
    ranked.extend(episode(0, 2), priority=[5, 3])

    batch = sr.Mix([ranked, pair[1]]).sample(200, beta=1)

    expected = np.where(batch.source, 2 / 3, np.where(batch["obs"], 1, 1 / 2))
    np.testing.assert_allclose(batch.weights, expected, rtol=1e-6)


@pytest.mark.parametrize("seeded", [False, True])
@pytest.mark.parametrize("shares", [(1, 99), (2, 98), (1, 1, 1), (7, 25, 68)])
def test_remainders_are_rounded_so_that_each_share_is_right_in_the_long_run(pair, shares, seeded):
    mix, exact = sr.Mix([pair[1]] * len(shares), shares), 32 * np.divide(shares, sum(shares))

    sources = np.array([mix.sample(32, seed=n if seeded else None).source for n in range(1000)])

    for number, (low, rest) in enumerate(zip(*np.divmod(exact, 1), strict=True)):
        counts = (sources == number).sum(axis=1)
        if rest:
            assert_distribution(counts, {low: 1 - rest, low + 1: rest})
        else:
            assert set(counts) == {low}


def test_whole_episodes_are_padded_to_the_longest_of_any_buffer(pair):
    batch = sr.Mix(pair).sample_sequences(40, None, by="episode")

    assert {tuple(obs[mask]) for obs, mask in zip(batch["obs"], batch.mask, strict=True)} == {
        (0, 1, 2, 3),
        (100, 101),
        tuple(range(110, 117)),
    }
    assert batch.ids.shape == (40, 7) and batch.source.shape == (40,)
    assert np.array_equal(batch.ids // SOURCE, np.where(batch.mask, batch.source[:, None] + 1, -1))


def test_priorities_go_to_their_buffer_and_a_uniform_one_is_skipped(pair):
    mix = sr.Mix(pair)
    batch = mix.sample_sequences(64, 2)

    applied = mix.update_priorities(batch.ids, 10 + batch["obs"])

    assert applied == batch.mask[batch.source == 0].sum()
    assert pair[0].priorities(range(4)).tolist() == [10, 11, 12, 13]


@pytest.mark.parametrize(
    ("ids", "priority", "named"),
    [
        ([SOURCE, 0], 1, "Mix"),
        ([SOURCE, 3 * SOURCE], 1, "Mix"),
        ([SOURCE, 2 * SOURCE + 99], 1, "never issued"),
        ([SOURCE, 2 * SOURCE], np.nan, "priority"),
    ],
)
def test_a_bad_update_changes_no_buffer(pair, ids, priority, named):
    with pytest.raises(ValueError, match=named):
        sr.Mix(pair).update_priorities(ids, [9, priority])

    assert pair[0].priorities([0]) == 1


def test_update_changes_each_row_in_its_own_buffer_or_none_at_all(make_buffer):
    buffers = [make_buffer(4, NUMBER | {"h": sr.Field(mutable=True)}) for _ in range(2)]
    buffers[0].extend(x=[1, 2]), buffers[1].extend(x=[3, 4])
    mix = sr.Mix(buffers)
    batch = mix.sample_sequences(64, 3)

    assert mix.update(batch.ids, h=10 * batch["x"]) == 4
    with pytest.raises(ValueError, match="never issued"):
        mix.update([SOURCE, 2 * SOURCE + 2], h=[0, 0])

    assert [buffer.latest()["h"].tolist() for buffer in buffers] == [[10, 20], [30, 40]]


def test_a_plain_buffer_refuses_the_ids_of_a_mix(pair):
    ids = sr.Mix(pair).sample(2).ids[:1]

    for call in (lambda: pair[0].update_priorities(ids, [1]), lambda: pair[0].get(ids)):
        with pytest.raises(ValueError, match="Mix"):
            call()


@pytest.mark.parametrize("share", [1, 0.001])
def test_an_empty_buffer_with_a_share_is_named_and_one_without_is_left_out(pair, share):
    mix = sr.Mix(pair, [share, 1])
    pair[0].clear()

    with pytest.raises(sr.EmptyError, match=f"buffer 0 of the Mix, '{pair[0].name}'"):
        mix.sample(8)
    mix.shares = [0, 5]

    assert mix.shares == (0, 1) and mix.sample(8).source.tolist() == [1] * 8


def test_buffers_may_differ_outside_keys(pair, make_buffer):
    wider = make_buffer(8, STEP | {"next_obs": sr.Field(2)})
    wider.extend(episode(50, 3) | {"next_obs": np.zeros((3, 2))})
    mix = sr.Mix([pair[0], wider])

    assert mix.sample(4, keys=["obs"], gamma=0.5)["obs"][1::2].min() >= 50
    for options in ({}, {"keys": ["obs"], "future": sr.Future()}):
        with pytest.raises(sr.SchemaError, match=r"next_obs.*keys="):
            mix.sample(4, **options)


def test_it_pickles_and_a_seed_fixes_it_without_tying_its_buffers_together(pair):
    mix = sr.Mix([pair[1], pair[1]], [1, 1])

    batch = mix.sample(64, seed=5)

    assert np.array_equal(pickle.loads(ForkingPickler.dumps(mix)).sample(64, seed=5).ids, batch.ids)
    assert not np.array_equal(batch["obs"][::2], batch["obs"][1::2])


def test_rows_are_whole_from_plain_and_compressed_buffers_while_writers_lap_them(make_buffer):
    buffers = [make_buffer(200, fields(compress=compress)) for compress in (False, True)]
    mix = sr.Mix(buffers)

    def write():
        while True:
            for stream, buffer in enumerate(buffers):
                buffer.extend(rows(stream, np.arange(36)))

    with Child(write):
        wait_until(lambda: len(buffers[1]) == 200)
        while buffers[1].stats()["added"] < 50_000:
            for batch in (
                mix.sample(32, n_step=3, gamma=GAMMA),
                mix.sample_sequences(4, None, by="episode"),
            ):
                check(batch)
                assert np.array_equal(
                    batch["stream"].reshape(len(batch.source), -1)[:, 0], batch.source
                )


@pytest.mark.parametrize(
    ("count", "shares", "named"),
    [
        (1, None, "2 to 7"),
        (8, None, "2 to 7"),
        (2, [1], "2 numbers"),
        (2, [0, 0], "not all 0"),
        (2, [1, -1], "shares"),
        (2, [1, np.nan], "shares"),
        (2, "ab", "shares"),
    ],
)
def test_a_bad_argument_is_named(pair, count, shares, named):
    with pytest.raises(ValueError, match=named):
        sr.Mix([pair[0]] * count, shares)
