"""Each library's way of resetting gives the rows that its envs saw."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support import recordings
from support.convention_envs import Batched, MaskingSimulator, OldVector, Simulator, logged
from support.recordings import actions, assert_all_real_rows, happened, stored
from support.scripted_envs import Costly, Counter

import shmreplay as sr

LENGTHS = (2, 3, (1, 4))
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def start(make_buffer):
    return partial(recordings.start, make_buffer)


def from_library(library, kind, **attributes):
    """A stand-in whose class seems to come from a library."""
    return type(kind.__name__, (kind,), {"__module__": f"{library}.envs", **attributes})


def play(recorder, steps=12, count=3, first=1):
    for action in torch.from_numpy(actions(steps, count, first)):
        recorder.step(action)


@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper], ids=["bare", "wrapped"])
@pytest.mark.parametrize("autoreset", [None, "same_step"])
@pytest.mark.parametrize("kind", [Simulator, MaskingSimulator])
@pytest.mark.parametrize("lengths", [LENGTHS, (3,)], ids=["three", "one"])
def test_a_simulators_batch_of_final_observations_is_used(start, kind, autoreset, wrap, lengths):
    env = kind(*lengths)
    buffer, recorder = start(wrap(env), autoreset=autoreset)

    play(recorder, count=len(lengths))

    assert_all_real_rows(buffer, env.envs)


def test_a_truncated_step_without_its_final_observation_raises(start):
    env = Simulator(2, 3, keeps_final=False)
    buffer, recorder = start(env, autoreset="same_step")
    play(recorder, 2, 2)  # A terminated one needs none.

    with pytest.raises(sr.ReplayError, match=r"final_obs.*drop_truncated=True"):
        play(recorder, 1, 2, first=5)
    play(recorder, 1, 2, first=7)

    assert list(stored(buffer)) == [1, 2, 3, 4, 7, 8]
    recordings.assert_windows_are_real(buffer, env.envs)


def test_a_repeated_observation_is_not_stored_without_the_flag_that_explains_it(start):
    env = Simulator(2, keeps_final=False)
    fields = {name: sr.fields_for(env)[name] for name in ("obs", "next_obs")}
    buffer, recorder = start(env, fields, autoreset="same_step")

    with pytest.raises(sr.ReplayError, match="not stored as terminated"):
        play(recorder, 2, 1)
    assert len(buffer) == 1


def test_truncated_steps_without_final_observations_are_dropped_on_request(start):
    env = Simulator(*LENGTHS, keeps_final=False)
    buffer, recorder = start(env, autoreset="same_step", drop_truncated=True)

    play(recorder)

    assert stored(buffer) == {
        action: (obs, action, reward, obs if terminated else after, terminated, 0, cost)
        for action, (obs, _, reward, after, terminated, truncated, cost) in happened(
            env.envs
        ).items()
        if not truncated
    }
    recordings.assert_windows_are_real(buffer, env.envs)


def test_a_buffer_without_next_obs_needs_no_final_observation(start):
    env = Simulator(*LENGTHS, keeps_final=False)
    buffer, recorder = start(
        env, {"action": sr.Field(), "truncated": sr.Field()}, autoreset="same_step"
    )

    play(recorder)

    assert len(buffer) == 36 and buffer.latest()["truncated"].any()


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (Simulator, {"env_ids": torch.tensor([1])}),
        (MaskingSimulator, {"options": {"env_idx": torch.tensor([1])}}),
    ],
)
def test_a_simulators_partial_reset_ends_only_those_episodes(start, kind, arguments):
    env = kind(9, 9, 9)
    buffer, recorder = start(env)
    play(recorder, 2)

    recorder.reset(**arguments)
    play(recorder, 2, first=50)

    assert_all_real_rows(buffer, env.envs)


def test_isaac_lab_needs_no_proof_of_its_mode(start):
    env = from_library("isaaclab", Simulator)(2, keeps_final=False)
    buffer, recorder = start(env)

    for _ in range(4):
        recorder.step(torch.zeros(1, dtype=int))  # No reward, as after a next-step reset.

    assert buffer.latest()["obs"]["policy"][:, 0].tolist() == [0, 1, 100, 101]


@pytest.mark.parametrize("auto_reset", [None, False, True])
def test_maniskill_resets_only_if_its_vector_env_is_told_to(start, auto_reset):
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    kind = from_library("mani_skill", MaskingSimulator, metadata=metadata, auto_reset=auto_reset)
    env = kind(*LENGTHS, mode="same_step" if auto_reset else "disabled")
    buffer, recorder = start(env)

    for action in torch.from_numpy(actions(8, 3)):
        _, _, terminated, truncated, _ = recorder.step(action)
        if not auto_reset:
            recorder.reset(options={"env_idx": torch.nonzero(terminated | truncated)[:, 0]})

    assert_all_real_rows(buffer, env.envs)


def test_a_batch_of_one_that_a_wrapper_unpacks_is_a_single_env(start):
    class Unpacked(gym.Wrapper):
        observation_space = Counter.observation_space

        def step(self, action):
            *results, info = self.env.step(torch.tensor([action]))
            return *(each[0].numpy() for each in results), {"cost": info["cost"][0]}

    env = MaskingSimulator(3, mode="disabled")
    buffer, recorder = start(Unpacked(env))

    for action in range(1, 8):
        if any(recorder.step(action)[2:4]):
            recorder.reset()

    assert_all_real_rows(buffer, env.envs)


@pytest.mark.parametrize(
    ("version", "kind", "mode"),
    [("0.29.1", OldVector, "same_step"), ("1.0.0", Batched, "next_step")],
)
def test_an_old_vector_env_has_the_mode_of_its_library(start, monkeypatch, version, kind, mode):
    def step(self, actions):
        return kind.step(self, actions)

    monkeypatch.setattr(gym, "__version__", version)
    env = type("Old", (kind, gym.vector.VectorEnv), {"metadata": {}, "step": step})(
        *LENGTHS, mode=mode
    )
    with pytest.raises(ValueError, match="autoreset="):  # A user's subclass may do otherwise.
        start(env)
    step.__module__ = "gymnasium.vector"
    buffer, recorder = start(env)

    play(recorder)

    assert_all_real_rows(buffer, env.envs)


def test_an_old_wrapper_that_counts_one_env_does_not_make_it_a_vector_env(start):
    (env,) = logged(2)
    env.num_envs, env.is_vector_env = 1, False
    buffer, recorder = start(env)

    for action in range(1, 5):
        recorder.step(action)

    assert stored(buffer) == happened([env])


def test_a_single_env_that_resets_in_the_same_step_gives_its_final_observation(start):
    class Restarting(gym.Wrapper):
        def step(self, action):
            obs, *rest, info = self.env.step(action)
            if any(rest[1:]):
                final = {"final_observation": obs, "final_info": info}
                obs, info = self.env.reset()
                info |= final
            return obs, *rest, info

    envs = logged((2, 3))
    buffer, recorder = start(Restarting(envs[0]))

    for action in range(1, 12):
        recorder.step(action)

    assert_all_real_rows(buffer, envs)


@pytest.mark.parametrize("wrap", [lambda env: env, gym.wrappers.vector.DictInfoToList])
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_info_is_that_of_the_step_and_never_that_of_a_reset(start, mode, wrap):
    envs = logged(*LENGTHS)
    env = SyncVectorEnv([lambda each=each: each for each in envs], autoreset_mode=mode)
    buffer, recorder = start(wrap(env))

    for action in actions(12, 3):
        recorder.step(action)

    assert_all_real_rows(buffer, envs)


@pytest.mark.parametrize(
    ("kind", "autoreset"), [(OldVector, "same_step"), (MaskingSimulator, None)]
)
def test_a_reset_whose_flag_a_wrapper_has_cleared_still_ends_the_episode(start, kind, autoreset):
    class Endless(kind):
        def step(self, actions):
            obs, reward, terminated, truncated, info = super().step(actions)
            return obs, reward, terminated & False, truncated, info

    env = Endless(2, 9)
    buffer, recorder = start(env, autoreset=autoreset)

    play(recorder, 3, 2)

    assert buffer.latest()["next_obs"][::2, 0].tolist() == [1, 2, 101]
    recordings.assert_windows_are_real(buffer, env.envs)


def test_final_observations_that_a_wrapper_has_missed_are_not_used(start):
    env = MaskingSimulator((2, 1))
    negated = gym.wrappers.TransformObservation(env, torch.neg, None)
    buffer, recorder = start(negated, autoreset="same_step")

    with pytest.raises(sr.ReplayError, match="TransformObservation"):
        play(recorder, 3, 1)

    assert buffer.latest()["next_obs"][:, 0].tolist() == [-1, -1]


def test_a_wrapper_of_the_users_does_not_hide_one_that_missed_them(start):
    class Base(OldVector, gym.vector.VectorEnv):
        pass

    class Forwarding(gym.vector.VectorWrapper):
        def step(self, actions):
            return self.env.step(actions)

    class Negated(gym.vector.VectorWrapper):  # As 0.29's, which also took vector envs.
        step = gym.ObservationWrapper.step
        observation = staticmethod(np.negative)

    _, recorder = start(Forwarding(Negated(Base((2, 1)))), autoreset="same_step")

    with pytest.raises(sr.ReplayError, match="Negated"):
        play(recorder, 3, 1)


def test_the_final_observation_of_an_env_that_reset_inside_the_batch_is_the_inner_one(start):
    class Twice(OldVector):
        def info_after_reset(self, final, cost, ended):
            info = super().info_after_reset(np.full_like(final, -5), cost, ended)
            for index in np.flatnonzero(ended):
                info["final_info"][index]["final_observation"] = final[index]
            return info

    env = Twice(2, 3)
    buffer, recorder = start(env, autoreset="same_step")

    play(recorder, 7, 2)

    assert_all_real_rows(buffer, env.envs)


def test_a_key_that_a_last_step_lacks_is_not_taken_from_the_reset(start):
    class Forgetful(OldVector):
        def reset(self, **options):
            return super().reset()[0], {"cost": np.full(self.num_envs, -1.0)}

        def info_after_reset(self, final, cost, ended):
            info = super().info_after_reset(final, cost, ended)
            info["final_info"][0].clear()
            return info

    _, recorder = start(Forgetful(2, 2), autoreset="same_step")

    with pytest.raises(sr.SchemaError, match=r"'cost'.*missing"):
        play(recorder, 2, 2)


def test_a_final_observation_of_another_shape_is_refused(start):
    class Raw(MaskingSimulator):
        def info_after_reset(self, final, cost, ended):
            return super().info_after_reset(np.tile(final, 2), cost, ended)

    buffer, recorder = start(Raw(1, 9))

    with pytest.raises(sr.SchemaError, match=r"info\['final_observation'\] has the shape \(2,\)"):
        play(recorder, 1, 2)
    assert len(buffer) == 0


def test_a_dm_env_is_not_taken_to_play_on_after_its_end(start):
    kind = type("DmControlCompatibilityV0", (Costly,), {"__module__": "shimmy.dm_control"})
    buffer, recorder = start(kind(1))
    recorder.step(1)

    with pytest.raises(RuntimeError, match=r"recorder's reset\(\)"):
        recorder.step(2)
    recorder.reset()
    recorder.step(3)

    assert list(stored(buffer)) == [1, 3]
