"""Errors and Ctrl-C inside a recorder's calls cost rows, and never make a wrong one."""

import contextlib
import itertools
import sys
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from support import recordings
from support.convention_envs import Pool, logged
from support.recordings import actions, assert_only_real_rows, stored

import shmreplay as sr

MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]


@pytest.fixture
def start(make_buffer):
    return partial(recordings.start, make_buffer)


def vector(envs, mode):
    return SyncVectorEnv([lambda each=each: each for each in envs], autoreset_mode=mode)


def fail_after_next(env, name, error):
    work = getattr(env, name)

    def failing(*arguments, **keywords):
        delattr(env, name)
        work(*arguments, **keywords)
        raise error

    setattr(env, name, failing)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_no_row_spans_a_step_that_failed(start, error):
    (env,) = logged(9)
    buffer, recorder = start(env)
    recorder.step(1)
    fail_after_next(env, "step", error)

    with pytest.raises(error):
        recorder.step(2)
    assert recorder.ids.tolist() == [-1]
    recorder.step(3)
    recorder.step(4)

    assert list(stored(buffer)) == [1, 4]
    assert_only_real_rows(buffer, [env])


@pytest.mark.parametrize("then", ["step", "reset", "masked reset"])
@pytest.mark.parametrize("call", ["step", "reset"])
@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("mode", MODES)
def test_a_vector_env_that_fails_halfway_is_picked_up_again(start, mode, steps, call, then):
    envs = logged(2, 9, 2)
    buffer, recorder = start(vector(envs, mode))
    for action in actions(steps, 3):
        recorder.step(action)
    fail_after_next(envs[1], call, OSError)

    with pytest.raises(OSError):
        recorder.step([51, 52, 53]) if call == "step" else recorder.reset()
    if then != "step":
        recorder.reset(options={"reset_mask": np.array([False, True, then == "reset"])})
    for action in actions(4, 3, first=100):
        recorder.step(action)

    assert_only_real_rows(buffer, envs)
    assert (101 in stored(buffer)) == (then != "step") and 104 in stored(buffer)


@contextlib.contextmanager
def interrupt_at(line):
    """Raise `KeyboardInterrupt` before this many lines of the recorder's code have run."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if "/shmreplay/recording/" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


@pytest.mark.parametrize("call", ["step", "reset"])
@pytest.mark.parametrize("kind", [*MODES, "pool"])
def test_ctrl_c_at_any_line_leaves_only_real_rows(make_buffer, kind, call):
    buffer = make_buffer(64, sr.fields_for(logged(1)[0]) | {"cost": sr.Field()})
    # The loops of a step run the same lines many times, so every third is a fair sample.
    for line in itertools.count(step=3 if call == "step" else 1):
        env = Pool(2, 1) if kind == "pool" else vector(logged(2, 1), kind)
        buffer.clear()
        recorder = sr.Recorder(buffer, env, info="cost")
        recorder.reset()
        recorder.step([1, 2])
        try:
            with interrupt_at(line):
                recorder.step([3, 4]) if call == "step" else recorder.reset()
            break
        except KeyboardInterrupt:
            if kind == "pool":  # It may be asked for.
                recorder.reset()
            for action in actions(3, 2, first=5):
                recorder.step(action)
        assert_only_real_rows(buffer, env.envs)
        assert buffer.latest()["action"].max() >= 7
    assert line > 30


@pytest.mark.parametrize("library", ["gymnasium", "sb3"])
def test_workers_of_which_only_some_got_an_action_are_not_stepped_again(start, library):
    makers = [lambda: logged(9)[0]] * 2
    if library == "sb3":
        from stable_baselines3.common.vec_env import SubprocVecEnv

        env = SubprocVecEnv(makers, start_method="fork")
    else:
        env = AsyncVectorEnv(makers, context="fork")
    try:
        buffer, recorder = start(env)
        recorder.step(np.array([1, 2]))
        with pytest.raises(ValueError, match="zip"):
            recorder.step(np.array([3]))

        for call in (partial(recorder.step, np.array([4, 5])), recorder.reset):
            with pytest.raises(RuntimeError, match=r"cut short.*new env"):
                call()
        assert len(buffer) == 2
    finally:
        env.closed = True
        for process in env.processes:
            process.kill(), process.join()
