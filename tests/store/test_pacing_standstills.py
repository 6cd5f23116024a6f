"""Waits that nobody would end: for writers that have gone, and between two limits."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import collector_jobs as jobs
from support.collector_jobs import forked
from support.processes import PATIENCE
from support.rows import NUMBER

import shmreplay as sr
from shmreplay.store import pacing

pytestmark = pytest.mark.filterwarnings("error", *jobs.EXPECTED_WARNINGS)


def from_a_loader(buffer):
    with sr.Loader(buffer, 1, device="numpy") as loader:
        next(loader)


READS = {
    "wait": lambda buffer: buffer.wait(50),
    "draw": lambda buffer: buffer.sample(1),
    "mix": lambda buffer: sr.Mix([buffer, buffer]).sample(2),
    "loader": from_a_loader,
}


@pytest.fixture
def buffer(make_buffer, monkeypatch):
    monkeypatch.setattr(pacing, "_ABANDONED_SECONDS", 0.02)
    return make_buffer(64, NUMBER, rate_limit=sr.RateLimit(1, min_size=50))


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_wait_for_collectors_that_have_returned_raises(buffer, read):
    with (
        forked(jobs.add_rows, 2, args=(buffer, 5)),
        pytest.raises(sr.ReplayError, match="10 rows, all collectors have ended") as caught,
    ):
        read(buffer)

    assert isinstance(caught.value, TimeoutError)


@pytest.mark.parametrize("read", ["wait", "draw"])
def test_a_wait_after_their_block_raises_too_until_another_writer_shows(buffer, read):
    with forked(jobs.add_rows, 2, args=(buffer, 5)) as collectors:
        collectors.join(PATIENCE)

    with pytest.raises(sr.ReplayError, match="10 rows, all collectors have ended"):
        READS[read](buffer)
    with sr.ReplayBuffer.attach(buffer.name) as comes_and_goes:
        comes_and_goes.add(x=0)
    with pytest.raises(TimeoutError, match=r"after 0\.15 s"):
        buffer.wait(50, 0.15)


@pytest.mark.parametrize("writer", ["another handle", "a thread", "not yet there"])
def test_a_wait_goes_on_while_somebody_else_may_write(buffer, make_buffer, writer):
    filled = make_buffer(8, NUMBER) if writer == "not yet there" else buffer
    with forked(jobs.add_rows, 1, args=(filled, 5)) as collectors, contextlib.ExitStack() as others:
        collectors.join(PATIENCE)
        if writer == "another handle":
            others.enter_context(sr.ReplayBuffer.attach(buffer.name))
        if writer == "a thread":
            done = threading.Event()
            threading.Thread(target=done.wait, args=(PATIENCE,)).start()
            others.callback(done.set)

        with pytest.raises(TimeoutError, match=r"after 0\.15 s"):
            buffer.wait(50, 0.15)


@pytest.mark.parametrize(
    ("rows", "call", "awaited"),
    [
        (3, lambda buffer: buffer.add(x=0), "a learner to draw.*rate_limit=None"),
        (0, lambda buffer: buffer.sample(1), "more than 0 rows"),
        (0, lambda buffer: buffer.wait(1, 0.1), "more than 0 rows"),
    ],
)
def test_a_lone_script_is_told_once_what_it_waits_for(
    make_buffer, monkeypatch, rows, call, awaited
):
    monkeypatch.setattr(pacing, "_LONELY_SECONDS", 0)
    buffer = make_buffer(8, NUMBER, rate_limit=sr.RateLimit(1, slack=0, timeout=0.1))
    buffer.extend(x=range(rows))

    with forked(jobs.idle, 1), pytest.raises(TimeoutError):  # These may only be slow to start.
        call(buffer)
    with pytest.warns(UserWarning, match=awaited) as told, pytest.raises(TimeoutError):
        call(buffer)
    assert len(told) == 1


def moves(call, *arguments, **keywords):
    with contextlib.suppress(TimeoutError):
        call(*arguments, **keywords)
        return True
    return False


@pytest.mark.parametrize("ratios", [(8, 80), (8, 79), (8, 81), (8, 8), (1, 800), (0.5, 1)])
@pytest.mark.parametrize("mixed", [True, False])
def test_two_buffers_of_one_loop_are_drawn_at_the_pace_of_the_slower(make_buffer, ratios, mixed):
    often, rarely = buffers = [
        make_buffer(64, NUMBER, rate_limit=sr.RateLimit(ratio, slack=20, timeout=0))
        for ratio in ratios
    ]
    turns, mix, steps = [rarely, *[often] * 10], sr.Mix(buffers), 0
    draws = [lambda: mix.sample(16)] if mixed else [lambda x=x: x.sample(8) for x in buffers]
    for draw in draws * 40:
        while not moves(draw):
            before = steps
            while moves(turns[steps % 11].add, x=0):
                steps += 1
            assert steps > before, "both sides wait"

    # That buffer's limit holds, which allows the fewest draws for each round of the loop.
    _, slower = min((10 * ratios[0], 0), (ratios[1], 1))
    stats, ratio = buffers[slower].stats(), ratios[slower]
    assert abs(ratio * (stats["added"] - 1) - stats["sampled"]) <= 20 + 8 + 11 * ratio


def test_a_mix_and_its_one_writer_need_no_standstill(make_buffer, monkeypatch):
    def write():
        with contextlib.suppress(sr.ClosedError):
            while True:
                for buffer in (rarely, *[often] * 10):
                    buffer.add(x=0)

    monkeypatch.setattr(pacing, "_STANDSTILL_SECONDS", PATIENCE)
    often, rarely = (
        make_buffer(64, NUMBER, rate_limit=sr.RateLimit(ratio, slack=20, timeout=PATIENCE))
        for ratio in (8, 79)
    )
    mix = sr.Mix([often, rarely])
    with ThreadPoolExecutor(1) as pool, often, rarely:
        pool.submit(write)
        for _ in range(300):
            mix.sample(32)

        assert abs(rarely.stats()["added"] - 300 * 16 / 79) < 3


def test_a_buffer_with_a_writer_of_its_own_keeps_its_limit_while_another_lacks_rows(make_buffer):
    def write(buffer):
        while moves(buffer.add, x=0):
            assert len(buffer) < 64

    limit = sr.RateLimit(1, slack=4, timeout=0)
    fast, slow = (make_buffer(64, NUMBER, rate_limit=limit) for _ in range(2))
    slow.add(x=0), slow.sample(8)
    assert not moves(slow.sample, 1)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(write, fast).result(PATIENCE)
    assert len(fast) == 6


def test_a_reader_that_has_given_up_lifts_no_limit(make_buffer, monkeypatch):
    monkeypatch.setattr(pacing, "_ASKING_NANOSECONDS", 10**6)
    limit = sr.RateLimit(1, slack=0, timeout=0)
    first, second = (make_buffer(8, NUMBER, rate_limit=limit) for _ in range(2))
    first.extend(x=range(4)), second.add(x=0)
    assert not moves(second.wait, 8, 0)

    time.sleep(0.002)
    assert not moves(first.add, x=0)
