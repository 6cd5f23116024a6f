"""Where episodes end, and what n-step windows and sequences make of that."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.rows import EXACT, NUMBER, STEP, episode, pairs, step

import shmreplay as sr


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(
    ("flag", "discounts"), [("truncated", [0.125, 0.25, 0.5]), ("terminated", [0, 0, 0])]
)
def test_n_step_stops_at_the_end_of_the_episode(make_buffer, together, flag, discounts):
    buffer = make_buffer(8, STEP)
    rows = step(np.arange(4), np.array([1, 2, 4, 100]), **{flag: np.arange(4) == 2})
    if together:
        ids = buffer.extend(rows)
    else:
        ids = [buffer.add({name: rows[name][index] for name in rows}) for index in range(4)]

    batch = buffer.get(ids[:3], n_step=3, gamma=0.5)

    assert batch["reward"].tolist() == [3, 4, 4]
    assert batch.discount.tolist() == discounts
    assert batch.steps.tolist() == [3, 2, 1]
    assert pairs(batch) == [(0, 3), (1, 3), (2, 3)]
    assert batch[flag].all()
    assert buffer.get(ids)[flag].tolist() == [False, False, True, False]


def test_no_window_joins_the_newest_row_to_the_oldest(make_buffer):
    buffer = make_buffer(8, STEP)
    buffer.extend(episode(0, 11, flag=None))

    batch = buffer.get(buffer.ids(), n_step=3, gamma=1)
    windows = buffer.sample_sequences(200, 3, burn_in=2, cross_episodes=True)

    assert pairs(batch) == [(obs, min(obs + 3, 11)) for obs in range(3, 11)]
    expected = windows["obs"][:, 2:3] + np.arange(-2, 3)
    assert_array_equal(windows.mask, (expected >= 3) & (expected <= 10))
    assert_array_equal(windows["obs"], expected * windows.mask)


@pytest.mark.parametrize("name", ["done", "terminated"])
@pytest.mark.parametrize(
    ("dtype", "unset", "value"),
    [
        ("float32", -0.0, 0.5),
        ("float16", -0.0, -1),
        ("float64", 0, 1e-300),
        ("int64", 0, 2**40),
        ("int16", 0, -(2**15)),
    ],
)
def test_any_non_zero_flag_is_set(make_buffer, name, dtype, unset, value):
    buffer = make_buffer(4, {"reward": sr.Field(), name: sr.Field((), dtype)})
    ids = buffer.extend({"reward": [1, 2, 4], name: np.array([unset, value, unset], dtype)})
    batch = buffer.get(ids, n_step=3, gamma=1)
    assert batch["reward"].tolist() == [3, 2, 4]
    assert batch.discount.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int64", "uint64", "float16", "float32", "float64"]
)
def test_rewards_of_any_dtype_are_summed(make_buffer, dtype):
    buffer = make_buffer(4, {"reward": sr.Field((), dtype), "truncated": sr.Field()})
    value = 1 if dtype == "bool" else 100
    ids = buffer.extend(reward=[value] * 3, truncated=[0] * 3)
    for n_step, total in ((1, 1), (3, 1.75)):
        batch = buffer.get(ids[:1], n_step=n_step, gamma=0.5)
        expected = np.array([value * total], dtype if "float" in dtype else "float32")
        assert_array_equal(batch["reward"], expected, strict=True)
        assert_array_equal(batch.discount, np.float32([0.5**n_step]), strict=True)


@pytest.mark.parametrize(
    ("reward", "flag", "discounts"),
    [
        ((2,), (2,), [[0, 0.5], [0, 0]]),
        ((), (2,), [0.5, 0]),
        ((1,), (2,), [[0.5], [0]]),
        ((2, 1), (2,), [[[0], [0.5]], [[0], [0]]]),
        ((2,), (), [[0.5, 0.5], [0, 0]]),
    ],
)
def test_discount_is_shaped_like_the_reward(make_buffer, reward, flag, discounts):
    buffer = make_buffer(4, {"reward": sr.Field(reward), "done": sr.Field(flag, "bool")})
    ids = buffer.extend(reward=np.ones((2, *reward)), done=[[1, 0], [1, 1]] if flag else [0, 1])
    assert buffer.get(ids, gamma=0.5).discount.tolist() == discounts


def test_an_episode_ends_where_every_agent_has_either_flag(make_buffer):
    buffer = make_buffer(8, dict.fromkeys(["reward", "terminated", "truncated"], sr.Field(2)))
    ids = buffer.extend(
        reward=[[1, 10], [0, 20], [100, 100]],
        terminated=[[1, 0], [1, 0], [0, 0]],
        truncated=[[0, 0], [0, 1], [0, 0]],
    )
    batch = buffer.get(ids[:1], n_step=5, gamma=0.5)
    assert batch["reward"].tolist() == [[1, 20]]
    assert batch.discount.tolist() == [[0, 0.25]]


def test_a_flag_without_an_agent_axis_counts_for_every_agent(make_buffer):
    fields = {"reward": sr.Field(2), "terminated": sr.Field(2), "truncated": sr.Field()}
    buffer = make_buffer(8, fields)
    ids = buffer.extend(
        reward=np.ones((3, 2)), terminated=[[1, 0], [1, 0], [0, 0]], truncated=[0, 1, 0]
    )
    assert buffer.get(ids[:1], n_step=3, gamma=0.5).discount.tolist() == [[0, 0.25]]


def test_every_next_field_comes_from_the_last_step(make_buffer):
    buffer = make_buffer(4, {**STEP, "action": sr.Field(), "next_action": sr.Field()})
    ids = buffer.extend(episode(0, 3) | {"action": [5, 6, 7], "next_action": [6, 9, 8]})
    batch = buffer.get(ids, n_step=2, gamma=1)
    assert batch["action"].tolist() == [5, 6, 7]
    assert batch["next_action"].tolist() == [9, 8, 8]
    assert buffer.stats()["breaks"] == 0


@pytest.mark.parametrize(("restart", "breaks"), [(2, 0), (50, 1)], ids=["end_episode", "break"])
def test_an_unflagged_end_bootstraps_and_alters_no_flag(make_buffer, restart, breaks):
    buffer = make_buffer(8, STEP)
    ids = buffer.extend(episode(0, 2, flag=None))
    if not breaks:
        buffer.end_episode()
        buffer.end_episode()
    buffer.add(step(restart))

    batch = buffer.get(ids, n_step=3, gamma=0.5)

    assert batch.discount.tolist() == [0.25, 0.5]
    assert not batch["truncated"].any() and not batch["terminated"].any()
    assert (buffer.stats()["episodes"], buffer.stats()["breaks"]) == (1, breaks)
    assert buffer.sample_starts()["obs"].tolist() == [0, restart]


def test_a_nan_observation_is_no_break(make_buffer):
    buffer = make_buffer(8, STEP)
    buffer.extend(step(np.full(3, np.nan)))
    assert buffer.stats()["breaks"] == 0


@pytest.mark.parametrize(
    "read",
    [lambda b: b.sample(4, n_step=2, gamma=1), lambda b: b.sample_sequences(4, 2)],
    ids=["n-step", "sequences"],
)
def test_mostly_breaks_are_refused_when_links_are_used(make_buffer, read):
    buffer = make_buffer(256, STEP)
    buffer.extend(step(10 * np.arange(200)))
    buffer.sample(4, gamma=1)

    for _ in range(2):
        with pytest.raises(sr.SchemaError, match="next_obs"):
            read(buffer)


def test_the_episode_of_a_closed_handle_stays_unfinished(make_buffer):
    buffer = make_buffer(8, STEP)
    with sr.ReplayBuffer.attach(buffer.name) as other:
        ids = other.extend(episode(0, 2, flag=None))
    buffer.add(step(2))

    assert buffer.stats()["episodes"] == 0
    assert buffer.get(ids, n_step=3, gamma=1).steps.tolist() == [2, 1]
    with pytest.raises(sr.EmptyError):
        buffer.sample_sequences(1, None, by="episode")


def test_next_step_autoreset_drops_the_row_after_a_flag(make_buffer):
    buffer = make_buffer(16, STEP)
    writer = buffer.writer(2, autoreset="next_step")
    shown = np.array([[0, 1, 2, 100, 101], [10, 11, 12, 13, 14]]).T

    ids = np.array(
        [
            writer.add(step(shown[t], next_obs=shown[t + 1], terminated=[t == 1, 0]))
            for t in range(4)
        ]
    )

    assert ids[2, 0] == -1 and len(buffer) == 7
    assert pairs(buffer.get(ids[[0, 1, 3], 0])) == [(0, 1), (1, 2), (100, 101)]
    assert pairs(buffer.get(ids[:, 1])) == [(10, 11), (11, 12), (12, 13), (13, 14)]


def test_end_episode_keeps_the_row_after_a_flag(make_buffer):
    writer = make_buffer(16, STEP).writer(2, autoreset="next_step")
    writer.add(step(np.zeros(2), truncated=[True, True]))
    writer.end_episode([1])
    assert (writer.add(step(np.ones(2))) >= 0).tolist() == [False, True]


def test_autoreset_must_be_chosen(make_buffer):
    with pytest.raises(TypeError, match="autoreset"):
        make_buffer(4, STEP).writer(2)


@pytest.mark.parametrize(
    "env_ids", [[0, 3], [-1, 0], [1, 1], [0.5, 1], [True, False], [0], "01"], ids=repr
)
def test_bad_env_ids_store_nothing(make_buffer, env_ids):
    buffer = make_buffer(4, NUMBER)
    with pytest.raises((ValueError, TypeError)):
        buffer.writer(3, autoreset=None).add(x=[1, 2], env_ids=env_ids)
    assert len(buffer) == 0


@pytest.mark.parametrize("by", ["step", "episode"])
def test_windows_never_mix_episodes_or_envs(make_buffer, by):
    buffer = make_buffer(23, STEP, priority=EXACT)
    lengths = np.array([2, 3, 5])
    writers = [buffer.writer(1, autoreset=None) for _ in lengths]
    for time in range(40):
        for env, (writer, length) in enumerate(zip(writers, lengths, strict=True)):
            writer.add(step(1000 * env + time, terminated=(time + 1) % length == 0))
        if time < 2:
            continue
        batch = buffer.sample_sequences(32, 3, by=by)
        env, anchor = np.divmod(batch["obs"][:, :1].astype(int), 1000)
        times = anchor + np.arange(3)
        real = (times // lengths[env] == anchor // lengths[env]) & (times <= time)
        assert_array_equal(batch.mask, real)
        assert_array_equal(batch["obs"], (1000 * env + times) * real)


def test_latest_counts_the_episodes_that_finished_last(make_buffer):
    buffer = make_buffer(32, STEP)
    slow = buffer.writer(1, autoreset=None)
    slow.add(step(100))
    buffer.extend(episode(0, 2))
    buffer.extend(episode(10, 3))
    slow.add(step(101, terminated=True))
    buffer.add(step(20))
    for latest, starts in ((1, {100}), (2, {100, 10}), (9, {100, 10, 0})):
        batch = buffer.sample_sequences(100, None, by="episode", latest=latest)
        assert set(batch["obs"][:, 0]) == starts
