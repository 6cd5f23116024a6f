"""The hardware and versions that a run's figures belong to."""

import math
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

NOT_INSTALLED = "not installed"
PACKAGES = (
    "shmreplay",
    "numpy",
    "numba",
    "torch",
    "cpprb",
    "stable-baselines3",
    "tianshou",
    "torchrl",
    "flashbax",
    "jax",
    "sb3-extra-buffers",
    "ale-py",
)


def cores() -> int:
    """Those that this process may use. A container often sees many more than its quota."""
    return min([len(os.sched_getaffinity(0)), *_quotas()])


def _quotas() -> Iterator[int]:
    """In cores, of this process's cgroup and of each ancestor."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, names = CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, names = CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # Not visible, or "max".
                text = " ".join((root / group / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        f"{next(names, 'unnamed processor')}, {cores()} cores, {memory / 2**30:.0f} GiB, "
        f"{platform.system()} {platform.machine()}"
    )


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for package in PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = NOT_INSTALLED
    return found
