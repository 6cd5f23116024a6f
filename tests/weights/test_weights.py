import copy
import gc
import os
import pickle
import signal
import time

import multiprocess
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch import nn

import shmreplay as sr
from shmreplay.weights import layout as weight_layout

PATIENCE = 60
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def arrays(value, size=3):
    return {"a": np.full(size, value, np.int64), "b": {"c": np.full((2, size), value, np.float64)}}


def version_in(target):
    """The one value that all of a whole version's numbers have."""
    first = target["a"][0]
    assert (target["a"] == first).all() and (target["b"]["c"] == first).all()
    return first


def network(seed):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        module = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3, 1))
        module(torch.randn(4, 2, 2, 2))  # Moves the running statistics and their integer count.
    return module


def assert_same_state(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.fixture
def fork():
    started = []

    def start(target):
        started.append(multiprocess.get_context("fork").Process(target=target))
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join(PATIENCE)


def test_pull_copies_the_newest_version_once():
    source, target = arrays(1), arrays(0)
    with sr.SharedWeights(source) as weights:
        source["a"][:] = 9
        assert weights.pull(target) is True and version_in(target) == 1

        target = arrays(0)
        assert weights.pull(target) is False and version_in(target) == 0

        for value in range(2, 9):
            weights.publish(arrays(value))
        assert weights.pull(target) and version_in(target) == 8


def test_a_module_gets_parameters_and_buffers_in_place():
    source, target = network(0), network(1).to(memory_format=torch.channels_last)
    parameters = list(target.parameters())
    with sr.SharedWeights(source) as weights:
        assert weights.pull(target)
        assert_same_state(target, source)

        source.load_state_dict(network(2).state_dict())
        weights.publish(source)
        with torch.inference_mode():
            assert weights.pull(target)

    assert_same_state(target, source)
    assert all(a is b for a, b in zip(parameters, target.parameters(), strict=True))
    target(torch.ones(4, 2, 2, 2)).sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_modules_state_can_be_pulled_into_arrays_or_another_float_type(dtype):
    source = nn.Linear(3, 2).to(dtype)
    plain = {"weight": np.zeros((2, 3), np.float32), "bias": np.zeros(2, np.float32)}
    module = nn.Linear(3, 2)
    with sr.SharedWeights(source) as weights:
        assert weights.pull(plain) and copy.copy(weights).pull(module)

    assert_same_state(module, source.float())
    assert_array_equal(plain["weight"], source.weight.detach())


@pytest.mark.cuda
def test_weights_go_from_and_to_a_gpu():
    source, target = network(0).cuda(), network(1).cuda()
    with sr.SharedWeights(source) as weights:
        assert weights.pull(target)
    assert_same_state(target, source)


@pytest.mark.parametrize("wrap", [np.array, torch.tensor])
def test_scalars_empty_arrays_bools_and_large_integers_come_back_exactly(wrap):
    values = {"step": 2**53 + 1, "none": [], "mask": [True, False], "epsilon": 0.25}
    source = {key: wrap(value) for key, value in values.items()}
    target = {key: wrap(np.zeros_like(np.asarray(value))) for key, value in source.items()}
    with sr.SharedWeights(source) as weights:
        weights.pull(target)

    assert {key: value.tolist() for key, value in target.items()} == values


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("b"), r"missing \['b.c'\]"),
        (lambda state: state.update(d=np.zeros(1)), r"unknown \['d'\]"),
        (lambda state: state["b"].update(c=np.zeros((3, 2))), r"'b.c'.*\(2, 3\).*\(3, 2\)"),
        (lambda state: state["b"].update(c="text"), "'b.c' must be a tensor or an array"),
    ],
)
def test_other_keys_or_shapes_are_refused_and_change_nothing(change, message):
    wrong, target = arrays(7), arrays(0)
    change(wrong)
    with sr.SharedWeights(arrays(1)) as weights:
        for call in (weights.publish, weights.pull):
            with pytest.raises(sr.SchemaError, match=message):
                call(wrong)

        assert (wrong["a"] == 7).all()
        assert weights.pull(target) and version_in(target) == 1
        with pytest.raises(sr.SchemaError, match=message):
            weights.pull(wrong)  # Also when there is nothing new.


def test_what_cannot_hold_the_values_is_refused():
    with sr.SharedWeights({"count": 1, "rate": 0.5}) as weights:
        with pytest.raises(sr.SchemaError, match="'count': float64 values do not fit int64"):
            weights.publish({"count": 0.5, "rate": 0.5})
        with pytest.raises(sr.SchemaError, match="'rate': float64 values do not fit int64"):
            weights.pull({"count": np.array(0), "rate": np.array(0)})
        with pytest.raises(sr.SchemaError, match="'count' must be a writable array"):
            weights.pull({"count": 0, "rate": 0.0})
    with pytest.raises(sr.SchemaError, match="torch module or a dict"):
        sr.SharedWeights([np.zeros(2)])


