"""How SIGTERM and a collector's failure become exceptions in the parent's `with` block.

A SIGTERM, from end to end:

1. Python writes its number to the wake-up pipe, at once and under any handler. The supervisor's
   thread reads that at each tick of 20 ms (`read_sigterm`), and restarts no more collectors.
2. The main thread runs `_handle`, which makes an exit due. If the program has a handler of its own,
   that runs instead, and the program leaves the `with` block when it likes. So that it can, paced
   draws stop waiting once the collectors have gone (`activity.Run`, which each tick updates).
3. `Interrupter.interrupt` raises `SystemExit(143)`. Inside `interrupts.deferred()`, as in a save,
   it stays due, and at each tick the supervisor sends `NUDGE` (SIGURG), which runs `_handle` again.
4. The program's `finally` clauses run. While that exception lives, nothing else is raised.
5. `Collectors.__exit__` runs `Supervisor.stop`. Each collector gets a SIGTERM, which
   `child._ExitHandler` turns into its own `SystemExit`, and later a SIGKILL (`janitor`).
6. The earlier handlers are put back, and the exception goes on. A SIGTERM that came during step 5
   is raised now (`Collectors._raise_what_is_due`). If the process is killed before that,
   `memory.watcher` ends the collectors and removes the shared memory.

A failure joins at step 3, as `CollectorError`. Ctrl-C is left to Python, and joins at step 4.
"""

import contextlib
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from shmreplay.collectors.janitor import NUDGE
from shmreplay.errors import CollectorError
from shmreplay.support import interrupts

EXIT_CODE = 128 + signal.SIGTERM  # As shells give it.
_REPEAT_AFTER = 1.0  # Seconds until an exception that was swallowed may be raised again.


class RaisedErrors:
    """The exceptions that a handler has raised, so that it raises no other into their clean-up."""

    def __init__(self) -> None:
        self._alive: weakref.WeakSet[_Mark] = weakref.WeakSet()
        self._repeat_at = 0.0

    def note(self, error: BaseException) -> BaseException:
        """Write `raise raised.note(...)`: a variable of a frame in its traceback would keep it."""
        self._alive.add(vars(error).setdefault("_mark", _Mark()))
        self._repeat_at = time.monotonic() + _REPEAT_AFTER
        return error

    def is_unwinding(self) -> bool:
        """Whether one is on its way out, through `except` and `finally` clauses."""
        return bool(self._alive)

    def is_recent(self) -> bool:
        return time.monotonic() < self._repeat_at


class _Mark:
    """It lives as long as its exception, to which there can be no weak reference."""


class Interrupter:
    """Raises into one `with` block. `failure` gives what the supervisor has found, if anything."""

    def __init__(self, failure: Callable[[], str | None]) -> None:
        self.failure_was_seen = False  # The program has had it from `join`, and may go on.
        self._failure = failure
        self._failures = RaisedErrors()
        self._woke_for_sigterm = False

    def open(self) -> None:
        """Only the main thread can be interrupted. In another, errors come from the waits."""
        if threading.current_thread() is threading.main_thread():
            _state.interrupters.append(self)
            _state.exits = RaisedErrors()  # One that is being handled is no concern of this block.
            _install()

    def close(self) -> bool:
        """Return whether an exit is still due."""
        if self not in _state.interrupters:
            return False
        _state.interrupters.remove(self)
        exit_is_due, _state.exit_is_due = _state.exit_is_due, False
        if not _state.interrupters:
            _uninstall()
            _state.exits = RaisedErrors()
        return exit_is_due

    def raise_exit(self) -> None:
        _state.exit_is_due = False
        raise _state.exits.note(SystemExit(EXIT_CODE))

    def raise_failure(self) -> None:
        if failure := self._failure():
            raise self._failures.note(CollectorError(failure))

    def raise_in_wait(self) -> None:
        """For every wait of the block's thread. After SIGTERM, one may be part of the last save."""
        if not (interrupts.are_deferred() or _state.exits.is_unwinding()):
            self.raise_failure()

    def nudge(self) -> None:
        """For the supervisor's thread: have the main thread run `_handle`, if there is cause."""
        # Python does not handle a SIGTERM that came just before a sleep until something wakes it.
        is_news = read_sigterm() and not self._woke_for_sigterm
        self._woke_for_sigterm |= is_news
        is_due = is_news or _exit_is_due() or self._failure_is_due()
        if is_due and self in _state.interrupters:
            signal.pthread_kill(threading.main_thread().ident or 0, NUDGE)

    def interrupt(self) -> None:
        if _exit_is_due():
            self.raise_exit()
        if self._failure_is_due():
            self.raise_failure()

    def _failure_is_due(self) -> bool:
        """After SIGTERM it interrupts nothing, and comes from a wait or the end of the block."""
        if not self._failure() or self.failure_was_seen or _state.had_sigterm:
            return False
        return not (self._failures.is_unwinding() or self._failures.is_recent())


