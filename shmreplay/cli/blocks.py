"""What the block files of a directory are, found out without changing them."""

import contextlib
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from shmreplay.buffer import ReplayBuffer
from shmreplay.errors import FormatError
from shmreplay.memory import header, names
from shmreplay.memory.files import LockFile, OpenFile
from shmreplay.store.seats import Occupant
from shmreplay.store.store import Store

LIVE, PERSISTENT, DEAD = "live", "persistent", "dead"
DAMAGED, OTHER_VERSION, FOREIGN = "damaged", "other version", "foreign"


@dataclass
class Found:
    """One file. Only a live or persistent buffer has `stats` and `occupants`."""

    name: str
    path: str
    file: os.stat_result
    state: str = FOREIGN
    kind: str | None = None
    token: str | None = None  # Tells it from a later block of the same name.
    in_use: bool = False
    stats: dict[str, Any] | None = None
    occupants: Sequence[Occupant] = ()
    problem: str = ""  # What explains a bad state.


def observe(name: str, directory: names.Directory = None) -> ReplayBuffer:
    """A handle without a seat, which no counter shows. It must neither write nor draw."""
    store = Store.attach(name, directory)
    return ReplayBuffer.__new__(ReplayBuffer)._open(store, None, seated=False)


def survey(directory: names.Directory, only: Collection[str] = ()) -> list[Found]:
    found = []
    for name in names.list_names(directory):
        if only and name not in only:
            continue
        with contextlib.suppress(FileNotFoundError):  # Closed since it was listed.
            found.append(examine(name, directory))
    return found


def examine(name: str, directory: names.Directory) -> Found:
    path = os.path.join(names.resolve(directory), names.PREFIX + name)
    found = Found(name, path, os.lstat(path))
    try:
        names.path_of(name, directory)
        with names.open_own(path) as file:
            _read_header(found, file)
        if found.kind == "buffer" and found.state != DEAD:
            with observe(name, directory) as buffer:
                found.stats = buffer.stats()
                found.occupants = buffer._handle.store().seats.occupants()
    except FileNotFoundError:
        raise
    except FormatError as error:
        found.state = DAMAGED if found.kind else found.state
        found.problem = str(error)
    except (OSError, ValueError) as error:
        found.problem = str(error)
    return found


def _read_header(found: Found, file: OpenFile) -> None:
    descriptor = file.fileno()
    found.in_use = _any_lock_held(descriptor)
    # Every release starts a block with the magic and a 32-bit version.
    start = os.pread(descriptor, len(header.MAGIC) + 4, 0)
    if not start.startswith(header.MAGIC):
        found.problem = f"{found.path} does not start like a shmreplay block."
        return
    version = int.from_bytes(start.removeprefix(header.MAGIC), "little")
    found.state = DAMAGED if version in (0, *header.LAYOUT_VERSIONS) else OTHER_VERSION
    block_header = header.read(file, found.path)
    found.kind, found.token = block_header.kind, block_header.token
    if names.is_dead(block_header, LockFile(file)):
        found.state = DEAD
    else:
        found.state = PERSISTENT if block_header.persist else LIVE


def _any_lock_held(descriptor: int) -> bool:
    """Creators and handles each hold a lock on the file. This asks without taking one."""
    try:
        os.lockf(descriptor, os.F_TEST, 0)
    except (PermissionError, BlockingIOError):
        return True
    return False


def remove(name: str, directory: names.Directory, force: bool) -> None:
    """Remove a name, unless it is in use or not understood and `force` is not given."""
    if not os.path.lexists(names.path_of(name, directory)):
        raise FileNotFoundError(f"no block named {name!r} is in {names.resolve(directory)}")
    found = examine(name, directory)
    with names.open_own(found.path):  # Refuses what is not ours, forced or not.
        if not force and found.in_use:
            pids = ", ".join(map(str, found.stats["pids"])) if found.stats else ""
            raise PermissionError(
                f"{name!r} is in use{pids and f' by process {pids}'}. Stop its users, or pass "
                "--force: they can go on, but nobody new can attach."
            )
        if not force and found.state in (OTHER_VERSION, FOREIGN):
            raise PermissionError(f"{found.problem} To remove it all the same, pass --force.")
        if not names.unlink_if_same(found.path, found.file):
            raise FileNotFoundError(f"{name!r} was removed or replaced meanwhile; look again")
