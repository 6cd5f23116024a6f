"""Forked children to kill, pause, or stop at a chosen machine instruction."""

import ctypes
import mmap
import os
import platform
import signal
import time
import traceback
from inspect import getmembers, ismodule
from pathlib import Path

import numpy as np

from shmreplay import kernels
from shmreplay.kernels.jit import Kernel

PATIENCE = 60.0

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_long] * 4
_libc.ptrace.restype = ctypes.c_long

_PR_SET_PDEATHSIG = 1
_TRACE_ME, _PEEK_TEXT, _PEEK_USER, _POKE_TEXT, _POKE_USER, _CONTINUE, _STEP = 0, 1, 3, 4, 6, 7, 9
_INSTRUCTION_POINTER, _STACK_POINTER, _BREAKPOINT = 128, 152, 0xCC  # On x86-64.


def shared_array(count, dtype=np.int64):
    """Zeros that this process shares with the children it forks later."""
    return np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize), dtype)


def wait_until(ready, what):
    deadline = time.monotonic() + PATIENCE
    while not ready():
        assert time.monotonic() < deadline, f"hang: still waiting for {what}"
        time.sleep(0.0002)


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


def can_step():
    if platform.machine() != "x86_64":
        return False
    with Child(lambda: os._exit(0) if _libc.ptrace(_TRACE_ME, 0, 0, 0) else _stop()) as child:
        wait_until(lambda: child._poll(os.WUNTRACED), "a child to stop")
        return child.exit_code is None


def _stop():
    signal.raise_signal(signal.SIGSTOP)


def _kernel_entries():
    entry_of = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.py_object)(
        ("PyCFunction_GetFunction", ctypes.pythonapi)
    )
    members = (x for _, module in getmembers(kernels, ismodule) for x in vars(module).values())
    return {entry_of(member.run) for member in members if isinstance(member, Kernel)}


class Stepped(Child):
    """A child that repeats `call()`, then `afterwards(result)`, under a debugger's control.

    Its waits block, for speed; the test's own timeout bounds them.
    """

    def __init__(self, call, afterwards=lambda result: None):
        def repeat():
            _libc.ptrace(_TRACE_ME, 0, 0, 0)
            while True:
                _stop()
                result = call()
                _stop()
                afterwards(result)

        self._entries = _kernel_entries()  # Before the fork, so that the child's are the same.
        super().__init__(repeat)
        self._wait()
        for _ in range(3):  # The first calls set up the handle.
            self.call()

    def call(self):
        self._run(_CONTINUE)
        self._run(_CONTINUE)

    def steps(self):
        """Make one call, and yield the address of each instruction that runs inside a kernel."""
        while self._run_to(self._entries):
            stack = self._ptrace(_PEEK_USER, _STACK_POINTER)
            while self._ptrace(_PEEK_USER, _STACK_POINTER) <= stack:
                yield self._ptrace(_PEEK_USER, _INSTRUCTION_POINTER)
                self._run(_STEP)

    def pauses(self):
        """For each instruction of the kernels in a call: make a call, and yield stopped there.

        What is yielded finishes that call.
        """
        seen = dict.fromkeys(self.steps())
        compiled = self._compiled_code()
        addresses = [x for x in seen if any(x in span for span in compiled)]
        reached = 0
        for address in addresses:
            self.call()  # Undisturbed, so that the next takes its usual path.
            if self._run_to([address]):
                reached += 1
                yield self.call
        assert reached > max(100, len(addresses) // 2), f"only {reached} instructions were reached"

    def _run_to(self, addresses):
        """Stop before one of these instructions, or else finish the call and return False."""
        originals = {address: self._ptrace(_PEEK_TEXT, address) for address in addresses}
        for address, word in originals.items():
            self._ptrace(_POKE_TEXT, address, word & ~0xFF | _BREAKPOINT)
        hit = self._run(_CONTINUE) == signal.SIGTRAP
        for address, word in originals.items():
            self._ptrace(_POKE_TEXT, address, word)
        if hit:
            after = self._ptrace(_PEEK_USER, _INSTRUCTION_POINTER)
            self._ptrace(_POKE_USER, _INSTRUCTION_POINTER, after - 1)
        else:
            self._run(_CONTINUE)
        return hit

    def _compiled_code(self):
        """The executable memory that no file backs."""
        mappings = map(str.split, Path(f"/proc/{self.pid}/maps").read_text().splitlines())
        spans = [words[0] for words in mappings if "x" in words[1] and len(words) == 5]
        return [range(*(int(end, 16) for end in span.split("-"))) for span in spans]

    def _run(self, request):
        self._ptrace(request)
        return self._wait()

    def _wait(self):
        _, status = os.waitpid(self.pid, 0)
        self._note(status)
        assert self.exit_code is None, f"the child ended with code {self.exit_code}"
        reason = signal.Signals(os.WSTOPSIG(status))
        assert reason in (signal.SIGSTOP, signal.SIGTRAP), f"the child got {reason.name}"
        return reason

    def _ptrace(self, request, address=0, value=0):
        ctypes.set_errno(0)
        result = _libc.ptrace(request, self.pid, address, value)
        if code := ctypes.get_errno():
            raise OSError(code, os.strerror(code))
        return result
