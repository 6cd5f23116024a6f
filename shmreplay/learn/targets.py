"""Updates of a target network from the network being trained."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from shmreplay.errors import SchemaError
from shmreplay.support import checks
from shmreplay.weights.layout import plain_name, unwrapped

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


def soft_update(target: Module, source: Module, tau: float) -> None:
    """Set each parameter of `target` to `(1 - tau) * target + tau * source`, in place.

    This is Polyak averaging. Buffers, such as batch-norm statistics, are copied. Either module may
    be wrapped by `torch.compile` or `DistributedDataParallel`.

    Args:
        target: The network that follows, usually made with `copy.deepcopy(source)`.
        source: The network being trained.
        tau: How far to move, from 0 (not at all) to 1 (a copy).

    Raises:
        SchemaError: The modules differ in names or shapes. Nothing is changed.
        TypeError: `target` or `source` is not a `torch.nn.Module`.
        ValueError: `tau` is not between 0 and 1.

    Example:
        >>> import copy, torch, shmreplay as sr
        >>> network = torch.nn.Linear(4, 2)
        >>> target = copy.deepcopy(network)
        >>> sr.soft_update(target, network, tau=0.005)
    """
    tau = checks.number("tau", tau, 0, 1)
    torch = checks.optional_module("torch", "torch")
    for role, module in (("target", target), ("source", source)):
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"{role} must be a torch.nn.Module, got {type(module).__name__}")
    target, source = unwrapped(target), unwrapped(source)
    parameters = _pairs("parameter", target.named_parameters(), source.named_parameters())
    buffers = _pairs("buffer", target.named_buffers(), source.named_buffers())
    with torch.no_grad():
        for old, new in parameters:
            # A blend with weight 1 would keep a NaN, and integers cannot be blended.
            if tau == 1 or not (old.is_floating_point() or old.is_complex()):
                old.copy_(new)
            else:
                old.lerp_(new.to(old), tau)
        for old, new in buffers:
            old.copy_(new)


def hard_update(target: Module, source: Module) -> None:
    """Copy the parameters and buffers of `source` into `target`, in place.

    Args:
        target: The network that follows, usually made with `copy.deepcopy(source)`.
        source: The network being trained.

    Raises:
        SchemaError: The modules differ in names or shapes. Nothing is changed.
        TypeError: `target` or `source` is not a `torch.nn.Module`.
    """
    soft_update(target, source, 1.0)


def _pairs(
    kind: str, target: Iterable[tuple[str, Tensor]], source: Iterable[tuple[str, Tensor]]
) -> list[tuple[Tensor, Tensor]]:
    """Match tensors by name, leaving out those that the two modules share."""
    olds, news = ({plain_name(name): tensor for name, tensor in side} for side in (target, source))
    for name in olds | news:
        if name not in olds or name not in news or olds[name].shape != news[name].shape:
            old, new = (
                f"of shape {tuple(side[name].shape)}" if name in side else "missing"
                for side in (olds, news)
            )
            raise SchemaError(
                f"{kind} {name!r} is {old} in the target and {new} in the source. "
                "Make the target with copy.deepcopy(source)."
            )
    return [(old, news[name]) for name, old in olds.items() if old is not news[name]]
