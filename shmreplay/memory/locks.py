"""Kernel file locks as proof of life: they go when their process dies, whatever its pid.

Nobody ever blocks on one. A lock belongs to an open file description, which a forked child or a
mapping would keep alive; so each `LockFile` has a description of its own that is never mapped,
and a forked child swaps it for a new one.
"""

import errno
import os
import struct
import sys
import threading
import weakref

from shmreplay.memory.system import OpenFile, reopen
from shmreplay.support.forks import register_at_fork

if sys.platform != "win32":
    import fcntl

_FLOCK = struct.Struct("hhqqi4x")

_open_files: "weakref.WeakSet[LockFile]" = weakref.WeakSet()
_no_fork = threading.RLock()  # A child must not inherit a description that is not yet listed.


class LockFile:
    """Numbered locks on one file, all released when this object is closed or collected."""

    def __init__(self, file: OpenFile) -> None:
        with _no_fork:
            self.file = reopen(file)
            _open_files.add(self)

    def __enter__(self) -> "LockFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with _no_fork:
            _open_files.discard(self)
            self.file.close()

    def try_lock(self, number: int) -> bool:
        try:
            self._request(fcntl.F_OFD_SETLK, fcntl.F_WRLCK, number)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(self, number: int) -> None:
        self._request(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, number)

    def held_by_another(self, number: int) -> bool:
        return self._request(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, number) != fcntl.F_UNLCK

    def _request(self, command: int, kind: int, number: int) -> int:
        request = _FLOCK.pack(kind, os.SEEK_SET, number, 1, 0)
        try:
            return _FLOCK.unpack(fcntl.fcntl(self.file, command, request))[0]
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOLCK, errno.ENOSYS):
                raise
            raise OSError(
                error.errno,
                "shmreplay needs open file description locks, which this file system or sandbox "
                "lacks. Use a local disk, or a gVisor from 2024 or later.",
            ) from None

    def _drop_inherited_locks(self) -> None:
        with reopen(self.file) as fresh:
            os.dup2(fresh.fileno(), self.file.fileno(), inheritable=False)


def _after_fork_in_child() -> None:
    _no_fork.release()
    for file in list(_open_files):
        file._drop_inherited_locks()


register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_after_fork_in_child
)
