"""One named block: a checked header and a zeroed body, mapped into this process."""

import contextlib
import errno
import mmap
import os
import secrets
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from shmreplay.errors import FormatError, ReplayError
from shmreplay.memory import files, header, linux, names, room, watcher
from shmreplay.memory.files import LockFile, OpenFile, reopen
from shmreplay.memory.linux import HUGE_PAGE
from shmreplay.support import activity, text, waiting
from shmreplay.support.arrays import address_of

CHECK_INTERVAL = 0.5  # Seconds between a writer's looks at the name.
# How long a dead name may stay while another process is removing it.
_REMOVAL_PATIENCE = 0.1
# Even a load, which may use `room`'s reserve, leaves this: the last pages call the OOM killer.
_MEMORY_LEFT_FREE = 32 << 20
_FULL = (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT, errno.EFBIG)


class Block:
    """The locks go when this object does; the pages, when the last view of `body` does."""

    def __init__(self, file: OpenFile, name: str, path: str, kind: str) -> None:
        self.name = name
        self.path = path
        self.directory = os.path.dirname(path)
        self.header = header.read(file, path)
        if self.header.kind != kind:
            raise FormatError(f"{name!r} names a {self.header.kind} block, not a {kind} block")
        self.file = os.fstat(file.fileno())
        self.in_memory = room.is_in_memory(self.directory)
        self.locks = LockFile(file)
        self.body = self.map_body(self.header.body_bytes)
        self.next_check = 0.0  # When `check_in_use` is due, as `time.monotonic` counts.
        self._creator_pid: int | None = None
        self._made_by_import = False

    @property
    def nbytes(self) -> int:
        return os.fstat(self.locks.file.fileno()).st_size

    def map_body(self, nbytes: int, scattered: bool = False) -> np.ndarray:
        """Another mapping of the body, which may reach past the file's present end."""
        with reopen(self.locks.file) as file:
            whole = _map(file, self.header.body_offset + nbytes)
        if scattered:  # A page that is read from disk then brings no megabytes of neighbours.
            linux.read_nothing_ahead(address_of(whole), len(whole))
        return whole[self.header.body_offset :]

    def grow(self, body: np.ndarray, nbytes: int) -> None:
        """Append zeros, as far as there is room. `body` is a mapping that reaches that far.

        Appending overwrites nothing, so any number of processes may do it, or die in it.
        """
        if self.in_memory and room.free_memory() < nbytes + _MEMORY_LEFT_FREE:
            return
        before = self.nbytes
        try:
            with reopen(self.locks.file, os.O_APPEND) as file:
                written = os.write(file.fileno(), bytes(nbytes))
        except OSError as error:
            if error.errno not in _FULL:
                raise
            return
        if self.in_memory:
            linux.make_huge_pages(address_of(body) + before - self.header.body_offset, written)

    @classmethod
    def create(
        cls,
        kind: str,
        settings: dict[str, Any],
        body_bytes: int,
        fill: Callable[["Block"], None],
        *,
        name: str | None = None,
        directory: names.Directory = None,
        persist: bool = False,
        version: int = 1,
        smaller: str = "",
    ) -> "Block":
        """Reserve every page, let `fill` write the body, and only then give the block its name."""
        name = names.new_name() if name is None else name
        path = names.path_of(name, directory)
        folder = os.path.dirname(path)
        if os.path.lexists(folder) and not os.path.isdir(folder):
            raise NotADirectoryError(
                f"directory must be a folder, and {text.printable(folder)} is not one"
            )
        os.makedirs(folder, exist_ok=True)
        for swept in {folder, linux.SHARED_MEMORY}:
            names.remove_dead(swept)
        if not waiting.poll(lambda: not os.path.lexists(path), _REMOVAL_PATIENCE):
            raise _name_taken(name, path)
        room.require_room(folder, body_bytes + header.PAGE, smaller)
        settings = {**settings, "token": secrets.token_hex(16)}
        encoded = header.encode(kind, bool(persist), settings, body_bytes, version)
        with files.unnamed(folder, 0o600) as file:
            if not _reserve(file, folder, encoded, body_bytes):
                raise room.no_room(folder, len(encoded) + body_bytes, smaller)
            block = cls(file, name, path, kind)
            block.locks.try_lock(names.CREATOR_LOCK)
            block._creator_pid = os.getpid()
            block._made_by_import = activity.is_repeating_imports()
            fill(block)
            if not persist:
                watcher.register(names.remove_left_behind, path)
            try:
                files.link(file, path)
            except FileExistsError:
                raise _name_taken(name, path) from None
        return block

    @classmethod
    def attach(
        cls, kind: str, name: str, directory: names.Directory = None, timeout: float | None = 0.0
    ) -> "Block":
        path = names.path_of(name, directory)
        found: list[Block] = []

        def look() -> bool:
            with contextlib.suppress(FileNotFoundError), names.open_own(path) as file:
                block = cls(file, name, path, kind)
                if not names.is_dead(block.header, block.locks):
                    found.append(block)
            return bool(found)

        if not waiting.poll(look, timeout):
            raise FileNotFoundError(
                f"no {kind} block named {name!r} is in {text.printable(os.path.dirname(path))}. "
                "Its creator must be running and have it open, unless it has persist=True."
            )
        return found.pop()

    def release_name(self) -> None:
        """Remove the name if it lives by this object: created here, and not persistent."""
        if self._creator_pid == os.getpid() and not self.header.persist:
            names.unlink_if_same(self.path, self.file)
            if not os.path.lexists(self.path):  # Else a later block may be registered under it.
                watcher.unregister(names.remove_left_behind, self.path)

    def check_in_use(self) -> None:
        """Refuse a write that its readers would never see, since they have another block."""
        if self._made_by_import:
            if activity.is_repeating_imports():  # The parent makes these writes to its own.
                return
            self.check_not_made_by_import()
        if names.token_at(self.path) not in (None, self.header.token):
            raise ReplayError(
                f"the name {self.name!r} now belongs to a new {self.header.kind}, and this handle "
                "is of the old one, so nothing was written. Attach again, or if both are meant to "
                "be in use, give them different names."
            )
        self.next_check = time.monotonic() + CHECK_INTERVAL

    def check_not_made_by_import(self) -> None:
        if self._made_by_import and not activity.is_repeating_imports():
            raise ReplayError(
                f"this process made its own {self.header.kind} when it imported the script, and "
                'its parent has another. Create it under `if __name__ == "__main__":` and pass it '
                "in args. If each process is to have its own, create it inside a function."
            )


