"""`pad=False`, and episodes that are too long for their ring."""

import numpy as np
import pytest
from support.rows import EXACT, STEP, assert_distribution, episode, step

import shmreplay as sr

DRAWS = 20_000


@pytest.fixture
def buffer(make_buffer):
    """Episodes that observe 0 to 1, 10 to 14 and 20 to 27; priorities count their steps."""
    buffer = make_buffer(100, STEP, priority=EXACT)
    for start, length in ((0, 2), (10, 5), (20, 8)):
        buffer.extend(episode(start, length), priority=1 + np.arange(length))
    return buffer


@pytest.mark.parametrize(
    ("options", "masses"),
    [
        ({}, {obs: obs % 10 + 1 for obs in (11, 12, 21, 22, 23, 24, 25)}),
        ({"latest": 100}, dict.fromkeys((11, 12, 21, 22, 23, 24, 25), 1)),
        ({"by": "episode"}, {11: 1 / 3, 12: 1 / 3} | dict.fromkeys(range(21, 26), 1 / 6)),
        (
            {"by": "episode", "cross_episodes": True},
            dict.fromkeys(range(10, 13), 1 / 3) | dict.fromkeys(range(20, 26), 1 / 6),
        ),
        (
            {"cross_episodes": True},
            {obs: obs % 10 + 1 for obs in (1, *range(10, 15), *range(20, 26))},
        ),
    ],
    ids=["priority", "uniform", "episode", "episode_crossing", "crossing"],
)
def test_whole_windows_keep_the_chances_that_they_have_among_themselves(buffer, options, masses):
    batch = buffer.sample_sequences(DRAWS, 3, burn_in=1, pad=False, **options)

    assert batch.mask.all()
    assert_distribution(batch["obs"][:, 1], masses)


def test_one_whole_window_among_many_rows_is_found(make_buffer):
    buffer = make_buffer(50_000, STEP)
    buffer.extend(step(np.zeros(49_000), terminated=np.ones(49_000)))
    buffer.extend(episode(7, 4))

    assert buffer.sample_sequences(3, 4, pad=False)["obs"].tolist() == [[7, 8, 9, 10]] * 3


@pytest.mark.parametrize("by", ["step", "episode"])
def test_without_a_whole_window_the_error_says_what_to_change(buffer, by):
    with pytest.raises(sr.EmptyError, match=r"9 steps.*length.*pad=True"):
        buffer.sample_sequences(1, 8, burn_in=1, by=by, pad=False)


def test_the_error_names_a_cause_that_is_not_the_windows_length(buffer, make_buffer):
    with pytest.raises(sr.EmptyError, match="Raise latest"):
        buffer.sample_sequences(1, 4, latest=2, pad=False)
    buffer.update_priorities(buffer.ids(), np.zeros(15))
    with pytest.raises(sr.EmptyError, match="priority above 0"):
        buffer.sample_sequences(1, 2, pad=False)
    unfinished = make_buffer(10, STEP)
    unfinished.extend(step(np.arange(5)))
    with pytest.raises(sr.EmptyError, match="no finished episodes"):
        unfinished.sample_sequences(1, 2, by="episode", pad=False)


def test_whole_episodes_cannot_go_without_padding(buffer):
    with pytest.raises(ValueError, match=r"length=None.*pad=False"):
        buffer.sample_sequences(1, None, by="episode", pad=False)


def play(buffer, lengths, steps):
    """One env for each of `lengths`, whose episodes all have that length."""
    writer = buffer.writer(len(lengths), autoreset=None)
    for t in range(steps):
        writer.add(done=(t + 1) % np.array(lengths) == 0)
    return buffer


@pytest.mark.parametrize("steps", [1000, 1300, 1650, 1990])
def test_whole_episodes_are_refused_if_the_ring_loses_the_long_ones(make_buffer, steps):
    buffer = play(make_buffer(100_000, {"done": sr.Field((), bool)}), [100, 1000] * 64, steps)

    for _ in range(2):
        with pytest.raises(ValueError, match=r"128 envs.*steps.*capacity of 100,000"):
            buffer.sample_sequences(4, None, by="episode")


@pytest.mark.parametrize("capacity", [1500, 2000, 4000])
def test_with_a_length_long_episodes_are_as_likely_as_short_ones(make_buffer, capacity):
    buffer = make_buffer(capacity, {"long": sr.Field((), bool), "done": sr.Field((), bool)})
    writer, shares = buffer.writer(16, autoreset=None), []
    for t in range(660):  # Each env has episodes of 10 and 100 steps in turn.
        phase = (t + 7 * np.arange(16)) % 110
        writer.add(long=phase >= 10, done=(phase == 9) | (phase == 109))
        if t >= 440:
            shares.append(buffer.sample_sequences(64, 4, by="episode")["long"][:, 0].mean())

    assert np.mean(shares) == pytest.approx(0.5, abs=0.02)


def test_a_full_buffer_without_a_whole_episode_does_not_ask_for_more_rows(make_buffer):
    buffer = play(make_buffer(100_000, {"done": sr.Field((), bool)}), [500] * 256, 1100)

    with pytest.raises(sr.EmptyError, match=r"256 envs.*steps.*capacity of 100,000") as error:
        buffer.sample_sequences(4, None, by="episode")

    assert "Add some" not in str(error.value)


def test_episodes_that_fit_are_not_refused_although_an_env_pauses(make_buffer):
    buffer = make_buffer(10_000, {"done": sr.Field((), bool)})
    for _ in range(6):
        buffer.add(done=False)
        play(buffer, [20, 200] * 8, 200).sample_sequences(4, None, by="episode")