def test_it_pickles_as_its_name_and_each_handle_pulls_for_itself():
    target = arrays(0, 10**5)
    with sr.SharedWeights(arrays(1, 10**5)) as weights:
        weights.pull(target)
        pickled = pickle.dumps(weights)
        assert len(pickled) < 200

        with pickle.loads(pickled) as other:
            assert other.pull(target) and not other.pull(target)
        assert pickle.loads(pickled).pull(target)  # Closing the other handle removed nothing.


@pytest.mark.parametrize("let_go", ["close", "collect"])
def test_letting_go_of_the_creator_removes_the_name_while_other_handles_work(let_go):
    weights, target = sr.SharedWeights(arrays(1)), arrays(0)
    pickled = pickle.dumps(weights)
    other = pickle.loads(pickled)

    if let_go == "close":
        weights.close()
    else:
        del weights
        gc.collect()

    with pytest.raises(FileNotFoundError):
        pickle.loads(pickled)
    assert other.pull(target) and version_in(target) == 1


def test_closed_weights_refuse_every_call():
    with sr.SharedWeights(arrays(1)) as weights:
        pass
    weights.close()

    for call in (weights.publish, weights.pull, lambda _: pickle.dumps(weights)):
        with pytest.raises(sr.ClosedError):
            call(arrays(0))


def test_a_forked_child_pulls_afresh_and_its_close_removes_nothing(fork):
    def pull_and_close():
        assert weights.pull(arrays(0))
        weights.close()

    with sr.SharedWeights(arrays(1)) as weights:
        weights.pull(arrays(0))
        child = fork(pull_and_close)
        child.join(PATIENCE)

        assert child.exitcode == 0 and copy.copy(weights).pull(arrays(0))


def test_a_copy_that_the_publisher_overtakes_is_made_again():
    class Overtaken:
        """Private memory whose first copy pauses halfway, while every slot is rewritten."""

        def __setitem__(self, _, slot):
            handle._private.memory = memory
            memory[:64] = slot[:64]
            for value in (2, 3, 4):
                weights.publish(arrays(value))
            memory[64:] = slot[64:]

    target = arrays(0)
    with sr.SharedWeights(arrays(1)) as weights:
        handle = weights._exchange
        memory, handle._private.memory = handle._private.memory, Overtaken()

        assert weights.pull(target) and version_in(target) == 4


def test_pulls_are_whole_while_a_publisher_runs_flat_out(fork):
    def publish():
        source = arrays(0, size)
        while time.monotonic() < deadline:
            source["a"] += 1
            source["b"]["c"] += 1
            weights.publish(source)

    size, seen, deadline = 20_000, [-1], time.monotonic() + PATIENCE
    target = arrays(0, size)
    with sr.SharedWeights(target) as weights:
        fork(publish)
        enough = time.monotonic() + 1
        while len(seen) < 50 or time.monotonic() < enough:
            assert time.monotonic() < deadline
            if weights.pull(target):
                assert version_in(target) > seen[-1]
                seen.append(target["a"][0])


def test_a_publisher_paused_or_killed_halfway_blocks_and_spoils_nothing(fork):
    def publish_half():
        def stop_halfway(version, values):
            read_from(version, values[:1])
            os.kill(os.getpid(), signal.SIGSTOP)

        read_from, weight_layout.Version.read_from = weight_layout.Version.read_from, stop_halfway
        weights.publish(arrays(2))

    target = arrays(0)
    with sr.SharedWeights(arrays(1)) as weights:
        publisher = fork(publish_half)
        os.waitid(os.P_PID, publisher.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert weights.pull(target) and version_in(target) == 1
        with pytest.raises(RuntimeError, match="one process only"):
            weights.publish(arrays(3))

        publisher.kill()
        publisher.join(PATIENCE)
        assert not weights.pull(target)
        weights.publish(arrays(4))
        assert weights.pull(target) and version_in(target) == 4


class Compiled(nn.Module):
    """Holds a module as torch.compile does, which takes seconds to import."""

    def __init__(self, module):
        super().__init__()
        self._orig_mod = module


@pytest.mark.parametrize(
    "wrap",
    [
        nn.DataParallel,
        lambda module: Compiled(nn.DataParallel(module)),
        lambda module: Compiled(module).state_dict(),
        lambda module: nn.Sequential(Compiled(module[0]), *module[1:]),
    ],
)
def test_wrappers_on_the_learners_side_do_not_matter(wrap):
    source, target = network(1), network(2)

    with sr.SharedWeights(network(0)) as weights:
        weights.publish(wrap(source))
        weights.pull(target)

    assert_same_state(target, source.cpu())


def test_a_modules_class_is_refused():
    with pytest.raises(sr.SchemaError, match=r"module or a dict.*class.*Linear"):
        sr.SharedWeights(nn.Linear)