class _Pages:
    """A file's pages, which stay mapped for as long as any array that views them lives.

    Python's own `mmap` cannot align to a huge page, and keeps a descriptor per mapping. So it only
    reserves the addresses, and the file is mapped over them.
    """

    def __init__(self, file: OpenFile, nbytes: int) -> None:
        self._reserved = mmap.mmap(-1, nbytes + HUGE_PAGE, mmap.MAP_PRIVATE, 0)
        start = address_of(np.frombuffer(self._reserved, np.uint8))
        address = start + -start % HUGE_PAGE
        linux.map_at(address, nbytes, file.fileno())
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }


def _map(file: OpenFile, nbytes: int) -> np.ndarray:
    try:
        return np.asarray(_Pages(file, nbytes))
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        raise MemoryError(
            f"the block needs {nbytes / 2**20:,.0f} MiB of addresses, and this process may not "
            "have that many. Raise its limit on virtual memory (ulimit -v)."
        ) from None


def _prefer_huge_pages(file: OpenFile, nbytes: int) -> None:
    """Back a new, sparse block with huge pages where Linux allows: random reads miss less."""
    memory = _map(file, nbytes)
    for offset in range(0, nbytes - HUGE_PAGE + 1, HUGE_PAGE):
        os.pwrite(file.fileno(), b"\0", offset)  # Only a range that has a page can be made huge.
        if not linux.make_huge_pages(address_of(memory) + offset, HUGE_PAGE):
            return


def _reserve(file: OpenFile, folder: str, encoded_header: bytes, body_bytes: int) -> bool:
    nbytes, descriptor = len(encoded_header) + body_bytes, file.fileno()
    try:
        os.ftruncate(descriptor, nbytes)
        if nbytes >= HUGE_PAGE and room.is_in_memory(folder):
            _prefer_huge_pages(file, nbytes)
        os.posix_fallocate(descriptor, 0, nbytes)
        os.pwrite(descriptor, encoded_header, 0)
    except OSError as error:
        if error.errno not in _FULL:
            raise
        os.ftruncate(descriptor, 0)
        return False
    return True


def _name_taken(name: str, path: str) -> FileExistsError:
    folder = os.path.dirname(path)
    where = [] if folder == linux.SHARED_MEMORY else ["-d", folder]
    words = [*where, "--", name] if name.startswith("-") else [name, *where]
    return FileExistsError(
        f"the name {name!r} is taken by {text.printable(path)}. Attach to it, choose another "
        f"name, or remove it with unlink() or `{text.command('shmreplay', 'rm', *words)}`."
    )
