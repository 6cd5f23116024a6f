"""Sampling on several machines: each rank draws from its own shard, weighted for their union.

One buffer holding every shard would draw row i with chance `P = m * p`, where `p` is its chance
within its shard and `m` that shard's share of all priority mass. Averaged over R ranks, of which
k read that shard, the row comes with chance `Q = p * k / R`. Its weight is therefore

    P / Q * (N * P) ** -beta

for N rows in all. That is its local weight times one number per rank, and a single small
all-reduce per batch tells every rank enough to work out all of those numbers.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmreplay import errors
from shmreplay.batch import odds_of
from shmreplay.buffer import ReplayBuffer
from shmreplay.learn import loader
from shmreplay.learn.draws import sampling_method
from shmreplay.support import checks

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from shmreplay.batch import Batch

__all__ = ["Loader", "sample"]

# Every rank raises the first of these that fits, or else a ReplayError.
_ERROR_TYPES = (
    errors.EmptyError,
    errors.ClosedError,
    errors.CollectorError,
    errors.SchemaError,
    TimeoutError,
    ValueError,
    TypeError,
)
_MESSAGE_BYTES = 4096
_TOKEN_DIGITS = 13  # As many hex digits as a float64 holds exactly.


def sample(
    buffer: ReplayBuffer, batch_size: int, *, group: ProcessGroup | None = None, **sampling: Any
) -> Batch:
    """Draw from this rank's buffer, with `weights` for the union of all ranks' buffers.

    Every rank of `group` must make the call. If the draw fails on one, all raise the same error.

    Args:
        buffer: This rank's shard. Several ranks may share one.
        batch_size: How many rows or windows this rank draws.
        group: The ranks that train together. By default all.
        **sampling: For `buffer.sample`, or for `buffer.sample_sequences` if there is a `length`.

    Returns:
        A NumPy batch.

    Raises:
        EmptyError: A rank's shard has nothing to draw.
        ValueError: This process is not in `group`, or a rank's draw is not over its whole shard.
    """
    method = sampling_method(buffer, sampling)
    return _Ranks(group).draw(buffer, lambda: method(batch_size, **sampling))


class Loader(loader.Loader):
    """A `shmreplay.Loader` whose batches have `weights` for the union of all ranks' buffers.

    Every rank of `group` must take the same number of batches. If a draw fails on one, all raise
    the same error. The all-reduce runs in the caller's thread, so it keeps its place among the
    caller's other collectives.

    Args:
        buffer: This rank's shard. Several ranks may share one.
        batch_size: How many rows or windows this rank draws each time.
        group: The ranks that train together. By default all. If it has only a backend for GPUs,
            the all-reduce runs on the loader's device.
        **options: As for `shmreplay.Loader`.

    Raises:
        ValueError: This process is not in `group`, or an option is out of range.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        batch_size: int,
        *,
        group: ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        super().__init__(buffer, batch_size, **options)
        self._ranks = _Ranks(group, self._device)
        self._buffer = buffer

    def _next(self) -> Batch:
        """Not reached by a forked child or a nested call, which must not speak for this rank."""
        return self._ranks.draw(self._buffer, super()._next)


class _Report(NamedTuple):
    """What a rank tells the others about its draw; after the exchange, one array per entry."""

    failed: Any = 0
    shard: Any = 0
    size: Any = 0
    mass: Any = 0  # 0 without Proportional priorities.
    beta: Any = 0
    unit: Any = 0  # p ** -beta of a row whose local weight is 1.


def _report(buffer: ReplayBuffer, batch: Batch) -> _Report:
    odds = odds_of(batch)
    if odds is None or not isinstance(buffer, ReplayBuffer):
        raise ValueError(
            "weights for the union need a draw over the whole of one ReplayBuffer, which latest=, "
            "by='episode', pad=False, batch.take() and a Mix are not. Draw those without "
            "shmreplay.integrations.distributed."
        )
    beta, population, masses, total = odds
    least_chance = 1 / population if masses is None else masses.min() / (total or 1)
    largest_weight = max(float(batch.weights.max()), float(np.finfo(np.float32).tiny))
    return _Report(
        shard=int(buffer._handle.store().token[:_TOKEN_DIGITS], 16),
        size=population,
        mass=total or 0,
        beta=beta,
        unit=least_chance**-beta / largest_weight,
    )


def _weight_factors(reports: _Report) -> np.ndarray:
    """What each rank multiplies its local weights by; the largest factor is 1."""
    readers = (reports.shard[:, None] == reports.shard).sum(axis=1)
    mass = reports.mass if reports.mass.all() else reports.size
    share = mass / (mass / readers).sum()
    rows = (reports.size / readers).sum()
    factors = share / readers * (rows * share) ** -reports.beta * reports.unit
    return factors / factors.max()


class _Ranks:
    """This rank's view of a process group."""

    def __init__(self, group: ProcessGroup | None, device: Any = None) -> None:
        """`device` is where this rank's batches go."""
        self._torch = checks.optional_module("torch", "torch")
        distributed = self._torch.distributed
        self._group = group
        self._rank = distributed.get_rank(group)
        if self._rank < 0:
            raise ValueError("this process is not a member of the given group")
        self._count = distributed.get_world_size(group)
        backends = distributed.get_backend_config(group)  # Such as "cpu:gloo,cuda:nccl".
        kind = "cpu" if "cpu:" in backends else backends.split(":")[0]
        self._device = device if getattr(device, "type", None) == kind else self._torch.device(kind)

    def draw(self, buffer: ReplayBuffer, local_draw: Callable[[], Batch]) -> Batch:
        """Reach the same collectives as every other rank, whatever `local_draw` does."""
        try:
            batch = local_draw()
            report = _report(buffer, batch)
        except Exception as error:
            raise self._shared_error(self._exchange_reports(_Report(failed=1)), error) from error
        reports = self._exchange_reports(report)
        if reports.failed.any():
            raise self._shared_error(reports, None)
        weights = batch.weights
        weights *= float(_weight_factors(reports)[self._rank])
        return batch

    def _exchange_reports(self, report: _Report) -> _Report:
        return _Report(*self._exchange(np.array(report, np.float64)).T)

    def _shared_error(self, reports: _Report, own: Exception | None) -> Exception:
        """The first failed rank's error, sent as a type's name and text so nothing is unpickled."""
        text = ""
        if own is not None:
            kind = next((kind for kind in _ERROR_TYPES if isinstance(own, kind)), type(own))
            text = f"{kind.__name__}: {own}"
        padded = text.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
        texts = self._exchange(np.frombuffer(padded, np.uint8))
        failed = np.flatnonzero(reports.failed).tolist()
        text = texts[failed[0]].tobytes().decode(errors="replace").rstrip()
        kinds = {kind.__name__: kind for kind in _ERROR_TYPES}
        return kinds.get(text.partition(":")[0], errors.ReplayError)(
            f"the draw failed on ranks {failed} of {self._count}. Rank {failed[0]} raised {text}"
        )

    def _exchange(self, own: np.ndarray) -> np.ndarray:
        """Return every rank's vector, as the rows of a table."""
        table = np.zeros((self._count, len(own)), own.dtype)
        table[self._rank] = own
        torch, device = self._torch, self._device
        tensor = torch.from_numpy(table).to(device)
        # NCCL works on the current device, which need not be the loader's.
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            torch.distributed.all_reduce(tensor, group=self._group)
        return tensor.cpu().numpy()
