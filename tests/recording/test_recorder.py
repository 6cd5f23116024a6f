from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal, assert_equal
from support.scripted_envs import Counter, Logged, Mixed

import shmreplay as sr

MODES = list(AutoresetMode)
KINDS = [SyncVectorEnv, partial(AsyncVectorEnv, context="fork")]
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def counters(*lengths, mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([partial(Counter, n) for n in lengths], autoreset_mode=mode)


@pytest.fixture
def record(make_buffer):
    def start(env, fields=None, **options):
        buffer = make_buffer(256, fields or sr.fields_for(env), **options)
        recorder = sr.Recorder(buffer, env)
        recorder.reset(seed=0)
        return buffer, recorder

    return start


def play(recorder, env, actions):
    """Step, resetting by mask where the env needs that; return the ids as (env, step)."""
    ids = []
    for action in actions:
        _, _, terminated, truncated, _ = recorder.step(action)
        ids.append(recorder.ids)
        if env.autoreset_mode == AutoresetMode.DISABLED and (terminated | truncated).any():
            recorder.reset(options={"reset_mask": terminated | truncated})
    return np.transpose(ids)


def pairs(buffer, ids):
    rows = buffer.get(ids[ids >= 0])
    return list(zip(rows["obs"][:, 0], rows["next_obs"][:, 0], strict=True))


def test_next_step_autoreset_drops_only_the_step_that_resets(record):
    env = counters(2, 50)
    buffer, recorder = record(env)

    ids = play(recorder, env, np.zeros((4, 2), int))

    assert (ids == -1).tolist() == [[False, False, True, False], [False] * 4]
    assert pairs(buffer, ids[0]) == [(0, 1), (1, 2), (100, 101)]
    assert pairs(buffer, ids[1]) == [(0, 1), (1, 2), (2, 3), (3, 4)]
    assert len(buffer) == 7


def test_same_step_autoreset_stores_the_final_observation_and_returns_the_new_one(record):
    env = counters(2, 50, mode=AutoresetMode.SAME_STEP)
    buffer, recorder = record(env)
    recorder.step([0, 0])

    obs, _, _, _, info = recorder.step([0, 0])
    assert obs[:, 0].tolist() == [100, 2] and info["final_obs"][0] == 2
    assert pairs(buffer, recorder.ids) == [(1, 2), (1, 2)]

    recorder.step([0, 0])
    assert pairs(buffer, recorder.ids) == [(100, 101), (2, 3)]


def assert_holds_the_logs(buffer, ids, logs):
    assert len(buffer) == sum(map(len, logs))
    starts = set(buffer.sample_starts().ids)
    for stream, log in zip(ids, logs, strict=True):
        rows = buffer.get(stream[stream >= 0])
        for name in rows:
            assert_array_equal(rows[name], [row[name] for row in log], name)
        assert [row in starts for row in rows.ids] == [row["first"] for row in log]
    assert buffer.stats()["breaks"] == 0


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    mode=st.sampled_from(MODES),
    lengths=st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=3), min_size=1, max_size=4),
    resets=st.lists(st.integers(1, 15), max_size=4),
    steps=st.integers(1, 6),
)
def test_rows_are_the_transitions_that_each_env_saw(mode, lengths, resets, steps):
    # The masked reset of a next-step env may fall just before its own reset, which it replaces.
    makers = [lambda each=each: Logged(Counter(*each)) for each in lengths]
    env = SyncVectorEnv(makers, autoreset_mode=mode, copy=False)
    rng = np.random.default_rng(0)
    with sr.ReplayBuffer(256, sr.fields_for(env)) as buffer:
        recorder = sr.Recorder(buffer, env)
        ids = []
        for bits in [0, *resets]:
            mask = (bits >> np.arange(env.num_envs)) % 2 == 1
            recorder.reset(options={"reset_mask": mask} if mask.any() else None)
            ids.append(play(recorder, env, rng.integers(1000, size=(steps, env.num_envs))))

        assert_holds_the_logs(buffer, np.hstack(ids), env.get_attr("log"))


@pytest.mark.parametrize("mode", MODES)
def test_an_async_env_is_recorded_alike(record, mode):
    makers = [lambda n=n: Logged(Counter(n, 1)) for n in (2, 3)]
    env = AsyncVectorEnv(makers, context="fork", autoreset_mode=mode, copy=False)
    try:
        buffer, recorder = record(env)
        ids = play(recorder, env, np.arange(30).reshape(15, 2))
        assert_holds_the_logs(buffer, ids, env.get_attr("log"))
    finally:
        env.close()


