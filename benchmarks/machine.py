"""The hardware and versions that a run's figures belong to."""

import os
import platform
from importlib import metadata
from pathlib import Path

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
    return len(os.sched_getaffinity(0))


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
