"""`Collectors`: processes that live for a `with` block, and whose failure ends it."""

import contextlib
import math
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
from multiprocess.util import Finalize

from shmreplay.buffer.threads import warm_up_writing
from shmreplay.collect.processes.job import Job
from shmreplay.collect.processes.supervisor import Supervisor
from shmreplay.errors import CollectorError
from shmreplay.support import checks, waiting

# Programs rarely use this signal, and one that comes after the handler has gone is ignored.
_INTERRUPT = signal.SIGURG
_REPEAT_AFTER = 1.0  # Seconds until an error that the block swallowed is raised again.


class Collectors:
    """Runs `target(collector, *args)` in `count` processes for the length of a `with` block.

    `collector` has `index`, `restarts`, `seed` and `report(**values)`. A killed collector is
    restarted, up to `restarts` times each. After that, or on an exception in one, the block ends
    with `CollectorError`. Leaving it raises `SystemExit` in the collectors, so that their
    `finally` clauses run, and ends every process that they started.
    """

    def __init__(
        self,
        target: Callable[..., object],
        count: int,
        *,
        args: Sequence[Any] = (),
        restarts: int = 3,
        start_method: str = "spawn",
        seed: int | None = None,
    ) -> None:
        checks.choice("start_method", start_method, "spawn", "forkserver", "fork")
        entropy = None if seed is None else checks.integer("seed", seed, 0)
        self._supervisor = Supervisor(
            Job(target, args),
            checks.integer("count", count, 1),
            checks.integer("restarts", restarts, 0),
            start_method,
            int(np.random.SeedSequence(entropy).generate_state(1)[0]),
            self._interrupt_main_thread,
        )
        self._owner: int | None = None
        self._cleanup = contextlib.ExitStack()
        self._next_interrupt = math.inf
        self._raised_by_join = False
        self._left = False

    @property
    def pids(self) -> list[int]:
        """The pid of each collector's latest process, by index."""
        return [worker.pid for worker in self._supervisor.workers]

    def reports(self) -> list[dict[str, Any]]:
        """The dicts that collectors reported since the last call, oldest first."""
        return [pickle.loads(message.body) for message in self._supervisor.collect_reports()]

    def join(self, timeout: float | None = None) -> None:
        """Wait until every collector has returned, or raise `TimeoutError`."""
        if self._owner is None:
            raise RuntimeError("the collectors have not started; call join() in their `with` block")

        def running() -> list[int]:
            return [worker.index for worker in self._supervisor.workers if not worker.returned]

        def finished() -> bool:
            self._raise_failure()
            return self._left or not running()

        try:
            if not waiting.poll(finished, checks.seconds("timeout", timeout)):
                raise TimeoutError(f"collectors {running()} are still running after {timeout} s")
        except CollectorError:
            self._raised_by_join = self._supervisor.failure is not None
            raise

    def __enter__(self) -> "Collectors":
        if self._owner is not None:
            raise RuntimeError("these Collectors have already been started; make new ones")
        self._owner = os.getpid()
        warm_up_writing()
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(waiting.alarm(self._raise_failure))
            if threading.current_thread() is threading.main_thread():
                cleanup.enter_context(self._interruptible())
            # This also runs at interpreter exit, which would otherwise wait for the collectors.
            cleanup.callback(Finalize(None, self._supervisor.stop, exitpriority=0))
            self._supervisor.start()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._owner != os.getpid():
            return
        self._left = True
        self._cleanup.close()
        # Native code turns an exception from a signal handler into a SystemError.
        wrapped = isinstance(error, SystemError) and isinstance(error.__cause__, CollectorError)
        if wrapped or (error is None and not self._raised_by_join):
            self._raise_failure()

    def _raise_failure(self) -> None:
        if self._supervisor.failure:
            raise CollectorError(self._supervisor.failure)

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Let a failure raise in the main thread wherever that is, as Ctrl-C does."""

        def handle(number: int, frame: FrameType | None) -> None:
            if callable(previous):  # Perhaps that of an enclosing block.
                previous(number, frame)
            self._raise_in_block(frame)

        previous = signal.getsignal(_INTERRUPT)
        signal.signal(_INTERRUPT, handle)
        self._next_interrupt = 0.0
        try:
            yield
        finally:
            if signal.getsignal(_INTERRUPT) is handle:
                signal.signal(_INTERRUPT, signal.SIG_DFL if previous is None else previous)

    def _interrupt_main_thread(self) -> None:
        if time.monotonic() >= self._next_interrupt and not self._raised_by_join:
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def _raise_in_block(self, frame: FrameType | None) -> None:
        if self._left or self._raised_by_join or not self._supervisor.failure:
            return
        # Raising inside a method of this class could skip the clean-up or lose reports.
        if frame and any(outer.f_globals is globals() for outer, _ in traceback.walk_stack(frame)):
            return
        self._next_interrupt = time.monotonic() + _REPEAT_AFTER
        if not _block_is_ending():
            self._raise_failure()


def _block_is_ending() -> bool:
    """Whether this thread is in an `except` or `finally` clause that should be left to finish."""
    error = sys.exc_info()[1]
    while error and not isinstance(error, CollectorError | KeyboardInterrupt | SystemExit):
        error = error.__context__
    return error is not None
