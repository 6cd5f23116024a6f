"""`Loader`: batches of tensors, drawn ahead of the learner on a background thread."""

from __future__ import annotations

import atexit
import inspect
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from shmreplay.buffer import ReplayBuffer
from shmreplay.errors import ClosedError
from shmreplay.sampling.destination import next_draw_into
from shmreplay.support import checks, waiting
from shmreplay.support.forks import register_at_fork

if TYPE_CHECKING:
    import torch

    from shmreplay.batch import Batch
    from shmreplay.learn.transfer import Transfer

ALARM_INTERVAL = 0.02


class Loader:
    """Yields batches of tensors on `device` for ever, drawn on a background thread.

    On CUDA a batch is gathered into pinned memory and copied on a side stream. `device=None` is
    the calling thread's current CUDA device if there is one, and the CPU otherwise. Drawing
    begins at the first `next` and stays at most `prefetch` batches ahead.

    `sampling` goes to `buffer.sample`, or to `buffer.sample_sequences` if it has `length`.
    `beta` may be a function of the batch number, which starts at 0.

    A batch stays valid while it is held. A draw's error is raised by `next` in that batch's
    place, and the following `next` draws again.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        batch_size: int,
        *,
        device: torch.device | str | int | None = None,
        prefetch: int = 2,
        **sampling: Any,
    ) -> None:
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(
                f"Loader takes a buffer and then a batch size, got {buffer!r:.80} first"
            )
        draw = _numbered_draw(buffer, checks.integer("batch_size", batch_size, 1), sampling)
        prefetch = checks.integer("prefetch", prefetch, 1)
        checks.optional_module("torch", "torch")
        from shmreplay.learn.transfer import transfer_to

        self._pid = os.getpid()
        self._prefetcher = _Prefetcher(buffer, draw, transfer_to(device), prefetch)
        # No join here: garbage collection may run in any thread, under any lock.
        weakref.finalize(self, self._prefetcher.stop)

    def __iter__(self) -> Loader:
        return self

    def __next__(self) -> Batch:
        self._check_process()
        return self._prefetcher.take()

    def close(self) -> None:
        """Stop drawing, also in the middle of a `RateLimit` wait. Yielded batches stay valid."""
        if os.getpid() == self._pid:
            self._prefetcher.close()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Loader cannot be pickled. Send the buffer, and make a Loader there.")

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                f"this Loader belongs to process {self._pid}, and a fork does not bring its "
                "thread along. Make a new Loader from the buffer in this process."
            )


def sampling_method(buffer: ReplayBuffer, sampling: Mapping[str, Any]) -> Callable[..., Batch]:
    """The method of `buffer` that these keyword arguments are meant for."""
    return buffer.sample_sequences if "length" in sampling else buffer.sample


def _numbered_draw(
    buffer: ReplayBuffer, batch_size: int, sampling: dict[str, Any]
) -> Callable[[int], Batch]:
    method = sampling_method(buffer, sampling)
    try:
        inspect.signature(method).bind(batch_size, **sampling)
    except TypeError as error:
        raise TypeError(
            f"Loader passes its other arguments to {method.__name__}(), which {error}"
        ) from None
    if isinstance(sampling.get("keys"), Iterator):  # The first draw would use it up.
        sampling["keys"] = tuple(sampling["keys"])
    beta = sampling.get("beta")
    if callable(beta):
        return lambda number: method(batch_size, **{**sampling, "beta": beta(number)})
    return lambda number: method(batch_size, **sampling)


class _Prefetcher:
    """The thread behind a Loader. It does not refer to the Loader, which can thus be collected.

    Both sides decide by what is in the queue and keep no count, so a `KeyboardInterrupt` at any
    point of `take` costs at most one batch and never stalls the next call.
    """

    def __init__(
        self, buffer: ReplayBuffer, draw: Callable[[int], Batch], transfer: Transfer, depth: int
    ) -> None:
        self._buffer = buffer
        self._draw = draw
        self._transfer = transfer
        self._depth = depth
        self._drawn = 0
        self._stopped = False
        # SimpleQueue is cheap, and its put() is safe in a finalizer or a signal handler.
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()  # Parcels, then maybe an error.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        _prefetchers.add(self)

    def take(self) -> Batch:
        while True:
            waiting.check_alarms()
            self._check_open()
            if self._ready.empty():
                self._start_or_wake()
            try:
                parcel = self._ready.get(timeout=ALARM_INTERVAL)
            except queue.Empty:
                continue
            if isinstance(parcel, BaseException):
                raise parcel
            batch = self._transfer.receive(parcel)
            self._wake()
            return batch

    def stop(self) -> None:
        self._stopped = True
        self._wake()

    def close(self) -> None:
        self.stop()
        thread = self._thread
        if thread and thread.is_alive() and thread is not threading.current_thread():
            thread.join()
        self._ready = queue.SimpleQueue()  # Frees the batches that nobody took.

    def _check_open(self) -> None:
        if self._stopped:
            raise ClosedError("this Loader is closed; make a new one to draw more batches")

    def _wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def _start_or_wake(self) -> None:
        with self._starting:
            if self._thread and self._thread.is_alive():
                self._wake()
            elif self._ready.empty():  # Else the thread has just ended, leaving its error.
                self._thread = threading.Thread(
                    target=self._run, name="shmreplay-loader", daemon=True
                )
                self._thread.start()

    def _run(self) -> None:
        try:
            with waiting.alarm(self._check_open), self._transfer.sending():
                while not self._stopped:
                    if self._ready.qsize() < self._depth:
                        with next_draw_into(self._transfer.destination):
                            batch = self._draw(self._drawn)
                        self._ready.put(self._transfer.send(batch))
                        del batch
                        self._drawn += 1
                    else:
                        self._wakeups.get()
        except StopIteration as cause:  # Raised by `next`, it would end the loop without a word.
            failure = RuntimeError("the function given as beta raised StopIteration")
            failure.__cause__ = cause
            self._ready.put(failure)
        except BaseException as error:
            self._ready.put(error)


_prefetchers: weakref.WeakSet[_Prefetcher] = weakref.WeakSet()
register_at_fork(after_in_child=_prefetchers.clear)


@atexit.register
def _close_all() -> None:
    """A daemon thread that is still inside torch when the interpreter ends aborts the process."""
    for prefetcher in list(_prefetchers):
        prefetcher.close()
