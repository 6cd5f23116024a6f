"""Hindsight replay beside Stable-Baselines3's own, which is fed the same steps."""

import inspect
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chi2_contingency
from stable_baselines3 import DQN, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import GoalSelectionStrategy
from support.goal_envs import NUMBER, Walk, her_model, walks
from support.sb3_models import NESTED, assert_same_transitions

import shmreplay as sr
from shmreplay.integrations.sb3 import SharedHerReplayBuffer
from shmreplay.integrations.sb3.algorithm import hide_warning_that_n_steps_is_ignored

STRATEGIES = ["future", "final", "episode"]
DRAWS = 20_000

pytestmark = pytest.mark.filterwarnings("error")


def beside_the_librarys(model, steps, theirs=None, **options):
    """Learn, and return the model's buffer and a `HerReplayBuffer` that was fed the same steps."""
    ours = model.replay_buffer
    where = model.observation_space, model.action_space, model.env, "cpu", model.n_envs
    theirs = theirs or HerReplayBuffer(model.buffer_size, *where, **options)

    def add_to_both(*step):
        SharedHerReplayBuffer.add(ours, *step)
        theirs.add(*step)
        assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)

    ours.add = add_to_both
    model.learn(steps, reset_num_timesteps=False)
    del ours.add
    return ours, theirs


def tally(obs, next_obs, rewards, dones):
    """How often each pair of a step and a goal came, with its reward and flag."""
    columns = [part[key] for part in (obs, next_obs) for key in sorted(part)] + [rewards, dones]
    return Counter(map(tuple, np.column_stack(columns).tolist()))


def tally_of(buffer):
    data = buffer.sample(DRAWS)
    return tally(data.observations, data.next_observations, data.rewards, data.dones)


