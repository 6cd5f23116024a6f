"""What runs in a collector's process."""

import faulthandler
import multiprocessing
import os
import signal
import traceback

import multiprocess

from shmreplay.collectors import reports
from shmreplay.collectors.janitor import NUDGE
from shmreplay.collectors.job import Job
from shmreplay.collectors.signals import EXIT_CODE, RaisedErrors
from shmreplay.memory import linux
from shmreplay.support import activity, interrupts

# A real-time signal, since programs and schedulers have their own uses for the named ones.
PRINT_STACK_AND_DIE = signal.SIGRTMIN + 9

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class _ExitHandler:
    """Turns a request to stop into `SystemExit`, and lets the clean-up run in peace."""

    def __init__(self) -> None:
        self.code: int | None = None  # Set by the request.
        self.is_armed = True
        self._raised = RaisedErrors()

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
        for number in {*_STOP_SIGNALS, NUDGE} - {*ignored}:
            signal.signal(number, self._handle)
        os.register_at_fork(after_in_child=self._uninstall)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    def _uninstall(self) -> None:
        for number in (*_STOP_SIGNALS, NUDGE):
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL)

    def _handle(self, number: int, frame: object) -> None:
        """A nudge repeats an exit that was deferred, or that a finalizer swallowed."""
        if number != NUDGE and self.is_armed:
            self.code = self.code or 128 + number
        is_ending = self._raised.is_unwinding() or self._raised.is_recent()
        if self.code and self.is_armed and not (is_ending or interrupts.are_deferred()):
            raise self._raised.note(SystemExit(self.code))


def main(
    job: Job, collector: reports.Collector, board: reports.Board, parent: tuple[int, int]
) -> None:
    """Run the job. `parent` is a pid and its start time."""
    words = board.words[collector.index]
    words[reports.STARTED] = True
    activity.share(words[: activity.WORD_COUNT])
    # Its handler is C code, so it also works while native code holds the GIL.
    faulthandler.register(PRINT_STACK_AND_DIE, file=2, all_threads=True, chain=True)
    stop = _ExitHandler()
    try:
        try:
            stop.install()
            if linux.start_time(parent[0]) == parent[1]:  # Else nobody may be left to stop it.
                job.run(collector)
                words[reports.RETURNED] = not stop.code
        finally:
            stop.is_armed = False
    except BaseException as error:
        if stop.code:
            # Native code may wrap the exit in another error. A clean-up that fails after being
            # interrupted at an arbitrary point is worth showing, but does not fail the run.
            if not any(isinstance(each, SystemExit) for each in (error, error.__cause__)):
                traceback.print_exc()
        elif isinstance(error, SystemExit) and error.code in (None, 0):
            return
        elif isinstance(error, SystemExit) and error.code == EXIT_CODE:
            stop.code = EXIT_CODE
        else:
            name = f"collector {collector.index}"
            board.post_failure(f"{name} raised an exception:\n\n{traceback.format_exc()}")
            stop.code = 1
    if stop.code:
        # The interpreter would wait for them before it exits.
        for process in (*multiprocessing.active_children(), *multiprocess.active_children()):
            process.terminate()
        raise SystemExit(stop.code)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
