"""Programs written for Stable-Baselines3's own buffers get the same from ours."""

import os
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import VecNormalize
from support.sb3_models import (
    BOX,
    NESTED,
    Random,
    assert_same_transitions,
    envs,
    mirror,
    model_on,
)

from shmreplay.integrations.sb3 import SharedReplayBuffer
from shmreplay.integrations.sb3.algorithm import hide_warning_that_n_steps_is_ignored

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

THREE_STEPS = {"n_steps": 3, "gamma": 0.5}


@pytest.fixture(autouse=True)
def as_after_the_import():
    """pytest replaces the warning filters for each test."""
    hide_warning_that_n_steps_is_ignored()


def both(kind, *arguments, **options):
    return SharedReplayBuffer(*arguments, **options), kind(*arguments, **options)


def settings_of(model):
    return model.replay_buffer.n_steps, model.replay_buffer.gamma


@pytest.mark.parametrize(
    ("algorithm", "actions"), [(DQN, spaces.Discrete(2)), (SAC, BOX), (TD3, BOX)]
)
def test_the_algorithms_own_n_steps_and_gamma_are_used(algorithm, actions):
    model = model_on(envs(3, BOX, actions), algorithm, own=THREE_STEPS)
    theirs = mirror(model, buffers.NStepReplayBuffer, **THREE_STEPS)

    model.learn(78)

    assert_same_transitions(model.replay_buffer, theirs, tolerance=1e-5)


def test_what_the_buffer_is_given_comes_before_the_algorithms():
    assert settings_of(model_on(envs(), own={"gamma": 0.5}, n_steps=2)) == (2, 0.5)
    assert settings_of(model_on(envs(), own=THREE_STEPS, n_steps=3, gamma=0.25)) == (3, 0.25)
    for n_steps in (1, 5):
        with pytest.warns(UserWarning, match=f"has n_steps={n_steps}, .* algorithm's n_steps=3"):
            hide_warning_that_n_steps_is_ignored()
            model = model_on(envs(), own=THREE_STEPS, n_steps=n_steps)
        assert model.replay_buffer.n_steps == n_steps


def test_a_subclass_follows_the_algorithm_and_a_second_buffer_does_not():
    class Subclass(SharedReplayBuffer):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)

    class WithDemonstrations(SAC):
        def _setup_model(self):
            self.replay_buffer_class = Subclass
            super()._setup_model()
            self.demonstrations = SharedReplayBuffer(9, BOX, BOX)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`n_steps=3` is ignored")  # It names the subclass.
        model = model_on(envs(), WithDemonstrations, own=THREE_STEPS)

    assert settings_of(model) == (3, 0.5) and model.demonstrations.n_steps == 1


def test_a_loaded_model_follows_its_settings_and_makes_no_block(tmp_path):
    model = model_on(envs(), own=THREE_STEPS, directory=tmp_path / "blocks").learn(6)
    model.save(tmp_path / "model")
    model.replay_buffer.buffer.close()

    loaded, changed = SAC.load(tmp_path / "model"), SAC.load(tmp_path / "model", gamma=0.25)
    loaded.predict(BOX.sample())
    loaded.save(tmp_path / "again")

    assert (settings_of(loaded), settings_of(changed)) == ((3, 0.5), (3, 0.25))
    assert not os.listdir(tmp_path / "blocks")


def test_rows_saved_for_one_step_serve_an_algorithm_of_three(tmp_path):
    first = model_on(envs())
    theirs = mirror(first, buffers.NStepReplayBuffer, **THREE_STEPS)
    first.learn(30)
    del first.replay_buffer.add
    first.save_replay_buffer(tmp_path / "rows")

    second = model_on(envs(), own=THREE_STEPS)
    second.load_replay_buffer(tmp_path / "rows")

    assert_same_transitions(second.replay_buffer, theirs, tolerance=1e-5)


@pytest.mark.parametrize("handle_timeouts", [True, False])
def test_every_combination_of_done_and_time_out_ends_windows_alike(handle_timeouts):
    pair = both(
        buffers.NStepReplayBuffer,
        *(60, spaces.Box(0, 999, (1,)), BOX, "cpu", 2, False, handle_timeouts),
        **THREE_STEPS,
    )
    random = np.random.default_rng(0)

    for step in range(40):
        obs, (done, timeout) = np.float32([[step], [step + 100]]), random.random((2, 2)) < 0.3
        infos = [{"TimeLimit.truncated": each} for each in timeout]
        for buffer in pair:
            buffer.add(obs, obs + 1, np.zeros((2, 3)), obs[:, 0], done, infos)

    assert_same_transitions(*pair, tolerance=1e-5)


