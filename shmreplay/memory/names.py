"""Blocks by name: where their files are, who may open them, and when a name is dead.

A name is live while its creator holds `CREATOR_LOCK`, or for good if the block is persistent.
"""

import contextlib
import errno
import os
import secrets
import stat
import time

from shmreplay.errors import FormatError
from shmreplay.memory import files, header
from shmreplay.memory.files import LockFile, OpenFile, open_file
from shmreplay.memory.linux import SHARED_MEMORY, require_linux
from shmreplay.support.text import printable

PREFIX = "shmreplay."
MAX_NAME_BYTES = 200

CREATOR_LOCK = 0
REMOVAL_LOCK = 1
FIRST_FREE_LOCK = 2

_DYING_SECONDS = 3.0

Directory = str | os.PathLike[str] | None


def new_name() -> str:
    return f"{os.getpid()}-{secrets.token_hex(6)}"


def resolve(directory: Directory) -> str:
    require_linux()
    if directory is None:
        return SHARED_MEMORY
    return os.path.abspath(os.path.expanduser(os.fsdecode(directory)))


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


def open_own(path: str) -> OpenFile:
    """Open a block's file, unless somebody else could have put it there or could change it."""
    remedy = "Remove it or choose another name."
    shown = printable(path)
    try:
        file = open_file(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.EISDIR, errno.ENXIO):
            raise PermissionError(f"{shown} is a symlink or not a regular file. {remedy}") from None
        raise
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode):
        problem = f"{shown} is not a regular file. {remedy}"
    elif status.st_uid != os.geteuid():
        problem = f"{shown} belongs to another user, uid {status.st_uid}. {remedy}"
    elif status.st_mode & 0o022:
        problem = f"other users can write to {shown}. Give it mode 0600."
    else:
        return file
    file.close()
    raise PermissionError(problem)


def is_dead(block_header: header.Header, locks: LockFile) -> bool:
    return not block_header.persist and not locks.held_by_another(CREATOR_LOCK)


def unlink_if_same(path: str, file: os.stat_result) -> bool:
    """Remove the name of a file that is open, unless it has since gone to another block."""
    with contextlib.suppress(FileNotFoundError):
        if os.path.samestat(os.lstat(path), file):
            os.unlink(path)
            return True
    return False


def unlink_if_token(path: str, file: os.stat_result, token: str) -> None:
    """The same for a file that may be long gone, so that another may have its inode."""
    if token_at(path) == token:
        unlink_if_same(path, file)


def token_at(path: str) -> str | None:
    """That of the block which has this name now, if there is one that can be read."""
    with contextlib.suppress(OSError, FormatError), open_own(path) as file:
        return header.read(file, path).token
    return None


def remove_if_dead(path: str) -> bool:
    """Remove a block whose creator was killed. Anything not understood is left alone."""
    with contextlib.suppress(OSError, FormatError), open_own(path) as file, LockFile(file) as locks:
        # The lock stops a second remover from taking a name that has just been reused.
        if is_dead(header.read(file, path), locks) and locks.try_lock(REMOVAL_LOCK):
            return unlink_if_same(path, os.fstat(file.fileno()))
    return False


def remove_left_behind(paths: list[str]) -> None:
    """The watcher's call. A dying process may wake it a moment before it lets go of its locks."""

    def are_gone() -> bool:
        paths[:] = [path for path in paths if os.path.lexists(path) and not remove_if_dead(path)]
        return not paths

    deadline = time.monotonic() + _DYING_SECONDS
    while not are_gone() and time.monotonic() < deadline:
        time.sleep(0.1)


def remove_dead(directory: Directory) -> list[str]:
    """Remove the dead blocks of a directory, also half-made ones, and return their names."""
    folder = resolve(directory)
    names = list_names(folder) if os.access(folder, os.R_OK) else []
    dead = [name for name in names if remove_if_dead(os.path.join(folder, PREFIX + name))]
    return dead + files.remove_drafts(folder)
