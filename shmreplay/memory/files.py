"""Files that get their name last, so that nobody sees one half made and a kill leaves none."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator


@contextlib.contextmanager
def unnamed(folder: str, mode: int) -> Iterator[int]:
    with contextlib.ExitStack() as cleanup:
        try:
            descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
                raise
            # This file system has no unnamed files, so use a name that nobody looks for.
            stand_in = _hidden_name(folder)
            descriptor = os.open(stand_in, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode)
            cleanup.callback(_remove, stand_in)
        cleanup.callback(os.close, descriptor)
        yield descriptor


def link(descriptor: int, path: str) -> None:
    """Give a file the absolute `path`, or raise `FileExistsError`."""
    # Any dir_fd makes this linkat(), which can follow the link.
    os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


def replace(descriptor: int, path: str) -> None:
    """Put a file in the place of `path`, so that a crash leaves one of the two, whole."""
    folder = os.path.dirname(path)
    os.fsync(descriptor)
    if os.fstat(descriptor).st_nlink:  # A stand-in, perhaps where there are no hard links.
        hidden = os.readlink(f"/proc/self/fd/{descriptor}")
    else:
        link(descriptor, hidden := _hidden_name(folder))
    try:
        os.replace(hidden, path)
    finally:
        _remove(hidden)
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:  # Not all can do this.
        directory = os.open(folder, os.O_RDONLY)
        cleanup.callback(os.close, directory)
        os.fsync(directory)


def _hidden_name(folder: str) -> str:
    return os.path.join(folder, f".shmreplay-{secrets.token_hex(8)}.tmp")


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
