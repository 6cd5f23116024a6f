import os
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from support.sb3_models import (
    BOX,
    NESTED,
    assert_same_transitions,
    envs,
    mirror,
    model_on,
    transitions,
)

import shmreplay as sr
from shmreplay.integrations.sb3 import SharedReplayBuffer

EMPTY = spaces.Box(0, 1, (0,))


@pytest.mark.parametrize(
    ("algorithm", "count", "observations", "actions"),
    [
        (DQN, 1, BOX, spaces.Discrete(3)),
        (DQN, 3, spaces.Discrete(9), spaces.Discrete(3)),
        (DQN, 3, spaces.MultiDiscrete([4, 5]), spaces.Discrete(3)),
        (DQN, 1, spaces.MultiBinary((2, 3)), spaces.Discrete(3)),
        (DQN, 3, NESTED, spaces.Discrete(3)),
        (SAC, 3, spaces.Box(-1, 1, (2,), np.float64), spaces.Box(-2, 5, (2,), np.float64)),
        (SAC, 1, NESTED, BOX),
        (TD3, 3, BOX, spaces.Box(-2, 2, (1,))),
    ],
)
def test_it_trains_and_holds_the_same_transitions_as_the_librarys_own_buffer(
    algorithm, count, observations, actions
):
    model = model_on(envs(count, observations, actions), algorithm, learning_starts=66)
    nested = observations is NESTED
    theirs = mirror(model, buffers.DictReplayBuffer if nested else buffers.ReplayBuffer)
    before = torch.nn.utils.parameters_to_vector(model.policy.parameters()).clone()

    model.learn(78)

    assert theirs.full and theirs.timeouts.any() and (theirs.dones > theirs.timeouts).any()
    assert model.replay_buffer.buffer_size == theirs.buffer_size
    assert_same_transitions(model.replay_buffer, theirs)
    assert not torch.equal(torch.nn.utils.parameters_to_vector(model.policy.parameters()), before)


@pytest.mark.parametrize("handle_timeouts", [True, False])
@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("normalise", [None, {"clip_reward": 0.5}, {"norm_reward": False}])
def test_returns_match_the_librarys_with_timeouts_n_steps_and_vec_normalize(
    normalise, n_steps, handle_timeouts
):
    env = envs() if normalise is None else VecNormalize(envs(), **normalise)
    options = {"handle_timeout_termination": handle_timeouts}
    options |= {"n_steps": n_steps, "gamma": 0.9} if n_steps > 1 else {}
    model = model_on(env, **options)
    kind = buffers.NStepReplayBuffer if n_steps > 1 else buffers.ReplayBuffer
    theirs = mirror(model, kind, **options)

    model.learn(78)

    assert_same_transitions(model.replay_buffer, theirs, model.get_vec_normalize_env(), 1e-5)


def test_vec_normalize_scales_only_its_keys_of_a_dict():
    env = VecNormalize(envs(3, NESTED), norm_obs_keys=["vector"])
    model = model_on(env)
    theirs = mirror(model, buffers.DictReplayBuffer)

    model.learn(78)

    assert_same_transitions(model.replay_buffer, theirs, env)


def test_n_steps_work_with_dict_observations_which_the_librarys_buffer_refuses():
    env = VecNormalize(envs(3, NESTED), norm_obs=False, clip_reward=np.inf)
    model = model_on(env, n_steps=3, gamma=0.9, learning_starts=66).learn(78)
    env.ret_rms.var = 1.0

    plain, normalised = transitions(model.replay_buffer), transitions(model.replay_buffer, env)

    assert plain["discounts", ""].min() == pytest.approx(0.9**3)
    for key, expected in plain.items():
        np.testing.assert_allclose(normalised[key], expected, atol=1e-5)


def test_real_atari_stacks_are_the_same_and_stored_once():
    ale_py = pytest.importorskip("ale_py")
    gym.register_envs(ale_py)

    def pong():
        env = gym.make("ALE/Pong-v5", obs_type="grayscale", max_episode_steps=30)
        space = spaces.Box(0, 255, (40, 40, 1), np.uint8)
        return gym.wrappers.TransformObservation(env, lambda x: x[34:194:4, ::4, None], space)

    env = VecFrameStack(make_vec_env(pong, 2, seed=0), 4)
    model = DQN(
        "CnnPolicy",
        env,
        buffer_size=2000,
        learning_starts=130,
        batch_size=4,
        replay_buffer_class=SharedReplayBuffer,
        replay_buffer_kwargs={"stack": 4},
        seed=0,
    )
    theirs = mirror(model, buffers.ReplayBuffer)

    model.learn(144)

    buffer = model.replay_buffer.buffer
    rows = buffer.latest()
    np.testing.assert_array_equal(rows["obs"], np.concatenate(theirs.observations[:72]))
    np.testing.assert_array_equal(rows["next_obs"], np.concatenate(theirs.next_observations[:72]))
    assert (buffer.stats()["episodes"], buffer.stats()["breaks"]) == (4, 0)
    assert buffer.nbytes < 2000 * 1.5 * 40 * 40


