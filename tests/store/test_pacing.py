"""`RateLimit`: who waits when, in one process and across several."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.processes import PATIENCE
from support.rows import NUMBER, STEP, episode

import shmreplay as sr

FORK = multiprocessing.get_context("fork")


def admitted(call, stalled):
    try:
        call()
    except TimeoutError as error:
        assert stalled in str(error)
        return False
    return True


@pytest.mark.parametrize(("ratio", "min_size", "slack"), [(2, 4, 3), (0.5, 1, 0), (3, 8, 10)])
def test_calls_wait_exactly_when_the_formula_says(make_buffer, ratio, min_size, slack):
    limit = sr.RateLimit(ratio, min_size=min_size, slack=slack, timeout=0)
    buffer = make_buffer(8, NUMBER, rate_limit=limit)
    writer = buffer.writer(1, autoreset=None)
    calls = [
        (1, 0, lambda: buffer.add(x=0)),
        (1, 0, lambda: writer.add(x=[0])),
        (5, 0, lambda: buffer.extend(x=range(5))),
        (0, 1, lambda: buffer.sample(1)),
        (0, 9, lambda: buffer.sample(9)),
        (0, 2, lambda: buffer.sample_sequences(2, 4)),
    ]
    added = sampled = 0
    for turn, choice in enumerate(np.random.default_rng(0).integers(len(calls), size=600)):
        if turn % 100 == 99:
            buffer.clear()
        rows, draws, call = calls[choice]
        surplus, ready = ratio * (added - min_size) - sampled, len(buffer) >= min_size
        waits = (surplus > slack and ready) if rows else (surplus < -slack or not ready)
        assert admitted(call, "learner" if rows else "writers") != waits
        if not waits:
            added, sampled = added + rows, sampled + draws
        assert (buffer.stats()["added"], buffer.stats()["sampled"]) == (added, sampled)


def test_other_reads_neither_wait_nor_count(make_buffer):
    buffer = make_buffer(8, STEP, rate_limit=sr.RateLimit(1, min_size=8, timeout=0))
    ids = buffer.extend(episode(0, 2))
    for batch in (buffer.get(ids), buffer.latest(), buffer.sample_starts(2), *buffer.epoch(2)):
        assert len(batch.ids) == 2
    assert buffer.stats()["sampled"] == 0


def test_wait_lets_the_writers_go_just_as_far_as_it_needs(make_buffer):
    buffer = make_buffer(100, NUMBER, rate_limit=sr.RateLimit(2, min_size=5, slack=10, timeout=0))
    with pytest.raises(TimeoutError):
        buffer.wait(40, timeout=0)

    while admitted(lambda: buffer.add(x=0), "learner"):
        pass

    assert len(buffer) == 40


def test_processes_keep_the_ratio_and_the_time_out_names_who_stopped(make_buffer):
    limit = sr.RateLimit(4, min_size=10, slack=20, timeout=0.2)
    buffer = make_buffer(64, NUMBER, rate_limit=limit)
    deadline = time.monotonic() + PATIENCE

    def insist(call, stalled):
        """A busy machine may stall either side for longer than the limit's timeout."""
        while not admitted(call, stalled):
            assert time.monotonic() < deadline

    def write():
        for _ in range(200):
            insist(lambda: buffer.add(x=0), "learner")

    children = [FORK.Process(target=write, daemon=True) for _ in range(2)]
    for child in children:
        child.start()
    for _ in range(198):  # The last of these takes the surplus of 400 rows below -slack.
        insist(lambda: buffer.sample(8), "writers")
        stats = buffer.stats()
        assert -20 - 8 <= 4 * (stats["added"] - 10) - stats["sampled"] <= 20 + 2 * 4
    for child in children:
        child.join(PATIENCE)

    assert [child.exitcode for child in children] == [0, 0]
    assert not admitted(lambda: buffer.sample(8), "writers")


def test_an_attached_writer_obeys_the_limit_and_names_the_learner(make_buffer):
    buffer = make_buffer(8, NUMBER, rate_limit=sr.RateLimit(1, slack=2, timeout=0.05))

    def write():
        with (
            sr.ReplayBuffer.attach(buffer.name) as own,
            pytest.raises(TimeoutError, match="learner"),
        ):
            own.extend(x=range(6))
            own.add(x=6)

    child = FORK.Process(target=write, daemon=True)
    child.start()
    child.join(PATIENCE)
    assert (child.exitcode, len(buffer)) == (0, 6)


WAITS = {
    "write": (3, lambda buffer: buffer.add(x=0)),
    "draw": (0, lambda buffer: buffer.sample(1)),
    "wait": (0, lambda buffer: buffer.wait(1, PATIENCE)),
}


@pytest.fixture(params=WAITS)
def stalled(request, make_buffer):
    """A buffer, and a call that it keeps waiting."""
    rows, call = WAITS[request.param]
    buffer = make_buffer(8, NUMBER, rate_limit=sr.RateLimit(1, slack=0, timeout=PATIENCE))
    buffer.extend(x=np.arange(rows))
    return buffer, call


def test_ctrl_c_ends_a_wait_and_changes_nothing(stalled):
    buffer, call = stalled
    before = buffer.stats()

    def interrupted():
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            call(buffer)

    child = FORK.Process(target=interrupted, daemon=True)
    child.start()
    child.join(PATIENCE / 2)
    assert child.exitcode == 0 and buffer.stats() == before


def test_closing_the_handle_ends_a_wait_in_another_thread(stalled):
    buffer, call = stalled
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(call, buffer)
        threading.Timer(0.05, buffer.close).start()
        assert isinstance(waiting.exception(PATIENCE / 2), sr.ClosedError)