@pytest.mark.parametrize("count", [1, 2])
def test_a_loop_that_passes_a_vector_envs_terminations_and_infos(count):
    env = gym.vector.SyncVectorEnv([Random] * count, autoreset_mode="SameStep")
    where = (50, env.single_observation_space, env.single_action_space, "cpu")
    pair = both(buffers.ReplayBuffer, *where, n_envs=count, handle_timeout_termination=False)
    obs, _ = env.reset(seed=0)

    for _ in range(60):
        actions = env.action_space.sample()
        next_obs, rewards, terminations, truncations, infos = env.step(actions)
        final = next_obs.copy()
        for index in np.flatnonzero(terminations | truncations):
            final[index] = infos["final_obs"][index]
        for buffer in pair:
            buffer.add(obs, final, actions, rewards, terminations, infos)
        obs = next_obs

    assert_same_transitions(*pair)


def test_infos_that_are_not_needed_may_be_anything():
    buffer = SharedReplayBuffer(9, BOX, BOX, handle_timeout_termination=False)

    for infos in (None, object(), {"episode": 1}):
        buffer.add(BOX.sample(), BOX.sample(), BOX.sample(), 1.0, False, infos)

    assert buffer.size() == 3


@pytest.mark.parametrize("infos", [{}, {"lives": [3]}, None, [{}, {}]])
def test_infos_that_are_needed_and_of_another_form_are_explained(infos):
    buffer = SharedReplayBuffer(9, BOX, BOX)

    with pytest.raises(TypeError, match="handle_timeout_termination=False"):
        buffer.add(BOX.sample(), BOX.sample(), BOX.sample(), 1.0, False, infos)

    assert buffer.size() == 0


def test_optimize_memory_usage_stores_each_observation_once_outside_an_algorithm():
    screen = spaces.Box(0, 255, (4, 6, 6), np.uint8)
    options = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    pair = both(buffers.ReplayBuffer, 100_000, screen, spaces.Discrete(4), "cpu", **options)
    film = np.random.default_rng(0).integers(256, size=(1, 16, 6, 6), dtype=np.uint8)

    for step in range(12):
        obs, next_obs = film[:, step : step + 4], film[:, step + 1 : step + 5]
        for buffer in pair:
            buffer.add(obs, next_obs, np.array([step % 4]), np.ones(1), np.zeros(1), {})

    assert_same_transitions(*pair)
    assert pair[0].buffer.nbytes < 2 * pair[1].observations.nbytes
    with pytest.raises(ValueError, match="Leave it off"):
        model_on(envs(), own={"optimize_memory_usage": True}, handle_timeout_termination=False)


def test_keys_that_the_space_lacks_are_ignored():
    pair = both(buffers.DictReplayBuffer, 9, NESTED, BOX, "cpu")
    obs = {key: np.array([part]) for key, part in NESTED.sample().items()} | {"mission": ["go"]}

    for buffer in pair:
        buffer.add(dict(obs), dict(obs), np.zeros((1, 3)), np.ones(1), np.zeros(1), [{}])

    assert_same_transitions(*pair)


def test_extend_and_reset_count_alike():
    pair = both(buffers.ReplayBuffer, 4, BOX, BOX, "cpu")
    obs = np.arange(18, dtype=np.float32).reshape(6, 1, 3)

    for count in (6, 3):
        for buffer in pair:
            buffer.reset()
            steps = obs, obs + 3, obs, np.ones((6, 1)), np.zeros((6, 1)), [[{}]] * 6
            buffer.extend(*(part[:count] for part in steps))

        assert len({(buffer.size(), buffer.pos, buffer.full) for buffer in pair}) == 1
        assert_same_transitions(*pair)


@pytest.mark.parametrize("normalise", [False, True])
def test_set_random_seed_repeats_the_draws(normalise):
    model = model_on(VecNormalize(envs()) if normalise else envs(), own=THREE_STEPS).learn(30)

    def draws(seed):
        model.set_random_seed(seed)
        env = model.get_vec_normalize_env()
        return [model.replay_buffer.sample(16, env).rewards.tolist() for _ in range(2)]

    first = draws(1)
    assert draws(2) != first == draws(1)
    assert first[0] != first[1]


def test_set_random_seed_repeats_a_run_of_a_loaded_model(tmp_path):
    model = model_on(envs(), learning_starts=0).learn(9)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "rows")

    def trained(earlier_seed):
        model = SAC.load(tmp_path / "model", envs(), seed=earlier_seed)
        model.load_replay_buffer(tmp_path / "rows")
        model.set_random_seed(7)
        return torch.nn.utils.parameters_to_vector(model.learn(9).policy.parameters())

    assert torch.equal(trained(1), trained(2))
