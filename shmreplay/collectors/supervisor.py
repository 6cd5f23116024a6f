"""The thread that starts, watches, restarts and stops the collectors' processes.

It does all of that itself because Python raises Ctrl-C only in the main thread, so nothing here
can be interrupted halfway.
"""

import itertools
import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import multiprocess
from multiprocess import resource_tracker

from shmreplay.collectors import child, janitor, reports, signals
from shmreplay.collectors.job import Job
from shmreplay.collectors.reports import Board, Collector, Inbox
from shmreplay.memory import linux, watcher
from shmreplay.support import activity

_TICK = 0.02
_LONGEST_TICK = 0.25  # After a longer gap, the whole job may have been suspended.
_REAP_PATIENCE = 5.0
# A scheduler signals a job's processes one by one, so the parent's SIGTERM may come this late.
SIGTERM_PATIENCE = 2.0
_STACK_PATIENCE = 1.0  # Seconds for a stalled process to print its stack.
_START_PATIENCE = 5  # A successor may take this many times as long to its first row or report.
_FORK_SERVER_DIED = 255  # The exit code that multiprocess then gives all its children.
_TICKS_PER_TREE = 5  # Each time, one collector's descendants are looked up.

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
    """`failure` says what went wrong first, and `had_sigterm` that the parent has had one."""

    def __init__(self, job: Job, options: Options) -> None:
        self.failure: str | None = None
        self.had_sigterm = False
        self.workers: list[Worker] = []
        self.inbox = Inbox()
        self._board = Board(options.size)
        self._job = job
        self._options = options
        self._context = multiprocess.get_context(options.start_method)
        self._unreaped: list[Worker] = []  # They, or a process that they started, may still run.
        self._ticks = itertools.count()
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

    def _launch(self, index: int, restarts: int) -> "Worker":
        options = self._options
        seed = (options.first_seed + (restarts * options.size + index) * _SEED_STEP) % _SEEDS
        collector = Collector(index, restarts, seed, self.inbox.new_mailbox(self._board, index))
        worker = Worker(self._context, self._job, collector, self._board)
        self._unreaped.append(worker)
        watcher.register(janitor.end_left_behind, worker.tree.label)
        return worker

    def _look(self) -> None:
        before, self._looked_at = self._looked_at, time.monotonic()
        self.had_sigterm |= signals.read_sigterm()
        for worker in self.workers:
            worker.look(unwatched=max(0.0, self._looked_at - before - _LONGEST_TICK))
        self._look_after_trees()
        # After their ends are known, so that all they said before is read.
        self._fail(self._board.first_failure())
        for worker in self.workers:
            if not (self.failure or worker.is_over or self._stopping.is_set()):
                self._act_on(worker)

    def _act_on(self, worker: "Worker") -> None:
        options, name = self._options, f"collector {worker.index}"
        if worker.exit_code is None:
            if options.stall_timeout and not self.had_sigterm:
                worker.end_if_stalled(options.stall_timeout)
            return
        self.had_sigterm |= signals.read_sigterm()  # Restarting the previous one took time.
        if worker.has_finished or (self.had_sigterm and worker.may_have_had_sigterm):
            worker.is_over = True
            return
        if worker.may_have_had_sigterm and time.monotonic() - worker.ended_at < SIGTERM_PATIENCE:
            return
        cause = f"{name} {_fate(worker.exit_code)}"
        if worker.stalled_at is not None:
            cause = (
                f"{name} stalled (no row, report or wait for stall_timeout="
                f"{options.stall_timeout:g} s; its stack is on stderr)"
            )
        if self.had_sigterm:
            worker.is_over = True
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

    def _restart(self, dead: "Worker", cause: str) -> None:
        restarts = dead.restarts + 1
        try:
            self._warn(
                f"{cause} and is restarted ({restarts} of restarts={self._options.restarts})"
            )
            self.workers[dead.index] = self._launch(dead.index, restarts)
            self.workers[dead.index].start_seconds = dead.start_seconds
        except Exception:
            self._fail(f"{cause} and could not be restarted:\n\n{traceback.format_exc()}")

    def _look_after_trees(self) -> None:
        """End what dead collectors left, and keep track of what the living ones start."""
        turn, tick = divmod(next(self._ticks), _TICKS_PER_TREE)
        if not tick and (worker := self.workers[turn % len(self.workers)]).exit_code is None:
            worker.tree.look()
        for worker in [each for each in self._unreaped if each.exit_code is not None]:
            if not worker.tree.step_to_end():
                self._forget(worker)

    def _forget(self, worker: "Worker") -> None:
        self._unreaped.remove(worker)
        watcher.unregister(janitor.end_left_behind, worker.tree.label)

    def _end_workers(self) -> None:
        try:
            janitor.end([worker.tree for worker in self._unreaped])
        finally:
            for worker in list(self._unreaped):
                worker.process.kill()  # In case that failed.
                worker.process.join(_REAP_PATIENCE)
                self._forget(worker)
        for worker in self.workers:
            worker.look(unwatched=0.0)
        self._fail(self._board.first_failure())


