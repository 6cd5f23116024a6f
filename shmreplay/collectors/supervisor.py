"""The thread that starts, watches, restarts and stops the collectors' processes.

It does all of that itself because Python raises Ctrl-C only in the main thread, so nothing here
can be interrupted halfway.
"""

import threading
import time
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import multiprocess

from shmreplay.collectors import sigterm
from shmreplay.collectors.board import Board
from shmreplay.collectors.collector import Collector
from shmreplay.collectors.janitor import Janitor
from shmreplay.collectors.job import Job
from shmreplay.collectors.mailbox import Inbox
from shmreplay.collectors.worker import Worker, fate

_TICK = 0.02
_LONGEST_TICK = 0.25  # After a longer gap, the whole job may have been suspended.
_REAP_PATIENCE = 5.0
# A scheduler signals a job's processes one by one, so the parent's SIGTERM may come this late.
SIGTERM_PATIENCE = 2.0

# Seeds fit an int32, as ALE needs, even after a vector env has added an env's index.
_SEEDS = 2**31 - 2**20
# Steps of the golden ratio keep any number of points on a circle far from each other.
_SEED_STEP = int(_SEEDS * (5**0.5 - 1) / 2) | 1


class Options(NamedTuple):
    size: int  # How many collectors.
    restarts: int
    start_method: str
    first_seed: int
    stall_timeout: float | None
    place: tuple[str, int]  # The user's file and line, for warnings.


class Supervisor:
    """`failure` says what went wrong first, and `terminated` that the parent has had SIGTERM."""

    def __init__(self, job: Job, options: Options) -> None:
        self.failure: str | None = None
        self.terminated = False
        self.workers: list[Worker] = []
        self.inbox = Inbox()
        self._job = job
        self._options = options
        self._context = multiprocess.get_context(options.start_method)
        self._janitor: Janitor | None = None
        self._launched: Future[None] = Future()
        self._stopping = threading.Event()
        self._stopped = threading.Event()

    def start(self, on_tick: Callable[[], None]) -> None:
        """Start every collector, or raise what prevented it. Either way, `stop` must follow."""
        name = "shmreplay-collectors"
        threading.Thread(target=self._run, args=(on_tick,), name=name, daemon=True).start()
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

    def _run(self, on_tick: Callable[[], None]) -> None:
        if not self._launched.set_running_or_notify_cancel():
            return
        try:
            self._board = Board(self._options.size)
            self._janitor = Janitor()
            while len(self.workers) < self._options.size and not self._stopping.is_set():
                self.workers.append(self._launch(len(self.workers), 0))
        except BaseException as error:
            self._launched.set_exception(error)
        else:
            self._launched.set_result(None)
            self._looked_at = time.monotonic()
            while not self._stopping.wait(_TICK):
                self._guard(self._look)
                self._guard(on_tick)
        self._guard(self._end_workers)
        self._stopped.set()

    def _guard(self, step: Callable[[], None]) -> None:
        """Hand an error of this thread to the user, and live on to end the collectors."""
        try:
            step()
        except BaseException:
            self._fail(f"the collectors could not be supervised:\n\n{traceback.format_exc()}")

    def _fail(self, failure: str | None) -> None:
        self.failure = self.failure or failure

    def _warn(self, message: str) -> None:
        # This thread's stack has no line of the user's to point at.
        try:
            warnings.warn_explicit(message, RuntimeWarning, *self._options.place)
        except RuntimeWarning as warning:  # As an error it would end a run that can go on.
            warnings.showwarning(warning, RuntimeWarning, *self._options.place)

    def _launch(self, index: int, restarts: int) -> Worker:
        options = self._options
        seed = (options.first_seed + (restarts * options.size + index) * _SEED_STEP) % _SEEDS
        collector = Collector(index, restarts, seed, self.inbox.new_mailbox(self._board, index))
        worker = Worker(self._context, self._job, collector, self._board)
        assert self._janitor is not None
        self._janitor.watch(worker.pid)
        return worker

    def _look(self) -> None:
        before, self._looked_at = self._looked_at, time.monotonic()
        self.terminated |= sigterm.watch.poll()
        self._keep_janitor()
        for worker in self.workers:
            worker.look(unwatched=max(0.0, self._looked_at - before - _LONGEST_TICK))
        # After their ends are known, so that all they said before is read.
        self._fail(self._board.first_failure())
        for worker in self.workers:
            if not (self.failure or worker.given_up or self._stopping.is_set()):
                self._act_on(worker)

    def _act_on(self, worker: Worker) -> None:
        options, name = self._options, f"collector {worker.index}"
        if worker.exit_code is None:
            if options.stall_timeout and not self.terminated:
                worker.end_if_stalled(options.stall_timeout)
            return
        self.terminated |= sigterm.watch.poll()  # Restarting the previous one took time.
        if worker.has_finished or (self.terminated and worker.may_have_had_sigterm):
            worker.given_up = True
            return
        if worker.may_have_had_sigterm and time.monotonic() - worker.ended_at < SIGTERM_PATIENCE:
            return
        cause = f"{name} {fate(worker.exit_code)}"
        if worker.stalled_at is not None:
            cause = (
                f"{name} stalled (no row, report or wait for stall_timeout="
                f"{options.stall_timeout:g} s; its stack is on stderr)"
            )
        if self.terminated:
            worker.given_up = True
            self._warn(f"{cause} and is not restarted, since this process has had SIGTERM")
        elif worker.exit_code > 0 and not worker.started:
            self._fail(
                f"{name} exited with code {worker.exit_code} while it was starting; its error is "
                "on stderr. Each collector imports the main script, so the code that starts them "
                'must be under `if __name__ == "__main__":`.'
            )
        elif worker.restarts == options.restarts:
            self._fail(f"{cause} and has used up restarts={options.restarts}")
        else:
            self._restart(worker, cause)

    def _restart(self, dead: Worker, cause: str) -> None:
        restarts = dead.restarts + 1
        try:
            self._warn(
                f"{cause} and is restarted ({restarts} of restarts={self._options.restarts})"
            )
            self.workers[dead.index] = self._launch(dead.index, restarts)
            self.workers[dead.index].start_seconds = dead.start_seconds
        except Exception:
            self._fail(f"{cause} and could not be restarted:\n\n{traceback.format_exc()}")

    def _keep_janitor(self) -> bool:
        """Replace it if it was killed, and return whether it was."""
        assert self._janitor is not None
        code = self._janitor.exit_code()
        if not code:
            return False
        role = "the process that ends the collectors if their parent dies"
        if code > 0:
            self._fail(f"{role} {fate(code)}; its error is on stderr")
            return False
        self._janitor.stop()
        self._janitor = Janitor()
        for worker in self.workers:
            if worker.exit_code is None:
                self._janitor.watch(worker.pid)
        if not (self.terminated or self._stopping.is_set()):
            self._warn(f"{role} {fate(code)} and is replaced")
        return True

    def _end_workers(self) -> None:
        if self._janitor is None:
            return
        try:
            self._janitor.stop()
            if self._keep_janitor():
                self._janitor.stop()
        finally:
            for worker in self.workers:
                worker.process.kill()  # In case no janitor lived to do it.
                worker.process.join(_REAP_PATIENCE)
                worker.look(unwatched=0.0)
            self._fail(self._board.first_failure())
