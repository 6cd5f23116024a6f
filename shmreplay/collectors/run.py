"""One `with` block of `Collectors`: its start and end, and what may be raised in between."""

import contextlib
import math
import os
import signal
import threading
import time
import traceback
from types import FrameType

from multiprocess.util import Finalize

from shmreplay.checkpoint import saving
from shmreplay.collectors import sigterm
from shmreplay.collectors.supervisor import Supervisor
from shmreplay.errors import CollectorError
from shmreplay.store.handle import warm_up_writing
from shmreplay.support import activity, waiting

# Programs rarely use this signal, and one that comes after the handler has gone is ignored.
_INTERRUPT = signal.SIGURG
_REPEAT_AFTER = 1.0  # Seconds until an error that the block swallowed is raised again.
_PUBLIC_MODULE = f"{__package__}.collectors"


class Run:
    """The supervisor's thread finds a failure or SIGTERM, and has the main thread raise it."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self.owner: int | None = None
        self._cleanup = contextlib.ExitStack()
        self._in_main_thread = False
        self._next_interrupt = math.inf
        self._raised_by_join = False
        self._saw_sigterm = False
        self._left = False

    def enter(self) -> None:
        self.owner = os.getpid()
        warm_up_writing()
        try:
            self._cleanup.enter_context(waiting.alarm(self._end_a_wait))
            if threading.current_thread() is threading.main_thread():
                self._take_signals()
            # This also runs at interpreter exit, which would otherwise wait for the collectors.
            self._cleanup.callback(Finalize(None, self.supervisor.stop, exitpriority=0))
            self.supervisor.start(self._tick)
        except BaseException as error:
            self.leave(error)
            raise

    def leave(self, error: BaseException | None) -> None:
        if self.owner != os.getpid():
            return
        try:
            self._close()
        except BaseException:  # Ctrl-C: finish what it cut short.
            self._close()
            raise
        # Native code turns an exception from a signal handler into a SystemError.
        wrapped = error.__cause__ if isinstance(error, SystemError) else None
        if isinstance(wrapped, SystemExit):
            raise SystemExit(wrapped.code)
        if self._in_main_thread and sigterm.watch.exit_is_due:
            if isinstance(error, Exception):  # Python shows nothing of a SystemExit's context.
                traceback.print_exception(error)
            sigterm.watch.exit()
        if isinstance(wrapped, CollectorError) or (error is None and not self._raised_by_join):
            self._raise_failure()

    def join(self, timeout: float | None) -> None:
        def running() -> list[int]:
            return [worker.index for worker in self.supervisor.workers if not worker.given_up]

        def finished() -> bool:
            self._raise_failure()
            return self._left or not running()

        try:
            if not waiting.poll(finished, timeout):
                raise TimeoutError(f"collectors {running()} are still running after {timeout} s")
        except CollectorError:
            self._raised_by_join = self.supervisor.failure is not None
            raise

    def _take_signals(self) -> None:
        """Let a failure or SIGTERM raise in the main thread wherever that is, as Ctrl-C does."""

        def handle(number: int, frame: FrameType | None) -> None:
            if callable(previous):  # Perhaps that of an enclosing block.
                previous(number, frame)
            self._raise_in_block(frame)

        previous = signal.getsignal(_INTERRUPT)
        self._handlers = signal.SIG_DFL if previous is None else previous, handle
        self._in_main_thread = True
        signal.signal(_INTERRUPT, handle)
        sigterm.watch.add(self._raise_in_block)
        self._next_interrupt = 0.0

    def _close(self) -> None:
        """Every step may be repeated."""
        self._left = True
        self.supervisor.stop()
        activity.ended.pop(self, None)
        self._cleanup.close()
        if self._in_main_thread:
            sigterm.watch.remove(self._raise_in_block)
            previous, own = self._handlers
            if signal.getsignal(_INTERRUPT) is own:
                signal.signal(_INTERRUPT, previous)

    def _raise_failure(self) -> None:
        if self.supervisor.failure:
            raise CollectorError(self.supervisor.failure)

    def _end_a_wait(self) -> None:
        # After SIGTERM, a wait in a `finally` clause may be part of the last save.
        if not (self._left or (self.supervisor.terminated and _block_is_ending())):
            self._raise_failure()

    def _failure_is_due(self) -> bool:
        """After SIGTERM it interrupts nothing, and comes from a wait or the end of the block."""
        supervisor = self.supervisor
        return bool(supervisor.failure) and not (self._raised_by_join or supervisor.terminated)

    def _tick(self) -> None:
        if all(worker.given_up for worker in self.supervisor.workers):
            activity.ended[self] = self.supervisor.terminated
        self._interrupt_main_thread()

    def _interrupt_main_thread(self) -> None:
        # Python does not handle a SIGTERM that came just before a sleep until something wakes it.
        is_news = self.supervisor.terminated and not self._saw_sigterm
        self._saw_sigterm = self.supervisor.terminated
        is_due = is_news or self._failure_is_due() or sigterm.watch.exit_is_due
        if is_due and time.monotonic() >= self._next_interrupt:
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def _raise_in_block(self, frame: FrameType | None) -> None:
        if self._left or not (self._failure_is_due() or sigterm.watch.exit_is_due):
            return
        if _running(frame, saving.__name__):  # It may be the last. The next tick comes back.
            return
        methods = _running(frame, _PUBLIC_MODULE)
        if methods & {"__enter__", "__exit__"}:  # Raising there could skip the clean-up.
            return
        if methods and not sigterm.watch.exit_is_due:  # `reports` would blame a report for it.
            return
        self._next_interrupt = time.monotonic() + _REPEAT_AFTER
        if _block_is_ending():
            return
        if sigterm.watch.exit_is_due:
            sigterm.watch.exit()
        self._raise_failure()


def _running(frame: FrameType | None, module: str) -> set[str]:
    """The names of that module's functions on a stack."""
    stack = [each for each, _ in traceback.walk_stack(frame)] if frame else []
    return {each.f_code.co_name for each in stack if each.f_globals.get("__name__") == module}


def _block_is_ending() -> bool:
    """Whether this thread is in an `except` or `finally` clause that should be left to finish."""
    return sigterm.is_handling(CollectorError, KeyboardInterrupt, SystemExit)
