"""`Future` and `Hindsight`: which later row is chosen, and what is made of it."""

import pickle
from functools import partial

import numpy as np
import pytest
from support.processes import Child, wait_until
from support.rows import EXACT, STEP, assert_distribution, episode, step

import shmreplay as sr

DRAWS = 20_000
GOALS = {"achieved_goal": sr.Field(), "desired_goal": sr.Field()}
GOAL_STEP = STEP | {"obs": GOALS, "next_obs": GOALS}

stored_ends = partial(sr.Hindsight, terminated="stored")


def goal_steps(positions, ends):
    """Each step achieves its position plus one, and never what it desires."""
    rows = step(positions, reward=-99, terminated=ends)
    wanted = np.full(np.shape(positions), -1)
    return rows | {
        x: {"achieved_goal": rows[x], "desired_goal": wanted} for x in ("obs", "next_obs")
    }


def distance(achieved, desired, info):
    assert info is None
    return achieved - desired


@pytest.fixture
def interleaved(make_buffer):
    """Two envs in a ring that has wrapped. The first's steps 2 to 9 are one episode's last rows."""
    buffer = make_buffer(20, GOAL_STEP)
    writer = buffer.writer(2, autoreset=None)
    ids = [writer.add(goal_steps(np.array([t, 100 + t]), [t == 9, False])) for t in range(12)]
    return buffer, np.array(ids)[:, 0]


@pytest.mark.parametrize(
    ("future", "masses"),
    [
        (sr.Future(), dict.fromkeys(range(6), 1)),
        (sr.Future(discount=0.7), {k: 0.3 * 0.7**k for k in range(5)} | {5: 0.7**5}),
    ],
    ids=["uniform", "geometric"],
)
def test_offsets_follow_their_distribution_up_to_the_episodes_end(interleaved, future, masses):
    buffer, ids = interleaved

    batch = buffer.get(np.full(DRAWS, ids[4]), future=future)

    assert_distribution(batch.offset, masses)
    assert batch.offset.dtype == np.int64
    assert np.array_equal(batch.future["obs"]["achieved_goal"], 4 + batch.offset)


@pytest.mark.parametrize(
    ("options", "offset"),
    [({"steps": 0}, 0), ({"steps": 2**62}, 5), ({"discount": 0}, 0), ({"discount": 1}, 5)],
)
def test_the_extremes_give_the_row_itself_or_the_newest(interleaved, options, offset):
    buffer, ids = interleaved

    batch = buffer.get([[ids[4]] * 3] * 2, future=sr.Future(["reward"], **options))

    assert batch.offset.tolist() == [[offset] * 3] * 2 and list(batch.future) == ["reward"]


@pytest.mark.parametrize(
    ("strategy", "goals"), [("future", range(5, 11)), ("episode", range(3, 11))]
)
def test_goals_are_uniform_over_the_stored_rows_that_the_strategy_names(
    interleaved, strategy, goals
):
    buffer, ids = interleaved

    batch = buffer.get(
        np.full(DRAWS, ids[4]), hindsight=stored_ends(distance, share=1, strategy=strategy)
    )

    assert_distribution(batch["obs"]["desired_goal"], dict.fromkeys(goals, 1))
    assert np.array_equal(batch["reward"], 5 - batch["next_obs"]["desired_goal"])
    assert (buffer.latest()["obs"]["desired_goal"] == -1).all()


def test_every_step_of_a_transition_is_rewarded_for_the_new_goal(interleaved):
    buffer, ids = interleaved
    her = stored_ends(distance, share=1, strategy="final")

    batch = buffer.get(ids[[4, 8]], n_step=3, gamma=0.5, hindsight=her)

    assert batch["reward"].tolist() == [-5 - 4 / 2 - 3 / 4, -1 - 0 / 2]
    assert batch.discount.tolist() == [1 / 8, 0]


def test_relabelled_rows_are_spread_evenly(interleaved):
    batch = interleaved[0].sample(256, hindsight=stored_ends(distance))

    assert batch.relabelled.sum() in (204, 205)
    assert set(batch.relabelled.reshape(-1, 16).sum(axis=1)) <= {12, 13}
    assert np.array_equal(batch["reward"] == -99, ~batch.relabelled)


