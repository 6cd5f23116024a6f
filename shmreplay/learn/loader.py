"""`Loader`: batches on the learner's device.

`next` goes to `Prefetcher.take`, which decides when and on which thread `Draws` runs the plan.
Its destination is a `Transfer`, which takes the batch to the device.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import weakref
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol

from numpy.typing import ArrayLike

from shmreplay.batch import Batch
from shmreplay.buffer.reader import Reader
from shmreplay.learn.draws import Draws
from shmreplay.learn.prefetch import Prefetcher, closed_error, require_memory
from shmreplay.learn.priorities import PriorityUpdates
from shmreplay.learn.threads import Worker, end_all
from shmreplay.learn.transfer import TensorTransfer, Transfer
from shmreplay.support import checks, waiting
from shmreplay.support.forks import register_at_fork

if TYPE_CHECKING:
    import torch

MAX_PREFETCH = 4096
MAX_THREADS = 256
MAX_CACHE_BYTES = 2**40


class Source(Protocol):
    """A `ReplayBuffer`, a `Mix`, or any other object whose `sample` returns a `Batch`."""

    def sample(self, batch_size: int, /) -> Batch: ...


class Loader:
    """Yields batches on `device` for ever.

    On CUDA a batch is gathered into pinned memory and sent on a side stream. A batch stays valid
    while you hold it. A draw's error is raised by `next` in that batch's place, and the following
    `next` draws again.

    Args:
        buffer: A `ReplayBuffer`, a `Mix`, a `Reader`, or an object of yours whose `sample` returns
            a `Batch`.
        batch_size: The rows or windows in each batch.
        device: A torch device, or "numpy" for NumPy batches, which needs no torch. `None` is the
            calling thread's current CUDA device if there is one, and the CPU otherwise.
        prefetch: At most so many batches are drawn ahead: large ones by a thread, and small ones
            only as far as their transfer needs. With 0 a seeded run repeats exactly. Nothing is
            taken ahead from a `Reader`.
        threads: How many threads share the copying of a large batch.
        cache_bytes: Keep up to this much of the frames and the wide fields on the device. What
            is there is not sent again. The batches are the same.
        transform: Gets each NumPy batch on the drawing thread, and returns the batch to send.
        **sampling: For `buffer.sample`, for `buffer.sample_sequences` if there is a `length`, or
            for a reader's `take`. `beta`, `n_step`, `gamma` and `seed` may be functions of the
            batch number, which starts at 0. A number as `seed` fixes the whole series of batches.

    Raises:
        TypeError: `buffer` does not sample, or its method does not take `sampling`.
        ValueError: An argument is out of range, or `cache_bytes` is given with `device="numpy"`,
            a `transform`, a sampling method of your own or no field that it could keep. The values
            in `sampling` are checked by the first `next`.
        MemoryError: The cache does not fit the host's memory.

    Example:
        >>> import shmreplay as sr
        >>> buffer = sr.ReplayBuffer(100, {"x": sr.Field()}, priority=sr.Proportional())
        >>> _ = buffer.extend(x=range(100))
        >>> with sr.Loader(buffer, 32, device="numpy") as loader:
        ...     batch = next(loader)
        ...     loader.update_priorities(batch.ids, abs(batch["x"] - 50))
        >>> batch["x"].shape
        (32,)
    """

    def __init__(
        self,
        buffer: Source | Reader,
        batch_size: int,
        *,
        device: torch.device | Literal["numpy"] | str | int | None = None,
        prefetch: int = 2,
        threads: int = 1,
        cache_bytes: int = 0,
        transform: Callable[[Batch], Batch] | None = None,
        **sampling: Any,
    ) -> None:
        draws = Draws(buffer, batch_size, sampling, transform)
        prefetch = checks.integer("prefetch", prefetch, 0, MAX_PREFETCH)
        threads = checks.integer("threads", threads, 1, MAX_THREADS)
        cache_bytes = checks.integer("cache_bytes", cache_bytes, 0, MAX_CACHE_BYTES)
        draws.transfer = _transfer_for(draws, device, threads, cache_bytes)
        self._device, self._repeats_exactly = draws.transfer.device, not prefetch
        self._prefetcher, self._updates = Prefetcher(draws, prefetch), PriorityUpdates(buffer)
        self._check_open = self._prefetcher.check_open
        self._pid, self._is_forked, self._seconds_waited = os.getpid(), False, 0.0
        _loaders.add(self)
        # At exit it is closed instead, which can raise what is left to raise.
        weakref.finalize(self, _abandon, self._pid, self._prefetcher, self._updates).atexit = False

    def __iter__(self) -> Loader:
        return self

    def __next__(self) -> Batch:
        started, alarms = perf_counter(), waiting.thread.alarms
        if self._is_forked:
            raise self._forked_error()
        if self._check_open in alarms:
            raise RuntimeError(
                "next() was called inside this Loader's own next() or draw, as by a signal handler "
                "or a transform. Use buffer.sample() there."
            )
        count = len(alarms)
        try:
            alarms.append(self._check_open)  # As `waiting.alarm`, which takes a tenth of a draw.
            return self._next()
        finally:
            del alarms[count:]
            self._seconds_waited += perf_counter() - started

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike | torch.Tensor) -> None:
        """Pass new priorities to the buffer, without waiting for CUDA or JAX to compute them.

        Updates are applied in order once their values arrive, at the latest in `close`. If one
        fails, a later `next` or `close` raises its error. You may change both arguments at once.

        Args:
            ids: Usually `batch.ids`. Padding (-1) and rows that are gone are skipped.
            priorities: A number of at least 0 for each id, usually the absolute TD error.

        Raises:
            ClosedError: The loader is closed.
            TypeError: The object that it samples from has no `update_priorities`.
        """
        if self._is_forked:
            raise self._forked_error()
        if self._prefetcher.is_closed:
            raise closed_error()
        self._updates.add(ids, priorities)

    def stats(self) -> dict[str, int | float]:
        """What the batches that were yielded so far have cost.

        Returns:
            Their number, `batches`; the `bytes_sent` to the device for them, which on the host are
            counted although nothing moves; and the `seconds_waited` inside `next`.
        """
        return {
            "batches": self._prefetcher.batches,
            "bytes_sent": self._prefetcher.bytes_sent,
            "seconds_waited": self._seconds_waited,
        }

    def close(self) -> None:
        """Stop drawing, also in the middle of a `RateLimit` wait. Yielded batches stay valid.

        Raises:
            ValueError: An earlier `update_priorities` failed, and no `next` has said so yet.
        """
        if not self._is_forked:
            self._prefetcher.close()
            self._updates.close()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Loader cannot be pickled. Send the buffer, and make a Loader there.")

    def _next(self) -> Batch:
        for check in waiting.thread.alarms:
            check()
        updates = self._updates
        if updates.last and self._repeats_exactly:  # Or a batch would depend on the device's pace.
            updates.last.wait()
        if updates.errors:
            raise updates.errors.popleft()
        return self._prefetcher.take()

    def _forked_error(self) -> RuntimeError:
        return RuntimeError(
            f"this Loader belongs to process {self._pid}, and a fork does not bring its threads "
            "along. Make a new Loader from the buffer in this process."
        )


def _transfer_for(draws: Draws, device: Any, threads: int, cache_bytes: int) -> Transfer:
    is_numpy = isinstance(device, str) and device == "numpy"
    if cache_bytes and is_numpy:
        raise ValueError(
            "cache_bytes keeps rows on a torch device, so it does not go with device='numpy'"
        )
    if cache_bytes and draws.reaches_user_code:
        raise ValueError(
            "with cache_bytes a batch comes together only on the device, so a transform or a "
            "sampling method of your own would not see it. Change the batch after next(), or "
            "leave cache_bytes out."
        )
    workers = [Worker("shmreplay-loader-copy") for _ in range(threads - 1)]
    if is_numpy:
        return Transfer(workers)
    transfer = _transfer_to(device, workers)
    if cache_bytes:
        from shmreplay.learn.cache import Cache

        stores = [handle.store() for handle in draws.handles]
        transfer.keep(Cache(stores, draws.keys, draws.sampling, cache_bytes, transfer.device))
        if transfer.on_host:
            require_memory(transfer.cache.nbytes, f"cache_bytes={cache_bytes:,}")
    return transfer


def _transfer_to(name: Any, workers: Sequence[Worker]) -> TensorTransfer:
    """A device without an index is the current one of the user's thread, and gets that index."""
    try:
        torch = checks.optional_module("torch", "torch")
    except ImportError as error:
        raise ImportError(f"{error} For NumPy batches, pass device='numpy'.") from error
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        if device.type != "cuda":
            return TensorTransfer(workers, torch.empty(0, device=device).device)
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"device must be 'numpy' or a torch device such as 'cpu' or 'cuda:0', got {name!r}, "
            f"of which torch says: {str(error).splitlines()[0]:.100}"
        ) from error
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= count:
        raise ValueError(
            f"device is '{device}', but torch sees {count} CUDA devices. "
            "Leave device out to use CUDA if there is one, and the CPU otherwise."
        )
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    from shmreplay.learn.cuda import CudaTransfer

    return CudaTransfer(workers, device)


def _abandon(pid: int, prefetcher: Prefetcher, updates: PriorityUpdates) -> None:
    """For garbage collection, which may run in any thread and under any lock, and so joins none."""
    if os.getpid() == pid:
        prefetcher.abandon()
        updates.abandon()


def _after_fork_in_child() -> None:
    for loader in _loaders:
        loader._is_forked = True


@atexit.register
def _close_all() -> None:
    """A daemon thread that is still inside torch when the interpreter ends aborts the process."""
    with contextlib.ExitStack() as stack:
        stack.callback(end_all)  # Those of dropped loaders may still wait for the device.
        for loader in list(_loaders):
            stack.callback(loader.close)


_loaders: weakref.WeakSet[Loader] = weakref.WeakSet()
register_at_fork(after_in_child=_after_fork_in_child)