@pytest.mark.parametrize("kind", KINDS, ids=["sync", "async"])
@pytest.mark.parametrize("mode", MODES)
def test_nested_spaces_come_back_exactly(record, kind, mode):
    env = kind([partial(Mixed, 2), partial(Mixed, 3)], autoreset_mode=mode)
    try:
        buffer, recorder = record(env, sr.fields_for(env, stack=2))
        env.action_space.seed(0)
        ids = play(recorder, env, [env.action_space.sample() for _ in range(12)])
    finally:
        env.close()

    assert (ids >= 0).sum() == (17 if mode == AutoresetMode.NEXT_STEP else 24)
    assert_mixed_rows_are_whole(buffer.latest())


def assert_mixed_rows_are_whole(rows):
    for name, offset in (("obs", 0), ("next_obs", 1)):
        obs = rows[name]
        for row, count in enumerate(rows["obs"]["count"]):
            pair = (obs["pair"]["0"][row], obs["pair"]["1"][row])
            found = {"count": obs["count"][row], "image": obs["image"][row], "pair": pair}
            assert_equal(found, Mixed.show(count + offset))
    action = rows["action"]
    np.testing.assert_allclose(rows["reward"], action["0"][:, 1] + action["1"]["push"][:, 0], 1e-6)


def test_a_single_env_with_nested_spaces(record):
    env = Mixed(5)
    buffer, recorder = record(env)

    for _ in range(5):
        recorder.step(env.action_space.sample())

    assert buffer.latest()["terminated"].tolist() == [False] * 4 + [True]
    assert_mixed_rows_are_whole(buffer.latest())


def test_a_single_env_is_never_reset_for_you(record):
    env = Logged(Counter(2))
    buffer, recorder = record(env)
    recorder.step(5)
    obs, *rest = recorder.step(7)
    assert (obs, rest) == (2, [7.0, True, False, {}])

    assert recorder.reset() == (100, {})
    recorder.step(9)

    assert_holds_the_logs(buffer, [buffer.ids()], [env.log])


def test_a_single_env_may_play_on_after_a_flag_as_it_does_after_a_lost_life(record):
    buffer, recorder = record(Counter(2))

    for _ in range(4):
        recorder.step(0)

    assert pairs(buffer, buffer.ids()) == [(0, 1), (1, 2), (2, 3), (3, 4)]
    assert buffer.sample_starts()["obs"][:, 0].tolist() == [0, 2]


def test_a_single_env_that_resets_itself_loses_its_reset_step(record):
    env = Logged(Counter(2, 3))
    buffer, recorder = record(gym.wrappers.TimeLimit(gym.wrappers.Autoreset(env), 99))

    for action in range(10):
        recorder.step(action)

    assert len(buffer) == 7  # Three of the ten steps follow an end.
    assert_holds_the_logs(buffer, [buffer.ids()], [env.log])


def test_a_vector_env_without_autoreset_says_which_envs_to_reset(record):
    _, recorder = record(counters(5, 1, mode=AutoresetMode.DISABLED))
    recorder.step([0, 0])

    with pytest.raises(RuntimeError, match=r"envs \[1\]"):
        recorder.step([0, 0])


def test_a_masked_reset_ends_only_the_episodes_of_its_envs(record):
    buffer, recorder = record(counters(9, 9))
    recorder.step([1, 1])
    first = recorder.ids

    recorder.reset(options={"reset_mask": np.array([True, False])})
    recorder.step([1, 1])

    assert buffer.get(first, n_step=2, gamma=1.0).steps.tolist() == [1, 2]
    assert not buffer.latest()["truncated"].any()


@pytest.mark.parametrize("flags", [{"done": sr.Field()}, {}], ids=["done", "none"])
def test_episodes_end_although_the_buffer_lacks_the_flags(record, flags):
    env = counters(2, 3, mode=AutoresetMode.SAME_STEP)
    buffer, recorder = record(env, {"obs": sr.Field()} | flags)

    ids = play(recorder, env, np.zeros((4, 2), int))

    assert set(buffer.sample_starts().ids) == {*ids[:, 0], ids[0, 2], ids[1, 3]}
    if flags:  # A truncation must still bootstrap.
        assert buffer.get(ids.ravel())["done"].tolist() == [0, 1, 0, 1, 0, 0, 0, 0]


def test_extra_fields_and_priorities_follow_their_envs_past_a_dropped_row(record):
    env = counters(1, 9, 9)
    fields = sr.fields_for(env) | {"hidden": sr.Field(2), "policy": {"logp": sr.Field()}}
    buffer, recorder = record(env, fields, priority=sr.Proportional())
    hidden = torch.arange(6.0, requires_grad=True).reshape(3, 2)
    extra = {"hidden": hidden, "policy": {"logp": [[-1], [-2], [-3]]}}

    recorder.step([0, 0, 0], priority=5.0, **extra)
    earlier = recorder.ids
    recorder.step([0, 0, 0], priority=torch.tensor([1.0, 2.0, 3.0]), **extra)

    assert recorder.ids[0] == -1 and recorder.ids.dtype == np.int64
    rows = buffer.get(recorder.ids[1:])
    assert rows["hidden"].tolist() == [[2, 3], [4, 5]]
    assert rows["policy"]["logp"].tolist() == [-2, -3]
    assert_array_equal(buffer.priorities(recorder.ids), [np.nan, 2, 3])
    assert buffer.priorities(earlier).tolist() == [5, 5, 5]