@pytest.mark.parametrize(("shares", "share"), [([1, 1], 0.5), ([4, 1], 0.8), ([3, 1], 0.5)])
def test_each_buffer_of_a_mix_has_its_share_relabelled(interleaved, shares, share):
    mix = sr.Mix([interleaved[0]] * 2, shares)

    batch = mix.sample(200, hindsight=stored_ends(distance, share=share))

    assert [batch.relabelled[batch.source == n].mean() for n in (0, 1)] == [share, share]
    assert np.array_equal(batch["reward"] == -99, ~batch.relabelled)


def test_long_transitions_are_rewarded_and_cost_by_their_length_not_by_n_step(make_buffer):
    buffers = [make_buffer(1_000_000, GOAL_STEP) for _ in range(2)]
    for buffer, length in zip(buffers, (5, 40), strict=True):
        buffer.extend(goal_steps(np.arange(length), np.arange(length) == length - 1))
    hindsight = stored_ends(distance, share=1, strategy="final")

    batch = sr.Mix(buffers).sample(4096, n_step=10**9, gamma=1, hindsight=hindsight)

    left = np.where(batch.source, 40, 5) - batch["obs"]["achieved_goal"]
    assert np.array_equal(batch["reward"], -left * (left - 1) / 2)


def test_a_goal_that_would_wrap_is_refused(make_buffer):
    goals = {"achieved_goal": sr.Field((), "int64"), "desired_goal": sr.Field((), "int8")}
    buffer = make_buffer(4, GOAL_STEP | {"obs": goals, "next_obs": goals})

    with pytest.raises(sr.SchemaError, match="declare them alike"):
        buffer.sample(1, hindsight=stored_ends(distance))


def test_goals_may_be_images_and_nested(make_buffer):
    goal = {"image": sr.Frames((2, 3), compress=True), "place": sr.Field(2)}
    buffer = make_buffer(8, {"reward": sr.Field(), "next_obs": {"got": goal, "want": goal}})
    got = {"image": np.arange(18).reshape(3, 2, 3), "place": np.arange(6).reshape(3, 2)}
    ids = buffer.extend(
        reward=[9] * 3, next_obs={"got": got, "want": {k: 0 * v for k, v in got.items()}}
    )

    def reward(achieved, desired, info):
        return (achieved["image"] == desired["image"]).all(axis=(1, 2))

    her = sr.Hindsight(reward, share=1, strategy="final", achieved="got", desired="want")
    batch = buffer.get(ids, hindsight=her)

    assert batch["reward"].tolist() == [0, 0, 1]
    assert batch["next_obs"]["want"]["place"].tolist() == [[4, 5]] * 3


def test_the_index_keeps_up_with_episodes_of_any_length_through_many_laps(make_buffer):
    buffer, rng = make_buffer(3000, STEP), np.random.default_rng(0)
    for length in rng.choice([1, 2, 7, 60, 1100, 4000], 60):
        start = buffer.stats()["added"]
        buffer.extend(episode(start, length))
        batch = buffer.get(np.arange(start, start + length)[-3000:], future=sr.Future(steps=10**6))

        assert (batch.future["obs"] == start + length - 1).all()


@pytest.mark.parametrize("strategy", ["future", "episode"])
def test_goals_come_from_the_own_episode_while_a_writer_laps_the_ring(make_buffer, strategy):
    buffer = make_buffer(600, GOAL_STEP, priority=EXACT)

    def write():
        writer = buffer.writer(4, autoreset=None)
        for t in range(10**6):
            writer.add(goal_steps(t % 5000 + 10_000 * np.arange(4), [t % 50 == 49] * 4))

    with Child(write):
        wait_until(lambda: len(buffer) == 600)
        laps = buffer.stats()["added"] + 20 * 600
        while buffer.stats()["added"] < laps:
            her, future = stored_ends(distance, share=1, strategy=strategy), sr.Future()
            batch = buffer.sample(64, n_step=2, gamma=1, hindsight=her, future=future)
            own, goal = batch["obs"]["achieved_goal"], batch["obs"]["desired_goal"] - 1
            assert np.array_equal(own // 50, goal // 50)
            assert np.array_equal(batch["reward"], (own - goal) * batch.steps + batch.steps - 1)
            assert np.array_equal(batch.future["obs"]["achieved_goal"], own + batch.offset)


def test_a_batch_pickles_with_its_new_attributes(interleaved):
    batch = interleaved[0].sample(8, future=sr.Future(), hindsight=stored_ends(distance))

    np.testing.assert_equal(pickle.loads(pickle.dumps(batch)).to_dict(), batch.to_dict())


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (lambda: {"future": sr.Future(steps=1, discount=0.5)}, "steps and discount"),
        (lambda: {"future": sr.Future(steps=-1)}, "steps"),
        (lambda: {"future": sr.Future(discount=1.5)}, "discount"),
        (lambda: {"future": sr.Future(["goal"])}, "goal"),
        (lambda: {"future": 3}, "Future"),
        (lambda: {"hindsight": distance}, "Hindsight"),
        (lambda: {"hindsight": sr.Hindsight(0.0)}, "reward"),
        (lambda: {"hindsight": stored_ends(distance, share=80)}, "share"),
        (lambda: {"hindsight": stored_ends(distance, strategy="last")}, "strategy"),
        (lambda: {"hindsight": stored_ends(distance, achieved="got")}, "achieved="),
        (lambda: {"hindsight": stored_ends(lambda *_: 0.0)}, "reward function.*each"),
        (lambda: {"hindsight": sr.Hindsight(distance, terminated=True)}, "terminated"),
    ],
)
def test_a_bad_argument_is_named(interleaved, options, named):
    with pytest.raises(ValueError, match=named):
        interleaved[0].sample(8, **options())


