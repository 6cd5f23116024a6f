"""Names that stand for an observation, and names that only look as if they had a role."""

import numpy as np
import pytest
from support.rows import STEP, episode, step

import shmreplay as sr


def renamed(values, **names):
    return {names.get(name, name): value for name, value in values.items()}


def filled(make_buffer, **names):
    buffer = make_buffer(20, renamed(STEP, **names))
    buffer.extend(renamed(episode(0, 5), **names))
    return buffer


@pytest.mark.parametrize(
    "field", [sr.Field(1), sr.Frames(1), sr.Frames(1, compress=True)], ids=repr
)
@pytest.mark.parametrize("name", ["state", "states", "observation", "observations"])
def test_a_break_is_seen_under_any_usual_name_of_the_observation(make_buffer, name, field):
    buffer = make_buffer(
        8, {name: field, f"next_{name}": field, "reward": sr.Field(), "done": sr.Field()}
    )
    ids = buffer.extend(
        {name: [0, 1, 100], f"next_{name}": [1, 2, 101]}, reward=[1] * 3, done=[0] * 3
    )

    assert buffer.get(ids[:1], n_step=3, gamma=1).steps.tolist() == [2]


def test_beside_obs_a_state_is_any_other_field(make_buffer):
    buffer = make_buffer(8, STEP | {"state": sr.Field(mutable=True), "next_state": sr.Field()})
    buffer.extend(episode(0, 3), state=[0, 1, 100], next_state=[1, 2, 101])

    assert buffer.stats()["breaks"] == 0


ENDS = np.array([0, 0, 1, 0, 0, 1])
UNSET = np.zeros(6)
OBS = np.array([0, 1, 2, 10, 11, 12])
FOLLOWING_EPISODES = {
    "n_step": lambda buffer: buffer.sample(2, n_step=3, gamma=0.9),
    "sequences": lambda buffer: buffer.sample_sequences(2, 3),
    "starts": lambda buffer: buffer.sample_starts(),
    "future": lambda buffer: buffer.get([0], future=sr.Future()),
}


@pytest.fixture
def two_episodes(make_buffer):
    """They earn 1, 1, 1 and 100, 100, 100, beside the given fields."""

    def make(by_hand=False, **rows):
        rows = {name: np.asarray(value) for name, value in rows.items()}
        rows["reward"] = np.repeat([1, 100], 3)
        buffer = make_buffer(20, {name: sr.Field(x.shape[1:]) for name, x in rows.items()})
        for part in np.s_[:3], np.s_[3:]:
            buffer.extend({name: value[part] for name, value in rows.items()})
            if by_hand:
                buffer.end_episode()
        return buffer

    return make


def second_return(buffer):
    return buffer.get([1], n_step=3, gamma=1)["reward"].item()


@pytest.mark.parametrize(
    ("role", "name"),
    [
        *(("terminated", x) for x in ("terminals", "dones", "not_done", "isTerminal", "Done")),
        *(("truncated", x) for x in ("timeouts", "is_last", "truncations", "TimeLimit.truncated")),
    ],
)
@pytest.mark.parametrize(
    "call",
    [*FOLLOWING_EPISODES.values(), lambda buffer: buffer.writer(2, autoreset="next_step")],
    ids=[*FOLLOWING_EPISODES, "writer"],
)
def test_each_call_that_misses_a_flag_names_the_rename(make_buffer, role, name, call):
    buffer = filled(make_buffer, **{role: name})

    for _ in range(2):
        with pytest.raises(sr.SchemaError, match=f"'{name}' (to|as) '{role}'"):
            call(buffer)


