"""Every call that a port to another system must replace.

The numbers are the kernel's, since a Python that was built against old headers lacks their names.
Nothing is looked up at import, so that the package imports on any system.
"""

import contextlib
import ctypes
import errno
import functools
import glob
import mmap
import os
import struct
import sys
from typing import NamedTuple

from shmreplay.errors import ReplayError

if sys.platform != "win32":
    import fcntl

SHARED_MEMORY = "/dev/shm"
HUGE_PAGE = 2 << 20

_O_TMPFILE = 0o20000000  # Without the O_DIRECTORY that belongs to it.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")
_MAP_FIXED = 0x10
_MADV_RANDOM, _MADV_COLLAPSE = 1, 25
_RENAME_NOREPLACE = 1
_SYNC_FILE_RANGE_WRITE = 2


def require_linux() -> None:
    if sys.platform != "linux":
        raise ReplayError(
            f"shmreplay needs Linux's shared memory and file locks, and this is {sys.platform}. "
            "On Windows use WSL 2; elsewhere, a Linux container."
        )


@functools.cache
def _libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    address, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.restype = address
    library.mmap.argtypes = (address, size, integer, integer, integer, ctypes.c_int64)
    library.madvise.argtypes = (address, size, integer)
    library.sync_file_range.argtypes = (integer, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    return library


# Files


def unnamed_flag() -> int:
    """With this flag, opening a folder makes a file in it that has no name."""
    return getattr(os, "O_TMPFILE", _O_TMPFILE | os.O_DIRECTORY)


def path_to(descriptor: int) -> str:
    """A path that opens the same file, even if that has no name."""
    return f"/proc/self/fd/{descriptor}"


def link(descriptor: int, path: str) -> None:
    # Any dir_fd makes this linkat(), which can follow the link in /proc.
    os.link(path_to(descriptor), path, src_dir_fd=descriptor)


def rename_if_free(source: str, path: str) -> bool:
    """False if `path` is taken, or this system cannot do it in one step."""
    rename = getattr(_libc(), "renameat2", None)  # From glibc 2.28 on.
    paths = 0, os.fsencode(source), 0, os.fsencode(path)
    return rename is not None and not rename(*paths, _RENAME_NOREPLACE)


def always_append(descriptor: int) -> None:
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)


def start_writing(descriptor: int) -> None:
    """Have the disk begin on what is written so far, without waiting for it."""
    _libc().sync_file_range(descriptor, 0, 0, _SYNC_FILE_RANGE_WRITE)


# Locks, which belong to an open file description and not to a process


def try_lock(descriptor: int, number: int) -> bool:
    try:
        _request_lock(descriptor, _F_OFD_SETLK, fcntl.F_WRLCK, number)
    except (BlockingIOError, PermissionError):
        return False
    return True


def unlock(descriptor: int, number: int) -> None:
    _request_lock(descriptor, _F_OFD_SETLK, fcntl.F_UNLCK, number)


def is_locked_by_another(descriptor: int, number: int) -> bool:
    return _request_lock(descriptor, _F_OFD_GETLK, fcntl.F_WRLCK, number) != fcntl.F_UNLCK


def _request_lock(descriptor: int, command: int, kind: int, number: int) -> int:
    request = _FLOCK.pack(kind, os.SEEK_SET, number, 1, 0)
    try:
        return _FLOCK.unpack(fcntl.fcntl(descriptor, command, request))[0]
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOLCK, errno.ENOSYS):
            raise
        raise OSError(
            error.errno,
            "shmreplay needs open file description locks, which this file system or sandbox "
            "lacks. Use a local disk, or a gVisor from 2024 or later.",
        ) from None


# Mappings


def map_at(address: int, nbytes: int, descriptor: int) -> None:
    """Map a file, shared, over addresses that the caller has reserved."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if _libc().mmap(address, nbytes, access, flags, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def read_nothing_ahead(address: int, nbytes: int) -> None:
    _libc().madvise(address, nbytes, _MADV_RANDOM)


def make_huge_pages(address: int, nbytes: int) -> bool:
    """Of those that end in this range. Return whether Linux allows it."""
    start, end = (place - place % HUGE_PAGE for place in (address, address + nbytes))
    return start == end or not _libc().madvise(start, end - start, _MADV_COLLAPSE)


# Processes


class Process(NamedTuple):
    is_paused: bool
    group: int
    started: int  # What tells it from a later process with its pid.


def process(pid: int) -> Process | None:
    """`None` once it has died."""
    try:
        with open(f"/proc/{pid}/task/{pid}/stat", "rb") as file:  # qemu-user fakes /proc/PID/stat.
            facts = file.read().rpartition(b")")[2].split()
        state, group, threads, started = facts[0], int(facts[2]), int(facts[17]), int(facts[19])
    except (OSError, IndexError):
        return None
    return None if state in b"ZX" and threads <= 1 else Process(state in b"Tt", group, started)


def start_time(pid: int) -> int | None:
    found = process(pid)
    return found.started if found else None


def children_of(pid: int) -> list[int]:
    """gVisor lists none."""
    children: list[int] = []
    for listing in glob.glob(f"/proc/{pid}/task/*/children"):
        with contextlib.suppress(OSError), open(listing) as file:
            children += map(int, file.read().split())
    return children


def members_of(group: int) -> list[int]:
    try:
        os.killpg(group, 0)
    except OSError:
        return []
    pids = map(int, filter(str.isdigit, os.listdir("/proc")))
    return [pid for pid in pids if (found := process(pid)) and found.group == group]
