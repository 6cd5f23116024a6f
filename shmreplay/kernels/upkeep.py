"""Work on ranges of rows: dropping them, and deriving their tree entries anew."""

from shmreplay.kernels import ring, sumtree
from shmreplay.kernels.jit import INT, kernel
from shmreplay.kernels.tables import context_at


@kernel(INT, INT, INT, INT)
def tidy(address: int, floor: int, start: int, end: int) -> None:
    """Drop the rows below the id `floor`, and refresh a range of slots. Safe beside any call."""
    context = context_at(address, 0)
    ring.enter(context)
    sumtree.expire(context, floor)
    sumtree.refresh_ids(context, start, end)
    ring.leave(context)
