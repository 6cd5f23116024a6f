"""Small schemas and rows that the tests of the core share."""

import numpy as np

import shmreplay as sr

EXACT = sr.Proportional(alpha=1, eps=0)
NUMBER = {"x": sr.Field((), "int64")}
STEP = {
    "obs": sr.Field(),
    "reward": sr.Field(),
    "next_obs": sr.Field(),
    "terminated": sr.Field((), "bool"),
    "truncated": sr.Field((), "bool"),
}


def step(obs, reward=0, **changes):
    """One row, or one for each item of `obs`, that leads to `obs + 1`."""
    unset = np.zeros(np.shape(obs), bool)
    row = {"obs": obs, "reward": np.full(unset.shape, reward), "next_obs": np.add(obs, 1)}
    return {**row, "terminated": unset, "truncated": unset, **changes}


def episode(start, length, flag="terminated"):
    """Rows that observe `start`, `start + 1` and so on, with `flag` set on the last."""
    flags = {flag: np.arange(length) == length - 1} if flag else {}
    return step(start + np.arange(length), **flags)


def pairs(batch):
    return list(zip(batch["obs"].ravel().tolist(), batch["next_obs"].ravel().tolist(), strict=True))


def assert_distribution(draws, masses, chance=1e-4):
    """Chi-square test of `draws` against a mapping from each outcome to its relative mass."""
    from scipy import stats  # Not at the top, since the CUDA tests do without it.

    outcomes, counts = np.unique(draws, return_counts=True)
    seen = dict(zip(outcomes.tolist(), counts, strict=True))
    possible = {outcome: mass for outcome, mass in masses.items() if mass}
    assert set(seen) <= set(possible)
    expected = np.array(list(possible.values()), float)
    expected *= counts.sum() / expected.sum()
    assert expected.min() >= 5, "too few draws for this test"
    assert stats.chisquare([seen.get(outcome, 0) for outcome in possible], expected).pvalue > chance


NUMBERED = {"value": sr.Field(3, "int64"), "reward": sr.Field(), "done": sr.Field((), bool)}


def values_of(ids):
    """What the rows with these ids hold; zeros for padding."""
    return (np.asarray(ids)[..., None] + 1) * np.array([1, 2, 3])


def add_episode(buffer, length):
    ids = np.arange(length) + buffer.stats()["added"]
    added = buffer.extend(value=values_of(ids), reward=np.ones(length), done=ids == ids[-1])
    np.testing.assert_array_equal(added, ids)


def numbered_buffer(*episode_lengths, **options):
    buffer = sr.ReplayBuffer(4096, NUMBERED, seed=0, **options)
    for length in episode_lengths:
        add_episode(buffer, length)
    return buffer
