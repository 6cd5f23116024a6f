"""Looking up the ids, links and priorities of the rows that are stored now. It holds none."""

from collections.abc import Iterator

import numpy as np

from shmreplay.kernels import links as link_kernels
from shmreplay.kernels import tables
from shmreplay.store.context import KernelContext
from shmreplay.support.arrays import NO_FLOATS, NO_INTS, address_of

PIECE_ROWS = 1 << 16

Rows = tuple[np.ndarray, np.ndarray]  # Ids, and a `LINKS` record for each.


def links_of(context: KernelContext, ids: np.ndarray) -> np.ndarray:
    """The marks, neighbours and priority of each row. One that is not live has no marks."""
    links = np.empty(len(ids), tables.LINKS)
    link_kernels.read_links.run(context.address, ids, address_of(links))
    return links


def live_rows(
    context: KernelContext, lowest: int, head: int, chunk: int = PIECE_ROWS
) -> Iterator[Rows]:
    """The live rows with ids in a range, oldest first."""
    while (lowest := max(lowest, context.store.live_range()[0])) < head:
        ids = np.arange(lowest, min(lowest + chunk, head))
        links = links_of(context, ids)
        live = links["marks"] != 0
        yield (ids, links) if live.all() else (ids[live], links[live])
        lowest += chunk


def all_priorities(context: KernelContext) -> tuple[np.ndarray, np.ndarray]:
    """The id and priority of every row, oldest first."""
    ids, priorities = [NO_INTS], [NO_FLOATS]
    for piece, links in live_rows(context, *context.store.live_range()):
        ids.append(piece)
        priorities.append(links["priority"].copy())
    return np.concatenate(ids), np.concatenate(priorities)


def newest(context: KernelContext, count: int | None = None) -> np.ndarray:
    """The ids of the newest `count` rows, or of all, oldest first."""
    lowest, head = context.store.live_range()
    ids = np.empty(head - lowest if count is None else min(count, head - lowest), np.int64)
    found = link_kernels.find_newest.run(context.address, ids)
    return ids[len(ids) - found :]


def start_of_newest(context: KernelContext, count: int) -> int:
    """The id at which the newest `count` rows begin."""
    lowest, start = context.store.live_range()
    while count and start > lowest:
        ids = np.arange(max(lowest, start - min(count, PIECE_ROWS)), start)
        count -= int(np.count_nonzero(links_of(context, ids)["marks"]))
        start = int(ids[0])
    return start


class Cursor:
    """Yields each row once, also one that was committed after rows with later ids."""

    def __init__(self, context: KernelContext) -> None:
        self._context = context
        self._next = 0
        self._pending = NO_INTS

    def new_rows(self) -> Iterator[Rows]:
        lowest, head = self._context.store.live_range()
        self._next = max(self._next, lowest)
        ids, self._pending = self._pending[self._pending >= lowest], NO_INTS
        while len(ids) or self._next < head:
            end = min(self._next + PIECE_ROWS, head)
            ids = np.concatenate([ids, np.arange(self._next, end)])
            links = links_of(self._context, ids)
            live = links["marks"] != 0
            self._pending, self._next = np.concatenate([self._pending, ids[~live]]), end
            yield ids[live], links[live]
            ids = NO_INTS
