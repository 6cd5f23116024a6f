"""What priorities are stored, refused and inherited, and the weights that follow."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support.insides import Insides
from support.rows import EXACT, NUMBER, STEP, assert_distribution, episode

import shmreplay as sr

SCHEMES = [EXACT, sr.Rank()]


@pytest.fixture
def holding(make_buffer):
    """A buffer whose row `x` has priority `priorities[x]`."""

    def make(priorities, priority=EXACT, capacity=None):
        buffer = make_buffer(capacity or len(priorities), NUMBER, priority=priority)
        buffer.extend(x=np.arange(len(priorities)), priority=priorities)
        return buffer

    return make


@pytest.mark.parametrize("priority", [None, *SCHEMES], ids=repr)
@pytest.mark.parametrize("capacity", [1, 5, 17, 1000])
def test_twice_the_capacity_keeps_exactly_the_newest_rows(make_buffer, capacity, priority):
    buffer = make_buffer(capacity, NUMBER, priority=priority)
    buffer.extend(x=np.arange(2 * capacity))
    newest = list(range(capacity, 2 * capacity))
    assert buffer.latest()["x"].tolist() == newest
    assert sorted(buffer.sample(capacity, replace=False)["x"]) == newest


def test_wild_updates_leave_no_residue_in_the_sums(holding):
    buffer, random = holding([1] * 5, capacity=1024), np.random.default_rng(0)
    ids = buffer.ids()
    for values in random.choice([1e12, 1e-6], (20_000, 5)):
        buffer.update_priorities(ids, values)
    buffer.update_priorities(ids, np.ones(5))
    assert_distribution(buffer.sample(20_000)["x"], dict.fromkeys(range(5), 1))


@pytest.mark.parametrize("priority", [None, *SCHEMES], ids=repr)
def test_no_row_is_an_error_and_one_row_weighs_one(make_buffer, priority):
    buffer = make_buffer(4, NUMBER, priority=priority)
    with pytest.raises(sr.EmptyError):
        buffer.sample(1)
    buffer.add(x=7)
    batch = buffer.sample(3)
    assert (batch["x"].tolist(), batch.weights.tolist()) == ([7] * 3, [1] * 3)
    with pytest.raises(sr.EmptyError):
        buffer.sample(2, replace=False)


@pytest.mark.parametrize("priority", SCHEMES, ids=repr)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, -1, -1e-60, 1e39, "1", None, 1j])
def test_a_bad_priority_changes_nothing(holding, priority, bad):
    buffer = holding([1, 2], priority, capacity=8)
    for call in (
        lambda: buffer.update_priorities(buffer.ids(), [9, bad]),
        lambda: buffer.extend(x=[0, 0], priority=[9, bad]),
        lambda: buffer.writer(2, autoreset=None).add(x=[0, 0], priority=[9, bad]),
        lambda: buffer.add(x=0, priority=[bad] if bad is None else bad),
    ):
        with pytest.raises(ValueError, match="priorit"):
            call()
    buffer.add(x=2)
    assert buffer.priorities(buffer.ids()).tolist() == [1, 2, 2]


def test_priorities_whose_sum_would_overflow_are_refused(holding):
    buffer = holding(np.ones(1000))
    with pytest.raises(ValueError, match="priorit"):
        buffer.update_priorities(buffer.ids(), np.full(1000, 1e37))
    buffer.update_priorities(buffer.ids(), np.full(1000, 1e35))
    assert buffer.sample(8).weights.tolist() == [1] * 8


def test_a_positive_priority_never_underflows_to_never(holding):
    buffer = holding([1e-9, 0], sr.Proportional(alpha=8, eps=0))
    assert buffer.sample(8)["x"].tolist() == [0] * 8


@pytest.mark.parametrize("alpha", [0, 1])
@pytest.mark.parametrize("normalize", ["batch", "buffer"])
def test_priority_zero_is_stored_but_never_drawn(holding, alpha, normalize):
    buffer = holding([0, 1, 4], sr.Proportional(alpha, eps=0, normalize=normalize))
    batch = buffer.sample(1000, beta=1)
    assert dict(zip(batch["x"], batch.weights, strict=True)) == {1: 1, 2: 0.25**alpha}
    with pytest.raises(sr.EmptyError):
        buffer.sample(3, replace=False)

    buffer.update_priorities(buffer.ids(), [0, 0, 0])

    assert len(buffer) == 3
    with pytest.raises(sr.EmptyError):
        buffer.sample(1)
    assert set(buffer.sample(100, latest=3)["x"]) == {0, 1, 2}


@pytest.mark.parametrize("priority", SCHEMES, ids=repr)
def test_a_late_update_touches_no_other_row(holding, priority):
    buffer = holding([1] * 4, priority)
    old = buffer.sample(1).ids
    buffer.extend(x=np.arange(4))

    assert buffer.update_priorities(old, [1e6]) == 0

    buffer.add(x=4)
    assert buffer.priorities(buffer.ids()).tolist() == [1] * 4
    assert np.isnan(buffer.priorities(old)).all()


def test_updates_skip_padding_and_the_last_value_wins(holding):
    buffer = holding([1, 1])
    a, b = buffer.ids()
    assert buffer.update_priorities([[a, -1], [a, b]], [[3, 50], [2, 0.1]]) == 3
    assert_array_equal(buffer.priorities([[a], [b]]), np.float32([[2], [0.1]]), strict=True)
    assert buffer.update_priorities([], []) == 0
    assert buffer.update_priorities(a, 4) == 1


@pytest.mark.parametrize(
    "disguise",
    [
        lambda a: a[:, None],
        lambda a: a.astype(np.int32),
        lambda a: a.astype(np.uint64),
        lambda a: a.astype(a.dtype.newbyteorder()),
        lambda a: a[::-1].copy()[::-1],
        lambda a: np.broadcast_to(a, a.shape),
        lambda a: a.tolist(),
        lambda a: torch.tensor(a, requires_grad=a.dtype.kind == "f"),
    ],
)
def test_updates_take_any_array_like(holding, disguise):
    buffer = holding([1, 1, 1])
    ids, values = buffer.ids(), np.float32([2, 3, 4])
    buffer.update_priorities(disguise(ids), values)
    assert buffer.priorities(disguise(ids)).ravel().tolist() == [2, 3, 4]
    buffer.update_priorities(ids, disguise(2 * values))
    assert buffer.priorities(ids).tolist() == [4, 6, 8]


@pytest.mark.parametrize(
    ("ids", "values"),
    [
        ([0, 1], [5]),
        ([0, 1], 5),
        ([[0, 1, 2], [0, 1, 2]], np.ones((3, 2))),
        ([0, 0.5], [5, 5]),
        ([0, -2], [5, 5]),
        ([0, 99], [5, 5]),
        ([True, False], [5, 5]),
    ],
)
def test_updates_refuse_unequal_shapes_and_ids_never_issued(holding, ids, values):
    buffer = holding([2, 2, 2])
    with pytest.raises(ValueError, match="id"):
        buffer.update_priorities(ids, values)
    assert buffer.priorities(buffer.ids()).tolist() == [2, 2, 2]


@pytest.mark.parametrize("priority", [[1], [1, 2], np.ones((3, 2))])
def test_a_write_takes_one_priority_or_one_per_row(holding, priority):
    buffer = holding([1], capacity=8)
    if np.size(priority) == 1:
        buffer.extend(x=[0], priority=priority)
    else:
        with pytest.raises(ValueError, match="priority"):
            buffer.extend(x=[0, 1, 2], priority=priority)
    assert len(buffer) == 1 + (np.size(priority) == 1)


@pytest.mark.parametrize(
    ("initial", "inherited"), [("max_seen", [1, 9, 9]), ("max_stored", [0.5, 2, 1])]
)
def test_a_row_without_priority_inherits_the_largest(holding, initial, inherited):
    buffer = holding([0.5], sr.Proportional(initial=initial), capacity=4)
    found = [buffer.priorities([buffer.add(x=1)])[0]]
    buffer.update_priorities(buffer.ids()[:1], [9])
    buffer.update_priorities(buffer.ids()[:1], [2])
    found.append(buffer.priorities([buffer.add(x=2)])[0])
    buffer.clear()
    found.append(buffer.priorities([buffer.add(x=3)])[0])
    assert found == inherited


def test_a_uniform_buffer_refuses_priorities(make_buffer):
    buffer = make_buffer(4, NUMBER)
    ids = buffer.extend(x=[1])
    for call in (
        lambda: buffer.update_priorities(ids, [1]),
        lambda: buffer.priorities(ids),
        lambda: buffer.add(x=1, priority=1),
        lambda: buffer.extend(x=[1], priority=1),
        lambda: buffer.writer(1, autoreset=None).add(x=[1], priority=1),
    ):
        with pytest.raises(ValueError, match="priority"):
            call()
    assert len(buffer) == 1


@pytest.mark.parametrize("replace", [True, False])
@pytest.mark.parametrize("normalize", ["batch", "buffer"])
@pytest.mark.parametrize("ranked", [False, True])
def test_weights_undo_the_probabilities(holding, ranked, normalize, replace):
    priorities = np.random.default_rng(0).permutation(500) / 8
    if ranked:
        scheme, masses = sr.Rank(0.7, normalize=normalize), (500 - 8 * priorities) ** -0.7
    else:
        scheme, masses = sr.Proportional(eps=0.01, normalize=normalize), (priorities + 0.01) ** 0.6

    batch = holding(priorities, scheme, capacity=777).sample(20, beta=0.5, replace=replace)

    weights = masses**-0.5
    largest = weights.max() if normalize == "buffer" else weights[batch["x"]].max()
    assert_allclose(batch.weights, weights[batch["x"]] / largest, rtol=1e-5)


def test_rank_sees_another_handles_updates_after_refresh_every_batches(holding):
    buffer = holding([3, 2, 1], sr.Rank(alpha=16, refresh_every=3))
    tops = [buffer.sample(1)["x"][0]]
    with sr.ReplayBuffer.attach(buffer.name) as other:
        other.update_priorities(buffer.ids(), [1, 2, 3])
    tops += [buffer.sample(1)["x"][0] for _ in range(3)]
    assert tops == [0, 0, 0, 2]


@pytest.mark.parametrize("updates", [1, 1100])
def test_rank_follows_the_handles_updates_in_a_mix_and_a_loader_too(holding, updates):
    buffer = holding(np.arange(2000.0), sr.Rank(alpha=16))
    mix = sr.Mix([buffer, buffer])
    with sr.Loader(buffer, 2, device="numpy", prefetch=0) as loader:
        draws = [lambda: buffer.sample(2), lambda: mix.sample(2), lambda: next(loader)]
        assert [draw()["x"].tolist() for draw in draws] == [[1999, 1999]] * 3

        buffer.update_priorities([0, 1999], [1999, 0])
        for _ in range(updates):
            buffer.update_priorities([5], [5])

        assert [draw()["x"].tolist() for draw in draws] == [[0, 0]] * 3


def test_rank_takes_in_a_row_that_is_committed_after_a_draw(holding):
    buffer = holding([1, 2, 9], sr.Rank(alpha=16), capacity=8)
    stamps = Insides(buffer).stamps
    stamps[2] = 0
    assert buffer.sample(1)["x"] == buffer.sample(1)["x"] == 1

    stamps[2] = 3

    assert buffer.sample(1)["x"] == 2


def test_between_sorts_the_rarest_stored_row_still_weighs_one(holding):
    buffer = holding(np.arange(8), sr.Rank(normalize="buffer"))
    buffer.sample(1)
    buffer.extend(x=[8, 9, 10])
    assert buffer.sample(8, replace=False).weights.max() == pytest.approx(1)


def test_r2d2_anchors_have_a_stride_and_a_max_and_mean_priority(make_buffer):
    buffer = make_buffer(64, STEP, priority=EXACT)
    buffer.extend(episode(0, 22), priority=1.0 * (np.arange(22) % 4 == 0))
    batch = buffer.sample_sequences(6, 8, burn_in=2, replace=False)

    errors = batch["obs"][:, 2:]  # Stands in for absolute TD errors; padding is zero.
    mean = errors.sum(axis=1) / batch.mask[:, 2:].sum(axis=1)
    buffer.update_priorities(batch.ids[:, 2], 0.9 * errors.max(axis=1) + 0.1 * mean)

    expected = {0: 6.65, 4: 10.65, 8: 14.65, 12: 18.65, 16: 20.75, 20: 20.95}
    batch = buffer.sample_sequences(10_000, 8, burn_in=2, beta=1)
    anchors = batch["obs"][:, 2]
    assert_distribution(anchors, expected)
    assert_allclose(batch.weights, [6.65 / expected[anchor] for anchor in anchors], rtol=1e-5)
