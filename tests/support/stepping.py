"""A child that is stopped at a chosen machine instruction of a kernel."""

import ctypes
import os
import platform
import signal
from pathlib import Path

from shmreplay import kernels
from shmreplay.kernels.jit import Kernel
from support.processes import Child, wait_until

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_long] * 4
_libc.ptrace.restype = ctypes.c_long

_TRACE_ME, _PEEK_TEXT, _PEEK_USER, _POKE_TEXT, _POKE_USER, _CONTINUE, _STEP = 0, 1, 3, 4, 6, 7, 9
_INSTRUCTION_POINTER, _STACK_POINTER, _BREAKPOINT = 128, 152, 0xCC  # On x86-64.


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
    # In the tests `run` is Numba's dispatcher, which calls the same code.
    every = (each for each in kernels.everything() if isinstance(each, Kernel))
    return {entry_of(each.run.get_overload(each.arguments)) for each in every}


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

    def pauses(self, before=lambda: None):
        """For each instruction of the kernels in a call: make a call, and yield stopped there.

        What is yielded finishes that call. `before()` runs ahead of it.
        """
        before()
        seen = dict.fromkeys(self.steps())
        compiled = self._compiled_code()
        addresses = [x for x in seen if any(x in span for span in compiled)]
        reached = 0
        for address in addresses:
            self.call()  # Undisturbed, so that the next takes its usual path.
            before()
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
