"""Other processes: new interpreters, forked children to kill or pause, and waiting for them."""

import ctypes
import mmap
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import traceback

import numpy as np

PATIENCE = 90

_libc = ctypes.CDLL(None, use_errno=True)

_PR_SET_PDEATHSIG = 1


def shared_array(count, dtype=np.int64):
    """Zeros that this process shares with the children it forks later."""
    return np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize), dtype)


def wait_until(ready, what="a condition"):
    """Return the first true result of `ready()`."""
    deadline, pause = time.monotonic() + PATIENCE, 0.0002
    while not (result := ready()):
        assert time.monotonic() < deadline, f"hang: still waiting for {what}"
        time.sleep(pause)
        pause = min(1.1 * pause, 0.02)
    return result


def python(source, *arguments, prefix=()):
    """The command line that runs `source` in a new interpreter."""
    return [*prefix, sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]


def with_small_shm(size):
    """A prefix for a command that gets a /dev/shm of its own, or `None` if that cannot be had."""
    mount = f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    return prefix if shutil.which("unshare") and not run([*prefix, "true"]).returncode else None


def run(command):
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)


class Child:
    """Runs `target(*args)` in a fork, which outlives neither the `with` block nor its parent."""

    def __init__(self, target, *args):
        self.exit_code = None
        self.pid = os.fork()
        if not self.pid:
            try:
                _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
                target(*args)
                os._exit(0)
            except BaseException:
                os.write(2, traceback.format_exc().encode())
            finally:
                os._exit(1)

    def is_running(self):
        self._poll(0)
        return self.exit_code is None

    def pause(self):
        assert self.is_running(), f"the child ended with code {self.exit_code}"
        os.kill(self.pid, signal.SIGSTOP)
        wait_until(lambda: self._poll(os.WUNTRACED), "a child to stop")
        assert self.exit_code is None, f"the child ended with code {self.exit_code}"

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        if self.is_running():
            os.kill(self.pid, signal.SIGKILL)
        self.join()

    def join(self):
        wait_until(lambda: not self.is_running(), "a child to end")
        return self.exit_code

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        assert self.exit_code in (0, -signal.SIGKILL), f"the child ended with code {self.exit_code}"

    def _poll(self, options):
        """Whether the child has ended, or has done what `options` asks about."""
        if self.exit_code is not None:
            return True
        pid, status = os.waitpid(self.pid, os.WNOHANG | options)
        if pid:
            self._note(status)
        return bool(pid)

    def _note(self, status):
        if not os.WIFSTOPPED(status):
            self.exit_code = os.waitstatus_to_exitcode(status)
