"""`extend_from`, beyond what the state machine reaches."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.rows import STEP, episode, step

import shmreplay as sr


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
    for time in range(110):
        writer.add(step(1000 * np.arange(300) + time, 1, terminated=np.full(300, time % 40 == 39)))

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


@pytest.mark.parametrize(
    "change", [{"reward": sr.Field(2)}, {"reward": sr.Field((), "float64")}, {"extra": sr.Field()}]
)
def test_merging_refuses_other_fields(make_buffer, change):
    with pytest.raises(ValueError, match=next(iter(change))):
        make_buffer(4, STEP).extend_from(make_buffer(4, STEP | change))
