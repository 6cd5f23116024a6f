import copy
import gc
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from support.processes import Child
from support.versions import arrays, version_in
from torch import nn

import shmreplay as sr


def network(seed):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        module = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3, 1))
        module(torch.randn(4, 2, 2, 2))  # Moves the running statistics and their integer count.
    return module


def assert_same_state(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_pull_copies_the_newest_version_once():
    source, target = arrays(1), arrays(0)
    with sr.SharedWeights(source) as weights:
        source["a"][:] = 9
        assert weights.pull(target) is True and version_in(target) == 1

        target["a"][:] = 0
        assert weights.pull(target) is False and not target["a"].any()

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
        pickled = ForkingPickler.dumps(weights)
        assert len(pickled) < 300

        with pickle.loads(pickled) as other:
            assert other.pull(target) and not other.pull(target)
        assert pickle.loads(pickled).pull(target)  # Closing the other handle removed nothing.


def test_a_file_that_could_not_be_loaded_later_is_refused():
    with sr.SharedWeights(arrays(1)) as weights:
        with pytest.raises(TypeError, match=r"save the module or dict itself.*attach"):
            torch.save({"weights": weights}, io.BytesIO())

        assert copy.deepcopy(weights).pull(arrays(0))


@pytest.mark.parametrize("let_go", ["close", "collect"])
def test_letting_go_of_the_creator_removes_the_name_while_other_handles_work(let_go):
    weights, target = sr.SharedWeights(arrays(1)), arrays(0)
    pickled = ForkingPickler.dumps(weights)
    other = pickle.loads(pickled)

    if let_go == "close":
        weights.close()
    else:
        del weights
        gc.collect()

    with pytest.raises(FileNotFoundError, match="save the module or dict itself"):
        pickle.loads(pickled)
    assert other.pull(target) and version_in(target) == 1


def test_closed_weights_refuse_every_call():
    with sr.SharedWeights(arrays(1)) as weights:
        pass
    weights.close()

    for call in (weights.publish, weights.pull, lambda _: ForkingPickler.dumps(weights)):
        with pytest.raises(sr.ClosedError):
            call(arrays(0))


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


@pytest.mark.parametrize("source", [{}, {"none": np.zeros(0)}])
def test_weights_without_any_bytes_still_have_versions(source):
    with sr.SharedWeights(source) as weights:
        weights.publish(source)
        assert weights.pull(source) and weights.version == 2


def test_weights_that_cannot_fit_are_refused_before_any_copy():
    with pytest.raises(MemoryError, match="directory=") as caught:
        sr.SharedWeights({"w": np.broadcast_to(0.0, 2**50)})
    assert "capacity" not in str(caught.value)


def test_a_forked_child_pulls_afresh_and_its_close_removes_nothing():
    def pull_and_close():
        assert weights.pull(arrays(0))
        weights.close()

    with sr.SharedWeights(arrays(1)) as weights:
        weights.pull(arrays(0))
        with Child(pull_and_close) as child:
            assert child.join() == 0

        assert copy.copy(weights).pull(arrays(0))
