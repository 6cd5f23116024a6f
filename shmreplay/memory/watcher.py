"""One small process that cleans up after this one is killed: `atexit` for SIGKILL.

It sleeps on a socket whose other end only this process has, and so wakes when this process ends
in any way. It then makes the calls that are still registered, and exits. It has no site-packages,
so the modules of those calls may import only the standard library.
"""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Callable

from shmreplay.support import forks

Cleanup = Callable[[list[str]], None]

_MAIN = os.path.join(os.path.dirname(os.path.abspath(__file__)), "watcher_main.py")
_PATIENCE = 1.0  # Seconds to wait for a watcher that takes no more orders.

_connection: socket.socket | None = None


def register(cleanup: Cleanup, argument: str) -> None:
    """Have `cleanup` called once this process has ended, with a list of all its arguments."""
    with forks.held_off, contextlib.suppress(OSError):  # The program can run without a watcher.
        if not _send("add", cleanup, argument):
            _start()
            _send("add", cleanup, argument)


def unregister(cleanup: Cleanup, argument: str) -> None:
    with contextlib.suppress(OSError):
        _send("discard", cleanup, argument)


def _send(verb: str, cleanup: Cleanup, argument: str) -> bool:
    """Return whether there is a watcher."""
    order = os.fsencode(f"{verb} {cleanup.__module__} {cleanup.__name__} {argument}")
    try:
        return _connection is not None and bool(_connection.send(order, socket.MSG_NOSIGNAL))
    except ConnectionError:
        return False


def _start() -> None:
    global _connection
    if not sys.executable or getattr(sys, "frozen", False):  # It would start the program again.
        return
    if os.getpid() == 1:  # It would be this process's child, and be killed with the container.
        return
    _disconnect()
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        _connection = _Connection(fileno=ours.detach())
        _connection.settimeout(_PATIENCE)
        subprocess.run(
            [sys.executable, "-I", "-S", "-B", _MAIN],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )


class _Connection(socket.socket):
    def __del__(self) -> None:
        """Without a `ResourceWarning`: it is meant to be open until the process ends."""


def _disconnect() -> None:
    global _connection
    if _connection is not None:
        _connection.close()
    _connection = None


forks.register_at_fork(after_in_child=_disconnect)
