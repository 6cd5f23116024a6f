"""A target that does not have the newest version gets it, and one that has it is left alone."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.versions import arrays, version_in
from torch import nn

import shmreplay as sr
from shmreplay.weights import shared


def layer(value):
    module = nn.Linear(2, 2)
    for parameter in module.parameters():
        nn.init.constant_(parameter, value)
    return module


class Slotted:
    __slots__ = ("state",)

    def __init__(self, value):
        self.state = layer(value).state_dict()

    def state_dict(self):
        return self.state


def value_in(target):
    state = target if isinstance(target, dict) else target.state_dict()
    (value,) = {float(each) for array in state.values() for each in array.flatten()}
    return value


KINDS = {
    "module": layer,
    "tensors": lambda value: layer(value).state_dict(),
    "arrays": lambda value: {"weight": np.full((2, 2), value, "f"), "bias": np.full(2, value, "f")},
    "slotted": Slotted,
}


@given(st.lists(st.tuples(st.sampled_from("pppnu"), st.integers(0, 1), st.integers(0, 3))))
def test_a_pull_copies_exactly_when_its_target_holds_something_else(calls):
    makers = list(KINDS.values())
    held, newest, networks = [0] * 4, [1, 1001], [make(0) for make in makers]
    with sr.SharedWeights(layer(1)) as ours, sr.SharedWeights(layer(1001)) as opponent:
        for call, source, index in calls:
            weights = (ours, opponent)[source]
            if call == "u":
                newest[source] += 1
                weights.publish(layer(newest[source]))
            elif call == "n":
                networks[index], held[index] = makers[index](0), 0
            else:
                assert weights.pull(networks[index]) == (held[index] != newest[source])
                held[index] = newest[source]
            assert [value_in(each) for each in networks] == held


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_object_at_a_dead_ones_address_is_filled_and_nothing_is_kept_of_either(kind):
    addresses, entries = set(), len(shared._held)
    with sr.SharedWeights(layer(1)) as weights:
        for _ in range(50):
            target = KINDS[kind](0)
            addresses.add(id(target))
            assert weights.pull(target) and value_in(target) == 1
            del target

        assert len(addresses) < 50 and len(shared._held) <= entries


def test_a_pull_keeps_no_target_alive():
    with sr.SharedWeights(layer(1)) as weights:
        weights.pull(target := layer(0))
        reference = weakref.ref(target)
        del target
        gc.collect()

        assert reference() is None


def test_a_dict_is_known_by_its_arrays():
    with sr.SharedWeights({"a": np.ones(2), "b": np.full(2, 2.0)}) as weights:
        weights.pull(target := {"a": np.zeros(2), "b": np.zeros(2)})
        assert not weights.pull(dict(target))

        target["b"] = np.zeros(2)
        assert weights.pull(target) and target["b"][0] == 2
        target["a"], target["b"] = target["b"], target["a"]
        assert weights.pull(target) and (target["a"][0], target["b"][0]) == (1, 2)
        with pytest.raises(sr.SchemaError, match="missing"):
            weights.pull({"a": target["a"]})


def test_each_state_dict_of_a_module_is_the_same_target_also_with_tied_weights():
    source, target = (nn.Sequential(*[layer(value)] * 2) for value in (1, 0))
    with sr.SharedWeights(source) as weights:
        assert weights.pull(target.state_dict()) and not weights.pull(target.state_dict())

    assert value_in(target) == 1


def test_the_members_of_an_ensemble_in_one_tensor_are_different_targets():
    members = torch.zeros(2, 3)
    with sr.SharedWeights({"w": torch.ones(3)}) as weights:
        assert weights.pull({"w": members[0]}) and weights.pull({"w": members[1]})

    assert members.all()


def test_an_array_that_was_pulled_into_is_no_target_without_its_dict():
    with sr.SharedWeights(arrays(1)) as weights:
        weights.pull(target := arrays(0))
        with pytest.raises(sr.SchemaError, match="module or a dict"):
            weights.pull(target["a"])

    assert version_in(target) == 1
