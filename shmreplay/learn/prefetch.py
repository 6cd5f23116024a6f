"""Which batches are drawn before they are asked for, and on which thread.

Handing a batch from one thread to another under the GIL costs more than drawing a small one. So
`take` draws those itself: on the host when they are asked for, and for CUDA one ahead, so that the
copy overlaps the learner's step. A thread draws ahead once a batch turns out to be slow.
"""

import collections
import threading
from collections.abc import Callable
from functools import partial

from shmreplay.batch import Batch
from shmreplay.errors import ClosedError, CollectorError
from shmreplay.kernels.layout import FLOOR
from shmreplay.learn.draws import Draws
from shmreplay.learn.threads import Job, Worker
from shmreplay.learn.transfer import bytes_of
from shmreplay.memory import room
from shmreplay.support import waiting

SLOW_BYTES = 1 << 20  # Copying this takes longer than a hand-over.
_BYTES_FOR_A_ROW = 512  # Finding a row takes about as long as copying so many.
_UNCHECKED_BYTES = 256 << 20

Sent = tuple[Batch, int, Callable[[], None] | None]  # With the transfer's `nbytes` and `receive`.


class _WouldWait(BaseException):
    """Ends a draw that nobody has asked for yet."""


class Prefetcher:
    """It does not refer to its loader, which can thus be collected while the thread runs."""

    def __init__(self, draws: Draws, prefetch: int) -> None:
        self.batches = self.bytes_sent = 0
        self.is_closed = False
        self._draws: Draws | None = draws
        self._prefetch = prefetch
        self._most = 0 if draws.is_queue else prefetch  # Rows taken ahead would be lost at close().
        self._depth = min(self._most, draws.transfer.has_stream)  # How many are kept ahead now.
        self._ahead: collections.deque[Job] = collections.deque()
        self._dropped = threading.Event()  # Tells the jobs that are ahead not to go on.
        self._floors: list[int] = []
        self._largest = -1
        self._worker: Worker | None = None
        self._lock = threading.RLock()  # Among the user's threads.
        is_on_disk = any(not store.block.in_memory for store in draws.stores())
        if self._most and (draws.reaches_user_code or is_on_disk):
            self._use_a_thread()

    def take(self) -> Batch:
        with self._lock:
            draws = self._draws
            if draws is None:
                raise closed_error()
            transfer = draws.transfer
            if transfer.has_stream:  # With the `_depth` that are ahead, that makes prefetch + 2.
                transfer.wait_for_learner(self._prefetch + 2 - self._depth)
            if self._depth:
                batch, nbytes, receive = self._take_the_oldest(draws)
            else:
                batch = draws.draw(self.batches)
                nbytes, receive = transfer.nbytes, transfer.receive
            if receive:
                receive()
            self.batches += 1
            self.bytes_sent += nbytes
            if nbytes > self._largest:
                self._use_a_thread_if_slow(draws, batch)
                self._largest = nbytes
            if self._depth:
                self._draw_ahead(draws)
            return batch

    def check_open(self) -> None:
        if self.is_closed:
            raise closed_error()

    def close(self) -> None:
        self.is_closed = True  # Ends the waits of whoever has the lock, and of the thread.
        with self._lock:
            draws, self._draws = self._draws, None
        for worker in (self._worker, *(draws.transfer.workers if draws else ())):
            if worker:
                worker.close()
        self._drop_all()
        if draws:
            draws.transfer.settle()

    def abandon(self) -> None:
        """The threads end once nothing refers to this any more."""
        self.is_closed = True
        self._drop_all()

    def _take_the_oldest(self, draws: Draws) -> Sent:
        if self._ahead and _floors(draws) != self._floors:  # Their rows have been cleared.
            self._drop_all()
        if not self._ahead:
            if not self._worker:
                return _sent(draws, self.batches)
            self._floors = _floors(draws)
            self._ahead.append(self._submit(self._worker, draws, self.batches))
        self._ahead[0].wait()
        self.check_open()
        job = self._ahead.popleft()
        if job.error:  # The next call draws this number again.
            self._drop_all()
        return job.result()

    def _draw_ahead(self, draws: Draws) -> None:
        if not self._ahead:
            self._floors = _floors(draws)
        while len(self._ahead) < self._depth and not self.is_closed:
            number = self.batches + len(self._ahead)
            if self._worker:
                self._ahead.append(self._submit(self._worker, draws, number))
                continue
            job = Job(partial(_sent, draws, number))
            try:
                with waiting.alarm(_refuse_to_wait):
                    job.run(Exception)
            except _WouldWait:
                return
            if isinstance(job.error, CollectorError):  # From a signal, so not this batch's own.
                job.result()
            self._ahead.append(job)

    def _submit(self, worker: Worker, draws: Draws, number: int) -> Job:
        return worker.submit(partial(self._draw_on_the_thread, draws, number, self._dropped))

    def _draw_on_the_thread(
        self, draws: Draws, number: int, dropped: threading.Event
    ) -> Sent | None:
        def check() -> None:
            if dropped.is_set():
                raise closed_error()

        try:
            # The first alarm also marks this thread as being inside the loader.
            with waiting.alarm(self.check_open), waiting.alarm(check):
                waiting.check_alarms()
                draws.transfer.enter_thread()
                return _sent(draws, number)
        except BaseException:
            if self.is_closed or dropped.is_set():
                return None
            dropped.set()  # No later batch may take this one's place.
            raise

    def _drop_all(self) -> None:
        dropped, self._dropped = self._dropped, threading.Event()
        dropped.set()
        while self._ahead:
            self._ahead.pop().error = None  # Its traceback would keep the cache.

    def _use_a_thread_if_slow(self, draws: Draws, batch: Batch) -> None:
        nbytes = bytes_of(batch)
        is_slow = nbytes + _BYTES_FOR_A_ROW * getattr(batch.ids, "size", 0) >= SLOW_BYTES
        if self._most and (self._worker or is_slow):
            if draws.transfer.on_host:
                require_memory(self._most * nbytes, f"prefetch={self._most:,} such batches")
            self._use_a_thread()

    def _use_a_thread(self) -> None:
        self._worker, self._depth = self._worker or Worker("shmreplay-loader"), self._most


def require_memory(nbytes: int, subject: str) -> None:
    if nbytes > _UNCHECKED_BYTES and nbytes > (free := room.free_memory()):
        raise MemoryError(
            f"{subject} would take {nbytes / 2**20:,.0f} MiB, and {free / 2**20:,.0f} MiB are "
            "free. Lower it."
        )


def closed_error() -> ClosedError:
    return ClosedError("this Loader is closed; make a new one to draw more batches")


def _sent(draws: Draws, number: int) -> Sent:
    return draws.draw(number), draws.transfer.nbytes, draws.transfer.receive


def _floors(draws: Draws) -> list[int]:
    """They change with each `clear()`, and when a buffer is closed."""
    return [store.control[FLOOR] for store in draws.stores()]


def _refuse_to_wait() -> None:
    raise _WouldWait
