"""Batches as TorchRL's losses take them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from shmreplay.batch import Batch
from shmreplay.errors import SchemaError
from shmreplay.schema.roles import NEXT_PREFIX, NUMERIC_ROLES
from shmreplay.support import checks, nested
from shmreplay.support.nested import Path

if TYPE_CHECKING:
    from tensordict import TensorDict

__all__ = ["to_tensordict"]

_tensordict = checks.optional_module("tensordict", "torchrl")
_torch = checks.optional_module("torch", "torchrl")


def to_tensordict(batch: Batch) -> "TensorDict":
    """Give a batch the keys and shapes that TorchRL's losses read.

    `obs` becomes `observation`; `next_` fields, the reward and the flags go under `next`; other
    fields keep their names. `steps` becomes `steps_to_next_obs`, and `weights` `priority_weight`.
    `offset`, `relabelled` and `source` keep their names, and the fields of `batch.future` go under
    `future` by the same rules.

    Args:
        batch: Rows or sequences, as arrays from a buffer or as tensors from a `Loader`.

    Returns:
        A `TensorDict` of batch size `[B]`, or `[B, T]` for sequences, on the batch's device.
        Observations and actions share the batch's memory.

    Raises:
        TypeError: `batch` is not a `Batch`.
        SchemaError: Two fields would get the same key, as `obs` and `observation` do.

    Example:
        >>> import shmreplay as sr
        >>> from shmreplay.integrations.torchrl import to_tensordict
        >>> with sr.ReplayBuffer(10, {"obs": sr.Field(2), "reward": sr.Field()}) as buffer:
        ...     row_id = buffer.add(obs=[1, 2], reward=0.5)
        ...     data = to_tensordict(buffer.sample(3))
        >>> data["next", "reward"].tolist()
        [[0.5], [0.5], [0.5]]
    """
    if not isinstance(batch, Batch):
        raise TypeError(f"to_tensordict needs a Batch, got {type(batch).__name__}")
    tensors: Any = batch.to("cpu") if isinstance(batch.weights, np.ndarray) else batch
    result = _tensordict.TensorDict(batch_size=batch.ids.shape, device=tensors.weights.device)
    taken: list[Path] = []
    for key, value in (
        *_outcome(tensors),
        *_drawing(tensors),
        *_future(tensors),
        *_fields(tensors),
    ):
        if any(key[: len(other)] == other[: len(key)] for other in taken):
            raise SchemaError(
                f"a field would take the key {'.'.join(key)!r}, which is already in use. "
                "Rename it, or leave it out with keys=."
            )
        taken.append(key)
        result[key] = value
    return result


def _fields(batch: Any) -> Iterator[tuple[Path, Any]]:
    for name, value in batch.items():
        if name not in NUMERIC_ROLES:
            stem = name.removeprefix(NEXT_PREFIX)
            key = "observation" if stem == "obs" else stem
            yield (key,) if stem == name else ("next", key), nested.nest(nested.leaves(value))


def _outcome(batch: Any) -> Iterator[tuple[Path, Any]]:
    """The reward, the flags and the step count, which TorchRL wants in one shape that ends in 1."""
    lead = batch.ids.shape
    flags = {
        name: batch[name].bool() for name in ("terminated", "done", "truncated") if name in batch
    }
    like = batch["reward"] if "reward" in batch else max(flags.values(), key=_numel, default=None)
    if like is None:
        return
    shape = (*lead, *(length for length in like.shape[len(lead) :] if length != 1), 1)
    if "reward" in batch:
        yield ("next", "reward"), like.float().reshape(shape)
    if flags:
        unset = _torch.zeros(lead, dtype=_torch.bool, device=like.device)
        terminated = _by_agent(flags.get("terminated", flags.get("done", unset)), lead)
        truncated = _by_agent(flags.get("truncated", unset), lead)
        done = _fit(terminated | truncated, shape)
        yield ("next", "done"), done
        yield ("next", "terminated"), _fit(terminated, shape)
        # A team whose agents ended in different ways was cut short.
        yield ("next", "truncated"), _fit(truncated, shape) | done & ~_fit(terminated, shape)
    if batch.steps is not None:
        yield ("steps_to_next_obs",), _spread(batch.steps, shape)


def _drawing(batch: Any) -> Iterator[tuple[Path, Any]]:
    """What says how the batch was drawn."""
    weights = _spread(batch.weights, batch.ids.shape)
    if batch.mask is None:
        yield ("priority_weight",), weights
    else:
        # Losses read the mask only from TorchRL 0.14 on, so padding also weighs nothing.
        yield ("priority_weight",), weights * batch.mask
        yield ("collector", "mask"), batch.mask
        yield ("is_init",), batch.first.unsqueeze(-1)
    for name in ("offset", "relabelled", "source"):
        if (value := getattr(batch, name)) is not None:
            yield (name,), _spread(value, batch.ids.shape)


def _future(batch: Any) -> Iterator[tuple[Path, Any]]:
    later = Batch(batch.future or {}, batch.ids, None, batch.weights)
    for key, value in (*_outcome(later), *_fields(later)):
        yield ("future", *key), value


def _numel(tensor: Any) -> int:
    return tensor.shape.numel()


def _by_agent(flag: Any, lead: tuple[int, ...]) -> Any:
    return flag.reshape(*lead, flag.shape[len(lead) :].numel())


def _fit(flag: Any, shape: tuple[int, ...]) -> Any:
    """A flag shaped like the reward. That of a team reward is set when every agent's is."""
    if _numel(flag) == np.prod(shape):
        return flag.reshape(shape)
    return _spread(flag.all(-1), shape)


def _spread(tensor: Any, shape: tuple[int, ...]) -> Any:
    """Repeat along new trailing axes."""
    return tensor[(..., *[None] * (len(shape) - tensor.ndim))].expand(shape).contiguous()