@pytest.mark.parametrize("call", FOLLOWING_EPISODES.values(), ids=list(FOLLOWING_EPISODES))
@pytest.mark.parametrize(
    ("rows", "advice"),
    [
        ({"terminated": UNSET, "timeouts": ENDS}, "'timeouts' to 'truncated'"),
        ({"terminated": UNSET, "dones": ENDS}, "'dones' to 'truncated'"),
        ({"terminated": UNSET, "time_limit": ENDS}, "'time_limit' to 'truncated'"),
        ({"terminated": UNSET, "bad_masks": 1 - ENDS}, "opposite of 'bad_masks' as 'truncated'"),
        ({"terminated": UNSET, "episode_over": ENDS}, "'episode_over' to 'truncated'"),
        ({"terminated": UNSET, "timeouts": 255 * ENDS}, "'timeouts' to 'truncated'"),
        ({"truncated": UNSET, "terminals": [np.nan, 0, 1] * 2}, "'terminals' to 'terminated'"),
        ({"done": UNSET, "time_outs": ENDS}, "'time_outs' to 'truncated'"),
        ({"truncated": UNSET, "masks": 1 - ENDS}, "opposite of 'masks'"),
        ({"truncated": UNSET, "d": ENDS}, "'d' to 'terminated'"),
        ({"done": UNSET, "episode_starts": np.roll(ENDS, 1)}, "in the row that ends an episode"),
        ({"done": UNSET, "obs": OBS, "next_observation": OBS + 1}, "to 'next_obs'"),
        ({"done": UNSET, "state": OBS, "next_obs": OBS + 1}, "'next_obs' to 'next_state'"),
        ({"done": UNSET, "obs": OBS, "nextObs": OBS + 1}, "'nextObs' to 'next_obs'"),
    ],
)
def test_episodes_that_would_run_together_are_refused(two_episodes, call, rows, advice):
    with pytest.raises(sr.SchemaError, match=advice):
        call(two_episodes(**rows))


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(
    "rows",
    [
        {"truncated": UNSET, "masks": 1 - ENDS},
        {"truncated": UNSET, "mask": 1 - ENDS[:, None]},
        {"truncated": UNSET, "discount": 0.99 * (1 - ENDS)},
        {"truncated": UNSET, "terminals": ENDS},
        {"truncated": np.zeros((6, 2)), "masks": 1 - np.c_[ENDS, ENDS]},
        {"done": ENDS, "timeouts": ENDS},
    ],
)
def test_a_discount_that_would_be_wrong_is_refused(two_episodes, rows, by_hand):
    with pytest.raises(sr.SchemaError, match=f"{list(rows)[1]!r} has no role, so the discount"):
        two_episodes(by_hand, **rows).sample(1, gamma=0.9)


@pytest.mark.parametrize(
    ("first", "later"),
    [
        *(("obs", x) for x in ("obs_next", "obs2", "new_obs", "observation_next", "Next_Obs")),
        *[("avail", "avail_next"), ("state", "state_"), ("obs0", "obs1"), ("obs_t", "obs_tp1")],
        *[("s", "s2"), ("observations", "new_state")],
    ],
)
def test_a_next_field_under_another_name_is_refused_where_it_would_be_stale(
    two_episodes, first, later
):
    buffer = two_episodes(done=ENDS, **{first: OBS, later: OBS + 1})

    with pytest.raises(sr.SchemaError, match=f"Rename '{later}' to 'next_{first}'"):
        buffer.sample(2, n_step=3, gamma=0.9)
    assert buffer.get([1], gamma=0.9)[later] == 2
    assert buffer.sample_sequences(2, None, by="episode")[later].shape == (2, 3)


def test_a_wrong_row_that_comes_later_is_noticed(two_episodes):
    buffer = two_episodes(truncated=ENDS, masks=UNSET + 1)
    assert second_return(buffer) == 2

    buffer.add(reward=0, truncated=0, masks=0)

    with pytest.raises(sr.SchemaError, match="opposite of 'masks'"):
        second_return(buffer)


def test_one_call_of_end_episode_does_not_excuse_the_ends_that_it_missed(two_episodes):
    buffer = two_episodes(terminated=UNSET, timeouts=ENDS)
    buffer.end_episode()

    with pytest.raises(sr.SchemaError, match="'timeouts'"):
        second_return(buffer)


def test_gamma_without_a_reward_names_the_rename(make_buffer):
    with pytest.raises(ValueError, match="Rename 'rewards' to 'reward'"):
        filled(make_buffer, reward="rewards").sample(2, gamma=0.9)


