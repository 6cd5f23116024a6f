"""Files that get their name last, so that nobody sees one half made and a kill leaves none."""

import contextlib
import errno
import glob
import os
import secrets
from collections.abc import Iterator

from shmreplay.memory.locks import LockFile
from shmreplay.memory.system import OpenFile, libc, open_file

_DRAFT = ".shmreplay-{}.part"
_DRAFT_LOCK = 2**40  # Held by the maker of a draft. No block uses this number.
_START_WRITING = 2
_NO_REPLACE = 1


@contextlib.contextmanager
def unnamed(folder: str, mode: int) -> Iterator[OpenFile]:
    with contextlib.ExitStack() as cleanup:
        try:
            file = cleanup.enter_context(open_file(folder, os.O_TMPFILE | os.O_RDWR, mode))
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
                raise
            file = _draft(folder, mode, cleanup)
        yield file


def _draft(folder: str, mode: int, cleanup: contextlib.ExitStack) -> OpenFile:
    """Where a file system has no unnamed files: a hidden one, locked for as long as it is used."""
    remove_drafts(folder)
    while True:
        path = _draft_name(folder)
        cleanup.callback(_remove, path)
        file = cleanup.enter_context(open_file(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode))
        try:
            locked = cleanup.enter_context(LockFile(file)).try_lock(_DRAFT_LOCK)
        except OSError:  # No locks here either, so nobody will remove it.
            return file
        if locked and os.path.lexists(path):  # Else `remove_drafts` came before the lock.
            return file


def remove_drafts(folder: str) -> list[str]:
    """Remove the drafts whose maker was killed, and return their names."""
    removed = []
    for name in glob.glob(_DRAFT.format("*"), root_dir=folder):
        path, flags = os.path.join(folder, name), os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
        with contextlib.suppress(OSError), open_file(path, flags) as file, LockFile(file) as locks:
            if os.fstat(file.fileno()).st_uid == os.geteuid() and locks.try_lock(_DRAFT_LOCK):
                os.unlink(path)
                removed.append(name)
    return removed


def link(file: OpenFile, path: str) -> None:
    """Give a file the absolute `path`, or raise `FileExistsError`."""
    # gVisor keeps the locks of a file's hard links apart, so a draft is renamed where that works.
    draft, target = _draft_of(file), os.fsencode(path)
    if draft and not libc().renameat2(0, os.fsencode(draft), 0, target, _NO_REPLACE):
        return
    # Any dir_fd makes this linkat(), which can follow the link.
    os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())


def start_writing(file: OpenFile) -> None:
    """Have the disk begin on what is written so far, without waiting for it."""
    libc().sync_file_range(file.fileno(), 0, 0, _START_WRITING)


def replace(file: OpenFile, path: str, keep_as: str | None = None) -> None:
    """Put a file in the place of `path`, so that a crash leaves one of the two, whole.

    With `keep_as`, the file that was there gets that name.
    """
    folder = os.path.dirname(path)
    os.fsync(file.fileno())
    is_draft = _draft_of(file)
    draft = is_draft or f"{_draft_name(folder)}.done"  # It has no lock, so it must not be swept.
    try:
        if not is_draft:
            link(file, draft)
        if keep_as:
            _remove(keep_as)
            try:
                os.link(path, keep_as)  # So that `path` is never missing.
            except OSError:
                os.replace(path, keep_as)
        os.replace(draft, path)
    except BaseException:
        _remove(draft)
        raise
    with contextlib.suppress(OSError), open_file(folder, os.O_RDONLY) as directory:
        os.fsync(directory.fileno())  # Not every file system can.


def _draft_of(file: OpenFile) -> str | None:
    has_name = os.fstat(file.fileno()).st_nlink
    return os.readlink(f"/proc/self/fd/{file.fileno()}") if has_name else None


def _draft_name(folder: str) -> str:
    return os.path.join(folder, _DRAFT.format(secrets.token_hex(8)))


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