def assert_same_distribution(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert chi2_contingency([[each[key] for key in ours] for each in (ours, theirs)]).pvalue > 1e-3


@pytest.mark.parametrize("goals", [1, 4])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_goals_and_rewards_come_as_from_the_librarys_buffer(strategy, goals):
    options = {"goal_selection_strategy": strategy, "n_sampled_goal": goals}

    ours, theirs = beside_the_librarys(her_model(walks(), **options), 22, **options)

    assert len(ours.buffer) < 22  # Both envs are in the middle of an episode.
    assert_same_distribution(tally_of(ours), tally_of(theirs))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_hindsight_itself_draws_as_the_library_does_from_interleaved_envs(make_buffer, strategy):
    envs, steps = walks(), 16  # Both envs end an episode in the last one.
    _, theirs = beside_the_librarys(her_model(walks()), 2 * steps, goal_selection_strategy=strategy)
    recorder = sr.Recorder(buffer := make_buffer(100, sr.fields_for(envs)), envs)
    recorder.reset()
    for _ in range(steps):
        *_, dones, _ = recorder.step(np.zeros(2, int))

    batch = buffer.sample(
        DRAWS,
        hindsight=sr.Hindsight(envs.envs[0].compute_reward, strategy=strategy, terminated="stored"),
    )

    assert dones.all()
    ours = tally(batch["obs"], batch["next_obs"], batch["reward"], batch["terminated"])
    assert_same_distribution(ours, tally_of(theirs))


@pytest.mark.parametrize("goals", [0, 1, 4, 8])
def test_the_same_places_of_a_batch_keep_their_goal(goals):
    options = {"n_sampled_goal": goals}
    pair = beside_the_librarys(her_model(walks(), **options), 20, **options)

    for size in (2, 5, 9, 256):
        ours, theirs = (each.sample(size).observations["desired_goal"] == -7 for each in pair)
        assert torch.equal(ours, theirs)
    assert pair[0].sample(1).observations["desired_goal"] == -7


@pytest.mark.parametrize("handle_timeouts", [True, False])
@pytest.mark.parametrize("normalise", [{"clip_reward": 0.5}, {"norm_obs_keys": ["desired_goal"]}])
def test_vec_normalize_scales_the_new_goals_and_their_rewards(normalise, handle_timeouts):
    env = VecNormalize(walks(), **normalise)
    options = {"handle_timeout_termination": handle_timeouts}

    pair = beside_the_librarys(her_model(env, **options), 14, **options)

    assert_same_transitions(*pair, env, 1e-6)


@pytest.mark.parametrize(
    ("algorithm", "kind"),
    [
        (DQN, {}),
        (DQN, {"discrete_obs_space": True}),
        (DQN, {"image_obs_space": True}),
        (SAC, {"continuous": True}),
        (TD3, {"continuous": True}),
    ],
)
def test_it_trains_on_each_kind_of_goal_and_gives_the_librarys_shapes(algorithm, kind):
    env = make_vec_env(lambda: BitFlippingEnv(2, **kind), 2, seed=0)
    options = {"compress": True} if "image_obs_space" in kind else {}
    model = her_model(env, algorithm, {"learning_starts": 6}, **options)
    before = torch.nn.utils.parameters_to_vector(model.policy.parameters()).clone()

    pair = beside_the_librarys(model, 10)

    def rows(buffer):
        data = buffer.sample(300)
        parts = [*data.observations.values(), *data.next_observations.values(), data.actions]
        parts += [data.rewards, data.dones]
        return {
            tuple((x.dtype, x.shape, x[i].numpy().tobytes()) for x in parts) for i in range(300)
        }

    assert rows(pair[0]) == rows(pair[1])
    assert not torch.equal(torch.nn.utils.parameters_to_vector(model.policy.parameters()), before)


@pytest.mark.parametrize("normalise", [False, True])
def test_each_step_of_the_algorithms_n_step_return_is_rewarded_for_the_rows_goal(normalise):
    hide_warning_that_n_steps_is_ignored()
    env = VecNormalize(walks(), norm_obs=False, clip_reward=0.02) if normalise else walks()
    model = her_model(env, own={"n_steps": 3, "gamma": 0.5}).learn(30)

    data = model.replay_buffer.sample(500, model.get_vec_normalize_env())

    first, goal = (data.observations[key].numpy() for key in ("achieved_goal", "desired_goal"))
    steps, expected = (data.next_observations["achieved_goal"].numpy() - first)[:, 0], 0
    for step in range(3):
        reward = Walk.compute_reward(None, first + step + 1, goal, None)
        expected += (
            (step < steps) * 0.5**step * (env.normalize_reward(reward) if normalise else reward)
        )
    assert set(steps) == {1, 2, 3}
    np.testing.assert_allclose(data.rewards[:, 0], expected, rtol=1e-5)
    np.testing.assert_allclose(data.discounts[:, 0], 0.5**steps)


@pytest.mark.parametrize("handle_timeouts", [True, False])
def test_a_loaded_buffer_truncates_its_open_episodes_as_the_librarys_does(
    tmp_path, handle_timeouts
):
    options = {"handle_timeout_termination": handle_timeouts, "goal_selection_strategy": "FINAL"}
    model = her_model(walks(), **options)
    _, theirs = beside_the_librarys(model, 22, **options)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "rows")

    model = DQN.load(tmp_path / "model", walks(), learning_starts=0)
    with pytest.warns(UserWarning, match="will be truncated") as caught:
        model.load_replay_buffer(tmp_path / "rows")
        theirs.truncate_last_trajectory()

    assert len(caught) == 2 and len(model.replay_buffer.buffer) == 22
    assert_same_transitions(model.replay_buffer, theirs)
    model.replay_buffer.truncate_last_trajectory()  # Nothing is open, so nothing is said.
    assert_same_transitions(*beside_the_librarys(model, 8, theirs))


def test_a_loaded_buffer_can_go_on_with_its_open_episodes(tmp_path):
    model = her_model(walks(), goal_selection_strategy=GoalSelectionStrategy.FINAL)
    _, theirs = beside_the_librarys(model, 22, goal_selection_strategy="final")
    model.save_replay_buffer(tmp_path / "rows")

    model.load_replay_buffer(tmp_path / "rows", truncate_last_traj=False)

    assert_same_transitions(*beside_the_librarys(model, 8, theirs))
    assert model.replay_buffer.buffer.stats()["breaks"] == 0


