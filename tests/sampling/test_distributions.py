"""Seeded chi-square tests of every way to draw, on wrapped rings with several writers."""

import itertools

import numpy as np
import pytest
from support.rows import EXACT, NUMBER, STEP, assert_distribution, episode, step

import shmreplay as sr

DRAWS = 60_000
SCHEMES = {
    "uniform": None,
    "proportional": sr.Proportional(0.6, eps=0.5),
    "rank": sr.Rank(0.7, refresh_every=1),
    "stale rank": sr.Rank(0.7, refresh_every=10**6),
}


def wrapped(make_buffer, capacity, scheme):
    """A buffer some way into its second lap, and the mass of each row by id."""
    priority, random = SCHEMES[scheme], np.random.default_rng(0)
    buffer = make_buffer(capacity, NUMBER, priority=priority)
    writers = [buffer.writer(1 + capacity // 7, autoreset=None) for _ in range(2)]
    for writer in writers * 5:
        writer.add(x=np.zeros(1 + capacity // 7))
    ids, values = buffer.ids(), random.permutation(capacity)
    masses = np.ones(capacity)
    if priority:
        buffer.update_priorities(ids, values)
        masses = (values + 0.5) ** 0.6 if scheme == "proportional" else (capacity - values) ** -0.7
    return buffer, dict(zip(ids.tolist(), masses, strict=True))


def test_priorities_one_two_five_are_drawn_in_eighths(make_buffer):
    buffer = make_buffer(3, NUMBER, priority=EXACT)
    buffer.extend(x=[0, 1, 2], priority=[1, 2, 5])
    assert_distribution(buffer.sample(DRAWS)["x"], {0: 1, 1: 2, 2: 5})


@pytest.mark.parametrize("capacity", [16, 17, 300])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_rows_and_anchors_follow_the_scheme(make_buffer, scheme, capacity):
    buffer, masses = wrapped(make_buffer, capacity, scheme)
    assert_distribution(buffer.sample(DRAWS).ids, masses)
    assert_distribution(buffer.sample_sequences(DRAWS, 2, burn_in=1).ids[:, 1], masses)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_draws_within_and_between_batches_are_independent(make_buffer, scheme):
    buffer, masses = wrapped(make_buffer, 5, scheme)
    ids = np.array([buffer.sample(2).ids for _ in range(4000)])
    joint = {100 * a + b: masses[a] * masses[b] for a, b in itertools.product(masses, repeat=2)}
    assert_distribution(100 * ids[:, 0] + ids[:, 1], joint)
    assert_distribution(100 * ids[::2, 0] + ids[1::2, 0], joint)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_without_replacement_each_draw_leaves_out_the_earlier_ones(make_buffer, scheme):
    buffer, masses = wrapped(make_buffer, 4, scheme)
    total, orders = sum(masses.values()), {}
    for order in itertools.permutations(masses, 3):
        drawn = np.array([masses[row] for row in order])
        orders[int(np.dot(order, [10_000, 100, 1]))] = np.prod(
            drawn / (total - drawn.cumsum() + drawn)
        )
    ids = np.array([buffer.sample(3, replace=False).ids for _ in range(4000)])
    assert_distribution(ids @ [10_000, 100, 1], orders)


def test_without_replacement_stays_exact_when_one_row_owns_all_the_mass(make_buffer):
    buffer = make_buffer(40, NUMBER, priority=EXACT)
    buffer.extend(x=range(5), priority=[1, 1e20, 2, 0, 5])
    drawn = np.array([buffer.sample(2, replace=False)["x"] for _ in range(1500)])
    assert set(drawn[:, 0]) == {1}
    assert_distribution(drawn[:, 1], {0: 1, 2: 2, 4: 5})


@pytest.mark.parametrize("latest", [1, 7, 1100, 10**6])
@pytest.mark.parametrize("scheme", ["uniform", "proportional", "rank"])
def test_latest_is_uniform_whatever_the_priorities(make_buffer, scheme, latest):
    buffer, masses = wrapped(make_buffer, 1500, scheme)
    newest = dict.fromkeys(list(masses)[-latest:], 1)
    for batch in (
        buffer.sample(DRAWS, latest=latest),
        buffer.sample_sequences(DRAWS, 1, latest=latest),
    ):
        assert set(batch.weights) == {1}
        assert set(batch.ids.ravel()) == set(newest)
        if latest > 1:
            assert_distribution(batch.ids, newest)
    assert sorted(buffer.sample(len(newest), latest=latest, replace=False).ids) == list(newest)


def test_between_sorts_new_rows_and_updates_count_at_their_true_rank(make_buffer):
    buffer, random = make_buffer(700, NUMBER, priority=sr.Rank(1)), np.random.default_rng(0)
    buffer.add(x=0)
    for count in random.integers(1, 200, 40):
        buffer.sample(1)
        buffer.extend(x=np.zeros(count), priority=random.choice([1e-6, 1, 9 * random.random()]))
        buffer.update_priorities(random.choice(buffer.ids(), 50), random.random(50))
        ids, batch = buffer.ids(), buffer.sample(64, beta=1)
        ranks = len(ids) - np.lexsort([ids, buffer.priorities(ids)]).argsort()

        drawn = ranks[batch.ids - ids[0]]
        np.testing.assert_allclose(batch.weights, drawn / drawn.max(), rtol=1e-5)
    assert_distribution(buffer.sample(DRAWS).ids, dict(zip(ids.tolist(), 1 / ranks, strict=True)))


@pytest.fixture
def episodes(make_buffer):
    """Episode 0 has lost its start, 100, 200 and 300 are whole, and 400 is still running."""
    buffer = make_buffer(16, STEP, priority=EXACT)
    buffer.extend(episode(0, 9))
    buffer.extend(episode(100, 2), priority=0)
    buffer.writer(1, autoreset=None).add(step(400))
    buffer.extend(episode(200, 3, "truncated"), priority=50)
    buffer.extend(episode(300, 6, flag=None))
    buffer.end_episode()
    return buffer


def test_starts_are_equally_likely(episodes):
    batch = episodes.sample_starts(DRAWS)
    assert_distribution(batch["obs"], dict.fromkeys([100, 200, 300, 400], 1))
    assert set(batch.weights) == {1}


@pytest.mark.parametrize(
    ("options", "anchors"),
    [
        ({"length": 3}, {5: 2, 6: 2, 100: 4, 200: 4, 300: 1, 301: 1, 302: 1, 303: 1}),
        ({"length": None}, {100: 1, 200: 1, 300: 1}),
        ({"length": 5, "latest": 2}, {200: 2, 300: 1, 301: 1}),
    ],
)
def test_episodes_are_equally_likely_and_so_are_their_anchors(episodes, options, anchors):
    batch = episodes.sample_sequences(DRAWS // 4, burn_in=1, by="episode", **options)
    assert_distribution(batch["obs"][:, 1], anchors)
    assert set(batch.weights) == {1}


def test_episodes_without_replacement_come_in_every_order(episodes):
    drawn = np.array(
        [
            episodes.sample_sequences(2, None, by="episode", replace=False)["obs"][:, 0] // 100
            for _ in range(1000)
        ]
    )
    assert_distribution(drawn @ [10, 1], dict.fromkeys([12, 13, 21, 23, 31, 32], 1))


def test_epochs_come_in_every_order(make_buffer):
    buffer = make_buffer(3, NUMBER)
    buffer.extend(x=[9, 1, 2, 3])
    orders = [np.concatenate([batch["x"] for batch in buffer.epoch(2)]) for _ in range(1000)]
    assert_distribution(
        np.dot(orders, [100, 10, 1]), dict.fromkeys([123, 132, 213, 231, 312, 321], 1)
    )