@pytest.mark.parametrize(("share", "size"), [(0.29, 100), (0.8, 1), (0.01, 32), (0.5, 3)])
def test_the_relabelled_share_is_right_in_the_long_run(interleaved, share, size):
    her = stored_ends(distance, share=share)

    counts = [interleaved[0].sample(size, hindsight=her).relabelled.sum() for _ in range(1000)]

    low, rest = divmod(round(share * size, 9), 1)
    if rest:
        assert_distribution(counts, {low: 1 - rest, low + 1: rest})
    else:
        assert set(counts) == {low}


def reached(achieved, desired, info):
    return achieved == desired


@pytest.mark.parametrize("keys", [None, ["obs", "reward"]])
@pytest.mark.parametrize("terminated", [reached, lambda a, b, _: bool(np.all(a == b))])
@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_the_new_goal_decides_where_a_transition_ends(interleaved, strategy, terminated, keys):
    buffer, ids = interleaved
    her = sr.Hindsight(distance, strategy=strategy, terminated=terminated)

    batch = buffer.get(ids[2:10].repeat(30), n_step=3, gamma=0.5, hindsight=her, keys=keys)

    for place in range(len(batch.ids)):
        start, goal = (int(batch["obs"][name][place]) for name in GOALS)
        steps = min(3, 10 - start)
        ends, total = start + steps == 10, -99 * (2 - 0.5 ** (steps - 1))
        if batch.relabelled[place]:
            ends = start < goal <= start + steps
            steps = goal - start if ends else steps
            total = sum(0.5**k * (start + k + 1 - goal) for k in range(steps))
        assert (batch.steps[place], batch["reward"][place]) == (steps, total)
        assert batch.discount[place] == (0 if ends else 0.5**steps)
        if not keys:
            assert batch["terminated"][place] == ends
            assert batch["next_obs"]["achieved_goal"][place] == start + steps


def test_single_steps_that_reach_their_new_goal_are_terminated(interleaved):
    her = sr.Hindsight(distance, share=1, strategy="episode", terminated=reached)

    batch = interleaved[0].sample(500, hindsight=her)

    assert np.array_equal(batch["terminated"], batch["reward"] == 0) and batch["terminated"].any()


def test_each_agent_is_terminated_by_its_own_goal(make_buffer):
    goals = dict.fromkeys(GOALS, sr.Field(2))
    buffer = make_buffer(4, {"next_obs": goals, "reward": sr.Field(2), "done": sr.Field(2, bool)})
    places, zeros = [[1, 1], [1, 2]], np.zeros((2, 2))
    ids = buffer.extend(next_obs=dict.fromkeys(GOALS, places), reward=zeros, done=zeros)
    her = sr.Hindsight(distance, share=1, strategy="final", terminated=reached)

    batch = buffer.get(ids, gamma=0.5, hindsight=her)

    assert batch.discount.tolist() == [[0, 0.5], [0, 0]]


@pytest.mark.parametrize("keys", [None, ["obs"]])
def test_a_stored_end_under_a_new_goal_is_refused_until_it_is_decided(interleaved, keys):
    buffer, ids = interleaved
    options = {"n_step": 2, "gamma": 1, "keys": keys, "hindsight": sr.Hindsight(distance, share=1)}

    assert buffer.get(ids[2:8], **options).relabelled.all()
    with pytest.raises(ValueError, match=r"terminated=.*'stored'"):
        buffer.get(ids[8], **options)