def test_a_loaded_buffer_goes_on_with_another_number_of_envs(tmp_path):
    her_model(walks()).learn(22).save_replay_buffer(tmp_path / "rows")
    model = her_model(Walk(5000, (3,)))
    model.load_replay_buffer(tmp_path / "rows", truncate_last_traj=False)

    data = model.learn(6).replay_buffer.sample(1000).next_observations

    reached, goal = data["achieved_goal"][200:], data["desired_goal"][200:]
    assert len(reached.unique()) == 28 and torch.equal(reached // 10, goal // 10)


def test_a_pickle_leaves_the_env_behind_and_takes_one_once():
    buffer = her_model(env := walks()).learn(20).replay_buffer

    loaded = pickle.loads(pickle.dumps(buffer))

    with pytest.raises(RuntimeError, match="set_env"):
        loaded.sample(8)
    loaded.set_env(env)
    assert_same_transitions(loaded, buffer)
    with pytest.raises(ValueError, match="already"):
        loaded.set_env(env)


def test_after_many_laps_each_goal_is_still_from_its_rows_episode():
    ours, _ = beside_the_librarys(her_model(walks(), own={"buffer_size": 20}), 150)

    data = ours.sample(1000).next_observations
    reached, goal = data["achieved_goal"][200:], data["desired_goal"][200:]

    assert len(reached.unique()) == 20
    assert torch.equal(reached // 10, goal // 10) and (goal >= reached).all()


@pytest.mark.parametrize("kind", [sr.EmptyError, RuntimeError])
def test_nothing_is_drawn_before_an_episode_ends_or_after_a_reset(kind):
    buffer = her_model(walks()).learn(2).replay_buffer
    with pytest.raises(kind, match="learning_starts"):
        buffer.sample(8)

    buffer.reset()

    assert buffer.size() == 0


def test_an_episode_that_never_ends_is_cut_at_the_buffers_size():
    model = her_model(Walk(0, (10**9,)), own={"buffer_size": 8}).learn(20)

    data = model.replay_buffer.sample(500)

    assert data.next_observations["achieved_goal"].unique().tolist() == list(range(9, 17))
    assert not data.dones.any()


def test_a_step_that_does_not_fit_is_refused_at_once_and_leaves_no_trace():
    buffer = her_model(env := walks()).replay_buffer
    obs = env.reset()

    with pytest.raises(sr.SchemaError, match="'reward' expects shape"):
        buffer.add(obs, obs, np.zeros(2), np.zeros(3), np.ones(2), [{}, {}])

    assert buffer.size() == 0


def test_set_random_seed_repeats_the_goals():
    model = her_model(walks()).learn(30)

    def goals(seed):
        model.set_random_seed(seed)
        return model.replay_buffer.sample(32).observations["desired_goal"].tolist()

    assert goals(1) == goals(1) != goals(2)


def test_it_has_the_librarys_arguments_in_their_order():
    ours, theirs = (
        [(each.name, each.default) for each in inspect.signature(kind).parameters.values()]
        for kind in (SharedHerReplayBuffer, HerReplayBuffer)
    )

    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (Walk.observation_space, {"copy_info_dict": True}, "copy_info_dict=True is not supported"),
        (Walk.observation_space, {"goal_selection_strategy": "random"}, "'future' or 'final'"),
        (Walk.observation_space, {"n_sampled_goal": -1}, "n_sampled_goal must be"),
        (NESTED, {}, "'achieved_goal' and 'desired_goal'"),
        (NUMBER, {}, "'achieved_goal' and 'desired_goal'"),
    ],
)
def test_bad_options_are_refused_at_construction(space, options, message):
    with pytest.raises(ValueError, match=message):
        SharedHerReplayBuffer(10, space, Walk.action_space, walks(), **options)
