import warnings
import zlib
from collections import defaultdict

import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import VectorWrapper
from numpy.testing import assert_array_equal
from support import atari_collector

import shmreplay as sr

MODES = ["NextStep", "SameStep"]


def breakout(envs, mode="NextStep", **options):
    return AtariVectorEnv("breakout", envs, autoreset_mode=mode, **options)


def is_reset_stack(stacks):
    return ~stacks[:, :3].any(axis=(1, 2, 3))


def assert_rows_are_real_steps(buffer):
    rows = buffer.latest()
    assert_array_equal(rows["obs"][:, 1:], rows["next_obs"][:, :3])
    assert not is_reset_stack(rows["next_obs"]).any()
    assert buffer.stats()["breaks"] == 0
    return rows


def test_same_step_takes_only_the_finished_rows_of_the_dense_final_obs(make_buffer):
    env = breakout(2, "SameStep", max_num_frames_per_episode=20)
    breakout(1, "NextStep")  # This changes the metadata of the first.
    buffer = make_buffer(64, sr.fields_for(env, stack=4))
    recorder = sr.Recorder(buffer, env)
    recorder.reset(seed=0)
    recorder.step(np.array([2, 3]))
    recorder.reset(options={"reset_mask": np.array([False, True])})
    for _ in range(3):
        recorder.step(np.array([2, 3]))

    obs, _, _, truncated, info = recorder.step(np.array([2, 3]))
    assert truncated.tolist() == [True, False]
    assert_array_equal(buffer.get(recorder.ids)["next_obs"], [info["final_obs"][0], obs[1]])

    recorder.step(np.array([2, 3]))
    assert_array_equal(buffer.get(recorder.ids)["obs"], obs)
    assert len(assert_rows_are_real_steps(buffer).ids) == 12


@pytest.mark.parametrize("mode", MODES)
def test_the_step_after_a_lost_life_is_real_and_kept(make_buffer, mode):
    env = breakout(2, mode, life_loss_info=True)
    buffer = make_buffer(512, sr.fields_for(env, stack=4))
    recorder = sr.Recorder(buffer, env)
    recorder.reset(seed=0)
    new_games = 0

    for _ in range(200):
        obs, *_ = recorder.step(np.array([1, 1]))
        new_games += is_reset_stack(obs).sum()
        assert_array_equal(recorder.ids == -1, is_reset_stack(obs) & (mode == "NextStep"))

    assert 0 < 2 * new_games < assert_rows_are_real_steps(buffer)["terminated"].sum()


