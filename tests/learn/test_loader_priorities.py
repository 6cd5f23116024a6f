"""`Loader.update_priorities`: never waiting for the device, in order, and no error lost."""

import numpy as np
import pytest
import torch
from support.lagging_cuda import LaggingCuda
from support.processes import wait_until
from support.rows import EXACT, numbered_buffer

import shmreplay as sr

ROWS = np.arange(4)


@pytest.fixture
def buffer():
    with numbered_buffer(4, priority=EXACT) as buffer:
        yield buffer


@pytest.mark.parametrize("form", [list, np.float32, lambda x: torch.tensor(x, requires_grad=True)])
def test_values_on_the_host_are_applied_at_once(buffer, form):
    with sr.Loader(buffer, 4, device="cpu") as loader:
        loader.update_priorities(ROWS, form([2.0, 3, 4, 5]))

        assert buffer.priorities(ROWS).tolist() == [2, 3, 4, 5]


def test_call_returns_while_the_gpu_stands_still_and_values_follow_in_order(gpu, buffer):
    with sr.Loader(buffer, 4) as loader:
        ids, last = ROWS.copy(), np.array([9.0])
        gpu.running.clear()
        for first in range(3):
            errors = gpu.compute(torch.full((4 - first,), first + 2.0))
            loader.update_priorities(ids[first:], errors)
            errors.zero_()
        loader.update_priorities(ids[3:], last)
        ids[:], last[:] = 0, 0
        assert buffer.priorities(ROWS).tolist() == [1] * 4

        gpu.running.set()

        wait_until(lambda: buffer.priorities(ROWS).tolist() == [2, 3, 4, 9])


@pytest.mark.parametrize("without", [None, "Event.synchronize"])
def test_values_are_right_only_because_their_copy_is_waited_for(monkeypatch, buffer, without):
    gpu = LaggingCuda(monkeypatch, without)

    with sr.Loader(buffer, 4) as loader, torch.cuda.stream(torch.cuda.Stream()):
        loader.update_priorities(ROWS, gpu.compute([2.0, 3, 4, 5]))

    assert (buffer.priorities(ROWS).tolist() == [2, 3, 4, 5]) == (without is None)


def test_ids_may_be_on_the_gpu_too(gpu, buffer):
    with sr.Loader(buffer, 4) as loader:
        loader.update_priorities(gpu.compute([3, 1]), [5, 6])

    assert buffer.priorities(ROWS).tolist() == [1, 6, 1, 5]


def test_without_prefetch_a_draw_waits_for_the_updates_before_it(gpu, buffer):
    with sr.Loader(buffer, 8, prefetch=0) as loader:
        for row in ROWS:
            loader.update_priorities(ROWS, gpu.compute(np.eye(4)[row]))

            assert next(loader).ids.tolist() == [row] * 8


def test_array_like_jaxs_is_read_on_another_thread(buffer):
    arrived = []

    class Donated:
        copy_to_host_async = None
        copy = staticmethod(lambda: Promised())

    class Promised:
        def copy_to_host_async(self):
            pass

        def __array__(self, dtype=None, copy=None):
            return np.array(wait_until(lambda: arrived))

    with sr.Loader(buffer, 4, device="numpy") as loader:
        loader.update_priorities(ROWS, Donated())
        arrived += [2, 3, 4, 5]

    assert buffer.priorities(ROWS).tolist() == arrived


@pytest.fixture(params=["host", "gpu"])
def values(request):
    return request.getfixturevalue("gpu").compute if request.param == "gpu" else np.array


@pytest.mark.parametrize("prefetch", [0, 2])
def test_error_comes_once_from_a_later_next_and_later_updates_are_applied(buffer, values, prefetch):
    with sr.Loader(buffer, 4, prefetch=prefetch) as loader:
        loader.update_priorities(ROWS, values([1, np.nan, 1, 1]))
        loader.update_priorities([0], values([7.0]))
        wait_until(lambda: buffer.priorities(ROWS).tolist() == [7, 1, 1, 1])

        with pytest.raises(ValueError, match="got nan"):
            next(loader)
        next(loader)


def test_error_that_no_next_has_raised_comes_from_close(buffer, values):
    loader = sr.Loader(buffer, 4)
    loader.update_priorities([99], values([1.0]))
    loader.update_priorities(ROWS, [[1], [2, 3]])

    with pytest.raises(ValueError, match=r"never issued|inhomogeneous"):
        loader.close()
    loader.close()

    with pytest.raises(sr.ClosedError):
        loader.update_priorities(ROWS, np.ones(4))


def test_dropped_loader_applies_what_is_on_its_way_and_warns_of_an_error(gpu, buffer):
    loader = sr.Loader(buffer, 4)
    gpu.running.clear()
    loader.update_priorities([0], gpu.compute([-1.0]))
    loader.update_priorities([1], gpu.compute([5.0]))

    with pytest.warns(UserWarning, match="dropped without close.*got -1"):
        del loader
        gpu.running.set()
        wait_until(lambda: buffer.priorities([1]) == 5)


def test_updates_reach_the_buffers_of_a_mix(buffer, values):
    with numbered_buffer(4) as uniform, sr.Loader(sr.Mix([uniform, buffer]), 200) as loader:
        batch = next(loader)
        loader.update_priorities(batch.ids, values(2.0 + batch.ids % 4))

        loader.close()

    assert buffer.priorities(ROWS).tolist() == [2, 3, 4, 5]
