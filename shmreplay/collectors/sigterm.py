"""SIGTERM in the parent, for as long as its main thread is in any block of `Collectors`.

A Python handler runs only when the main thread gets to it, and the program may set its own at any
time. So the signal's arrival is read from Python's wake-up descriptor, which is written at once
and under any handler. A handler is installed only where the program has none.
"""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from shmreplay.support.turns import Turns

EXIT_CODE = 128 + signal.SIGTERM  # As shells give it.


def is_handling(*kinds: type[BaseException]) -> bool:
    """Whether this thread is in an `except` or `finally` clause because of such an exception."""
    error = sys.exc_info()[1]
    while error and not isinstance(error, kinds):
        error = error.__context__
    return error is not None


class Watch:
    """`exit_is_due` from a SIGTERM that the program has no handler for, until `exit` is called."""

    def __init__(self) -> None:
        self.exit_is_due = False
        self._received = False
        self._blocks: list[Callable[[FrameType | None], None]] = []
        self._pipe: tuple[int, int] | None = None
        self._their_wakeup = -1
        self._their_hook = sys.unraisablehook
        self._exit: SystemExit | None = None
        self._reading = Turns()
        self._forking = threading.local()

    def add(self, interrupt: Callable[[FrameType | None], None]) -> None:
        """Watch for a block. `interrupt(frame)` is to call `exit`, if that is a safe place."""
        self._blocks.append(interrupt)
        if self._pipe is None:
            self._pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            self._their_wakeup = signal.set_wakeup_fd(self._pipe[1], warn_on_full_buffer=False)
            self._their_hook, sys.unraisablehook = sys.unraisablehook, self._notice_swallowed
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._handle)

    def remove(self, interrupt: Callable[[FrameType | None], None]) -> None:
        """Stop watching for a block. Calling it again does no harm."""
        if interrupt in self._blocks:
            self._blocks.remove(interrupt)
        if not self._blocks:
            self.poll()  # Hands on the last signals.
            self._restore()

    def poll(self) -> bool:
        """Whether SIGTERM has come."""
        self._reading.take(self._read_pipe, bool)
        return self._received

    def exit(self) -> None:
        self._exit, self.exit_is_due = SystemExit(EXIT_CODE), False
        raise self._exit

    def _read_pipe(self) -> None:
        with contextlib.suppress(OSError):
            while self._pipe and (numbers := os.read(self._pipe[0], 4096)):
                self._received |= signal.SIGTERM in numbers
                if self._their_wakeup >= 0:  # Such as asyncio's, whose handlers depend on it.
                    os.write(self._their_wakeup, numbers)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._received = True
        if is_handling(SystemExit):  # A second SIGTERM must not interrupt the last save.
            return
        if not self._blocks:  # The program has put this handler back after the block.
            self.exit()
        self.exit_is_due = True
        self._blocks[-1](frame)

    def _notice_swallowed(self, unraisable: Any) -> None:
        """Python drops what is raised in a finalizer or a callback from C, as Numba makes them."""
        if self._exit is not None and unraisable.exc_value is self._exit:
            self.exit_is_due = True
        else:
            self._their_hook(unraisable)

    def _restore(self) -> None:
        """Undo whatever the program has not replaced since."""
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if sys.unraisablehook == self._notice_swallowed:
            sys.unraisablehook = self._their_hook
        if pipe := self._pipe:
            current = signal.set_wakeup_fd(-1)
            with contextlib.suppress(OSError, ValueError):  # Its owner has closed it.
                signal.set_wakeup_fd(self._their_wakeup if current == pipe[1] else current)
            self._pipe = None
            self.poll()  # Waits for a block in another thread that may still be reading.
            for descriptor in pipe:
                os.close(descriptor)
        self._received, self._exit = False, None

    def before_fork(self) -> None:
        """A child's SIGTERM is its own, even one that is sent before it can undo the watch."""
        held = [signal.SIGTERM] if self._pipe else []
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, held)

    def after_fork(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def after_fork_in_child(self) -> None:
        self._blocks, self._reading, self.exit_is_due = [], Turns(), False
        self._restore()
        self.after_fork()


watch = Watch()
os.register_at_fork(
    before=watch.before_fork,
    after_in_parent=watch.after_fork,
    after_in_child=watch.after_fork_in_child,
)
