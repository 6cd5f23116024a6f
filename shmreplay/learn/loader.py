"""`Loader`: batches on the learner's device, drawn ahead of it on a background thread."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol

from numpy.typing import ArrayLike

from shmreplay.batch import Batch
from shmreplay.buffer.access import store_of
from shmreplay.buffer.mix import Mix
from shmreplay.learn.draws import Draws
from shmreplay.learn.feed import Feed, Maker, require_memory
from shmreplay.learn.priority_updates import PriorityUpdates
from shmreplay.learn.runners import Crew
from shmreplay.learn.transfer import Cache, Transfer
from shmreplay.support import checks

if TYPE_CHECKING:
    import torch

MAX_PREFETCH = 4096
MAX_THREADS = 256
MAX_CACHE_BYTES = 2**40


class Source(Protocol):
    """A `ReplayBuffer`, a `Mix`, or any other object whose `sample` returns a `Batch`."""

    def sample(self, batch_size: int, /) -> Batch: ...


class Loader:
    """Yields batches on `device` for ever, drawn on a background thread.

    On CUDA a batch is gathered into pinned memory and sent in one copy on a side stream. A batch
    stays valid while you hold it. A draw's error is raised by `next` in that batch's place, and the
    following `next` draws again.

    Args:
        buffer: A `ReplayBuffer`, a `Mix`, or an object of yours whose `sample` returns a `Batch`.
        batch_size: The rows or windows in each batch.
        device: A torch device, or "numpy" for NumPy batches, which needs no torch. `None` is the
            calling thread's current CUDA device if there is one, and the CPU otherwise.
        prefetch: How many batches are drawn ahead, from the first `next` on. With 0, `next` itself
            draws, so that a seeded run repeats exactly.
        threads: How many threads share the copying of a large batch.
        cache_bytes: Keep up to this much of the `Frames` on the device. Those that are there are
            not sent again, and stacks are put together there. The batches are the same.
        transform: Gets each NumPy batch on the drawing thread, and returns the batch to send.
        **sampling: For `buffer.sample`, or for `buffer.sample_sequences` if there is a `length`.
            `beta`, `n_step`, `gamma` and `seed` may be functions of the batch number, which starts
            at 0. A number as `seed` fixes the whole series of batches.

    Raises:
        TypeError: `buffer` does not sample, or its method does not take `sampling`.
        ValueError: An argument is out of range, or `cache_bytes` is given with `device="numpy"`,
            a `transform` or a sampling method of your own. The values in `sampling` are checked by
            the first `next`.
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
        buffer: Source,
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
        crew = Crew(checks.integer("threads", threads, 1, MAX_THREADS) - 1)
        cache_bytes = checks.integer("cache_bytes", cache_bytes, 0, MAX_CACHE_BYTES)
        transfer, cache = _way_to(device, cache_bytes, draws)
        maker = Maker(draws, transfer, crew, cache, prefetch)
        self._device = transfer.device
        self._feed = Feed(maker, crew, PriorityUpdates(buffer), prefetch)
        self._batches = self._bytes_sent = 0
        self._seconds_waited = 0.0
        # At exit the feed is closed instead, which can raise what is left to raise.
        weakref.finalize(self, self._feed.abandon).atexit = False

    def __iter__(self) -> Loader:
        return self

    def __next__(self) -> Batch:
        self._check_process()
        started = perf_counter()
        try:
            return self._feed.alone(self._next)
        finally:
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
        self._check_process()
        self._feed.check_open()
        if not self._feed.updates.add(ids, priorities):
            self._feed.check_open()  # If it was closed meanwhile, this update may be too late.

    def stats(self) -> dict[str, int | float]:
        """What the batches that were yielded so far have cost.

        Returns:
            Their number, `batches`; the `bytes_sent` to the device for them, which on the host are
            counted although nothing moves; and the `seconds_waited` inside `next`.
        """
        return {
            "batches": self._batches,
            "bytes_sent": self._bytes_sent,
            "seconds_waited": self._seconds_waited,
        }

    def close(self) -> None:
        """Stop drawing, also in the middle of a `RateLimit` wait. Yielded batches stay valid.

        Raises:
            ValueError: An earlier `update_priorities` failed, and no `next` has said so yet.
        """
        if os.getpid() == self._feed.pid:
            self._feed.close()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Loader cannot be pickled. Send the buffer, and make a Loader there.")

    def _next(self) -> Batch:
        batch, nbytes, receive = self._feed.take()
        if receive:
            receive()
        self._batches, self._bytes_sent = self._batches + 1, self._bytes_sent + nbytes
        return batch

    def _check_process(self) -> None:
        if os.getpid() != self._feed.pid:
            raise RuntimeError(
                f"this Loader belongs to process {self._feed.pid}, and a fork does not bring its "
                "thread along. Make a new Loader from the buffer in this process."
            )


def _way_to(device: Any, cache_bytes: int, draws: Draws) -> tuple[Transfer, Cache | None]:
    is_numpy = isinstance(device, str) and device == "numpy"
    if cache_bytes and is_numpy:
        raise ValueError(
            "cache_bytes keeps frames on a torch device, so it does not go with device='numpy'"
        )
    if cache_bytes and draws.reaches_user_code:
        raise ValueError(
            "with cache_bytes the frames come together only on the device, so a transform or a "
            "sampling method of your own would not see them. Change the batch after next(), or "
            "leave cache_bytes out."
        )
    if is_numpy:
        return Transfer(), None
    try:
        checks.optional_module("torch", "torch")
    except ImportError as error:
        raise ImportError(f"{error} For NumPy batches, pass device='numpy'.") from error
    from shmreplay.learn.devices import transfer_to
    from shmreplay.learn.frame_cache import FrameCache

    transfer = transfer_to(device)
    if not cache_bytes:
        return transfer, None
    buffers = draws.source.buffers if isinstance(draws.source, Mix) else [draws.source]
    cache = FrameCache([store_of(x) for x in buffers], draws.sampling, cache_bytes, transfer)
    if transfer.on_host:
        require_memory(cache.nbytes, f"cache_bytes={cache_bytes:,}")
    return transfer, cache
