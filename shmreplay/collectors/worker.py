"""One process in the life of a collector, as its supervisor sees it."""

import signal
import time
from typing import Any

from multiprocess import resource_tracker

from shmreplay.collectors import board, child, janitor, sigterm
from shmreplay.collectors.collector import Collector
from shmreplay.collectors.job import Job
from shmreplay.support import activity

_STACK_PATIENCE = 1.0  # Seconds for a stalled process to print its stack.
_START_PATIENCE = 5  # A successor may take this many times as long to its first row or report.
_FORK_SERVER_DIED = 255  # The exit code that multiprocess then gives all its children.


class Worker:
    """Only the supervisor's thread changes it. Any thread may call `status`."""

    def __init__(self, context: Any, job: Job, collector: Collector, shared: board.Board) -> None:
        self.index = collector.index
        self.restarts = collector.restarts
        self.exit_code: int | None = None
        self.ended_at = 0.0
        self.stalled_at: float | None = None
        self.given_up = False  # It has ended, and will have no successor.
        self.start_seconds: float | None = None  # To its first output, or to a predecessor's.
        self._launched_at, self._has_output = time.monotonic(), False
        self._words = shared.words[self.index]
        self._words[board.STARTED] = False
        self._output_before = self._output()
        self._last_sign = self._signs(), time.monotonic()
        self.process = context.Process(
            target=child.main,
            args=(job, collector, shared, janitor.identity()),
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

    @property
    def started(self) -> bool:
        return bool(self._words[board.STARTED])

    @property
    def has_finished(self) -> bool:
        return self.exit_code == 0 or bool(self._words[board.RETURNED])

    @property
    def may_have_had_sigterm(self) -> bool:
        return self.exit_code in (sigterm.EXIT_CODE, -signal.SIGTERM, _FORK_SERVER_DIED)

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
            state = "stopped" if janitor.is_paused(self.pid) else "running"
        return {
            "index": self.index,
            "pid": self.pid,
            "state": state,
            "restarts": self.restarts,
            "rows": int(self._words[activity.ROWS]),
            "idle_seconds": time.monotonic() - seen_at if self._signs() == known else 0.0,
        }

    def _output(self) -> int:
        return int(self._words[activity.ROWS] + self._words[board.REPORTS])

    def _signs(self) -> int:
        return self._output() + int(self._words[activity.BEATS])


def fate(exit_code: int) -> str:
    if exit_code in (sigterm.EXIT_CODE, -signal.SIGTERM):
        return "was ended by SIGTERM"
    if exit_code >= 0:
        return f"died with exit code {exit_code}"
    if exit_code == -signal.SIGKILL:
        return "was killed by SIGKILL (perhaps for lack of memory)"
    return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
