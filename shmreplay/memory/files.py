"""Open files, their locks, and files that get their name last."""

import contextlib
import errno
import glob
import io
import os
import secrets
import weakref
from collections.abc import Iterator

from shmreplay.memory import linux
from shmreplay.support import forks

_DRAFT = ".shmreplay-{}.part"
_DRAFT_LOCK = 2**40  # Held by the maker of a draft. No block uses this number.


class OpenFile(io.FileIO):
    """Closed by `close`, by `with`, or else silently when nobody refers to it."""

    __del__ = io.FileIO.close


def open_file(path: str, flags: int, mode: int = 0o600) -> OpenFile:
    access = "r+" if flags & os.O_RDWR else "r"
    return OpenFile(path, access, opener=lambda path, _: os.open(path, flags, mode))


def reopen(file: OpenFile, flags: int = 0) -> OpenFile:
    """A new description of the same file, even if that has lost its name."""
    return open_file(linux.path_to(file.fileno()), os.O_RDWR | flags)


class LockFile:
    """Numbered locks on one file, all released when this object is closed or collected.

    They are proof of life: they go when their process dies, whatever its pid. Nobody ever blocks
    on one. A lock belongs to an open file description, which a forked child or a mapping would keep
    alive. So this has one of its own that is never mapped, and a forked child swaps it for another.
    """

    def __init__(self, file: OpenFile) -> None:
        with forks.held_off:
            self.file = reopen(file)
            _lock_files.add(self)

    def __enter__(self) -> "LockFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with forks.held_off:
            _lock_files.discard(self)
            self.file.close()

    def try_lock(self, number: int) -> bool:
        return linux.try_lock(self.file.fileno(), number)

    def unlock(self, number: int) -> None:
        linux.unlock(self.file.fileno(), number)

    def held_by_another(self, number: int) -> bool:
        return linux.is_locked_by_another(self.file.fileno(), number)


def _drop_inherited_locks() -> None:
    for locks in list(_lock_files):
        with reopen(locks.file) as fresh:
            os.dup2(fresh.fileno(), locks.file.fileno(), inheritable=False)


_lock_files: "weakref.WeakSet[LockFile]" = weakref.WeakSet()
forks.register_at_fork(after_in_child=_drop_inherited_locks)


@contextlib.contextmanager
def unnamed(folder: str, mode: int) -> Iterator[OpenFile]:
    """A file that nobody sees half made and a kill does not leave, until `link` or `replace`."""
    with contextlib.ExitStack() as cleanup:
        try:
            file = cleanup.enter_context(open_file(folder, linux.unnamed_flag() | os.O_RDWR, mode))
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
    draft = _draft_of(file)
    if not (draft and linux.rename_if_free(draft, path)):
        linux.link(file.fileno(), path)


def start_writing(file: OpenFile) -> None:
    """Have the disk begin on what is written so far, without waiting for it."""
    linux.start_writing(file.fileno())


def replace(file: OpenFile, path: str) -> None:
    """Put a file in the place of `path`, so that a crash leaves one of the two, whole."""
    folder = os.path.dirname(path)
    os.fsync(file.fileno())
    is_draft = _draft_of(file)
    draft = is_draft or f"{_draft_name(folder)}.done"  # It has no lock, so it must not be swept.
    try:
        if not is_draft:
            link(file, draft)
        os.replace(draft, path)
    except BaseException:
        _remove(draft)
        raise
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, directory := os.open(folder, os.O_RDONLY))
        os.fsync(directory)  # Not every file system can.


def _draft_of(file: OpenFile) -> str | None:
    has_name = os.fstat(file.fileno()).st_nlink
    return os.readlink(linux.path_to(file.fileno())) if has_name else None


def _draft_name(folder: str) -> str:
    return os.path.join(folder, _DRAFT.format(secrets.token_hex(8)))


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
