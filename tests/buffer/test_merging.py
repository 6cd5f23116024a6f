"""`extend_from`, beyond what the state machine reaches."""

import itertools
import time
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import films, self_checking
from support.processes import Child, wait_until
from support.rows import STEP, episode, step

import shmreplay as sr
from shmreplay.checkpoint import contents, pieces


def test_merging_takes_rows_from_any_priority_scheme(make_buffer):
    uniform, ranked = make_buffer(8, STEP), make_buffer(8, STEP, priority=sr.Rank())
    ranked.extend(episode(0, 2), priority=[3, 0.5])
    uniform.extend_from(ranked)
    ranked.extend_from(uniform)
    assert ranked.priorities(ranked.ids()).tolist() == [3, 0.5, 3, 3]
    assert ranked.sample_starts()["obs"].tolist() == [0, 0]


def test_merging_many_rows_keeps_their_streams_apart(make_buffer):
    source, target = make_buffer(30_000, STEP), make_buffer(30_000, STEP)
    writer = source.writer(300, autoreset=None)
    for t in range(110):
        writer.add(step(1000 * np.arange(300) + t, 1, terminated=np.full(300, t % 40 == 39)))

    target.extend_from(source)

    original, copy = (buffer.get(buffer.ids(), n_step=50, gamma=1) for buffer in (source, target))
    assert_array_equal(copy["next_obs"], original["next_obs"])
    assert_array_equal(copy.steps, original.steps)
    assert_array_equal(target.sample_starts()["obs"], source.sample_starts()["obs"])


def test_merging_takes_bounded_memory(make_buffer):
    source, target = (make_buffer(640, {"x": sr.Field(100_000, "uint8")}) for _ in range(2))
    for value in range(640):
        source.add(x=np.full(100_000, value % 256, np.uint8))

    tracemalloc.start()
    target.extend_from(source)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < source.nbytes / 3
    assert len(target) == 640 and set(target.latest(1)["x"][0]) == {639 % 256}


def test_thousands_of_open_streams_take_little_memory_and_stay_compressed(make_buffer):
    source, target = (make_buffer(4096, films.screens()) for _ in range(2))
    writer, stacks = source.writer(2048, autoreset=None), films.stacks_of(films.game(6))
    for obs, next_obs in itertools.pairwise(stacks[:, 0]):
        for envs in np.arange(2048).reshape(-1, 128):
            obs, next_obs = (np.broadcast_to(x, (128, 4, 84, 84)) for x in (obs, next_obs))
            writer.add(obs=obs, next_obs=next_obs, env_ids=envs)

    tracemalloc.start()
    target.extend_from(source)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < 3 * source.nbytes and target.nbytes < 1.1 * source.nbytes
    assert_array_equal(target.latest(1)["next_obs"], stacks[-1])


@pytest.mark.parametrize("disturbance", ["writer", "clear"])
@pytest.mark.parametrize("compress", [False, True])
def test_a_slow_copy_has_every_row(make_buffer, monkeypatch, compress, disturbance):
    source, target = (make_buffer(360, self_checking.fields(compress=compress)) for _ in range(2))
    rows, cut = self_checking.rows(0, np.arange(36)), pieces.Cutter.cut
    for _ in range(10):
        source.extend(rows)

    def cut_slowly(*arguments):
        source.clear() if disturbance == "clear" else time.sleep(0.005)
        return cut(*arguments)

    def write():
        while disturbance == "writer":
            source.extend(rows)

    monkeypatch.setattr(contents, "MEMBER_BYTES", 10_000)
    monkeypatch.setattr(pieces.Cutter, "cut", cut_slowly)
    with Child(write):
        wait_until(lambda: disturbance == "clear" or source.stats()["added"] > 1000)
        target.extend_from(source)

    copied = target.get(target.ids(), n_step=3, gamma=self_checking.GAMMA)
    assert self_checking.check(copied) >= 360 - 36 * (
        disturbance == "writer"
    )  # Its call under way.
    assert (np.diff(copied["step"]) % 36 == 1).all()


@pytest.mark.parametrize(
    "change", [{"reward": sr.Field(2)}, {"reward": sr.Field((), "float64")}, {"extra": sr.Field()}]
)
def test_merging_refuses_other_fields(make_buffer, change):
    with pytest.raises(ValueError, match=next(iter(change))):
        make_buffer(4, STEP).extend_from(make_buffer(4, STEP | change))
