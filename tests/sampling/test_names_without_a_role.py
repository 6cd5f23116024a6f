"""Names that stand for an observation, and names that only look as if they had a role."""

import numpy as np
import pytest
from support.rows import STEP, episode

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


@pytest.mark.parametrize(
    ("role", "name"),
    [
        *(
            ("terminated", name)
            for name in ("terminals", "dones", "not_done", "is_terminal", "Done")
        ),
        *(("truncated", name) for name in ("timeouts", "is_last", "truncations")),
    ],
)
@pytest.mark.parametrize(
    "call",
    [
        lambda buffer: buffer.sample(2, gamma=0.9),
        lambda buffer: buffer.sample_sequences(2, 3),
        lambda buffer: buffer.sample_starts(),
        lambda buffer: buffer.get([0], future=sr.Future()),
        lambda buffer: buffer.writer(2, autoreset="next_step"),
    ],
    ids=["gamma", "sequences", "starts", "future", "writer"],
)
def test_the_first_call_that_misses_a_flag_names_the_rename(make_buffer, role, name, call):
    buffer = filled(make_buffer, **{role: name})

    with pytest.warns(UserWarning, match=f"'{name}' (to|as) '{role}'") as caught:
        call(buffer), call(buffer)

    assert len(caught) == 1 and caught[0].filename == __file__


@pytest.mark.parametrize("name", ["obs_next", "obs2", "new_obs"])
def test_a_next_observation_under_another_name_is_warned_of_by_n_step(make_buffer, name):
    with pytest.warns(UserWarning, match=f"Rename '{name}' to 'next_obs'"):
        filled(make_buffer, next_obs=name).sample(2, n_step=3, gamma=0.9)


def test_gamma_without_a_reward_names_the_rename(make_buffer):
    with pytest.raises(ValueError, match="Rename 'rewards' to 'reward'"):
        filled(make_buffer, reward="rewards").sample(2, gamma=0.9)


@pytest.mark.filterwarnings("error")
def test_calls_that_do_not_miss_the_role_are_silent(make_buffer):
    by_hand = filled(make_buffer, terminated="terminals", truncated="timeouts", reward="rewards")
    by_hand.sample(2), by_hand.latest()
    by_hand.end_episode()
    by_hand.sample_sequences(2, 3)
    filled(make_buffer, next_obs="obs_next").sample(2, gamma=0.9)
    beside = make_buffer(20, STEP | {"dones": sr.Field(), "timeouts": sr.Field()})
    beside.extend(episode(0, 5), dones=np.zeros(5), timeouts=np.zeros(5))

    assert beside.sample(2, n_step=2, gamma=0.9).steps.min() >= 1


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        (["obs", "next_obs", "avail", "avail_next"], "'avail_next' to 'next_avail'"),
        (["state", "state_"], "'state_' to 'next_state'"),
        (["obs0", "obs1"], "'obs1' to 'next_obs0'"),
        (["dones"], "'dones' to 'truncated'"),
    ],
)
def test_other_conventions_are_warned_of_by_n_step(make_buffer, names, advice):
    buffer = make_buffer(4, dict.fromkeys([*names, "reward", "terminated"], sr.Field()))
    buffer.add(dict.fromkeys(buffer.fields, 0))

    with pytest.warns(UserWarning, match=advice):
        buffer.sample(1, n_step=3, gamma=0.9)


def test_a_flag_for_starts_in_place_of_ends_is_warned_of(make_buffer):
    buffer = make_buffer(4, {"is_first": sr.Field()})
    buffer.add(is_first=1)

    with pytest.warns(UserWarning, match="in the row that ends an episode"):
        buffer.sample_sequences(1, 2)
