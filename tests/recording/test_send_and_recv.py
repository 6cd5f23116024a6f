"""Every batched env steps between `send` and `recv`."""

import os
import signal
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor
from support import recordings
from support.convention_envs import Pool, Simulator, logged
from support.processes import PATIENCE, shared_array, wait_until
from support.recordings import actions, assert_all_real_rows, stored
from support.scripted_envs import Costly, Counter

import shmreplay as sr

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture
def start(make_buffer):
    return partial(recordings.start, make_buffer)


def batch_of(kind, *lengths, **options):
    return kind([lambda each=each: each for each in logged(*lengths)], **options)


class Gated(VectorWrapper):
    """Its step reads the action only once the gate is open."""

    def __init__(self, env):
        super().__init__(env)
        self.entered, self.gate = threading.Event(), threading.Event()

    def step(self, actions):
        self.entered.set()
        assert self.gate.wait(PATIENCE)
        return self.env.step(actions)


@pytest.mark.parametrize(
    ("make", "wrap"),
    [
        (partial(batch_of, SyncVectorEnv), gym.wrappers.vector.RecordEpisodeStatistics),
        (partial(batch_of, SyncVectorEnv, autoreset_mode=AutoresetMode.SAME_STEP), VectorWrapper),
        (partial(batch_of, DummyVecEnv), VecMonitor),
        (Simulator, gym.Wrapper),
        (Pool, gym.Wrapper),
    ],
)
def test_two_groups_that_take_turns_store_what_their_envs_saw(make_buffer, make, wrap):
    groups = make(2, 3), make(4, 1)
    buffer = make_buffer(64, sr.fields_for(groups[0]) | {"cost": sr.Field()})
    recorders = [sr.Recorder(buffer, wrap(env), info="cost") for env in groups]
    for recorder, action in zip(recorders, actions(2, 2), strict=True):
        recorder.reset()
        recorder.send(action)

    for turn, action in enumerate(actions(20, 2, first=5)):
        recorders[turn % 2].recv()
        recorders[turn % 2].send(action)
    for recorder in recorders:
        recorder.recv()

    assert_all_real_rows(buffer, [*groups[0].envs, *groups[1].envs])


@pytest.mark.filterwarnings("ignore:__array__ implementation")  # The test env copies a tensor.
@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_the_env_steps_while_the_caller_goes_on_and_reuses_its_action(start, array):
    env = Gated(batch_of(SyncVectorEnv, 9, 9))
    buffer, recorder = start(env)

    recorder.send(action := array([1, 2]))
    assert env.entered.wait(PATIENCE)
    action[:] = 0
    env.gate.set()

    assert recorder.recv()[1].tolist() == [1, 2]
    assert_all_real_rows(buffer, env.unwrapped.envs)


@pytest.mark.parametrize("how", ["wrapper", "subclass"])
def test_a_step_that_the_envs_own_send_would_bypass_is_still_made(start, how):
    def doubled(obs, reward, *rest):
        return obs, 2 * reward, *rest

    class Forwarding(gym.Wrapper):  # As the wrappers of gym and Gymnasium 0.29 do.
        def __getattr__(self, name):
            return getattr(self.env, name)

        def step(self, action):
            return doubled(*self.env.step(action))

    class Subclass(Pool):
        def step(self, action):
            return doubled(*super().step(action))

    buffer, recorder = start(Forwarding(Pool(9, 9)) if how == "wrapper" else Subclass(9, 9))

    recorder.send([1, 2])

    assert recorder.recv()[1].tolist() == buffer.latest()["reward"].tolist() == [2, 4]


@pytest.mark.parametrize("sign", ["render_mode", "images"])
def test_an_env_that_draws_steps_on_the_thread_that_has_its_context(make_buffer, sign):
    class Drawing(Counter):
        render_mode = "rgb_array" if sign == "render_mode" else None

        def step(self, action):
            threads.append(threading.current_thread())
            return super().step(action)

    threads, env = [], Drawing(9)
    if sign == "images":
        env = gym.wrappers.ReshapeObservation(env, (1, 1, 1))
    env = SyncVectorEnv([lambda: env])
    recorder = sr.Recorder(make_buffer(8, sr.fields_for(env)), env)
    recorder.reset()

    recorder.send([3])

    assert recorder.recv()[1] == 3 and threads == [threading.current_thread()]


def test_an_error_of_the_env_comes_from_recv_and_no_row_spans_it(start):
    env = batch_of(SyncVectorEnv, 9, 9)
    buffer, recorder = start(env)
    recorder.step([1, 2])

    recorder.send([3, "no number"])
    with pytest.raises(ValueError, match="no number"):
        recorder.recv()
    for action in actions(2, 2, first=5):
        recorder.step(action)

    assert list(stored(buffer)) == [1, 2, 7, 8]
    recordings.assert_windows_are_real(buffer, env.envs)


def test_after_ctrl_c_in_recv_the_step_can_still_be_received(start):
    env = Gated(batch_of(SyncVectorEnv, 9, 9))
    buffer, recorder = start(env)
    recorder.send([1, 2])

    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        recorder.recv()
    with pytest.raises(RuntimeError, match=r"call recv\(\) first"):
        recorder.step([3, 4])
    env.gate.set()
    recorder.recv()

    assert_all_real_rows(buffer, env.unwrapped.envs)


def test_an_env_with_processes_can_be_closed_while_a_step_is_under_way(start):
    class Slow(Costly):
        def step(self, action):
            state[0] = 1
            wait_until(lambda: state[1])
            return super().step(action)

    state = shared_array(2)
    env = VectorWrapper(AsyncVectorEnv([partial(Slow, 9)] * 2, context="fork"))
    buffer, recorder = start(env)
    recorder.send(np.array([1, 2]))
    wait_until(lambda: state[0])

    (closing := threading.Thread(target=env.close, daemon=True)).start()
    closing.join(0.05)
    state[1] = 1
    closing.join(PATIENCE)

    assert env.closed and recorder.recv()[1].tolist() == [1, 2] and len(buffer) == 2
