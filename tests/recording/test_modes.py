"""An env's autoreset mode is checked against its results, and other conventions are refused."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from mpe2 import simple_v3
from stable_baselines3.common.vec_env import DummyVecEnv
from support import recordings
from support.convention_envs import Batched, MaskingSimulator, OldVector, Simulator, logged
from support.recordings import actions, assert_all_real_rows, assert_only_real_rows
from support.scripted_envs import Counter

import shmreplay as sr

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def start(make_buffer):
    return partial(recordings.start, make_buffer)


def play(recorder, steps, count=2):
    for action in torch.from_numpy(actions(steps, count)):
        recorder.step(action)


@pytest.mark.parametrize(("kind", "mode"), [(OldVector, "same_step"), (Batched, "next_step")])
def test_an_undeclared_mode_is_refused_until_it_is_given(start, kind, mode):
    env = kind(2, 3, mode=mode)
    with pytest.raises(ValueError, match="autoreset="):
        start(env)

    buffer, recorder = start(env, autoreset=mode)
    play(recorder, 9)

    assert_all_real_rows(buffer, env.envs)


@pytest.mark.parametrize("owner", [gym.Env, gym.vector.VectorEnv, "its first env"])
def test_a_mode_in_borrowed_metadata_is_no_declaration(start, monkeypatch, owner):
    env = Batched(2, 3)
    if isinstance(owner, str):
        (owner := env.envs[0]).metadata = {}
    monkeypatch.setitem(owner.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)
    env.metadata = owner.metadata

    with pytest.raises(ValueError, match="autoreset="):
        start(env)


def test_sparse_rewards_neither_join_episodes_nor_lose_their_first_steps(start):
    buffer, recorder = start(Batched(2), autoreset="same_step")

    for _ in range(4):
        recorder.step([0])

    assert buffer.latest()["obs"][:, 0].tolist() == [0, 1, 100, 101]


@pytest.mark.parametrize("kind", [OldVector, Simulator, MaskingSimulator])
@pytest.mark.parametrize("claim", ["next_step", "disabled", AutoresetMode.NEXT_STEP])
def test_a_final_observation_refutes_the_other_modes_at_that_step(start, kind, claim):
    env = kind(2, 9)
    is_declared = isinstance(claim, AutoresetMode)
    env.metadata = {"autoreset_mode": claim} if is_declared else {}
    buffer, recorder = start(env, autoreset=None if is_declared else claim)

    with pytest.raises(sr.ReplayError, match=f"{kind.__name__}.*'same_step'.*autoreset="):
        play(recorder, 2)

    assert len(buffer) == 2 and recorder.ids.tolist() == [-1, -1]
    assert_only_real_rows(buffer, env.envs)


def test_an_env_that_never_resets_refutes_next_step(start):
    env = Batched(2, 9, mode="disabled")
    buffer, recorder = start(env, autoreset="next_step")

    with pytest.raises(sr.ReplayError, match="has a reward, so it was no reset"):
        play(recorder, 3)

    assert len(buffer) == 4
    assert_only_real_rows(buffer, env.envs)


def test_a_declared_next_step_env_may_reward_its_resets_once_the_user_confirms_it(start):
    class Generous(Batched):
        def step(self, actions):
            obs, reward, *rest = super().step(actions)
            return obs, np.maximum(reward, 1), *rest

    env = Generous(2, 3, mode="next_step")
    env.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    buffer, recorder = start(env, autoreset="next_step")
    play(recorder, 6)
    assert_all_real_rows(buffer, env.envs)

    with pytest.raises(sr.ReplayError, match="rewards its resets"):
        play(start(env)[1], 6)


def test_a_flag_in_the_step_that_should_reset_refutes_next_step(start):
    _, recorder = start(Batched(1), autoreset="next_step")
    recorder.step([0])

    with pytest.raises(sr.ReplayError, match="has a flag"):
        recorder.step([0])


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_a_simulator_that_shows_no_mode_at_an_episodes_end_must_name_it(start, mode):
    unnamed, named = (Simulator(2, 9, mode=mode, keeps_final=False) for _ in range(2))
    buffer, recorder = start(unnamed)

    with pytest.raises(sr.ReplayError, match=r"neither declares.*autoreset="):
        play(recorder, 2)
    assert len(buffer) == 2
    assert_only_real_rows(buffer, unnamed.envs)

    buffer, recorder = start(named, autoreset=mode)
    play(recorder, 6)
    assert recordings.stored(buffer).keys() == recordings.happened(named.envs).keys()
    recordings.assert_windows_are_real(buffer, named.envs, whole=True)


def test_a_bonus_or_a_repeated_observation_is_no_contradiction(make_buffer):
    class Repeating(Counter):
        def step(self, action):
            obs, *rest, _ = super().step(action)
            return obs, *rest, {"final_observation": obs}

    env = gym.wrappers.vector.TransformReward(SyncVectorEnv([partial(Repeating, 2)]), np.exp)
    recorder = sr.Recorder(buffer := make_buffer(8, sr.fields_for(env)), env)
    recorder.reset()

    for _ in range(4):
        recorder.step([0])

    assert buffer.latest()["next_obs"][:, 0].tolist() == [1, 2, 101]


def test_a_mode_that_another_env_wrote_into_shared_metadata_binds_nobody(start, monkeypatch):
    monkeypatch.setitem(gym.Env.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)
    (single,), simulator = logged(2), Simulator(2, 3)
    buffer, recorder = start(single)
    for action in range(1, 5):
        recorder.step(action)
    assert len(buffer) == 4

    buffer, recorder = start(simulator)
    play(recorder, 6)
    assert_all_real_rows(buffer, simulator.envs)


def test_a_wrapper_that_resets_can_declare_its_own_mode(start):
    env = OldVector(2, 3)
    env.autoreset_mode, env.metadata = AutoresetMode.DISABLED, {}
    env.__class__ = type("Vector", (OldVector, gym.vector.VectorEnv), {})
    wrapper = gym.vector.VectorWrapper(env)
    wrapper.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    buffer, recorder = start(wrapper)

    play(recorder, 6)

    assert_all_real_rows(buffer, env.envs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"autoreset": "same_step"}, "autoreset='same_step' contradicts SyncVectorEnv"),
        ({"autoreset": "NextStep"}, "autoreset must be 'next_step' or"),
        ({"autoreset": True}, "autoreset must be"),
        ({"info": ["cots"]}, r"info=\['cots'\].*\['cost'\]"),
        ({"info": ["reward"]}, "info="),
        ({"drop_truncated": "no"}, "drop_truncated"),
        ({"info": 3}, "info="),
    ],
)
def test_nonsense_arguments_are_named(make_buffer, options, message):
    env = SyncVectorEnv([partial(Counter, 2)])
    buffer = make_buffer(8, sr.fields_for(env) | {"cost": sr.Field()})

    with pytest.raises(ValueError, match=message):
        sr.Recorder(buffer, env, **options)


@pytest.mark.parametrize(
    ("call", "result"),
    [
        ("reset", np.zeros(2)),
        ("reset", (np.zeros(1), np.zeros(1))),
        ("step", (np.zeros(1), 0.0, False, {})),
        ("step", (np.zeros(1), 0.0, 0.0, False, False, {})),
        ("step", (np.zeros(1), 0.0, {"a": False}, {"a": False}, {})),
        ("step", None),
    ],
    ids=["obs alone", "two arrays", "one done", "with a cost", "flags by agent", "nothing"],
)
def test_another_convention_is_refused_by_name_before_a_row_is_stored(make_buffer, call, result):
    env = type("Foreign", (Counter,), {call: lambda *_: result})(9)
    recorder = sr.Recorder(buffer := make_buffer(8, sr.fields_for(env)), env)

    with pytest.raises(TypeError, match=f"convention of Foreign: its {call} returned"):
        recorder.reset()
        recorder.step(0)
    assert len(buffer) == 0


@pytest.mark.parametrize("kind", ["single", "vec_env", "agents"])
def test_nan_is_no_flag_even_where_the_buffer_stores_none(make_buffer, kind):
    if kind == "single":
        env, action, result = Counter(9), 0, (np.zeros(1), 0.0, np.nan, False, {})
    elif kind == "vec_env":
        env, action = DummyVecEnv([partial(Counter, 9)]), [0]
        result = np.zeros((1, 1)), np.zeros(1), np.full(1, np.nan), [{}]
    else:
        env, action = simple_v3.parallel_env(), {"agent_0": 0}
        result = {}, {"agent_0": 0.0}, {"agent_0": np.nan}, {"agent_0": False}, {}
    recorder = sr.Recorder(buffer := make_buffer(8, {"reward": sr.Field()}), env)
    recorder.reset()
    env.step = lambda _: result

    with pytest.raises(sr.SchemaError, match=r"true or false.*nan"):
        recorder.step(action)
    assert len(buffer) == 0