@pytest.mark.parametrize("in_file", [False, True])
def test_a_saved_buffer_holds_its_rows_and_training_goes_on(tmp_path, unique_name, in_file):
    options = {"name": unique_name, "directory": tmp_path / "blocks" if in_file else None}
    model = model_on(envs(3, NESTED), stack=2, spare=2, n_steps=2, gamma=0.9, **options).learn(30)
    expected = transitions(model.replay_buffer)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "rows")
    model.replay_buffer.buffer.close()

    model = SAC.load(tmp_path / "model", envs(3, NESTED), device="cpu", learning_starts=0)
    model.load_replay_buffer(tmp_path / "rows")

    with model.replay_buffer.buffer as buffer:
        assert (buffer.name, model.replay_buffer.size()) == (unique_name, 10)
        np.testing.assert_equal(transitions(model.replay_buffer), expected)
        model.learn(6, reset_num_timesteps=False)
        assert model.replay_buffer.size() == 12
        assert buffer.stats()["sampled"] > 2 * 2000
    assert not in_file or not os.listdir(tmp_path / "blocks")


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 2)])
def test_a_saved_buffer_goes_on_with_another_number_of_envs(tmp_path, before, after):
    first = model_on(envs(before), buffer_size=60, n_steps=2, gamma=0.9).learn(12)
    first.save_replay_buffer(tmp_path / "rows")
    model = model_on(envs(after), buffer_size=60, learning_starts=0)
    model.load_replay_buffer(tmp_path / "rows")

    adapter = model.learn(18).replay_buffer

    assert (len(adapter.buffer), adapter.buffer.stats()["breaks"]) == (30, 0)
    assert (adapter.n_envs, adapter.size()) == (after, 30 // after)
    assert model.learn(36).replay_buffer.full and adapter.buffer_size == 60 // after


def test_a_step_of_the_wrong_number_of_envs_names_n_envs():
    obs = np.zeros((3, 3))

    with pytest.raises(sr.SchemaError, match=r"3 values.*n_envs=1"):
        SharedReplayBuffer(9, BOX, BOX).add(obs, obs, obs, np.ones(3), np.zeros(3), [{}] * 3)


def test_a_done_that_is_nan_is_refused():
    adapter, obs = SharedReplayBuffer(9, BOX, BOX), np.zeros((1, 3))

    with pytest.raises(sr.SchemaError, match="done must be 0 or 1"):
        adapter.add(obs, obs, obs, np.ones(1), np.full(1, np.nan), [{}])

    assert adapter.size() == 0


def test_mutable_rewards_can_be_relabelled_also_after_a_pickle():
    adapter = model_on(envs(), mutable=["reward"]).learn(12).replay_buffer
    loaded = pickle.loads(pickle.dumps(adapter))

    for reward, each in enumerate((adapter, loaded)):
        assert each.buffer.update(each.buffer.ids(), reward=np.full(12, reward)) == 12
        assert each.sample(8).rewards.tolist() == [[reward]] * 8


def test_each_tensor_takes_one_torch_call():
    adapter = model_on(envs(), n_steps=2, gamma=0.9).learn(12).replay_buffer
    calls = []

    def note(frame, event, function):
        if event == "c_call" and "torch" in f"{function.__module__} {type(function.__self__)}":
            calls.append(function.__name__)

    sys.setprofile(note)
    try:
        adapter.sample(8)
    finally:
        sys.setprofile(None)

    assert calls == ["from_numpy"] * 6


@pytest.mark.parametrize("rescaled", [False, True])
@pytest.mark.parametrize("algorithm", [SAC, TD3, None])
def test_a_recorder_stores_actions_as_the_learner_does(algorithm, rescaled):
    env = gym.make("Pendulum-v1")
    if algorithm:
        adapter = pickle.loads(pickle.dumps(model_on(env, algorithm).replay_buffer))
    else:  # As in CleanRL, which scales nothing.
        adapter = SharedReplayBuffer(9, env.observation_space, env.action_space, "cpu")
    if rescaled:
        env = gym.wrappers.RescaleAction(env, np.float32([-1]), np.float32([1]))

    with sr.ReplayBuffer.attach(adapter.buffer.name) as attached:
        recorder = sr.Recorder(attached, env)
        recorder.reset(seed=0)
        recorder.step(np.float32([0.5 if rescaled else 1]))

    assert adapter.buffer.fields == sr.fields_for(env)
    assert adapter.sample(1).actions.item() == (0.5 if algorithm or rescaled else 1)


def test_a_fixed_name_stops_neither_a_model_nor_its_rows_from_loading(tmp_path, unique_name):
    model = model_on(envs(), name=unique_name).learn(30)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "rows")

    second = SAC.load(tmp_path / "model")
    with pytest.warns(UserWarning, match="is taken"):
        second.load_replay_buffer(tmp_path / "rows")

    assert second.replay_buffer.buffer.name != unique_name
    assert_same_transitions(second.replay_buffer, model.replay_buffer)


