"""A device's tensors cross together. Without a GPU, stand-ins count the transfers."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import shmreplay as sr
from shmreplay.weights import layout


class Elsewhere(torch.Tensor):
    """A CPU tensor that claims to be on a device, and allows only `copy_` to cross over."""

    is_cpu, device, transfers = False, torch.device("cuda", 0), None

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        sides = {type(each) for each in arguments if isinstance(each, torch.Tensor)}
        assert function.__name__ not in ("cpu", "to", "numpy", "item", "tolist")
        if len(sides) > 1:
            assert function is torch.Tensor.copy_ and not options  # So it blocks.
            cls.transfers.append(arguments[0].nbytes)
        return super().__torch_function__(function, (cls,), arguments, options)


class Second(Elsewhere):
    device = torch.device("cuda", 1)


@pytest.fixture
def transfers(monkeypatch):
    monkeypatch.setattr(Elsewhere, "transfers", [])
    return Elsewhere.transfers


def state(seed):
    values = torch.rand(2, 3, 4, 5, generator=torch.Generator().manual_seed(seed))
    return {
        "mask": values[0, 0, 0] > 0.5,
        "kernel": values.to(memory_format=torch.channels_last).requires_grad_(),
        "count": torch.tensor(2**53 + seed),
        "none": torch.zeros(0, 2),
        "turned": values[1, 1].T.bfloat16(),
        "phase": values[1, 2, 3] * 1j,
    }


def placed(tensors, *places):
    """Each tensor where the corresponding place says, or where the last one does."""
    places = [*places, *places[-1:] * len(tensors)]
    return {key: x.as_subclass(place) for (key, x), place in zip(tensors.items(), places)}  # noqa: B905


def assert_same(found, expected):
    torch.testing.assert_close(placed(found, torch.Tensor), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("places", "count"),
    [
        ([Elsewhere], 1),
        ([Elsewhere, Elsewhere, torch.Tensor, Elsewhere], 1),
        ([torch.Tensor, Elsewhere, Elsewhere, Elsewhere, Second], 2),
    ],
)
def test_publish_and_pull_make_one_transfer_for_each_device(transfers, places, count):
    target, on_host = placed(state(0), *places), state(0)
    with sr.SharedWeights(state(1)) as weights:
        weights.publish(placed(state(2), *places))
        assert len(transfers) == count
        assert copy.copy(weights).pull(on_host)

        assert weights.pull(target) and not weights.pull(target)
        assert len(transfers) == 2 * count

    assert_same(on_host, state(2))
    assert_same(target, state(2))


def test_floats_change_their_width_on_the_device(transfers):
    target = placed({"a": torch.zeros(3).double(), "b": torch.zeros(2).half()}, Elsewhere)
    with sr.SharedWeights({"a": np.zeros(3, np.float32), "b": np.zeros(2, np.float32)}) as weights:
        weights.publish(placed({"a": torch.ones(3).half(), "b": torch.ones(2).double()}, Elsewhere))
        weights.pull(target)

    assert_same(target, {"a": torch.ones(3).double(), "b": torch.ones(2).half()})
    assert len(transfers) == 2


def test_a_huge_network_crosses_in_parts(transfers, monkeypatch):
    monkeypatch.setattr(layout, "MAX_TRANSFER_BYTES", 512)
    source = {str(index): torch.full((64,), float(index)) for index in range(5)}
    target = placed({key: torch.zeros(64) for key in source}, Elsewhere)
    with sr.SharedWeights(placed(source, Elsewhere)) as weights:
        weights.pull(target)

    assert_same(target, source)
    assert transfers == [512, 512, 256] * 2


@pytest.mark.cuda
def test_weights_go_from_and_to_a_gpu():
    source, target = ({key: x.detach().cuda() for key, x in state(i).items()} for i in range(2))
    with sr.SharedWeights(source) as weights:
        assert weights.pull(target)

    assert_same({key: x.cpu() for key, x in target.items()}, state(0))


@pytest.mark.cuda
def test_a_gpu_is_waited_for_once_in_publish_and_once_in_pull():
    source, target = (nn.Sequential(*(nn.Linear(8, 8) for _ in range(9))).cuda() for _ in range(2))
    with sr.SharedWeights(source) as weights:
        torch.cuda._sleep(10**8)  # The update below is still queued when `publish` begins.
        source[0].weight.data.add_(1)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchronizing") as caught:
                weights.publish(source)
                weights.pull(target)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    assert sum("synchronizing" in str(each.message) for each in caught) == 2
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