class Worker:
    """One process in a collector's life. Only the supervisor's thread changes it."""

    def __init__(self, context: Any, job: Job, collector: Collector, board: Board) -> None:
        self.index = collector.index
        self.restarts = collector.restarts
        self.exit_code: int | None = None
        self.ended_at = 0.0
        self.stalled_at: float | None = None
        self.is_over = False  # It has ended, and will have no successor.
        self.start_seconds: float | None = None  # To its first output, or to a predecessor's.
        self._launched_at, self._has_output = time.monotonic(), False
        self._words = board.words[self.index]
        self._words[reports.STARTED] = False
        self._output_before = self._output()
        self._last_sign = self._signs(), time.monotonic()
        self.process = context.Process(
            target=child.main,
            args=(job, collector, board, (os.getpid(), linux.start_time(os.getpid()))),
            name=f"collector-{self.index}",
            daemon=False,  # A daemon may not have children.
        )
        if context.get_start_method() == "fork":  # The child would run the parent's handler.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        else:
            resource_tracker.ensure_running()  # Starting it later would unblock the signal.
        # The child inherits the mask, so Ctrl-C cannot raise in it while it imports.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        with job.sending():
            self.process.start()
        self.pid: int = self.process.pid
        self.tree = janitor.ProcessTree(self.pid, linux.start_time(self.pid))

    @property
    def started(self) -> bool:
        return bool(self._words[reports.STARTED])

    @property
    def has_finished(self) -> bool:
        return self.exit_code == 0 or bool(self._words[reports.RETURNED])

    @property
    def may_have_had_sigterm(self) -> bool:
        return self.exit_code in (signals.EXIT_CODE, -signal.SIGTERM, _FORK_SERVER_DIED)

    def look(self, unwatched: float) -> None:
        """Note its end or its signs of life. `unwatched` seconds do not count as idle."""
        now, signs, (known, seen_at) = time.monotonic(), self._signs(), self._last_sign
        self._last_sign = signs, min(now, seen_at + unwatched) if signs == known else now
        if not self._has_output and self._output() != self._output_before:
            self._has_output, self.start_seconds = True, now - self._launched_at
        if self.exit_code is None:
            self.ended_at, self.exit_code = now, self.process.exitcode

    def end_if_stalled(self, timeout: float) -> None:
        now = time.monotonic()
        if self.start_seconds is None or self.has_finished:
            return
        if self.stalled_at is None:
            extra = 0 if self._has_output else _START_PATIENCE * max(self.start_seconds, 1)
            if now - self._last_sign[1] >= timeout + extra:
                self.stalled_at = now
                janitor.send([self.pid], child.PRINT_STACK_AND_DIE, signal.SIGCONT)
        elif now - self.stalled_at >= _STACK_PATIENCE:
            self.process.kill()

    def status(self) -> dict[str, Any]:
        known, seen_at = self._last_sign
        if self.has_finished or self.exit_code is not None:
            state = "finished" if self.has_finished else "stopped"
        else:
            found = linux.process(self.pid)
            state = "stopped" if found and found.is_paused else "running"
        return {
            "index": self.index,
            "pid": self.pid,
            "state": state,
            "restarts": self.restarts,
            "rows": int(self._words[activity.ROWS]),
            "idle_seconds": time.monotonic() - seen_at if self._signs() == known else 0.0,
        }

    def _output(self) -> int:
        return int(self._words[activity.ROWS] + self._words[reports.REPORTS])

    def _signs(self) -> int:
        return self._output() + int(self._words[activity.BEATS])


def _fate(exit_code: int) -> str:
    if exit_code in (signals.EXIT_CODE, -signal.SIGTERM):
        return "was ended by SIGTERM"
    if exit_code >= 0:
        return f"died with exit code {exit_code}"
    if exit_code == -signal.SIGKILL:
        return "was killed by SIGKILL (perhaps for lack of memory)"
    return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
