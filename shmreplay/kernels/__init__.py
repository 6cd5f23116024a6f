"""All Numba code. Kernels take addresses and tables, so one compilation serves every schema."""

import importlib
import pkgutil
from collections.abc import Iterator

from shmreplay.kernels.jit import Hook, Kernel


def everything() -> Iterator[Kernel | Hook]:
    for found in pkgutil.walk_packages(__path__, f"{__name__}."):
        for member in vars(importlib.import_module(found.name)).values():
            if isinstance(member, Kernel | Hook) and member.function.__module__ == found.name:
                yield member


def warm_up() -> int:
    """Put every kernel into the cache, and return how many there are."""
    return len([x.run if isinstance(x, Kernel) else x.address for x in everything()])
