from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from support import recordings
from support.convention_envs import Pool
from support.recordings import actions, assert_all_real_rows, assert_only_real_rows

import shmreplay as sr

LENGTHS = (2, 3, 1, (4, 1), 5)
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def start(make_buffer):
    return partial(recordings.start, make_buffer)


def fail_once(env, name, error, *, after):
    """Make one call of the pool raise, before or after it has done its work."""
    work = getattr(env, name)

    def failing(*arguments):
        delattr(env, name)
        if after:
            work(*arguments)
        raise error

    setattr(env, name, failing)


@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper], ids=["bare", "wrapped"])
def test_a_synchronous_pool_is_a_vector_env(start, wrap):
    env = Pool(*LENGTHS)
    buffer, recorder = start(wrap(env))

    for action in actions(10, 5):
        recorder.step(action)

    assert_all_real_rows(buffer, env.envs)


def test_some_envs_of_a_synchronous_pool_step_and_reset_in_any_order(start):
    env, rng = Pool(*LENGTHS), np.random.default_rng(0)
    buffer, recorder = start(env)

    for action in actions(40, 5):
        some = rng.permutation(5)[: rng.integers(1, 6)]
        if rng.random() < 0.2:
            assert recorder.reset(env_id=some)[1]["env_id"].tolist() == some.tolist()
        elif rng.random() < 0.3:
            recorder.step(action)
        else:
            recorder.step(action[some], some)
            assert len(recorder.ids) == len(some)

    assert_all_real_rows(buffer, env.envs)


@pytest.mark.parametrize("style", ["step", "named", "dict", "halves"])
def test_an_asynchronous_pool_pairs_each_answer_with_its_own_action(make_buffer, style):
    env = Pool(*LENGTHS, batch_size=2)
    fields = sr.fields_for(env) | {"cost": sr.Field(), "twice": sr.Field()}
    buffer = make_buffer(512, fields, priority=sr.Proportional())
    recorder = sr.Recorder(buffer, env, info="cost")
    _, info = recorder.reset()

    for action in actions(60, 2):
        extra = {"twice": 2 * action, "priority": 1 / action if action[0] % 4 == 1 else None}
        if style == "halves":
            recorder.send(action, env_id=info["env_id"], **extra)
            *_, info = recorder.recv()
        elif style == "dict":
            *_, info = recorder.step({"action": action, "env_id": info["env_id"]}, **extra)
        else:
            names = [info["env_id"][::-1]] if style == "named" else []
            *_, info = recorder.step(action, *names, **extra)

    assert_only_real_rows(buffer, env.envs)
    assert len(buffer) >= sum(len(each.log) for each in env.envs) - 3  # Those still under way.
    rows = buffer.latest()
    assert (rows["twice"] == 2 * rows["action"]).all()
    expected = np.where(np.isin(rows["action"] % 4, (1, 2)), 1 / rows["action"], 1)
    np.testing.assert_allclose(buffer.priorities(rows.ids), expected, 1e-6)


def test_calls_that_would_abort_or_hang_a_pool_are_refused(start):
    env = Pool(*LENGTHS, batch_size=2)
    buffer, recorder = start(env)
    idle = recorder.step([1, 2])[-1]["env_id"].tolist()
    busy = min({*range(5)} - {*idle})

    for names in ([0, 5], [-1, 0], [1, 1], [], [idle[0], busy]):
        with pytest.raises(ValueError, match="env_id must"):
            recorder.step([3, 4], names)
    with pytest.raises(sr.SchemaError, match="'action'"):
        recorder.step([3, 4, 5, 6, 7])
    with pytest.raises(RuntimeError, match="only once"):
        recorder.reset()
    with pytest.raises(ValueError, match="enough of them"):
        for action in range(10, 20):
            idle = recorder.step([action], idle[:1])[-1]["env_id"]

    assert_only_real_rows(buffer, env.envs)


def test_pools_that_cannot_be_recorded_are_named(start):
    _, recorder = start(gym.Wrapper(Pool(2, 3, batch_size=1)))
    with pytest.raises(TypeError, match="wrapper Wrapper takes no env_id"):
        recorder.step([1])

    env = Pool(2)
    env.config["max_num_players"] = 2
    with pytest.raises(TypeError, match=r"Pool.*one player"):
        start(env)


def test_a_synchronous_pool_that_has_refused_an_action_goes_on_after_a_reset(start):
    env = Pool(*LENGTHS)
    buffer, recorder = start(env)

    for number, action in enumerate(actions(20, 5)):
        if number == 5:
            with pytest.raises(ValueError, match="no such action"):
                recorder.step(action + 1000)
            with pytest.raises(RuntimeError, match=r"reset\(\) for all envs"):
                recorder.step(action)
            recorder.reset()
        recorder.step(action)

    assert_only_real_rows(buffer, env.envs)
    assert len(buffer) > 50


def test_another_pool_with_the_same_calls_must_name_its_mode(start):
    class Lookalike:
        num_envs, observation_space, action_space = 2, Pool.observation_space, Pool.action_space

        def __init__(self, pool):
            self.reset, self.step, self.send = pool.reset, pool.step, pool.send

    pool = Pool(2, 3)
    with pytest.raises(ValueError, match="autoreset="):
        start(Lookalike(pool))
    buffer, recorder = start(Lookalike(pool), autoreset="next_step")

    for action in actions(8, 2):
        recorder.step(action)

    assert_all_real_rows(buffer, pool.envs)


@pytest.mark.parametrize("halves", [False, True], ids=["step", "halves"])
@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("call", ["send", "recv"])
@pytest.mark.parametrize("batch_size", [2, 5])
def test_an_interrupted_pool_never_pairs_an_action_with_another_answer(
    start, batch_size, call, after, halves
):
    env = Pool(*LENGTHS, batch_size=batch_size)
    buffer, recorder = start(env)
    first, second, third, *rest = actions(12, batch_size)
    recorder.step(first)
    recorder.step(second)
    fail_once(env, call, KeyboardInterrupt, after=after)

    with pytest.raises(KeyboardInterrupt):
        (recorder.send if halves else recorder.step)(third)
        recorder.recv()

    with pytest.raises(RuntimeError, match="cut short"):
        recorder.step(rest[0])
    if batch_size < 5:
        with pytest.raises(RuntimeError, match=r"cut short.*new env"):
            recorder.reset()
    elif after == (call == "send"):  # The pool owes an answer.
        with pytest.raises(sr.ReplayError, match="answered a reset with a step"):
            recorder.reset()
        for later in (recorder.reset, partial(recorder.step, rest[1])):
            with pytest.raises(RuntimeError, match="new env"):
                later()
    else:
        recorder.reset()
        for action in rest:
            recorder.step(action)
        assert len(buffer) > 30
    assert_only_real_rows(buffer, env.envs)


def test_a_reset_past_the_recorder_is_noticed(start):
    env = Pool(9, 9)
    buffer, recorder = start(env)
    recorder.step([1, 2])
    env.reset()

    with pytest.raises(sr.ReplayError, match="past the recorder"):
        recorder.step([3, 4])
    assert len(buffer) == 2
