"""`Collectors`: processes that live for a `with` block, and whose failure ends it.

`supervisor` runs the processes, `child` is what runs in each, and `signals` interrupts the block.
"""

import contextlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import numpy as np

from shmreplay.errors import CollectorError
from shmreplay.memory.linux import require_linux
from shmreplay.store.handle import warm_up_writing
from shmreplay.support import activity, checks, interrupts, waiting
from shmreplay.support.text import warn

MAX_COUNT = 4096
_USE_WITH = "Collectors run only in a `with` block: write `with sr.Collectors(...) as collectors:`"


class Collectors:
    """Runs `target(collector, *args)` in `count` processes for the length of a `with` block.

    A collector that is killed or stalls is restarted, with a warning. If one raises an exception
    or has no restart left, the block ends with `CollectorError`. Leaving the block raises
    `SystemExit` in the collectors, so that their `finally` clauses run, and ends the processes
    that they started.

    Once this process has had SIGTERM, no collector is restarted. Unless the program has its own
    handler, SIGTERM raises `SystemExit(143)` in the block, so that `finally` clauses run here too.

    Args:
        target: A function or lambda, whose first parameter is a `Collector`.
        count: The number of processes, from 1 to 4,096.
        args: The target's other arguments. Buffers, `SharedWeights`, tensors in shared memory, and
            the queues, events and values of `multiprocessing` are shared. Others are copied at
            each start and restart.
        restarts: How often each collector may be restarted.
        start_method: As in `multiprocessing`. Except with `"fork"`, each collector imports the
            main script, so the block must be under `if __name__ == "__main__":`.
        seed: Makes each `collector.seed` the same in every run.
        stall_timeout: A collector that for this many seconds neither writes, reports nor waits in
            a `RateLimit` has its stack printed and is restarted. The clock starts at its first
            write or report. By default a collector may take any time.

    Raises:
        TypeError: `target` cannot be called with `args`, or an argument cannot be sent.
        ValueError: Another argument is out of its range.
        CollectorError: In the block, when a collector fails for good.

    Example:
        >>> import shmreplay as sr
        >>> def collect(collector, buffer):
        ...     buffer.add(reward=collector.index)
        >>> with sr.ReplayBuffer(8, {"reward": sr.Field()}) as buffer:
        ...     with sr.Collectors(collect, 2, args=(buffer,), start_method="fork") as collectors:
        ...         collectors.join()
        ...     len(buffer)
        2
    """

    _place: tuple[str, int] | None = None

    def __init__(
        self,
        target: Callable[..., object],
        count: int,
        *,
        args: Sequence[object] = (),
        restarts: int = 3,
        start_method: Literal["spawn", "forkserver", "fork"] = "spawn",
        seed: int | None = None,
        stall_timeout: float | None = None,
    ) -> None:
        require_linux()
        # Only now, since they need Linux and bring dill, which changes `pickle` for everyone.
        from shmreplay.collectors.job import Job
        from shmreplay.collectors.signals import Interrupter
        from shmreplay.collectors.supervisor import Options, Supervisor

        checks.choice("start_method", start_method, "spawn", "forkserver", "fork")
        stall_timeout = checks.seconds("stall_timeout", stall_timeout)
        if stall_timeout == 0:
            raise ValueError("stall_timeout must be above 0, or None for no limit")
        options = Options(
            checks.integer("count", count, 1, MAX_COUNT),
            checks.integer("restarts", restarts, 0),
            start_method,
            int(np.random.SeedSequence(checks.seed(seed)).generate_state(1)[0]),
            stall_timeout,
            _place_of_caller(),
        )
        self._supervisor = supervisor = Supervisor(Job(target, args), options)
        self._interrupter = Interrupter(lambda: supervisor.failure)
        self._cleanup = contextlib.ExitStack()
        self._owner: int | None = None  # The process that entered the block.
        self._has_left = False
        self._place = options.place

    @property
    def pids(self) -> list[int]:
        """The pid of each collector's latest process, by index."""
        return [worker.pid for worker in self._supervisor.workers]

    def reports(self) -> list[dict[str, Any]]:
        """Take what collectors have reported since the last call. It also works after the block.

        Returns:
            One dict for each `collector.report(...)`, oldest first. One that cannot be unpickled
            here is left out, with a warning.
        """
        if self._owner is None:
            warn(f"there are no reports before the start. {_USE_WITH}", RuntimeWarning)
        return self._supervisor.inbox.reports()

    def status(self) -> list[dict[str, Any]]:
        """Say what each collector is doing. It also works after the block.

        Returns:
            A dict for each collector, ready for JSON: its `index`, `pid` and `restarts`, the `rows`
            that it has added over all its restarts, the `idle_seconds` since it last wrote,
            reported or waited in a `RateLimit`, and its `state`. That is `"running"`, `"finished"`
            once its target has returned, or `"stopped"` if it is paused or has ended otherwise.

        Raises:
            RuntimeError: The `with` block has not begun.
        """
        self._require_start()
        return [worker.status() for worker in self._supervisor.workers]

    def join(self, timeout: float | None = None) -> None:
        """Wait until every collector has returned or, after SIGTERM, has ended.

        Args:
            timeout: Seconds to wait, or `None` to wait for ever.

        Raises:
            TimeoutError: Some are still running. They go on.
            CollectorError: One raised an exception, or has no restart left.
            RuntimeError: The `with` block has not begun.
        """
        self._require_start()
        timeout = checks.seconds("timeout", timeout)

        def running() -> list[int]:
            return [worker.index for worker in self._supervisor.workers if not worker.is_over]

        def finished() -> bool:
            self._interrupter.raise_failure()
            return self._has_left or not running()

        try:
            if not waiting.poll(finished, timeout):
                raise TimeoutError(f"collectors {running()} are still running after {timeout} s")
        except CollectorError:
            self._interrupter.failure_was_seen = self._supervisor.failure is not None
            raise

    def __enter__(self) -> "Collectors":
        if self._owner is not None:
            raise RuntimeError("these Collectors have already been started; make new ones")
        self._owner = os.getpid()
        warm_up_writing()
        try:
            with interrupts.deferred():
                self._start()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with interrupts.deferred():
            if self._owner != os.getpid():  # A child that was forked inside the block.
                return
            self._has_left = True
            try:
                self._cleanup.close()  # It undoes `_start`, and so ends the collectors.
            finally:
                exit_is_due = self._interrupter.close()
            self._raise_what_is_due(error, exit_is_due)

    def __del__(self) -> None:
        # Dropped in the very statement that made it, as if that alone started the processes.
        if self._place and self._owner is None and self._place == _place_of_caller():
            warn(f"no collector was started. {_USE_WITH}", RuntimeWarning)

    if not TYPE_CHECKING:  # Which would then accept any attribute.

        def __getattr__(self, name: str) -> NoReturn:
            is_verb = name in ("start", "run", "stop", "close", "terminate", "shutdown")
            hint = f". {_USE_WITH}" if is_verb else ""
            raise AttributeError(f"'Collectors' object has no attribute {name!r}{hint}")

    def _start(self) -> None:
        from multiprocess.util import Finalize

        supervisor, interrupter = self._supervisor, self._interrupter
        run = activity.Run(time.monotonic_ns())

        def tick() -> None:  # In the supervisor's thread.
            run.had_sigterm = supervisor.had_sigterm
            run.has_ended = all(worker.is_over for worker in supervisor.workers)
            interrupter.nudge()

        interrupter.open()
        self._cleanup.enter_context(waiting.alarm(interrupter.raise_in_wait))
        self._cleanup.callback(run.leave)
        activity.runs.add(run)
        # This also runs at interpreter exit, which would otherwise wait for the collectors.
        self._cleanup.callback(Finalize(None, supervisor.stop, exitpriority=0))
        supervisor.start(tick)

    def _raise_what_is_due(self, error: BaseException | None, exit_is_due: bool) -> None:
        """An exit comes first, then the block's own `error`, and then a collector's failure."""
        interrupter = self._interrupter
        # Native code turns an exception from a signal handler into a SystemError.
        wrapped = error.__cause__ if isinstance(error, SystemError) else None
        if isinstance(wrapped, SystemExit):
            raise SystemExit(wrapped.code)
        if exit_is_due and not isinstance(error, SystemExit):
            if isinstance(error, Exception):  # Python shows nothing of a SystemExit's context.
                traceback.print_exception(error)
            interrupter.raise_exit()
        is_unreported = error is None and not interrupter.failure_was_seen
        if is_unreported or isinstance(wrapped, CollectorError):
            interrupter.raise_failure()

    def _require_start(self) -> None:
        if self._owner is None:
            raise RuntimeError(f"the collectors have not started. {_USE_WITH}")


def _place_of_caller() -> tuple[str, int]:
    """The file and line that called the calling method."""
    frame = sys._getframe(1).f_back or sys._getframe(1)
    return frame.f_code.co_filename, frame.f_lineno