def test_a_flag_for_starts_in_place_of_ends_is_refused(two_episodes):
    with pytest.raises(sr.SchemaError, match="in the row that ends an episode"):
        two_episodes(is_first=np.roll(ENDS, 1)).sample_sequences(1, 2)


@pytest.mark.parametrize(
    "rows",
    [
        {"terminated": UNSET, "truncated": ENDS, "dones": ENDS, "timeouts": ENDS},
        {"truncated": ENDS, "masks": np.eye(6, 4)},
        {"truncated": ENDS, "mask": np.eye(6, 4)},
        {"terminated": ENDS, "masks": 1 - np.roll(ENDS, 2)},
        {"terminated": ENDS, "timeout": OBS * 1.5},
        {"truncated": ENDS, "term": OBS - 4},
        {"done": ENDS, "is_first": np.roll(ENDS, 1), "is_last": ENDS},
        {"done": ENDS, "obs": OBS, "next_observation": OBS + 1},
        {"done": ENDS, "obs": OBS, "obs2": np.eye(6)},
        {"by_hand": True, "terminated": UNSET, "timeouts": ENDS},
        {"by_hand": True, "done": UNSET, "obs": OBS, "next_state": OBS + 1},
    ],
)
def test_a_correct_program_passes_whatever_its_names(two_episodes, rows):
    buffer = two_episodes(**rows)

    assert second_return(buffer) == 2
    assert sorted(buffer.sample_starts().ids.tolist()) == [0, 3]


def test_calls_that_do_not_miss_the_role_pass(two_episodes):
    by_hand = two_episodes(True, terminals=ENDS, timeouts=UNSET)
    assert by_hand.sample_sequences(2, None, by="episode")["reward"].shape == (2, 3)

    timed = two_episodes(terminated=UNSET, timeouts=ENDS)
    assert timed.get([2], gamma=0.5).discount == 0.5
    assert len(timed.sample(2).ids) == 2 and len(timed.latest().ids) == 6


def test_dreamers_fields_pass_in_windows_that_cross_episodes(two_episodes):
    buffer = two_episodes(is_first=np.roll(ENDS, 1), is_last=ENDS, is_terminal=ENDS)

    batch = buffer.sample_sequences(1, 6, cross_episodes=True, pad=False)

    assert batch["is_last"].tolist() == [ENDS.tolist()]


def test_a_stored_buffer_with_such_names_opens(two_episodes, tmp_path):
    two_episodes(terminated=UNSET, timeouts=ENDS).save(tmp_path / "rows.npz")

    with sr.ReplayBuffer.load(tmp_path / "rows.npz") as loaded:
        assert loaded.latest()["timeouts"].tolist() == ENDS.tolist()


@pytest.mark.parametrize(
    "call",
    [*FOLLOWING_EPISODES.values(), lambda b: b.sample_sequences(2, 3, cross_episodes=True)],
    ids=[*FOLLOWING_EPISODES, "across"],
)
def test_mostly_breaks_are_refused_for_as_long_as_they_are_stored(make_buffer, call):
    buffer = make_buffer(32, STEP)
    buffer.extend(step(10 * np.arange(200)))

    assert buffer.sample(4, gamma=1).steps.tolist() == [1] * 4
    with pytest.raises(sr.SchemaError, match=r"most rows are breaks.*writer"):
        call(buffer)

    buffer.clear()
    ids = buffer.extend(episode(0, 5))
    assert buffer.get(ids[:1], n_step=3, gamma=1).steps == 3


@pytest.mark.parametrize(
    "rows", [step(10 * np.arange(3)), step(10 * np.arange(30), terminated=np.ones(30))]
)
def test_a_few_breaks_and_episodes_of_one_step_pass(make_buffer, rows):
    buffer = make_buffer(32, STEP)
    buffer.extend(rows)

    assert buffer.sample(4, n_step=3, gamma=1).steps.tolist() == [1] * 4
