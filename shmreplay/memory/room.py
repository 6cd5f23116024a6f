"""How much a new block may take. Past it, touching a page ends in SIGBUS or the OOM killer."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")

# By cgroup version: the files of the limit and the use, and the prefix in memory.stat.
_CGROUP_FILES = {
    2: ("memory.max", "memory.current", ""),
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def require_room(directory: str, nbytes: int, smaller: str) -> None:
    """Raise `MemoryError` unless a file of `nbytes` fits. `smaller` says how to need less."""
    if nbytes > free_in_directory(directory):
        raise no_room(directory, nbytes, smaller)
    if is_in_memory(directory) and nbytes > (free := free_memory()):
        raise MemoryError(
            f"the block needs {_amount(nbytes)}, but this machine or its cgroup has "
            f"{_amount(free)} of memory free. Raise the memory limit (docker --memory, SLURM "
            f"--mem), or pass directory= to use a disk. {smaller}".rstrip()
        )


def no_room(directory: str, nbytes: int, smaller: str) -> MemoryError:
    remedy = "Make room there, or pass another directory=."
    if is_in_memory(directory):
        remedy = "Enlarge it (docker run --shm-size), or pass directory= to use a disk."
    return MemoryError(
        f"the block needs {_amount(nbytes)}, but {directory} has "
        f"{_amount(free_in_directory(directory))} free. {remedy} {smaller}".rstrip()
    )


def free_in_directory(directory: str) -> float:
    stats = os.statvfs(directory)
    return stats.f_bavail * stats.f_frsize if stats.f_blocks else float("inf")


def free_memory() -> float:
    """Bytes that this process can still get, counting cache that the kernel would drop."""
    free = float("inf")
    with contextlib.suppress(OSError, KeyError):
        machine = _table(PROC / "meminfo")
        free = 1024 * (machine["MemAvailable:"] + machine["SwapFree:"])
    return min([free, *_free_in_cgroups()])


def is_in_memory(directory: str) -> bool:
    device = os.stat(directory).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    for mount in (PROC / "self/mountinfo").read_text(errors="replace").splitlines():
        if mount.split()[2] == number:
            return mount.partition(" - ")[2].startswith(("tmpfs", "ramfs"))
    return False


def _free_in_cgroups() -> Iterator[int]:
    for version, group in _memory_cgroups():
        limit, use, prefix = _CGROUP_FILES[version]
        with contextlib.suppress(OSError, KeyError, ValueError):  # Not visible, or "max".
            stat = _table(group / "memory.stat")
            cache = stat[f"{prefix}inactive_file"] + stat[f"{prefix}active_file"]
            used = int((group / use).read_text()) - cache
            yield max(0, int((group / limit).read_text()) - used)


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
