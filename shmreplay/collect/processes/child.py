"""What runs in a collector's process."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
import warnings
from typing import Any

import multiprocess

from shmreplay.collect.processes import janitor
from shmreplay.collect.processes.job import Job
from shmreplay.collect.processes.mailbox import Mailbox

MAX_BACKLOG = 32 << 20
_RETRY_AFTER = 0.01

# What a collector tells its supervisor, each with a detail.
STARTED = "started"
FAILED = "failed"  # The traceback.

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Collector:
    """A collector's `index`, how many `restarts` it has had, and a `seed` of its own."""

    def __init__(self, index: int, restarts: int, seed: int, reports: Mailbox) -> None:
        self.index = index
        self.restarts = restarts
        self.seed = seed
        self._reports = reports
        self._warned = False

    def report(self, /, **values: Any) -> None:
        """Send a dict to the parent's `reports()`. This never blocks."""
        if self._reports.backlog() < MAX_BACKLOG:
            self._reports.post(pickle.dumps(values, pickle.HIGHEST_PROTOCOL))
        elif not self._warned:
            self._warned = True
            warnings.warn(
                f"collector {self.index} has {MAX_BACKLOG >> 20} MiB of unread reports and drops "
                "new ones. Call reports() more often in the parent, or report less.",
                RuntimeWarning,
                stacklevel=2,
            )

    def __repr__(self) -> str:
        return f"Collector(index={self.index}, restarts={self.restarts}, seed={self.seed})"


class _Stop:
    """Turns the first request to stop into `SystemExit`, and lets the clean-up run in peace."""

    def __init__(self) -> None:
        self.exit: SystemExit | None = None
        self.armed = True

    def install(self) -> None:
        # Out of the terminal's group, Ctrl-C reaches the parent alone. SIGINT has been blocked
        # since the process began, and ignoring it discards one that came in the meantime.
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in _STOP_SIGNALS:
            signal.signal(number, self._handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        os.register_at_fork(after_in_child=self._uninstall)
        self._show_unraisable, sys.unraisablehook = sys.unraisablehook, self._retry_if_swallowed

    def _uninstall(self) -> None:
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL)

    def _retry_if_swallowed(self, unraisable: Any) -> None:
        """Python drops what is raised in a finalizer or a callback from C, as Numba makes them."""
        if self.exit is None or unraisable.exc_value is not self.exit:
            return self._show_unraisable(unraisable)
        retry = threading.Timer(_RETRY_AFTER, self._ask_again)
        retry.daemon = True
        retry.start()

    def _ask_again(self) -> None:
        self.exit = None
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _handle(self, number: int, frame: object) -> None:
        if self.armed and self.exit is None:
            self.exit = SystemExit(128 + number)
            raise self.exit


def main(job: Job, collector: Collector, status: Mailbox, parent: tuple[int, int]) -> None:
    """Run the job. `parent` is a pid and its start time."""

    def tell(event: str, detail: Any = None) -> None:
        status.post(pickle.dumps((event, detail)))

    if janitor.start_time(parent[0]) != parent[1]:  # It died, perhaps before telling the janitor.
        return
    janitor.mark_family(parent[1])
    tell(STARTED)
    stop = _Stop()
    try:
        try:
            stop.install()
            job.run(collector)
        finally:
            stop.armed = False
    except BaseException as error:
        if stop.exit is None:
            if isinstance(error, SystemExit) and error.code in (None, 0):
                return
            tell(FAILED, traceback.format_exc())
            _end_children()
            sys.exit(1)
        # Native code may wrap the exit in another error. A clean-up that fails after being
        # interrupted at an arbitrary point is worth showing, but does not fail the run.
        if stop.exit not in (error, error.__cause__):
            traceback.print_exc()
    if stop.exit:
        _end_children()
        raise stop.exit


def _end_children() -> None:
    """The interpreter would wait for them before it exits."""
    for process in (*multiprocessing.active_children(), *multiprocess.active_children()):
        process.terminate()
