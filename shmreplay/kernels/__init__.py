"""All Numba code. Kernels take addresses and tables, so one compilation serves every schema."""

from shmreplay.kernels import draw, frames, gather, links, priorities, upkeep, words, write
from shmreplay.kernels.jit import Kernel


def warm_up(everything: bool = False) -> None:
    """Put the collectors' kernels into the cache, so that many workers need not each compile."""
    learners = (draw, frames, gather, links, priorities, upkeep) if everything else ()
    for module in (write, words, *learners):
        for kernel in vars(module).values():
            if isinstance(kernel, Kernel):
                kernel.run  # noqa: B018