@pytest.mark.parametrize("mode", MODES)
def test_short_lives_still_share_frames_and_expire_nothing_early(make_buffer, mode):
    env = breakout(2, mode, episodic_life=True)
    capacity = 1000
    buffer = make_buffer(capacity, sr.fields_for(env, stack=4))
    recorder = sr.Recorder(buffer, env)
    recorder.reset(seed=0)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(capacity * 6 // 10):  # Two envs, so the ring wraps.
            recorder.step(np.array([1, 1]))

    assert len(buffer) == capacity and buffer.nbytes < 2 * 84 * 84 * capacity
    assert assert_rows_are_real_steps(buffer)["terminated"].sum() > capacity / 40


@pytest.mark.parametrize("mode", MODES)
def test_envs_that_answer_in_parts_keep_their_own_streams(make_buffer, mode):
    env = breakout(4, mode, batch_size=2, life_loss_info=True, max_num_frames_per_episode=120)
    fields = sr.fields_for(env, stack=4) | {"env": sr.Field((), int)}
    buffer = make_buffer(512, fields, priority=sr.Proportional())
    recorder = sr.Recorder(buffer, env)
    rng = np.random.default_rng(0)
    asked, expected = {}, {}
    obs, info = recorder.reset(seed=0)

    for step in range(150):
        actions, envs = rng.integers(4, size=2), info["env_id"]
        asked |= {env: (obs[at], actions[at], env, step + env) for at, env in enumerate(envs)}
        recorder.send(actions, env=envs, priority=step + envs)
        actions = None
        obs, _, terminated, truncated, info = recorder.recv()
        resets = is_reset_stack(obs) & ~(terminated | truncated)
        assert_array_equal(recorder.ids == -1, resets)
        answered = zip(recorder.ids, info["env_id"], strict=True)
        expected |= {row: asked[env] for row, env in answered if row >= 0}

    rows = assert_rows_are_real_steps(buffer)
    assert set(rows.ids) == set(expected) and rows["truncated"].any()
    found = rows["obs"], rows["action"], rows["env"], buffer.priorities(rows.ids)
    for column, values in enumerate(found):
        assert_array_equal(values, [expected[row][column] for row in rows.ids])
    windows = buffer.sample_sequences(64, 5, keys=["env"])
    assert (windows["env"] == windows["env"][:, :1])[windows.mask].all()


def test_calls_out_of_turn_are_refused_before_they_confuse_the_env(make_buffer):
    env = breakout(2, batch_size=1)
    recorder = sr.Recorder(make_buffer(8, sr.fields_for(env, stack=4)), env)
    recorder.reset(seed=0)

    with pytest.raises(RuntimeError, match=r"call send\(\) first"):
        recorder.recv()
    recorder.send(np.array([0]))
    for call in (lambda: recorder.send(np.array([0])), recorder.reset):
        with pytest.raises(RuntimeError, match=r"call recv\(\) first"):
            call()
    recorder.recv()
    with pytest.raises(RuntimeError, match="only once"):
        recorder.reset()


@pytest.mark.parametrize("compress", [False, True], ids=["plain", "compressed"])
def test_every_sampled_stack_is_what_the_env_returned_while_writers_wrap_the_ring(
    make_buffer, compress
):
    capacity, steps, batch_size = 256, 600, 4
    fields = sr.fields_for(breakout(1), stack=4, compress=compress)
    # The limit keeps the sampling in step with the writing, however the cores are shared.
    pace = sr.RateLimit(2, min_size=32, slack=64, timeout=90)
    buffer = make_buffer(capacity, fields, priority=sr.Proportional(), rate_limit=pace, seed=0)
    batches, reports = [], []

    with sr.Collectors(atari_collector.play, 2, args=(buffer, 10**9), seed=0) as collectors:
        streams = set()
        while len(batches) < steps or len(streams) < 2 * atari_collector.ENVS:
            batch = buffer.sample(batch_size, n_step=1 + len(batches) % 3, gamma=0.9)
            buffer.update_priorities(batch.ids, 1 + batch.ids % 5)
            batches.append(batch)
            reports += (new := collectors.reports())
            streams |= {report["stream"] for report in new}
    reports += collectors.reports()

    returned = {report["row"]: report for report in reports if report["row"] >= 0}
    by_stream = defaultdict(list)
    for row in sorted(returned):
        by_stream[returned[row]["stream"]].append(row)
    following = {row: rows[at:] for rows in by_stream.values() for at, row in enumerate(rows)}
    # A collector that is stopped between a step and its report leaves that step's rows unknown.
    unknown = set()
    for batch in batches:
        for at, row in enumerate(batch.ids):
            window = following.get(row, [])[: batch.steps[at]]
            if len(window) < batch.steps[at]:
                unknown.add(row)
                continue
            first, last = (zlib.decompress(returned[window[end]]["stacks"]) for end in (0, -1))
            assert batch["obs"][at].tobytes() == first[: len(first) // 2]
            assert batch["next_obs"][at].tobytes() == last[len(last) // 2 :]
    assert len(unknown) <= 3 * len(streams)
    stats = buffer.stats()
    assert stats["added"] > 4 * capacity and stats["episodes"] >= 4 and stats["breaks"] == 0
    assert stats["frame_ratio"] > 2 if compress else stats["frame_ratio"] == 1


def test_an_interrupted_store_costs_two_steps_and_an_error_of_the_env_ends_the_recording(
    make_buffer,
):
    def transform(row, info):
        if interrupts:
            raise interrupts.pop()
        return {}

    env, interrupts = breakout(1, max_num_frames_per_episode=12), []
    buffer = make_buffer(64, sr.fields_for(env, stack=4))
    recorder = sr.Recorder(buffer, env, transform=transform)
    recorder.reset(seed=0)

    for number in range(20):
        interrupts.append(KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt):
            recorder.step(np.array([1]))
        for later in range(number % 5):
            obs, *_ = recorder.step(np.array([1]))
            assert (recorder.ids == -1) == (later == 0 or is_reset_stack(obs))
    assert assert_rows_are_real_steps(buffer)["truncated"].any()

    with pytest.raises(AssertionError):
        recorder.step([1])
    for call in (lambda: recorder.step(np.array([1])), recorder.reset):
        with pytest.raises(RuntimeError, match=r"cut short.*new env"):
            call()


@pytest.mark.parametrize("batch_size", [3, 2], ids=["all", "in parts"])
@pytest.mark.parametrize("mode", MODES)
def test_a_lost_life_ends_the_stored_episode_while_the_game_goes_on(make_buffer, mode, batch_size):
    def transform(row, info):
        envs = info["env_id"]
        lost = info["lives"] < lives[envs]
        lives[envs] = info["lives"]
        losses.append(lost & ~row["terminated"])
        return {"terminated": row["terminated"] | lost}

    lives, losses = np.zeros(3, int), []
    env = breakout(3, mode, batch_size=batch_size)
    if mode == "NextStep":
        env = VectorWrapper(env)
    buffer = make_buffer(512, sr.fields_for(env, stack=4))
    recorder = sr.Recorder(buffer, env, transform=transform)
    recorder.reset(seed=0)

    for _ in range(150):
        recorder.send(np.ones(batch_size, int))
        obs, _, terminated, _, _ = recorder.recv()
        is_stored = recorder.ids >= 0
        assert_array_equal(~is_stored, is_reset_stack(obs) & ~terminated)
        stored = buffer.get(recorder.ids[is_stored])["terminated"]
        assert_array_equal(stored, (terminated | losses[-1])[is_stored])

    assert np.sum(losses) >= 6
    assert_rows_are_real_steps(buffer)
