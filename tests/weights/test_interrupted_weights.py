"""Ctrl-C, or a signal handler that uses the weights, at every line of their calls."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.every_line import at_every_line, interrupt
from support.processes import PATIENCE
from support.versions import arrays, version_in

import shmreplay as sr


@pytest.fixture
def elsewhere():
    """Calls in another thread, which a lock that was left held would stop."""
    pool = ThreadPoolExecutor(1)
    yield lambda *call: pool.submit(*call).result(PATIENCE)
    pool.shutdown(wait=False)


def test_ctrl_c_in_publish_leaves_a_whole_version_and_no_lock(elsewhere):
    target = arrays(0)
    with sr.SharedWeights(arrays(1)) as weights, copy.copy(weights) as other:
        for cut_short in at_every_line(interrupt):
            cut_short(weights.publish, arrays(2))
            assert other.pull(target) and version_in(target) in (1, 2)

            other.publish(arrays(3))
            elsewhere(weights.publish, arrays(4))
            weights.publish(arrays(1))


def test_a_pull_that_ctrl_c_cut_short_is_completed_by_the_next(elsewhere):
    target = arrays(0)
    target["a"] = torch.from_numpy(target["a"])
    with sr.SharedWeights(arrays(0)) as weights, sr.SharedWeights.attach(weights.name) as other:
        for value, cut_short in enumerate(at_every_line(interrupt), 1):
            weights.publish(arrays(value))
            cut_short(other.pull, target)
            elsewhere(other.pull, target)

            assert target["a"].tolist() == target["b"]["c"][1].tolist() == [value] * 3
            assert not other.pull(target) and other.version == weights.version
            assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def test_a_close_that_ctrl_c_cut_short_is_completed_by_the_next(tmp_path):
    for cut_short in at_every_line(interrupt):
        weights = sr.SharedWeights(arrays(1), directory=tmp_path)
        cut_short(weights.close)
        weights.close()

        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("inner", ["publish", "pull"])
@pytest.mark.parametrize("outer", ["publish", "pull"])
def test_a_call_in_a_signal_handler_is_right_or_refused(outer, inner):
    def handler():
        try:
            calls[inner](arrays(3))
        except RuntimeError as error:
            refusals.append(str(error))

    def pull(target):
        if weights.pull(target):
            assert version_in(target) in (1, 2, 3)

    refusals = []
    with sr.SharedWeights(arrays(1)) as weights:
        calls = {"publish": weights.publish, "pull": pull}
        for run in at_every_line(handler):
            weights.publish(arrays(1))
            run(calls[outer], arrays(2))
            pull(arrays(0))

    assert bool(refusals) == (outer == inner)
    assert all("signal handler" in message for message in refusals)


@pytest.mark.parametrize("call", ["publish", "pull"])
def test_close_in_a_signal_handler_lets_the_call_finish_or_refuses_it(call, tmp_path):
    for run in at_every_line(lambda: weights.close()):
        with sr.SharedWeights(arrays(1), directory=tmp_path) as weights:
            target = arrays(2)
            with contextlib.suppress(sr.ClosedError):
                run(getattr(weights, call), target)

        assert version_in(target) in (1, 2) and not list(tmp_path.iterdir())
