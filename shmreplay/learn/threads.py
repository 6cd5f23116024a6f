"""A loader's threads: each does the jobs in its queue, one after another."""

import contextlib
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from shmreplay.support import waiting
from shmreplay.support.forks import register_at_fork

ALARM_INTERVAL = 0.02


class Job:
    """A call, and later its value or its error."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call: Callable[[], Any] | None = call
        self._signal: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._value: Any = None
        self.error: BaseException | None = None
        self.is_done = False

    def run(self, caught: type[BaseException] = BaseException) -> None:
        assert self._call
        try:
            self._value = self._call()
        except caught as error:
            self.error = error
        self._call, self.is_done = None, True
        self._signal.put(None)

    def wait(self, check: Callable[[], None] = waiting.check_alarms) -> None:
        """`check` can end the wait by raising."""
        while not self.is_done:
            with contextlib.suppress(queue.Empty):
                return self._signal.get(timeout=ALARM_INTERVAL)
            check()

    def result(self) -> Any:
        if self.error is None:
            return self._value
        try:
            raise self.error
        finally:
            self.error = None  # A cycle through its traceback would keep the cache past close().


class Worker:
    """A thread that starts with the first job, and ends when this is closed or dropped.

    Python's own pools refuse jobs once the main thread has ended, and a learner may outlive that.
    """

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_work, name=name, args=[self._jobs], daemon=True)
        self._lock, self._is_open = threading.RLock(), True
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, call: Callable[[], Any]) -> Job:
        job = Job(call)
        with self._lock:
            if self._is_open:
                if self._thread.ident is None:
                    self._thread.start()
                    _running[self._thread] = self._jobs
                self._jobs.put(job)
                return job
        job.run(Exception)  # Another thread has just closed the loader.
        return job

    def close(self) -> None:
        """Wait for the jobs that were submitted so far."""
        with self._lock:
            self._is_open = False
            self._jobs.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()


def run_together(workers: Sequence[Worker], calls: Sequence[Callable[[], int]]) -> int:
    """Make the first call here and each other on a worker. Return the sum of their results."""
    jobs: list[Job] = []
    try:
        jobs += (worker.submit(call) for worker, call in zip(workers, calls[1:], strict=False))
        own = calls[0]()
        for job in jobs:
            job.wait(lambda: None)
    except BaseException:
        for job in jobs:  # They write to memory that only the caller keeps.
            job.wait(lambda: None)
        raise
    return own + sum(job.result() for job in jobs)


def end_all() -> None:
    for thread, jobs in list(_running.items()):
        jobs.put(None)
        thread.join()


def _work(jobs: "queue.SimpleQueue[Job | None]") -> None:
    while job := jobs.get():
        job.run()
        del job  # And with it the batch.
    _running.pop(threading.current_thread(), None)


_running: "dict[threading.Thread, queue.SimpleQueue[Job | None]]" = {}
register_at_fork(after_in_child=_running.clear)
