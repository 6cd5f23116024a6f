"""One named block: a checked header and a zeroed body, mapped into this process."""

import contextlib
import errno
import os
from collections.abc import Callable
from typing import Any

from shmreplay.errors import FormatError
from shmreplay.memory import files, header, mapping, names, room
from shmreplay.memory.locks import LockFile
from shmreplay.support import waiting

# How long a dead name may stay while another process is removing it.
_REMOVAL_PATIENCE = 0.1


class Block:
    """The locks go when this object does; the pages, when the last view of `body` does."""

    def __init__(self, descriptor: int, name: str, path: str, kind: str) -> None:
        self.name = name
        self.path = path
        self.directory = os.path.dirname(path)
        self.header = header.read(descriptor, path)
        if self.header.kind != kind:
            raise FormatError(f"{name!r} names a {self.header.kind} block, not a {kind} block")
        self.file = os.fstat(descriptor)
        self.nbytes = self.file.st_size
        self.locks = LockFile(descriptor)
        self.body = mapping.map_file(descriptor, self.nbytes)[self.header.body_offset :]
        self._creator_pid: int | None = None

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
    ) -> "Block":
        """Reserve every page, let `fill` write the body, and only then give the block its name."""
        name = names.new_name() if name is None else name
        path = names.path_of(name, directory)
        folder = os.path.dirname(path)
        if os.path.lexists(folder) and not os.path.isdir(folder):
            raise NotADirectoryError(f"directory must be a folder, and {folder} is not one")
        os.makedirs(folder, exist_ok=True)
        for swept in {folder, names.SHARED_MEMORY}:
            names.remove_dead(swept)
        if not waiting.poll(lambda: not os.path.lexists(path), _REMOVAL_PATIENCE):
            raise _name_taken(name, path)
        encoded = header.encode(kind, bool(persist), settings, body_bytes)
        room.require_room(folder, len(encoded) + body_bytes)
        with files.unnamed(folder, 0o600) as descriptor:
            _reserve(descriptor, folder, encoded, body_bytes)
            block = cls(descriptor, name, path, kind)
            block.locks.try_lock(names.CREATOR_LOCK)
            block._creator_pid = os.getpid()
            fill(block)
            try:
                files.link(descriptor, path)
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
            with contextlib.suppress(FileNotFoundError), names.open_own(path) as descriptor:
                block = cls(descriptor, name, path, kind)
                if not names.is_dead(block.header, block.locks):
                    found.append(block)
            return bool(found)

        if not waiting.poll(look, timeout):
            raise FileNotFoundError(
                f"no {kind} block named {name!r} is in {os.path.dirname(path)}. Its creator must "
                "be running and have it open, unless it was created with persist=True."
            )
        return found.pop()

    def release_name(self) -> None:
        """Remove the name if it lives by this object: created here, and not persistent."""
        if self._creator_pid == os.getpid() and not self.header.persist:
            names.unlink_if_same(self.path, self.file)


def _reserve(descriptor: int, folder: str, encoded_header: bytes, body_bytes: int) -> None:
    nbytes = len(encoded_header) + body_bytes
    try:
        os.ftruncate(descriptor, nbytes)
        if nbytes >= mapping.HUGE_PAGE and room.is_in_memory(folder):
            mapping.prefer_huge_pages(descriptor, mapping.map_file(descriptor, nbytes))
        os.posix_fallocate(descriptor, 0, nbytes)
        os.pwrite(descriptor, encoded_header, 0)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT, errno.EFBIG):
            raise
        os.ftruncate(descriptor, 0)
        raise room.no_room(folder, nbytes) from None


def _name_taken(name: str, path: str) -> FileExistsError:
    folder = os.path.dirname(path)
    where = "" if folder == names.SHARED_MEMORY else f" -d {folder}"
    return FileExistsError(
        f"the name {name!r} is taken by {path}. Attach to it, choose another name, or remove it "
        f"with unlink() or `shmreplay rm {name}{where}`."
    )
