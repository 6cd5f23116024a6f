"""Soft and hard updates of target networks."""

import copy

import pytest
import torch
from torch import nn

import shmreplay as sr


def network(seed, outputs=3):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, outputs))
    for _ in range(seed):
        module(torch.randn(8, 2))
    return module


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("tau", [0, 0.25])
def test_soft_update_blends_parameters_in_place_and_copies_buffers(tau):
    target, source = network(1), network(2)
    parameters, before = list(target.parameters()), copy.deepcopy(target)

    sr.soft_update(target, source, tau)

    for now, old, new in zip(parameters, before.parameters(), source.parameters(), strict=True):
        torch.testing.assert_close(now, (1 - tau) * old + tau * new)
    torch.testing.assert_close(dict(target.named_buffers()), dict(source.named_buffers()))
    assert_same_state(source, network(2))


def test_hard_update_copies_exactly_even_over_nan_and_shares_nothing():
    target, source = network(1), network(2)
    nn.init.constant_(target[0].weight, torch.nan)

    sr.hard_update(target, source)
    nn.init.zeros_(source[0].weight)

    assert_same_state(target, network(2))


def test_tied_parameter_is_blended_once():
    def tied(value):
        layer = nn.Linear(1, 1, bias=False)
        nn.init.constant_(layer.weight, value)
        return nn.Sequential(layer, layer)

    target = tied(0)

    sr.soft_update(target, tied(8), 0.5)

    assert target[1].weight.item() == 4


def test_layer_shared_with_the_source_is_left_alone():
    encoder = nn.Linear(2, 2)
    target, source = (nn.Sequential(encoder, nn.Linear(2, 1)) for _ in range(2))
    loss = source(torch.ones(2, requires_grad=True)).sum()

    sr.soft_update(target, source, 0.5)
    loss.backward()  # Would raise had the encoder been written to.

    assert encoder.weight.grad is not None


def test_parameters_are_matched_by_name_and_may_differ_in_dtype():
    def parameters(dtype, **values):
        pairs = [(name, torch.tensor(value, dtype=dtype)) for name, value in values.items()]
        return nn.ParameterDict([(name, nn.Parameter(value)) for name, value in pairs])

    target = parameters(torch.float64, a=0, b=0)

    sr.soft_update(target, parameters(torch.float16, b=4, a=2), 0.5)

    assert (target["a"].item(), target["b"].item()) == (1, 2)


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda net: torch.compile(net, backend="eager")])
def test_source_may_be_wrapped(wrap):
    target = network(1)

    sr.hard_update(target, wrap(network(2)))

    assert_same_state(target, network(2))


@pytest.mark.parametrize(
    ("source", "tau", "error", "words"),
    [
        (network(2, outputs=1), 0.5, sr.SchemaError, r"'2.weight' is of shape \(3, 3\)"),
        (network(2)[:2], 0.5, sr.SchemaError, "missing in the source"),
        (network(2).state_dict(), 0.5, TypeError, "source must be a torch.nn.Module"),
        (network(2), 1.5, ValueError, "tau"),
        (network(2), float("nan"), ValueError, "tau"),
    ],
)
def test_bad_arguments_change_nothing(source, tau, error, words):
    target = network(1)

    with pytest.raises(error, match=words):
        sr.soft_update(target, source, tau)

    assert_same_state(target, network(1))
