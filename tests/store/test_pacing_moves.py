"""Under a `RateLimit`, whatever has happened, the writers or the learner can go on."""

import contextlib
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.rows import STEP, step

import shmreplay as sr

CAPACITY = 400
DEMANDS = {
    "rows": lambda buffer: buffer.sample(7),
    "distinct": lambda buffer: buffer.sample(300, replace=False),
    "latest": lambda buffer: buffer.sample(50, replace=False, latest=50),
    "n_step": lambda buffer: buffer.sample(3, n_step=3, gamma=0.9, future=sr.Future()),
    "windows": lambda buffer: buffer.sample_sequences(2, 5),
    "whole_windows": lambda buffer: buffer.sample_sequences(2, 15, pad=False),
    "episodes": lambda buffer: buffer.sample_sequences(2, None, by="episode"),
    "distinct_episodes": lambda buffer: buffer.sample_sequences(8, 2, by="episode", replace=False),
    "starts": lambda buffer: buffer.sample_starts(2),
    "mix": lambda buffer: sr.Mix([buffer, buffer]).sample(400, replace=False),
    "wait": lambda buffer: buffer.wait(350, timeout=0),
}


class Envs:
    """Four, with episodes of 20 steps."""

    def __init__(self, buffer):
        self.writer, self.time = buffer.writer(4, autoreset=None), 0

    def step(self):
        self.writer.add(step(np.full(4, self.time), terminated=[self.time % 20 == 19] * 4))
        self.time += 1


def moves(call, *arguments):
    with contextlib.suppress(TimeoutError, sr.EmptyError):
        call(*arguments)
        return True
    return False


@settings(max_examples=60)
@given(
    ratio=st.sampled_from([0.25, 1, 32]),
    min_size=st.sampled_from([0, 1, 30, CAPACITY]),
    slack=st.sampled_from([0, 5, 1000]),
    priority=st.sampled_from([None, sr.Proportional(), sr.Rank()]),
    history=st.lists(
        st.sampled_from([*DEMANDS, "clear", "load", "clear", "load"]), min_size=1, max_size=8
    ),
)
def test_every_demand_of_the_learner_is_met_in_the_end(ratio, min_size, slack, priority, history):
    limit = sr.RateLimit(ratio, min_size=min_size, slack=slack, timeout=0)
    buffer = sr.ReplayBuffer(CAPACITY, STEP, priority=priority, rate_limit=limit, seed=0)
    envs = Envs(buffer)
    for event in history:
        if event == "clear":
            buffer.clear()
        elif event == "load":
            with tempfile.TemporaryDirectory() as folder, buffer as old:
                old.save(f"{folder}/paced.npz")
                buffer = sr.ReplayBuffer.load(f"{folder}/paced.npz")
            envs = Envs(buffer)
        else:
            while not moves(DEMANDS[event], buffer):
                assert moves(envs.step), f"{event} and the writers wait for each other"
                assert envs.time < 10_000
        while moves(envs.step):  # As far as they may, so that the next event finds them stopped.
            pass


@settings(max_examples=40)
@given(
    limits=st.lists(st.sampled_from([None, (1, 0), (8, 0), (32, 100)]), min_size=2, max_size=2),
    shares=st.sampled_from([(1, 1), (3, 1), (1, 9), (1, 0)]),
    every=st.sampled_from([1, 10]),
    replace=st.booleans(),
)
def test_a_mix_and_one_loop_that_writes_both_buffers_take_turns(limits, shares, every, replace):
    paces = [x and sr.RateLimit(x[0], min_size=x[1], slack=20, timeout=0) for x in limits]
    buffers = [sr.ReplayBuffer(CAPACITY, STEP, rate_limit=pace) for pace in paces]
    mix, (first, second) = sr.Mix(buffers, shares), map(Envs, buffers)

    def write():
        if first.time >= every * (second.time + 1):
            second.step()
        first.step()

    for _ in range(15):
        while not moves(lambda: mix.sample(100, replace=replace)):
            before = first.time + second.time
            moves(write)
            assert first.time + second.time > before, "both sides wait"


def test_a_starved_draw_that_is_tried_rarely_gets_its_episode_soon_and_the_ratio_recovers(
    make_buffer,
):
    buffer = make_buffer(
        100_000, {"done": sr.Field((), bool)}, rate_limit=sr.RateLimit(8, min_size=1000, timeout=0)
    )
    writer, steps, tries = buffer.writer(16, autoreset=None), 0, 0
    while not moves(lambda: buffer.sample_sequences(8, None, by="episode")):
        tries += 1
        while moves(writer.add, {"done": [steps % 200 == 199] * 16}):
            steps += 1

    assert tries < 12 and len(buffer) < 2 * 16 * 200
    assert not moves(writer.add, {"done": [False] * 16})


def test_a_draw_that_no_number_of_rows_could_serve_frees_no_writer(make_buffer):
    buffer = make_buffer(
        1000, STEP, priority=sr.Rank(), rate_limit=sr.RateLimit(1, slack=0, timeout=0)
    )
    envs = Envs(buffer)
    envs.step()

    with pytest.raises(sr.EmptyError, match="Raise the capacity of 1,000"):
        buffer.sample(5_000_000, replace=False)

    assert not moves(envs.step)
