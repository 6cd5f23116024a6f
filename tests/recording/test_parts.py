"""What a recorder takes from observations and infos, and what it says when they do not fit."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3 import SAC
from support.scripted_envs import Costly, Counter

import shmreplay as sr
from shmreplay.integrations.sb3 import SharedReplayBuffer

MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]


class Wordy(Counter):
    """Beside the count it shows text and an empty array."""

    observation_space = spaces.Dict(
        count=Counter.observation_space,
        mission=spaces.Text(9),
        pair=spaces.Tuple((spaces.Box(0, 1, (0,)), spaces.Discrete(999))),
    )

    def reset(self, **kwargs):
        return self._show(super().reset()[0]), {}

    def step(self, action):
        obs, *rest, _ = super().step(action)
        return self._show(obs), *rest, {"deep": {"x": obs * [1, 2], "word": "no"}}

    def _show(self, obs):
        return {"count": obs, "mission": "go", "pair": (np.zeros(0, "f"), int(obs[0]))}


def record(make_buffer, env, fields, steps=0, action=0, **options):
    recorder = sr.Recorder(buffer := make_buffer(32, fields), env, **options)
    recorder.reset()
    for _ in range(steps):
        recorder.step(action)
    return buffer, recorder


@pytest.mark.parametrize("mode", MODES)
def test_undeclared_parts_are_left_out_of_each_observation_and_of_info(make_buffer, mode):
    env = SyncVectorEnv([partial(Wordy, 2)], autoreset_mode=mode)
    fields = {"obs": {"count": sr.Field()}, "next_obs": {"pair": {"1": sr.Field()}}}
    fields["deep"] = {"x": sr.Field(2)}

    buffer, _ = record(make_buffer, env, fields, 4, [0], info=["deep"])

    rows = buffer.get(buffer.ids()[:3])
    assert rows["obs"]["count"].tolist() == [0, 1, 100]
    assert rows["next_obs"]["pair"]["1"].tolist() == [1, 2, 101]
    assert rows["deep"]["x"].tolist() == [[1, 2], [2, 4], [101, 202]]


def test_the_caller_still_gets_the_whole_observation(make_buffer):
    buffer, recorder = record(make_buffer, Wordy(9), {"obs": {"count": sr.Field()}})

    assert recorder.step(0)[0]["mission"] == "go" and len(buffer) == 1


def test_a_declared_part_that_the_env_lacks_is_named(make_buffer):
    with pytest.raises(sr.SchemaError, match=r"'obs\.cuont'.*'obs\.count'"):
        record(make_buffer, Wordy(9), {"obs": {"cuont": sr.Field()}})


def test_a_vector_reward_is_summed_for_each_objective(make_buffer):
    class Objectives(Counter):
        reward_space = spaces.Box(-9, 9, (2,))

        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, np.array([reward, -1]), *rest

    buffer, _ = record(make_buffer, Objectives(2), sr.fields_for(Objectives(2)), 2, 3)

    window = buffer.get(buffer.ids()[:1], n_step=3, gamma=1.0)
    assert window["reward"].tolist() == [[6, -2]] and not window.discount.any()


def test_an_info_key_that_one_env_lacks_is_never_made_up(make_buffer):
    env = SyncVectorEnv([partial(Costly, 9), partial(Counter, 9)])
    buffer, recorder = record(make_buffer, env, {"cost": sr.Field()}, info=["cost"])

    with pytest.raises(sr.SchemaError, match=r"info\['cost'\] is missing"):
        recorder.step([0, 0])
    assert len(buffer) == 0


def test_fields_for_is_advised_only_where_it_would_help(make_buffer):
    liar = Counter(9)
    liar.observation_space = spaces.Box(0, 1, (3,))
    _, recorder = record(make_buffer, liar, sr.fields_for(liar))
    with pytest.raises(sr.SchemaError, match=r"'obs'.*observation_space") as own_fault:
        recorder.step(0)

    env = gym.make("CartPole-v1")
    _, recorder = record(make_buffer, env, sr.fields_for(env) | {"hidden": sr.Field(3)})
    with pytest.raises(sr.SchemaError, match=r"'hidden' expects shape \(3,\)") as users_fault:
        recorder.step(0, hidden=np.zeros(2))

    assert "fields_for" not in str(own_fault.value) + str(users_fault.value)


def test_env_id_is_a_field_like_any_other_where_the_env_takes_none(make_buffer):
    buffer, recorder = record(make_buffer, Counter(9), {"env_id": sr.Field()})
    recorder.step(0, env_id=7)
    assert buffer.latest()["env_id"] == 7

    _, recorder = record(make_buffer, Counter(9), {"obs": sr.Field()})
    with pytest.raises(sr.SchemaError, match="env_id is neither"):
        recorder.step(0, env_id=7)
    with pytest.raises(TypeError, match=r"no send and recv; call step\(\)"):
        recorder.send(0)


@pytest.mark.parametrize("wrapper", [None, "ClipAction", "TransformAction"])
def test_a_buffer_of_scaled_actions_gets_them_by_the_bounds_of_one_env(make_buffer, wrapper):
    class Pushed(Counter):
        action_space = spaces.Box(np.float32([0, -4]), np.float32([10, 0]))

        def step(self, action):
            return super().step(action[0])

    learner = SAC("MlpPolicy", Pushed(9), buffer_size=8, replay_buffer_class=SharedReplayBuffer)
    buffer, env = learner.replay_buffer.buffer, SyncVectorEnv([partial(Pushed, 9)] * 2)
    if wrapper == "TransformAction":
        unbounded = spaces.Box(-np.inf, np.inf, (2,))
        with pytest.raises(sr.SchemaError, match="no bounds"):
            sr.Recorder(buffer, gym.wrappers.TransformAction(Pushed(9), np.tanh, unbounded))
        return
    recorder = sr.Recorder(buffer, gym.wrappers.vector.ClipAction(env) if wrapper else env)
    recorder.reset()

    reward = recorder.step(np.float32([[10, -1], [2.5, -4]]))[1]

    assert reward.tolist() == [10, 2.5]
    assert buffer.latest()["action"].tolist() == [[1, 0.5], [-0.5, -1]]
