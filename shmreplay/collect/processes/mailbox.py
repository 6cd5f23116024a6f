"""One-way messages through an unnamed file in memory.

An append never blocks, needs no thread and is kept if the sender dies right after it. Each process
has its own mailbox, so a message cut short by a kill is the last one there, and is never delivered.
"""

import ctypes
import fcntl
import mmap
import os
import struct
import time
import weakref
from typing import Any, NamedTuple

from multiprocess.reduction import DupFd

_PREFIX = struct.Struct("<qq")  # When it was posted, and its length.
_STAT_BLOCK = 512
_CLOSE_ON_EXEC = 1


def _memory_file() -> int:
    """Through the C library, because conda's builds of Python have no `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"shmreplay-mail", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Message(NamedTuple):
    posted: int
    body: bytes


class Mailbox:
    """It reaches another process as an argument of that process."""

    def __init__(self, inherited: Any = None) -> None:
        self._descriptor = inherited.detach() if inherited else _memory_file()
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        os.set_inheritable(self._descriptor, False)
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_APPEND)
        self._collected = 0
        self._freed = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Mailbox, (DupFd(self._descriptor),)

    def post(self, body: bytes) -> None:
        unwritten = memoryview(_PREFIX.pack(time.monotonic_ns(), len(body)) + body)
        while unwritten:  # One write, which threads cannot interleave, for anything under 2 GiB.
            unwritten = unwritten[os.write(self._descriptor, unwritten) :]

    def backlog(self) -> int:
        """The bytes of memory that uncollected messages take, to within a page or two."""
        return os.fstat(self._descriptor).st_blocks * _STAT_BLOCK

    def collect(self) -> list[Message]:
        """The whole messages that came since the last call, whose memory is given back."""
        size = os.fstat(self._descriptor).st_size
        if size == self._collected:
            return []
        messages = []
        with mmap.mmap(self._descriptor, size - self._freed, offset=self._freed) as memory:
            position = self._collected - self._freed
            while (start := position + _PREFIX.size) <= len(memory):
                posted, length = _PREFIX.unpack(memory[position:start])
                if start + length > len(memory):
                    break
                position = start + length
                messages.append(Message(posted, memory[start:position]))
            self._collected = self._freed + position
            if whole_pages := position - position % mmap.PAGESIZE:
                memory.madvise(mmap.MADV_REMOVE, 0, whole_pages)
                self._freed += whole_pages
        return messages
