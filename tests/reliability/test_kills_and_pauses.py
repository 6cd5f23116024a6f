"""Real signals, sent at random moments to processes that work flat out."""

import itertools
import time

import numpy as np
import pytest
from soak import soak
from support.insides import Insides
from support.processes import Child, shared_array, wait_until
from support.self_checking import GAMMA, check, fields, rows

import shmreplay as sr

RUNS = 20
CAPACITY = 2000
STACK = (4, 256)


def write_for_ever(buffer, stream, progress):
    """`progress` is the id of the newest row that was acknowledged."""
    episodes = rows(stream, np.arange(36), STACK)
    while True:
        progress[0] = buffer.extend(episodes, priority=1.0 + episodes["step"])[-1]


def update_for_ever(buffer, stream, progress):
    ids, rng = buffer.ids(), np.random.default_rng(stream)
    for priorities in itertools.cycle(rng.lognormal(0, 2, (2, len(ids)))):
        buffer.update_priorities(ids, priorities)
        progress[0] += 1


def learn(buffer):
    batch = buffer.sample(32, n_step=3, gamma=GAMMA)
    check(batch)
    buffer.update_priorities(batch.ids, 1.0 + batch["reward"])


def wait_for_more(progress):
    before = progress.copy()
    wait_until(lambda: (progress != before).all(), "progress")


def stop_inside_a_call(child, insides, progress, rng):
    while True:
        wait_for_more(progress)
        time.sleep(rng.uniform(0, 0.001))
        child.pause()
        if insides.is_inside_call(child.pid):
            return
        child.resume()


@pytest.mark.parametrize("harm", ["kill", "pause"])
@pytest.mark.parametrize("work", [write_for_ever, update_for_ever])
def test_the_learner_goes_on_in_every_run(make_buffer, work, harm):
    buffer = make_buffer(CAPACITY, fields(*STACK), priority=sr.Proportional())
    insides, rng = Insides(buffer), np.random.default_rng(0)
    lap = rows(0, np.arange(9 * (CAPACITY // 9 + 1)), STACK)
    for run in range(RUNS):
        buffer.extend(lap)
        progress = shared_array(1)
        with Child(work, buffer, 1 + run, progress) as child:
            stop_inside_a_call(child, insides, progress, rng)
            if harm == "kill":
                child.kill()
                insides.store.seats.next_probe = 0  # Spares each run the wait for it.
            learn(buffer)
            if work is write_for_ever:
                due = np.arange(insides.head - CAPACITY, progress[0] + 1)
                assert np.isin(due, buffer.ids()).all()
            if harm == "kill":
                assert insides.is_mended()
            ids = buffer.extend(lap)
            assert np.array_equal(ids[ids >= insides.head - CAPACITY], buffer.ids())
            assert len(buffer.ids()) >= CAPACITY - (harm == "pause")
            learn(buffer)
            if harm == "pause":
                child.resume()
                wait_for_more(progress)
        insides.store.seats.next_probe = 0


def test_a_killed_learner_restarts_on_its_persistent_buffer_while_collectors_write(unique_name):
    written, learnt = shared_array(2), shared_array(1)

    def learner():
        try:
            buffer = sr.ReplayBuffer.attach(unique_name)
        except FileNotFoundError:
            options = {"name": unique_name, "priority": sr.Proportional(), "persist": True}
            buffer = sr.ReplayBuffer(CAPACITY, fields(*STACK), **options)
        buffer.wait(100, timeout=60)
        while True:
            learn(buffer)
            learnt[0] += 1

    def collector(number):
        buffer = sr.ReplayBuffer.attach(unique_name, timeout=60)
        write_for_ever(buffer, number, written[number:])

    with Child(collector, 0) as first, Child(collector, 1) as second:
        for _ in range(5):
            with Child(learner):
                wait_for_more(learnt)
                wait_for_more(written)
            wait_for_more(written)
        assert first.is_running()
        assert second.is_running()

    with sr.ReplayBuffer.attach(unique_name) as buffer:
        learn(buffer)
        assert Insides(buffer).is_mended()
        assert buffer.stats()["handles"] == 1
        assert buffer.stats()["sampled"] >= 32 * learnt[0]
        assert written.max() in buffer.ids()
        assert check(buffer.latest()) >= CAPACITY - 2 * 36


@pytest.mark.parametrize("plain", [True, False], ids=["plain", "compressed_and_mutable"])
def test_a_short_soak_keeps_every_promise(plain):
    figures = soak(seconds=4, seed=0, plain=plain)

    assert figures["kills"] == figures["pauses"] == 20
    assert figures["kills inside a kernel"] + figures["pauses inside a kernel"] > 0
    for counted in ("rows checked", "look-ups of acknowledged rows", "clears", "saves"):
        assert figures[counted] > 0
    assert figures["rows read in order"] > 0
    assert plain or figures["rows changed"] > 0
