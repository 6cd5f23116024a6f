"""Linux's calls, looked up at first use so that the package imports on any system."""

import ctypes
import functools
import os
import select
import sys
from collections.abc import Callable
from typing import Any, Protocol

from shmreplay.errors import ReplayError


class OpenFile(Protocol):
    """A descriptor that is closed by `close`, by `with`, or else when nobody refers to it."""

    def fileno(self) -> int: ...
    def close(self) -> None: ...
    def __enter__(self) -> "OpenFile": ...
    def __exit__(self, kind: Any, error: Any, trace: Any, /) -> None: ...


def require_linux() -> None:
    if sys.platform != "linux":
        raise ReplayError(
            f"shmreplay needs Linux's shared memory and file locks, and this is {sys.platform}. "
            "On Windows use WSL 2; elsewhere, a Linux container."
        )


def open_file(path: str, flags: int, mode: int = 0o600) -> OpenFile:
    """`os.open`, with no moment at which Ctrl-C could lose the descriptor."""
    # `epoll` is the one owner written in C that takes any descriptor, a folder's too, and `map`
    # hands it over without running a line of Python.
    own: Callable[[int], OpenFile] = select.epoll.fromfd
    return next(map(own, map(os.open, [path], [flags], [mode])))


def reopen(file: OpenFile, flags: int = 0) -> OpenFile:
    """A new description of the same file, even if that has lost its name."""
    return open_file(f"/proc/self/fd/{file.fileno()}", os.O_RDWR | flags)


@functools.cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    address, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.restype = address
    library.mmap.argtypes = (address, size, integer, integer, integer, ctypes.c_int64)
    library.madvise.argtypes = (address, size, integer)
    library.sync_file_range.argtypes = (integer, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    return library
