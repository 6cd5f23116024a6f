"""A `Loader` of a `Reader` gives what `take` would, and leaves the rest to the reader."""

import itertools
import threading

import numpy as np
import pytest
from support.loading import PLENTY, SCREEN, Film, contents
from support.processes import Child
from support.rows import add_episode, numbered_buffer, values_of

import shmreplay as sr

OPTIONS = [{}, {"cache_bytes": PLENTY, "threads": 2}, {"transform": lambda batch: batch}]


@pytest.mark.parametrize("options", OPTIONS, ids=["plain", "cache", "transform"])
@pytest.mark.parametrize("form", [{}, {"length": 3, "burn_in": 1}, {"keys": ["obs"]}], ids=str)
def test_batches_are_those_of_take_and_close_loses_none(
    make_buffer, cpu_or_lagging, threaded, any_batch_is_shared, form, options
):
    buffer = Film(make_buffer, screen=SCREEN, state=sr.Field(5)).play(7, 90, 30)

    with buffer.reader(**form) as reader, buffer.reader(**form) as twin:
        batches = []
        for _ in range(2):
            with sr.Loader(reader, 4, device=cpu_or_lagging, **options) as loader:
                batches += itertools.islice(loader, 3)
        batches.append(reader.take(4))

        assert [contents(x) for x in batches] == [contents(twin.take(4)) for _ in range(7)]


def test_rows_that_the_reader_keeps_for_a_slow_env_come_with_the_cache(make_buffer, cpu_or_lagging):
    buffer = make_buffer(16, {"x": sr.Field(3, "int64")})
    slow, fast = (buffer.writer(1, autoreset=None) for _ in range(2))

    with (
        buffer.reader(2) as reader,
        sr.Loader(reader, 1, device=cpu_or_lagging, cache_bytes=PLENTY) as loader,
    ):
        batches = []
        for writers in [(slow, fast, fast), *[(fast, fast)] * 20, (slow,), (fast, fast)]:
            for writer in writers:
                writer.add(x=values_of([buffer.stats()["added"]]))
            batches.append(next(loader))

    assert batches[-2].ids.tolist() == [[0, 43]]
    for batch in batches:
        np.testing.assert_array_equal(batch["x"].cpu(), values_of(batch.ids))


def test_every_row_of_a_faster_process_comes_once(make_buffer):
    buffer = make_buffer(64, {"x": sr.Field((), "int64")})

    with (
        buffer.reader() as reader,
        Child(lambda: buffer.extend(x=np.arange(1600))),
        sr.Loader(reader, 16, device="numpy", timeout=60) as loader,
    ):
        seen = np.concatenate([batch["x"] for batch in itertools.islice(loader, 100)])

    assert seen.tolist() == list(range(1600))


def test_wait_ends_with_a_timeout_or_a_close_and_takes_nothing():
    with numbered_buffer(3) as buffer, buffer.reader() as reader:
        with sr.Loader(reader, 4, timeout=0.01) as loader, pytest.raises(TimeoutError):
            next(loader)
        with sr.Loader(reader, 4) as loader, pytest.raises(sr.ClosedError):
            threading.Timer(0.05, loader.close).start()
            next(loader)
        add_episode(buffer, 1)

        assert reader.take(4).ids.tolist() == [0, 1, 2, 3]


def test_no_cleared_row_comes_and_a_closed_reader_ends_the_loop():
    with numbered_buffer(20) as buffer, buffer.reader() as reader, sr.Loader(reader, 4) as loader:
        next(loader)
        buffer.clear()
        add_episode(buffer, 20)
        assert next(loader).ids.tolist() == [20, 21, 22, 23] and reader.missed == 16
        reader.close()

        with pytest.raises(sr.ClosedError):
            next(loader)


def test_arguments_of_sample_are_refused():
    refused = pytest.raises(TypeError, match=r"take\(\).*n_step")
    with numbered_buffer(3) as buffer, buffer.reader() as reader, refused:
        sr.Loader(reader, 4, n_step=3)
