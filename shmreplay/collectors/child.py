"""What runs in a collector's process."""

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from typing import Any

import multiprocess

from shmreplay.collectors import board, janitor, sigterm
from shmreplay.collectors.collector import Collector
from shmreplay.collectors.job import Job
from shmreplay.support import activity

# Real-time signals, since programs and schedulers have their own uses for the named ones.
PRINT_STACK_AND_DIE = signal.SIGRTMIN + 9
_PARENT_DIED = signal.SIGRTMIN + 10

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_RETRY_AFTER = 0.01
_PR_SET_PDEATHSIG = 1


class _Stop:
    """Turns the first request to stop into `SystemExit`, and lets the clean-up run in peace."""

    def __init__(self) -> None:
        self.exit: SystemExit | None = None
        self.armed = True

    def install(self) -> None:
        if _has_terminal():
            # Only the foreground's group may read the terminal, as a debugger does. So stay in
            # the parent's, and leave to the parent what the terminal sends to that group.
            ignored = [signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTTOU]
        else:
            os.setpgid(0, 0)  # So that a notebook's interrupt reaches the parent alone.
            ignored = []
        # SIGINT has been blocked since the process began. Ignoring it discards one that came.
        for number in (signal.SIGINT, *ignored):
            signal.signal(number, signal.SIG_IGN)
        for number in {*_STOP_SIGNALS} - {*ignored}:
            signal.signal(number, self._handle)
        signal.signal(janitor.WAKE_UP, lambda number, frame: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        os.register_at_fork(after_in_child=self._uninstall)
        self._show_unraisable, sys.unraisablehook = sys.unraisablehook, self._retry_if_swallowed
        signal.signal(_PARENT_DIED, self._stop_as_orphan)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_PARENT_DIED))

    def _uninstall(self) -> None:
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL)

    def _stop_as_orphan(self, number: int, frame: object) -> None:
        """In case the janitor died too. A handler of the user's is not called a second time."""
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.raise_signal(signal.SIGTERM)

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


def main(job: Job, collector: Collector, shared: board.Board, parent: tuple[int, int]) -> None:
    """Run the job. `parent` is a pid and its start time."""
    words = shared.words[collector.index]
    words[board.STARTED] = True
    activity.share(words[: activity.WORD_COUNT])
    janitor.mark_family(parent[1])
    # Its handler is C code, so it also works while native code holds the GIL.
    faulthandler.register(PRINT_STACK_AND_DIE, file=2, all_threads=True, chain=True)
    stop = _Stop()
    try:
        try:
            stop.install()
            if janitor.start_time(parent[0]) == parent[1]:  # Else nobody may be left to stop it.
                job.run(collector)
                words[board.RETURNED] = stop.exit is None
        finally:
            stop.armed = False
    except BaseException as error:
        if stop.exit is None:
            if isinstance(error, SystemExit) and error.code in (None, 0):
                return
            if not (isinstance(error, SystemExit) and error.code == sigterm.EXIT_CODE):
                name = f"collector {collector.index}"
                shared.post_failure(f"{name} raised an exception:\n\n{traceback.format_exc()}")
                error = SystemExit(1)
            _end_children()
            raise error from None
        # Native code may wrap the exit in another error. A clean-up that fails after being
        # interrupted at an arbitrary point is worth showing, but does not fail the run.
        if stop.exit not in (error, error.__cause__):
            traceback.print_exc()
    if stop.exit:
        _end_children()
        raise stop.exit


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _end_children() -> None:
    """The interpreter would wait for them before it exits."""
    for process in (*multiprocessing.active_children(), *multiprocess.active_children()):
        process.terminate()
