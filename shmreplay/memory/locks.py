"""Kernel file locks as proof of life: they go when their process dies, whatever its pid.

Nobody ever blocks on one. A lock belongs to an open file description, which a forked child or a
mapping would keep alive; so each `LockFile` has a description of its own that is never mapped,
and a forked child swaps it for a new one.
"""

import fcntl
import os
import struct
import threading
import weakref

_FLOCK = struct.Struct("hhqqi4x")

_open_files: "weakref.WeakSet[LockFile]" = weakref.WeakSet()
_no_fork = threading.RLock()  # A child must not inherit a description that is not yet listed.


def reopen(descriptor: int) -> int:
    """A new description of the same file, even if that has lost its name."""
    return os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR)


class LockFile:
    """Numbered locks on one file, all released when this object is collected."""

    def __init__(self, descriptor: int) -> None:
        with _no_fork:
            self._descriptor = reopen(descriptor)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
            _open_files.add(self)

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
        return _FLOCK.unpack(fcntl.fcntl(self._descriptor, command, request))[0]

    def _drop_inherited_locks(self) -> None:
        fresh = reopen(self._descriptor)
        os.dup2(fresh, self._descriptor, inheritable=False)
        os.close(fresh)


def _after_fork_in_child() -> None:
    _no_fork.release()
    for file in list(_open_files):
        file._drop_inherited_locks()


os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_after_fork_in_child
)
