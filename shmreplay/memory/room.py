"""How much a block may take. Past it, touching a page ends in SIGBUS or the OOM killer."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from shmreplay.support.text import printable

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")

# A block that grows leaves this much of each limit on memory to the processes that use it.
RESERVE_SHARE = 0.1
RESERVE_BYTES = 128 << 20

_MORE_MEMORY = (
    "Raise the memory limit (docker --memory, SLURM --mem), or pass directory= to use a disk."
)

# By cgroup version: the files of the limits and the use, and the prefix in memory.stat.
_CGROUP_FILES = {
    2: (("memory.max", "memory.high"), "memory.current", ""),
    1: (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


def require_room(directory: str, nbytes: int, smaller: str) -> None:
    """Raise `MemoryError` unless a file of `nbytes` fits. `smaller` says how to need less."""
    if nbytes > free_in_directory(directory):
        raise no_room(directory, nbytes, smaller)
    if is_in_memory(directory) and nbytes > (free := free_memory()):
        raise MemoryError(
            f"the block needs {_amount(nbytes)}, but this machine or its cgroup has "
            f"{_amount(free)} of memory free. {_MORE_MEMORY} {smaller}".rstrip()
        )


def no_room(directory: str, nbytes: int, smaller: str) -> MemoryError:
    return MemoryError(
        f"the block needs {_amount(nbytes)}, but {printable(directory)} has "
        f"{_amount(free_in_directory(directory))} free. {_more_room(directory)} {smaller}".rstrip()
    )


def why_full(directory: str, nbytes: int) -> str:
    """Why a block there could not grow by `nbytes`, and the remedy."""
    if is_in_memory(directory) and free_to_grow() < nbytes <= free_in_directory(directory):
        return (
            f"This machine or its cgroup has {free_memory() / 2**20:,.0f} MiB of memory left, "
            f"which the running programs need. {_MORE_MEMORY}"
        )
    return f"{printable(directory)} is full, or at a quota. {_more_room(directory)}"


def _more_room(directory: str) -> str:
    if is_in_memory(directory):
        return "Enlarge it (docker run --shm-size), or pass directory= to use a disk."
    return "Make room there, or pass another directory=."


def free_in_directory(directory: str) -> float:
    stats = os.statvfs(directory)
    return stats.f_bavail * stats.f_frsize if stats.f_blocks else float("inf")


def free_memory() -> float:
    """Bytes that this process can still get, counting cache that the kernel would drop."""
    return min((free for _, free in _limits()), default=float("inf"))


def free_to_grow() -> float:
    """What a block may take of that, once it is in use."""
    left = (free - max(RESERVE_SHARE * limit, RESERVE_BYTES) for limit, free in _limits())
    return min(left, default=float("inf"))


def is_in_memory(directory: str) -> bool:
    device = os.stat(directory).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    for mount in (PROC / "self/mountinfo").read_text(errors="replace").splitlines():
        if mount.split()[2] == number:
            return mount.partition(" - ")[2].startswith(("tmpfs", "ramfs"))
    return False


def _limits() -> Iterator[tuple[int, int]]:
    """Each limit on this process's memory, and how much of it is free."""
    machine: dict[str, int] = {}
    with contextlib.suppress(OSError, KeyError):
        machine = {name: 1024 * size for name, size in _table(PROC / "meminfo").items()}
        yield machine.get("MemTotal:", 0), machine["MemAvailable:"] + machine["SwapFree:"]
    for version, group in _memory_cgroups():
        limits, use, prefix = _CGROUP_FILES[version]
        with contextlib.suppress(OSError, KeyError, ValueError):  # Not visible.
            stat = _table(group / "memory.stat")
            cache = stat[f"{prefix}inactive_file"] + stat[f"{prefix}active_file"]
            slab = stat.get("slab_reclaimable", 0) if version == 2 else _v1_slab(group, machine)
            used = int((group / use).read_text()) - cache - slab
            for name in limits:
                with contextlib.suppress(OSError, ValueError):  # "max".
                    limit = int((group / name).read_text())
                    yield limit, max(0, limit - used)


def _v1_slab(group: Path, machine: dict[str, int]) -> int:
    """Version 1 gives only the kernel's total. All beyond the machine's fixed part is cache."""
    with contextlib.suppress(OSError, KeyError):
        fixed = machine["SUnreclaim:"] + machine["PageTables:"] + machine["KernelStack:"]
        return max(0, int((group / "memory.kmem.usage_in_bytes").read_text()) - fixed)
    return 0


def _memory_cgroups() -> Iterator[tuple[int, Path]]:
    """This process's memory cgroup and all its ancestors, since any of them may set the limit."""
    with contextlib.suppress(OSError):
        for line in (PROC / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                version, root = (1, CGROUPS / "memory") if controllers else (2, CGROUPS)
                own = Path(path.lstrip("/"))
                yield from ((version, root / group) for group in (own, *own.parents))


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}


def _amount(nbytes: float) -> str:
    return f"{nbytes:,.0f} bytes ({nbytes / 2**20:,.0f} MiB)"
