"""What is behind a `Loader`: making batches, ahead or on demand, and winding that down."""

import atexit
import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

from shmreplay.batch import arrays_of
from shmreplay.errors import ClosedError
from shmreplay.learn.destination import ToDevice
from shmreplay.learn.draws import Draws
from shmreplay.learn.priority_updates import PriorityUpdates
from shmreplay.learn.runners import ALARM_INTERVAL, Crew, Runner, end_all
from shmreplay.learn.transfer import Cache, Parcel, Transfer
from shmreplay.memory import room
from shmreplay.support import waiting
from shmreplay.support.forks import register_at_fork

_UNCHECKED_BYTES = 256 << 20

_inside: ContextVar[tuple["Feed", ...]] = ContextVar("feeds", default=())


class Maker:
    """Draws a batch and sends it. Whoever holds it holds the pinned memory and the frame cache."""

    def __init__(
        self, draws: Draws, transfer: Transfer, crew: Crew, cache: Cache | None, ahead: int
    ) -> None:
        self.transfer, self._draws, self._cache, self._ahead = transfer, draws, cache, ahead
        self._destination = ToDevice(transfer.allocator(), crew, cache)

    def make(self) -> Parcel:
        draws, transfer = self._draws, self.transfer
        batch = draws.draw(self._destination)
        if draws.reaches_user_code:
            batch = transfer.admit(batch)
        parcel = transfer.send(batch, self._cache)
        if not draws.number and transfer.on_host:
            nbytes = sum(getattr(array, "nbytes", 0) for array in arrays_of(parcel.batch))
            require_memory(self._ahead * nbytes, f"prefetch={self._ahead:,} such batches")
        draws.number += 1
        return parcel


def require_memory(nbytes: int, subject: str) -> None:
    if nbytes > _UNCHECKED_BYTES and nbytes > (free := room.free_memory()):
        raise MemoryError(
            f"{subject} would take {nbytes / 2**20:,.0f} MiB, and {free / 2**20:,.0f} MiB are "
            "free. Lower it."
        )


class Feed:
    """It does not refer to its Loader, which can thus be collected.

    Both sides decide by what is in the queue and hold no lock that the other needs, so a
    `KeyboardInterrupt` at any point costs at most one batch and never stalls the next call.
    """

    def __init__(self, maker: Maker, crew: Crew, updates: PriorityUpdates, ahead: int) -> None:
        self.pid = os.getpid()
        self.updates = updates
        self._maker: Maker | None = maker
        self._crew, self._ahead = crew, ahead
        self._stopped = False
        self._runner = Runner("shmreplay-loader")
        self._ready: queue.SimpleQueue[Parcel | BaseException] = queue.SimpleQueue()
        # After an error the runner rests, until a `take` that began later finds the queue empty.
        self._failures = self._retries = 0
        self._drawing = threading.RLock()  # Only without prefetching, among the user's threads.
        _feeds.add(self)

    def alone(self, call: Callable[[], Any]) -> Any:
        """Refuse a call that begins inside another. No Ctrl-C can leave the mark of one behind."""
        feeds = _inside.get()
        if self in feeds:
            raise RuntimeError(
                "next() was called inside this Loader's own next() or draw, as by a signal handler "
                "or a transform. Use buffer.sample() there."
            )
        context = copy_context()
        context.run(_inside.set, (*feeds, self))
        return context.run(call)

    def take(self) -> Parcel:
        waiting.check_alarms()
        self.check_open()
        if not self._ahead:
            return waiting.call_with_alarm(self.check_open, self._make_here)
        self.updates.raise_next_error()
        parcel = self._wait_for_runner()
        if isinstance(parcel, BaseException):
            try:
                raise parcel
            finally:
                del parcel  # A cycle through its traceback would keep the frame cache past close().
        self._wake()
        return parcel

    def check_open(self) -> None:
        if self._stopped:
            raise ClosedError("this Loader is closed; make a new one to draw more batches")

    def close(self) -> None:
        """Every step may be repeated, also by a signal handler in the middle of them."""
        self._stop()
        for runner in (self._runner, *self._crew.runners, self.updates.runner):
            runner.join()
        if maker := self._maker:
            maker.transfer.settle()
        self._maker, self._ready = None, queue.SimpleQueue()  # Frees the batches that nobody took.
        self.updates.raise_first_error()

    def abandon(self) -> None:
        """For garbage collection, which may run in any thread and under any lock: no join."""
        if os.getpid() == self.pid and (maker := self._maker):
            if self._ahead:
                self._runner.post(maker.transfer.settle)
            else:
                maker.transfer.settle()
            self._stop()
            self._maker = None
            self.updates.abandon()

    def _stop(self) -> None:
        self._stopped = True
        for runner in (self._runner, *self._crew.runners):
            runner.stop()
        self.updates.stop()

    def _make_here(self) -> Parcel:
        with self._drawing:
            self.updates.wait()  # Or the batch would depend on how far the device has got.
            self.updates.raise_next_error()
            maker = self._maker
            self.check_open()
            assert maker
            try:
                return maker.make()
            finally:
                if self._stopped:  # Meanwhile, so `close` could not wait for this batch's copy.
                    maker.transfer.settle()

    def _wait_for_runner(self) -> Parcel | BaseException:
        while True:
            failures = self._failures
            if self._ready.empty():
                self._retries = failures
                self._runner.start()
                self._wake()
            with contextlib.suppress(queue.Empty):
                return self._ready.get(timeout=ALARM_INTERVAL)
            waiting.check_alarms()
            self.check_open()

    def _wake(self) -> None:
        if not self._runner.has_jobs() and not self._stopped:
            self._runner.post(partial(self.alone, self._fill))

    def _fill(self) -> None:
        while self._retries == self._failures and self._ready.qsize() < self._ahead:
            maker = self._maker
            if self._stopped or not maker:
                return
            try:
                maker.transfer.enter_thread()
                self._ready.put(waiting.call_with_alarm(self.check_open, maker.make))
            except BaseException as error:
                self._ready.put(error)
                self._failures += 1


_feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
register_at_fork(after_in_child=_feeds.clear)


@atexit.register
def _close_all() -> None:
    """A daemon thread that is still inside torch when the interpreter ends aborts the process."""
    with contextlib.ExitStack() as stack:
        stack.callback(end_all)  # Those of dropped loaders may still wait for the device.
        for feed in list(_feeds):
            stack.callback(feed.close)
