"""An unnamed file in memory, shared by a parent and the processes that it starts.

An append never blocks, needs no thread and is kept if the writer dies right after it.
"""

import ctypes
import fcntl
import os
import weakref
from typing import Any

from multiprocess.reduction import DupFd

_CLOSE_ON_EXEC = 1


class MemoryFile:
    """It reaches another process as an argument of that process."""

    def __init__(self, inherited: Any = None) -> None:
        self.descriptor: int = inherited.detach() if inherited else _create()
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.set_inheritable(self.descriptor, False)
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_APPEND)

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryFile, (DupFd(self.descriptor),)

    def size(self) -> int:
        return os.lseek(self.descriptor, 0, os.SEEK_END)

    def append(self, data: bytes) -> None:
        unwritten = memoryview(data)
        while unwritten:  # One write, which others cannot interleave, for anything under 2 GiB.
            unwritten = unwritten[os.write(self.descriptor, unwritten) :]

    def read(self, start: int, stop: int) -> bytes:
        data = b""
        while start < stop and (part := os.pread(self.descriptor, stop - start, start)):
            data, start = data + part, start + len(part)
        return data

    def empty(self) -> None:
        os.ftruncate(self.descriptor, 0)


def _create() -> int:
    """Through the C library, because conda's builds of Python have no `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"shmreplay-mail", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