class _State:
    """A process has one set of handlers, which all the blocks of its main thread share."""

    def __init__(self) -> None:
        self.interrupters: list[Interrupter] = []
        self.had_sigterm = False
        self.exit_is_due = False  # `_handle` has had a SIGTERM, and not yet raised for it.
        self.exits = RaisedErrors()
        self.pipe: tuple[int, int] | None = None
        self.pipe_lock = threading.RLock()
        self.their_wakeup = -1  # These two are the program's, from before the first block.
        self.their_nudge: Any = None


_state = _State()


def _handle(number: int, frame: object) -> None:
    # A later handler that calls this one, as Lightning's does, ends the program in its own way.
    if number == signal.SIGTERM and signal.getsignal(number) is _handle:
        if not _state.interrupters:  # The program has put this handler back after the block.
            raise SystemExit(EXIT_CODE)
        _state.had_sigterm = _state.exit_is_due = True
    if not interrupts.are_deferred():
        for interrupter in reversed(_state.interrupters):
            interrupter.interrupt()


def _exit_is_due() -> bool:
    return _state.exit_is_due and not _state.exits.is_unwinding()


def read_sigterm() -> bool:
    """For any thread, also while native code keeps the main one from running its handlers."""
    with _state.pipe_lock, contextlib.suppress(OSError):
        while _state.pipe and (numbers := os.read(_state.pipe[0], 4096)):
            _state.had_sigterm |= signal.SIGTERM in numbers
            if _state.their_wakeup >= 0:  # Such as asyncio's, whose handlers depend on it.
                os.write(_state.their_wakeup, numbers)
    return _state.had_sigterm


def _install() -> None:
    if _state.pipe is None:
        _state.pipe = os.pipe()
        for descriptor in _state.pipe:
            os.set_blocking(descriptor, False)
        _state.their_wakeup = signal.set_wakeup_fd(_state.pipe[1], warn_on_full_buffer=False)
        _state.their_nudge = signal.signal(NUDGE, _handle)
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _handle)


def _uninstall(hand_on: bool = True) -> None:
    """Undo what the program has not replaced since, and `hand_on` what is still in the pipe."""
    for number, theirs in ((signal.SIGTERM, None), (NUDGE, _state.their_nudge)):
        if signal.getsignal(number) is _handle:
            signal.signal(number, theirs or signal.SIG_DFL)
    with _state.pipe_lock:
        if pipe := _state.pipe:
            current = signal.set_wakeup_fd(-1)
            with contextlib.suppress(OSError, ValueError):  # Its owner has closed it.
                signal.set_wakeup_fd(_state.their_wakeup if current == pipe[1] else current)
            if hand_on:
                read_sigterm()
            _state.pipe, _state.had_sigterm = None, False
            for descriptor in pipe:
                os.close(descriptor)


# A forked child's SIGTERM is its own, so it is held back until the child has undone all of this.
_forking = threading.local()


def _before_fork() -> None:
    held = [signal.SIGTERM] if _state.pipe else []
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, held)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    _state.interrupters, _state.exit_is_due, _state.pipe_lock = [], False, threading.RLock()
    _uninstall(hand_on=False)
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
