"""Ctrl-C, or a signal handler that uses the weights, in the middle of a copy."""

import contextlib
import copy
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import PATIENCE
from support.versions import arrays, version_in

import shmreplay as sr
from shmreplay.weights.layout import Version

COPIES = {"publish": "read_from", "pull": "write_to"}


@contextlib.contextmanager
def signal_halfway(call, handler=signal.default_int_handler):
    """The call's next copy gets a SIGINT after its first array."""

    def copy_in_two(version, values):
        setattr(Version, COPIES[call], whole)
        whole(version, values[:1])
        signal.raise_signal(signal.SIGINT)
        whole(version, values)

    whole, previous = getattr(Version, COPIES[call]), signal.signal(signal.SIGINT, handler)
    setattr(Version, COPIES[call], copy_in_two)
    try:
        yield
    finally:
        setattr(Version, COPIES[call], whole)
        signal.signal(signal.SIGINT, previous)


@pytest.fixture
def elsewhere():
    """Calls in another thread, which a lock that was left held would stop."""
    pool = ThreadPoolExecutor(1)
    yield lambda *call: pool.submit(*call).result(PATIENCE)
    pool.shutdown(wait=False)


def test_ctrl_c_in_publish_leaves_a_whole_version_and_no_lock(elsewhere):
    target = arrays(0)
    with sr.SharedWeights(arrays(1)) as weights, copy.copy(weights) as other:
        with signal_halfway("publish"), pytest.raises(KeyboardInterrupt):
            weights.publish(arrays(2))
        assert other.pull(target) and version_in(target) == 1

        other.publish(arrays(3))
        elsewhere(weights.publish, arrays(4))
        assert other.pull(target) and version_in(target) == 4


@pytest.mark.parametrize("then", [0, 1], ids=["the earlier weights", "the same weights"])
def test_a_target_that_ctrl_c_left_mixed_is_mended_by_the_next_pull(elsewhere, then):
    target = arrays(0)
    with sr.SharedWeights(arrays(1)) as first, sr.SharedWeights(arrays(2)) as second:
        first.pull(target)
        with signal_halfway("pull"), pytest.raises(KeyboardInterrupt):
            second.pull(target)

        assert elsewhere((first, second)[then].pull, target) and version_in(target) == 1 + then


@pytest.mark.parametrize("inner", ["publish", "pull", "close"])
@pytest.mark.parametrize("outer", ["publish", "pull"])
def test_a_call_in_a_signal_handler_is_right_or_refused(outer, inner):
    def handler(*_):
        try:
            weights.close() if inner == "close" else getattr(weights, inner)(arrays(3))
        except RuntimeError as error:
            refusals.append(str(error))

    refusals, state = [], arrays(2)
    with sr.SharedWeights(arrays(1)) as weights, copy.copy(weights) as other:
        with signal_halfway(outer, handler):
            getattr(weights, outer)(state)
        if outer == "publish":
            other.pull(state := arrays(0))

    assert version_in(state) == (2 if outer == "publish" else 1)
    assert len(refusals) == (outer == inner) and all("signal handler" in x for x in refusals)