@pytest.mark.parametrize(("shape", "axis"), [((4, 8, 8), 0), ((8, 8, 4), -1)])
def test_the_axis_of_a_stack_is_chosen(shape, axis):
    adapter = SharedReplayBuffer(10, spaces.Box(0, 255, shape, np.uint8), BOX, stack=4)

    assert adapter.buffer.fields["obs"] == sr.Frames(shape, stack=4, axis=axis)


def test_an_empty_part_of_an_observation_comes_back_empty():
    model = model_on(envs(3, spaces.Dict(vector=BOX, nothing=EMPTY)))
    theirs = mirror(model, buffers.DictReplayBuffer)

    model.learn(30)

    assert_same_transitions(model.replay_buffer, theirs)


@pytest.mark.parametrize("observations", [EMPTY, spaces.Dict(nothing=EMPTY)], ids=["box", "dict"])
def test_wholly_empty_spaces_come_back_empty(observations):
    is_dict = observations is not EMPTY
    kinds = SharedReplayBuffer, buffers.DictReplayBuffer if is_dict else buffers.ReplayBuffer
    pair = [kind(10, observations, EMPTY, "cpu") for kind in kinds]
    nothing = np.zeros((1, 0), np.float32)
    obs = {"nothing": nothing} if is_dict else nothing

    for buffer in pair:
        for reward in range(3):
            buffer.add(obs, obs, nothing, np.array([reward]), np.array([reward == 2]), [{}])

    assert_same_transitions(*pair)


def test_compressed_images_are_the_same_also_after_a_pickle():
    model = model_on(envs(3, NESTED), compress=True)
    theirs = mirror(model, buffers.DictReplayBuffer)

    ours = model.learn(78).replay_buffer
    del ours.add

    for adapter in (ours, pickle.loads(pickle.dumps(ours))):
        assert adapter.buffer.fields["obs"]["image"] == sr.Frames((2, 4, 4), compress=True)
        assert_same_transitions(adapter, theirs)


def test_an_unused_buffer_pickles():
    assert pickle.loads(pickle.dumps(SharedReplayBuffer(10, BOX, BOX))).size() == 0


def test_the_algorithm_trains_on_rows_from_a_separate_collector():
    model = model_on(make_vec_env("CartPole-v1", 2, seed=0), DQN, 100, learning_starts=0).learn(8)
    collector = f"""
import gymnasium as gym, shmreplay as sr
with sr.ReplayBuffer.attach({model.replay_buffer.buffer.name!r}) as buffer:
    env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: 7)
    recorder = sr.Recorder(buffer, env)
    recorder.reset(seed=0)
    for action in (0, 1) * 3:
        recorder.step(action)
"""
    subprocess.run([sys.executable, "-c", collector], check=True, timeout=120)

    model.learn(8, reset_num_timesteps=False)

    assert model.replay_buffer.size() == (8 + 6 + 8) // 2
    assert (transitions(model.replay_buffer)["rewards", ""] == 7).sum() == 6


def test_the_algorithms_seed_fixes_the_draws():
    def draws(seed):
        model = SAC("MlpPolicy", envs(), 0, 99, replay_buffer_class=SharedReplayBuffer, seed=seed)
        buffer = model.learn(99).replay_buffer.buffer
        return buffer.sample(16).ids.tolist()

    assert draws(1) == draws(1) != draws(2)


def test_reset_drops_all_rows():
    buffer = model_on(envs()).learn(30).replay_buffer

    buffer.reset()

    assert buffer.size() == 0
    with pytest.raises(sr.EmptyError):
        buffer.sample(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimize_memory_usage": True}, "Leave it off"),
        ({"n_steps": 3}, "needs gamma"),
        ({"n_steps": 0}, "n_steps must be"),
        ({"mutable": ["obs"]}, "mutable may name"),
        ({"gamma": 2}, "gamma must be"),
        ({"stack": 4, "axis": 0}, "does not split"),
    ],
)
def test_bad_options_are_refused_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        SharedReplayBuffer(10, NESTED, BOX, **options)


@pytest.mark.parametrize(
    ("module", "library"),
    [("sb3", "stable_baselines3"), ("torchrl", "tensordict"), ("minari", "minari")],
)
def test_an_integration_without_its_library_names_the_extra(monkeypatch, module, library):
    inside = f"{library}.", f"shmreplay.integrations.{module}."
    for loaded in [name for name in sys.modules if name.startswith(inside)]:
        monkeypatch.delitem(sys.modules, loaded)
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"shmreplay.integrations.{module}", raising=False)

    with pytest.raises(ImportError, match=rf"shmreplay\[{module}\]"):
        __import__(f"shmreplay.integrations.{module}")
