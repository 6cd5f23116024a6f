"""A transform changes what is stored, and nothing that the caller or the env sees."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support import recordings
from support.convention_envs import OldVector, Pool, Simulator, logged
from support.recordings import actions, happened, stored
from support.scripted_envs import Counter, Mixed

import shmreplay as sr

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def start(make_buffer):
    return partial(recordings.start, make_buffer)


def vector(mode, *lengths):
    makers = [lambda each=each: each for each in logged(*lengths)]
    return SyncVectorEnv(makers, autoreset_mode=mode, copy=False)


ENVS = {
    "next_step": partial(vector, AutoresetMode.NEXT_STEP, 3, 4),
    "same_step": partial(vector, AutoresetMode.SAME_STEP, 3, 4),
    "simulator": partial(Simulator, 3, 4),
    "pool": partial(Pool, 3, 4),
    "in_parts": partial(Pool, 3, 4, 5, batch_size=2),
}


def test_n_step_returns_sum_the_clipped_rewards_while_step_returns_the_raw_ones(start):
    def clip(row, info):
        return {"reward": np.sign(row["reward"])}

    buffer, recorder = start(logged(9)[0], transform=clip)

    assert [recorder.step(action)[1] for action in (5, 7, 9)] == [5, 7, 9]
    assert buffer.get(buffer.ids()[:1], n_step=3, gamma=0.99)["reward"] == pytest.approx(2.9701)


@pytest.mark.parametrize("kind", ENVS)
def test_a_flag_that_it_sets_ends_the_stored_episode_and_drops_no_step(start, kind):
    def lose_a_life(row, info):
        row["terminated"] |= row["action"] % 5 == 0
        row["reward"] *= -1
        return row

    env = ENVS[kind]()
    buffer, recorder = start(env, transform=lose_a_life)

    for action in actions(20, 2):
        _, reward, terminated, *_ = recorder.step(action)
        assert (np.asarray(reward) >= 0).all()
        assert (np.asarray(reward)[np.asarray(terminated)] > 0).all()

    expected = {
        action: (obs, action, -reward, after, terminated or action % 5 == 0, *rest)
        for action, (obs, _, reward, after, terminated, *rest) in happened(env.envs).items()
    }
    assert stored(buffer).items() <= expected.items()
    assert len(expected) - len(buffer) <= (kind == "in_parts")  # One may be under way.
    windows = buffer.get(buffer.ids(), n_step=2, gamma=1.0)
    lost = windows["action"] % 5 == 0
    assert lost.any() and (windows.steps[lost] == 1).all() and not windows.discount[lost].any()


@pytest.mark.parametrize("kind", ENVS)
def test_a_flag_that_it_clears_joins_no_episodes(start, kind):
    def endless(row, info):
        return dict.fromkeys(["terminated", "truncated"], np.zeros(2, bool))

    env = ENVS[kind]()
    buffer, recorder = start(env, transform=endless)

    for action in actions(20, 2):
        recorder.step(action)

    assert not buffer.latest()["terminated"].any()
    recordings.assert_windows_are_real(buffer, env.envs, whole=True)


def test_it_sees_each_step_once_and_also_the_envs_that_only_reset(start):
    seen = []
    buffer, recorder = start(
        vector(AutoresetMode.NEXT_STEP, 1, 1), transform=lambda *both: seen.append(both) or {}
    )

    infos = [recorder.step(action)[-1] for action in actions(3, 2)]

    assert [row["next_obs"][0, 0] for row, _ in seen] == [1, 100, 101]
    assert [row["obs"][0, 0] for row, _ in seen] == [0, 1, 100]
    assert [row["cost"].tolist() for row, _ in seen] == [[1.5] * 2, [-1] * 2, [101.5] * 2]
    assert all(info is given for (_, info), given in zip(seen, infos, strict=True))
    assert list(stored(buffer)) == [1, 2, 5, 6]


def test_it_gets_numpy_arrays_with_an_env_axis_from_a_single_env_with_nested_spaces(make_buffer):
    def transform(row, info):
        assert row["obs"]["pair"]["0"].shape == (1, 2, 2) and row["reward"].shape == (1,)
        assert type(row["value"]) is np.ndarray
        row["value"] *= 0.5
        return {"action": {"1": {"push": -row["action"]["1"]["push"]}}}

    env = Mixed(5)
    buffer = make_buffer(8, sr.fields_for(env) | {"value": sr.Field()})
    recorder = sr.Recorder(buffer, env, transform=transform)
    recorder.reset()

    recorder.step(([1, 2], {"push": np.float32([0.5, 1])}), value=torch.tensor(3))

    row = buffer.latest()
    assert row["action"]["0"].tolist() == [[1, 2]] and row["value"] == 1.5
    assert row["action"]["1"]["push"].tolist() == [[-0.5, -1]]


@pytest.mark.parametrize("kind", ENVS)
def test_it_fills_fields_beside_keywords_and_priorities(make_buffer, kind):
    env = ENVS[kind]()
    fields = sr.fields_for(env) | {"given": sr.Field(), "sum": sr.Field()}
    buffer = make_buffer(64, fields, priority=sr.Proportional())
    recorder = sr.Recorder(
        buffer, env, transform=lambda row, info: {"sum": row["reward"] + row["given"]}
    )
    recorder.reset()

    for action in actions(12, 2):
        recorder.step(action, given=100 * action, priority=action)

    rows = buffer.latest()
    assert len(buffer) > 12 and (rows["sum"] == 101 * rows["action"]).all()
    np.testing.assert_allclose(buffer.priorities(rows.ids), rows["action"], 1e-6)
    with pytest.raises(sr.SchemaError, match="was not stepped"):
        recorder.step(action, givne=action)


def test_the_stored_flag_decides_whether_a_final_observation_is_needed(start):
    def record(length, transform):
        env = Simulator(length, keeps_final=False)
        buffer, recorder = start(env, autoreset="same_step", transform=transform)
        for action in actions(length, 1):
            recorder.step(action)
        return len(buffer)

    assert record(3, lambda row, info: {"terminated": row["truncated"]}) == 3
    with pytest.raises(sr.ReplayError, match="drop_truncated"):
        record(2, lambda row, info: {"terminated": [False], "truncated": row["terminated"]})


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda row: None, TypeError, "must return a mapping"),
        (lambda row: {"rewrad": row["reward"]}, sr.SchemaError, "'rewrad'"),
        (lambda row: {"obs": row["obs"] + 1}, sr.SchemaError, "cannot change the observations"),
        (lambda row: {"next_obs": row["obs"]}, sr.SchemaError, "cannot change the observations"),
        (lambda row: row["obs"].fill(0), ValueError, "read-only"),
        (lambda row: {"reward": 1.0}, sr.SchemaError, r"'reward' expects shape \(2,\)"),
        (lambda row: 1 / 0, ZeroDivisionError, "zero"),
    ],
)
def test_a_mistake_in_it_is_named_and_costs_that_step_alone(start, mistake, error, message):
    def transform(row, info):
        return mistake(row) if row["action"][0] == 3 else {}

    env = OldVector(9, 9)
    buffer, recorder = start(env, autoreset="same_step", transform=transform)
    recorder.step([1, 2])

    with pytest.raises(error, match=message):
        recorder.step([3, 4])
    recorder.step([5, 6])

    assert list(stored(buffer)) == [1, 2, 5, 6]
    recordings.assert_only_real_rows(buffer, env.envs)


def test_a_field_that_nobody_fills_and_a_transform_that_is_no_function_are_named(make_buffer):
    buffer = make_buffer(8, {"obs": sr.Field(), "lives": sr.Field()})
    with pytest.raises(TypeError, match="transform must be a function"):
        sr.Recorder(buffer, Counter(9), transform="clip")
    recorder = sr.Recorder(buffer, Counter(9), transform=lambda row, info: {})
    recorder.reset()

    with pytest.raises(sr.SchemaError, match=r"\['lives'\] were neither passed"):
        recorder.step(0)
