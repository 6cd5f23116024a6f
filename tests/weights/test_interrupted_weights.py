"""Ctrl-C, or a signal handler that uses the weights, at every line of their calls."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.interrupts import at_every_line, interrupted_at_every_line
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
        for _ in interrupted_at_every_line(lambda: weights.publish(arrays(2))):
            assert other.pull(target) and version_in(target) in (1, 2)

            other.publish(arrays(3))
            elsewhere(weights.publish, arrays(4))
            weights.publish(arrays(1))


def test_a_pull_that_ctrl_c_cut_short_is_completed_by_the_next(elsewhere):
    target = arrays(0)
    target["a"] = torch.from_numpy(target["a"])
    with sr.SharedWeights(arrays(0)) as weights, sr.SharedWeights.attach(weights.name) as other:
        weights.publish(arrays(1))
        for value, _ in enumerate(interrupted_at_every_line(lambda: other.pull(target)), 1):
            elsewhere(other.pull, target)

            assert target["a"].tolist() == target["b"]["c"][1].tolist() == [value] * 3
            assert not other.pull(target) and other.version == weights.version
            assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
            weights.publish(arrays(value + 1))


def test_a_close_that_ctrl_c_cut_short_is_completed_by_the_next(tmp_path):
    made = [sr.SharedWeights(arrays(1), directory=tmp_path)]
    for _ in interrupted_at_every_line(lambda: made[-1].close()):
        made[-1].close()

        assert not list(tmp_path.iterdir())
        made.append(sr.SharedWeights(arrays(1), directory=tmp_path))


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
        for _ in at_every_line(lambda: calls[outer](arrays(2)), handler):
            pull(arrays(0))
            weights.publish(arrays(1))

    assert bool(refusals) == (outer == inner)
    assert all("signal handler" in message for message in refusals)


@pytest.mark.parametrize("call", ["publish", "pull"])
def test_close_in_a_signal_handler_lets_the_call_finish_or_refuses_it(call, tmp_path):
    def use():
        with contextlib.suppress(sr.ClosedError):
            getattr(made[-1], call)(target)

    made, target = [sr.SharedWeights(arrays(1), directory=tmp_path)], arrays(2)
    for _ in at_every_line(use, lambda: made[-1].close()):
        assert version_in(target) in (1, 2) and not list(tmp_path.iterdir())
        made.append(sr.SharedWeights(arrays(1), directory=tmp_path))
    made[-1].close()
