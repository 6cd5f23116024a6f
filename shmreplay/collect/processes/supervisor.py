"""The thread that starts, watches, restarts and stops the collectors' processes.

It does all of that itself because Python raises Ctrl-C only in the main thread, so nothing here
can be interrupted halfway.
"""

import pickle
import signal
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import multiprocess
from multiprocess import resource_tracker

from shmreplay.collect.processes import child, janitor
from shmreplay.collect.processes.job import Job
from shmreplay.collect.processes.mailbox import Mailbox, Message

_TICK = 0.02
_REAP_PATIENCE = 5.0

# Seeds fit an int32, as ALE needs, even after a vector env has added an env's index.
_SEEDS = 2**31 - 2**20
# Steps of the golden ratio keep any number of points on a circle far from each other.
_SEED_STEP = int(_SEEDS * (5**0.5 - 1) / 2) | 1


class _Worker:
    """One process in the life of a collector."""

    def __init__(self, context: Any, job: Job, index: int, restarts: int, seed: int) -> None:
        self.index = index
        self.restarts = restarts
        self.reports = Mailbox()
        self.status = Mailbox()
        self.started = False
        self.returned = False
        collector = child.Collector(index, restarts, seed, self.reports)
        self.process = context.Process(
            target=child.main,
            args=(job, collector, self.status, janitor.identity()),
            name=f"collector-{index}",
            daemon=False,  # A daemon may not have children.
        )
        if context.get_start_method() != "fork":
            resource_tracker.ensure_running()  # Starting it later would unblock the signal.
        # The child inherits the mask, so Ctrl-C cannot raise in it while it imports.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        with job.sending():
            self.process.start()
        self.pid: int = self.process.pid


class Supervisor:
    """`failure` says what went wrong first; from then on `on_failure` is called every tick."""

    def __init__(
        self,
        job: Job,
        count: int,
        restarts: int,
        start_method: str,
        first_seed: int,
        on_failure: Callable[[], None],
    ) -> None:
        self.failure: str | None = None
        self.workers: list[_Worker] = []
        self._job = job
        self._count = count
        self._restarts = restarts
        self._context = multiprocess.get_context(start_method)
        self._first_seed = first_seed
        self._on_failure = on_failure
        self._reports_of_the_dead: list[Message] = []
        self._reading_reports = threading.Lock()
        self._launched: Future[None] = Future()
        self._stopping = threading.Event()
        self._stopped = threading.Event()

    def start(self) -> None:
        """Start every collector, or raise what prevented it. Either way, `stop` must follow."""
        threading.Thread(target=self._run, name="shmreplay-collectors", daemon=True).start()
        self._launched.result()

    def stop(self) -> None:
        self._stopping.set()
        try:
            # A thread that has not got this far will start no collector.
            if not self._launched.cancel():
                self._stopped.wait()
        except BaseException:  # A second Ctrl-C cuts the grace short.
            for worker in self.workers:
                worker.process.kill()
            self._stopped.wait(_REAP_PATIENCE)
            raise

    def collect_reports(self) -> list[Message]:
        with self._reading_reports:
            messages, self._reports_of_the_dead = self._reports_of_the_dead, []
            for worker in self.workers:
                messages += worker.reports.collect()
        return sorted(messages, key=lambda message: message.posted)

    def _run(self) -> None:
        if not self._launched.set_running_or_notify_cancel():
            return
        try:
            self._janitor = janitor.Janitor()
            try:
                while len(self.workers) < self._count and not self._stopping.is_set():
                    self.workers.append(self._launch(len(self.workers), 0))
                self._launched.set_result(None)
                self._watch()
            finally:
                self._end_workers()
        except BaseException as error:
            if self._launched.done():
                raise
            self._launched.set_exception(error)
        finally:
            self._stopped.set()

    def _launch(self, index: int, restarts: int) -> _Worker:
        seed = (self._first_seed + (restarts * self._count + index) * _SEED_STEP) % _SEEDS
        worker = _Worker(self._context, self._job, index, restarts, seed)
        self._janitor.watch(worker.pid)
        return worker

    def _watch(self) -> None:
        while not self._stopping.wait(_TICK):
            for worker in self.workers:
                if not (self.failure or worker.returned):
                    self._check(worker)
            if self.failure:
                self._on_failure()

    def _check(self, worker: _Worker) -> None:
        code = worker.process.exitcode  # First, so that all it said before its end is read below.
        self._read_status(worker)
        if code is None or self.failure:
            return
        name = f"collector {worker.index}"
        if code == 0:
            worker.returned = True
        elif code > 0 and not worker.started:
            self.failure = (
                f"{name} exited with code {code} while it was starting; its error is on stderr. "
                "Each collector imports the main script, so the code that starts them must be "
                'under `if __name__ == "__main__":`.'
            )
        elif worker.restarts == self._restarts:
            self.failure = f"{name} {_fate(code)} and has used up restarts={self._restarts}"
        else:
            try:
                self._restart(worker)
            except Exception:
                cause = traceback.format_exc()
                self.failure = f"{name} {_fate(code)} and could not be restarted:\n\n{cause}"

    def _restart(self, dead: _Worker) -> None:
        successor = self._launch(dead.index, dead.restarts + 1)
        with self._reading_reports:
            self._reports_of_the_dead += dead.reports.collect()
            self.workers[dead.index] = successor

    def _read_status(self, worker: _Worker) -> None:
        for message in worker.status.collect():
            event, detail = pickle.loads(message.body)
            if event == child.STARTED:
                worker.started = True
            elif not self.failure:
                self.failure = f"collector {worker.index} raised an exception:\n\n{detail}"

    def _end_workers(self) -> None:
        self._janitor.stop()
        for worker in self.workers:
            worker.process.kill()  # In case the janitor itself was killed.
            worker.process.join(_REAP_PATIENCE)
            self._read_status(worker)


def _fate(code: int) -> str:
    if code > 0:
        return f"died with exit code {code}"
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL (perhaps for lack of memory)"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"
