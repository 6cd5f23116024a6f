"""A loader's threads. They take no lock, so Ctrl-C and signal handlers may strike at any line."""

import _thread
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from shmreplay.support import waiting
from shmreplay.support.forks import register_at_fork

ALARM_INTERVAL = 0.02

Task = Callable[[], Any]


class Runner:
    """One thread that does jobs in turn, from `start` until `stop`.

    `SimpleQueue.put` is safe in a finalizer or a signal handler, and so are `post` and `stop`.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._chosen: dict[str, threading.Thread | None] = {}  # Set once, by `setdefault`.
        self._began = self._ended = False
        self._failure: Exception | None = None

    def start(self) -> None:
        if not self._chosen:
            # A Ctrl-C inside `Thread.start` leaves it half done. Signals reach no other thread.
            _thread.start_new_thread(self._launch, ())
        while not (self._began or self._ended):
            time.sleep(waiting.FIRST_PAUSE)
        if self._failure:
            raise self._failure

    def post(self, job: Task) -> None:
        """`job` must see to its own errors."""
        self._jobs.put(job)

    def has_jobs(self) -> bool:
        """Whether any has yet to begin."""
        return not self._jobs.empty()

    def ask(self, job: Task) -> Task:
        """Return a call that waits for the job's result, or raises its error, or an alarm's."""
        reply: queue.SimpleQueue[Any] = queue.SimpleQueue()
        waiting.check_alarms()  # They tell if the thread has been stopped.
        self.start()
        self.post(partial(_answer, job, reply))
        return partial(_result, reply)

    def stop(self) -> None:
        """End after the jobs that were posted so far."""
        self._jobs.put(None)

    def join(self) -> None:
        thread = self._chosen.setdefault("thread", None)  # If none was launched, now none will be.
        if thread is None:
            self._ended = True
        elif thread.ident != threading.get_ident():
            # A `Thread.join` that was interrupted may take a running thread for ended, or keep
            # the lock that a signal handler's `join` then waits for.
            while not self._ended:
                time.sleep(waiting.FIRST_PAUSE)
            if self._began:
                thread.join(1.0)
        if self._ended:
            self._jobs = queue.SimpleQueue()  # Frees the jobs that came too late.

    def _launch(self) -> None:
        thread = threading.Thread(target=self._run, name=self._name, daemon=True)
        if self._chosen.setdefault("thread", thread) is thread:
            try:
                thread.start()
            except Exception as error:
                self._failure, self._ended = error, True

    def _run(self) -> None:
        _working.add(self)
        self._began = True
        try:
            while job := self._jobs.get():
                job()
                del job  # And with it the memory that it used.
        finally:
            self._ended = True
            _working.discard(self)


_working: set[Runner] = set()
register_at_fork(after_in_child=_working.clear)


def end_all() -> None:
    for runner in list(_working):
        runner.stop()
        runner.join()


class Crew:
    """The `Helpers` of one loader."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.runners = [Runner("shmreplay-loader-copy") for _ in range(count)]

    def run(self, jobs: list[Callable[[], int]]) -> int:
        own, *others = jobs
        results = [runner.ask(job) for runner, job in zip(self.runners, others, strict=False)]
        return own() + sum(result() for result in results)


def _answer(job: Task, reply: "queue.SimpleQueue[Any]") -> None:
    try:
        reply.put(job())
    except BaseException as error:
        reply.put(error)


def _result(reply: "queue.SimpleQueue[Any]") -> Any:
    while True:
        with contextlib.suppress(queue.Empty):
            result = reply.get(timeout=ALARM_INTERVAL)
            break
        waiting.check_alarms()
    if isinstance(result, BaseException):
        raise result
    return result