def test_a_missing_or_unknown_field_is_refused_before_the_env_steps(record):
    env = Logged(Counter(9))
    _, recorder = record(env, sr.fields_for(env) | {"hidden": sr.Field()})

    with pytest.raises(sr.SchemaError, match="hidden"):
        recorder.step(0)
    with pytest.raises(sr.SchemaError, match="hiden"):
        recorder.step(0, hidden=1, hiden=1)
    assert env.log == []


@pytest.mark.parametrize("length", [1, 9], ids=["beside a dropped row", "all stepped"])
def test_a_refused_value_loses_that_step_alone(record, length):
    env = counters(length, 9)
    buffer, recorder = record(env, sr.fields_for(env) | {"hidden": sr.Field(3)})
    recorder.step([1, 1], hidden=np.zeros((2, 3)))
    first = recorder.ids

    with pytest.raises(sr.SchemaError, match="hidden"):
        recorder.step([1, 1], hidden=np.zeros(3))
    assert recorder.ids.tolist() == [-1, -1] and len(buffer) == 2
    recorder.step([1, 1], hidden=np.zeros((2, 3)))

    assert pairs(buffer, recorder.ids[1:]) == [(2, 3)]
    assert buffer.get(first, n_step=3, gamma=1.0).steps.tolist() == [1, 1]


def test_what_the_caller_or_env_changes_in_place_is_stored_as_it_was(record):
    class Clipping(Counter):
        def step(self, action):
            action[...] = 0
            return super().step(action)

    buffer, recorder = record(counters(9))
    recorder.step([0])[0][:] = -1
    recorder.step([0])
    assert pairs(buffer, buffer.ids()) == [(0, 1), (1, 2)]

    buffer, recorder = record(Clipping(9))
    recorder.step(np.array(7))
    assert buffer.latest()["action"] == 7


class Tensors(gym.vector.VectorWrapper):
    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        return torch.as_tensor(obs), info

    def step(self, actions):
        *arrays, info = self.env.step(actions.numpy())
        return *map(torch.as_tensor, arrays), info


@pytest.mark.parametrize(
    ("wrapper", "action"),
    [(gym.wrappers.vector.DictInfoToList, np.array([3, 4])), (Tensors, torch.tensor([3, 4]))],
)
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_wrappers_that_change_the_form_of_a_result(record, wrapper, action, mode):
    makers = [lambda n=n: Logged(Counter(n)) for n in (2, 3)]
    env = SyncVectorEnv(makers, autoreset_mode=mode)
    buffer, recorder = record(wrapper(env))

    ids = play(recorder, env, [action] * 8)

    assert_holds_the_logs(buffer, ids, env.get_attr("log"))


def test_the_mode_of_a_natively_vectorized_env_comes_from_its_metadata(record):
    buffer, recorder = record(gym.make_vec("CartPole-v1", 4, "vector_entry_point"))

    for _ in range(40):
        recorder.step(np.ones(4, int))

    rows = buffer.latest()
    assert rows["terminated"].sum() >= 8 and (rows["reward"] == 1).all()
    assert buffer.stats()["breaks"] == 0


def test_an_env_that_names_no_mode_is_refused(record):
    env = gym.make_vec("CartPole-v1", 2, "vector_entry_point")
    env.metadata = {}

    with pytest.raises(ValueError, match="autoreset_mode"):
        record(env)


def test_misuse_is_explained(make_buffer):
    buffer = make_buffer(8, sr.fields_for(Counter(1)))

    with pytest.raises(RuntimeError, match=r"reset\(\) before"):
        sr.Recorder(buffer, Counter(1)).step(0)
    with pytest.raises(TypeError, match="Gymnasium env"):
        sr.Recorder(buffer, "CartPole-v1")
    with pytest.raises(TypeError, match="buffer"):
        sr.Recorder(Counter(1), buffer)


def test_buffer_made_for_another_env_names_fields_for(make_buffer):
    env = gym.make("Pendulum-v1")
    recorder = sr.Recorder(make_buffer(10, sr.fields_for(gym.make("CartPole-v1"))), env)
    recorder.reset(seed=0)

    with pytest.raises(sr.SchemaError, match=r"'obs'.*fields_for\(env\)"):
        recorder.step(env.action_space.sample())
