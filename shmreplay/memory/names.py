"""Blocks by name: where their files are, who may open them, and when a name is dead.

A name is live while its creator holds `CREATOR_LOCK`, or for good if the block is persistent.
"""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator

from shmreplay.errors import FormatError
from shmreplay.memory import header
from shmreplay.memory.locks import LockFile

SHARED_MEMORY = "/dev/shm"
PREFIX = "shmreplay."
MAX_NAME_BYTES = 200

CREATOR_LOCK = 0
REMOVAL_LOCK = 1
FIRST_FREE_LOCK = 2

Directory = str | os.PathLike[str] | None


def new_name() -> str:
    return f"{os.getpid()}-{secrets.token_hex(6)}"


def resolve(directory: Directory) -> str:
    return SHARED_MEMORY if directory is None else os.path.abspath(os.path.expanduser(directory))


def path_of(name: str, directory: Directory) -> str:
    valid = isinstance(name, str) and name.isprintable() and name.strip(".") and "/" not in name
    if not valid or len(name.encode()) > MAX_NAME_BYTES:
        raise ValueError(
            f"name must be a string of 1 to {MAX_NAME_BYTES} printable bytes without a slash, got "
            f"{name!r}. To put the block somewhere else, pass directory=."
        )
    return os.path.join(resolve(directory), PREFIX + name)


def list_names(directory: Directory) -> list[str]:
    """The name of every block file in a directory, be it live, dead or damaged."""
    files = sorted(os.listdir(resolve(directory)))
    return [file.removeprefix(PREFIX) for file in files if file.startswith(PREFIX)]


@contextlib.contextmanager
def open_own(path: str) -> Iterator[int]:
    """Open a block's file, unless somebody else could have put it there or could change it."""
    remedy = "Remove it or choose another name."
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.EISDIR, errno.ENXIO):
            raise PermissionError(f"{path} is a symlink or not a regular file. {remedy}") from None
        raise
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise PermissionError(f"{path} is not a regular file. {remedy}")
        if status.st_uid != os.geteuid():
            raise PermissionError(f"{path} belongs to another user, uid {status.st_uid}. {remedy}")
        if status.st_mode & 0o022:
            raise PermissionError(f"other users can write to {path}. Give it mode 0600.")
        yield descriptor
    finally:
        os.close(descriptor)


def is_dead(block_header: header.Header, locks: LockFile) -> bool:
    return not block_header.persist and not locks.held_by_another(CREATOR_LOCK)


def unlink_if_same(path: str, file: os.stat_result) -> bool:
    """Remove a name, unless it has since gone to another block."""
    with contextlib.suppress(FileNotFoundError):
        if os.path.samestat(os.lstat(path), file):
            os.unlink(path)
            return True
    return False


def remove_if_dead(path: str) -> bool:
    """Remove a block whose creator was killed. Anything not understood is left alone."""
    with contextlib.suppress(OSError, FormatError), open_own(path) as descriptor:
        locks = LockFile(descriptor)
        # The lock stops a second remover from taking a name that has just been reused.
        if is_dead(header.read(descriptor, path), locks) and locks.try_lock(REMOVAL_LOCK):
            return unlink_if_same(path, os.fstat(descriptor))
    return False


def remove_dead(directory: Directory) -> list[str]:
    """Remove the dead blocks of a directory and return their names."""
    folder = resolve(directory)
    names = list_names(folder) if os.access(folder, os.R_OK) else []
    return [name for name in names if remove_if_dead(os.path.join(folder, PREFIX + name))]
