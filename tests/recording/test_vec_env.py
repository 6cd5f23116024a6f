"""Stable-Baselines3's `VecEnv`."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from stable_baselines3.common import vec_env
from support import recordings
from support.convention_envs import logged
from support.scripted_envs import Mixed

import shmreplay as sr

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def test_one_done_is_split_into_the_two_flags(make_buffer):
    envs = logged(2, 3, (1, 4))
    env = vec_env.VecMonitor(vec_env.DummyVecEnv([lambda each=each: each for each in envs]))
    buffer, recorder = recordings.start(make_buffer, env)

    for action in recordings.actions(12, 3):
        obs, _, done, infos = recorder.step(action)

    assert obs.shape == (3, 1) and done.tolist() == [True, True, False] and len(infos) == 3
    recordings.assert_all_real_rows(buffer, envs)


def test_reset_takes_a_seed_and_returns_the_observation_alone(make_buffer):
    env = vec_env.DummyVecEnv([partial(gym.make, "CartPole-v1")])
    recorder = sr.Recorder(make_buffer(8, sr.fields_for(env)), env)
    arguments = {"seed": 5, "options": {"low": 0.1, "high": 0.2}}

    assert_array_equal(recorder.reset(**arguments), [gym.make("CartPole-v1").reset(**arguments)[0]])


def test_wrappers_give_the_observations_that_the_agent_saw(make_buffer):
    def make(length):
        env = gym.wrappers.FilterObservation(Mixed(length), ["image"])
        env.action_space = gym.spaces.Discrete(2)
        return gym.wrappers.TransformAction(
            env, lambda _: ([0, 0], {"push": [0]}), env.action_space
        )

    env = vec_env.DummyVecEnv([partial(make, 2), partial(make, 3)])
    env = vec_env.VecNormalize(vec_env.VecFrameStack(env, 2, "first"))
    buffer = make_buffer(64, sr.fields_for(env, stack=2, axis=0))
    recorder = sr.Recorder(buffer, env)
    obs = recorder.reset()

    for _ in range(7):
        before = obs["image"].copy()
        obs, _, _, infos = recorder.step(np.zeros(2, int))
        after = [
            info["terminal_observation"]["image"] if "terminal_observation" in info else image
            for info, image in zip(infos, obs["image"], strict=True)
        ]
        rows = buffer.get(recorder.ids)
        assert_array_equal(rows["obs"]["image"], before)
        assert_array_equal(rows["next_obs"]["image"], after)


def test_workers_that_still_owe_an_answer_are_not_stepped_again(make_buffer):
    env = vec_env.SubprocVecEnv([lambda: logged(9)[0]], start_method="fork")
    try:
        buffer, recorder = recordings.start(make_buffer, env)
        recorder.step([1])
        env.step_async([2])  # As if Ctrl-C had come while it waited.

        for call in (partial(recorder.step, [3]), recorder.reset):
            with pytest.raises(RuntimeError, match="SubprocVecEnv was cut short"):
                call()
        assert len(buffer) == 1
    finally:
        env.close()
