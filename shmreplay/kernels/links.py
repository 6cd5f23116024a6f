"""Walking streams by their links. Ids rise along a stream, so every walk ends.

Walks of a batch advance together, one hop each, so that their cache misses overlap.
"""

import numpy as np

from shmreplay.kernels import atomics, ring
from shmreplay.kernels.jit import GIVEN_INTS, INT, INTS, inline, kernel
from shmreplay.kernels.layout import NEXT_LINK, PREVIOUS_LINK, PRIORITY
from shmreplay.kernels.raw import float32_from_bits, prefetch, uint8s
from shmreplay.kernels.tables import ENDED, FIRST, LIVE, LOST, PADDING, context_at, links_at

_LOOK_AHEAD = 32


@inline
def follow_link(row: int, row_id: int) -> tuple[int, bool]:
    """A row's successor or `PADDING`, and whether its episode ends. Check the row afterwards."""
    # Pairs with the swap in _set_link().
    link = atomics.load_acquire(row + NEXT_LINK)
    return (link >> 1 if link >> 1 > row_id else PADDING), link & 1 != 0


@inline
def link_back(row: int, row_id: int) -> tuple[int, bool]:
    link = atomics.load_relaxed(row + PREVIOUS_LINK)
    return (link >> 1 if 0 <= link >> 1 < row_id else PADDING), link & 1 != 0


@kernel(INT, GIVEN_INTS, INT)
def read_links(address: int, ids: np.ndarray, table: int) -> None:
    """Describe each row in a table of `LINKS`; one that is not live has no marks."""
    context = context_at(address, 0)
    lowest, _ = ring.live_range(context)
    for index in range(len(ids)):
        prefetch(ring.row_of(context, ids[min(index + _LOOK_AHEAD, len(ids) - 1)]))
        row_id, links = ids[index], links_at(table, index)
        row = ring.row_of(context, row_id)
        links.marks, links.previous, links.next, links.priority = 0, PADDING, PADDING, np.nan
        if row_id >= lowest and ring.holds(row, row_id):
            previous, first = link_back(row, row_id)
            successor, ended = follow_link(row, row_id)
            bits = atomics.load_relaxed(row + PRIORITY) if context.prioritized else 0
            if ring.still_holds(row, row_id):
                links.marks = LIVE | FIRST * first | ENDED * ended
                links.previous, links.next = previous, successor
                links.priority = float32_from_bits(bits)


@kernel(INT, INTS)
def find_newest(address: int, ids: np.ndarray) -> int:
    """Fill `ids` from the back with the newest live ids; return how many there were."""
    context = context_at(address, 0)
    lowest, row_id = ring.live_range(context)
    found = 0
    while found < len(ids) and row_id > lowest:
        row_id -= 1
        prefetch(ring.row_of(context, row_id - _LOOK_AHEAD))
        if ring.holds(ring.row_of(context, row_id), row_id):
            found += 1
            ids[len(ids) - found] = row_id
    return found


@kernel(INT, INTS, INTS, INTS, INT, INT, INT, INT, INT)
def trace_windows(
    address: int,
    anchors: np.ndarray,
    windows: np.ndarray,
    ids: np.ndarray,
    mask: int,
    firsts: int,
    burn_in: int,
    width: int,
    cross_episodes: int,
) -> None:
    """Fill in `ids`, `mask` and `firsts` for the given windows, `width` wide around their anchors.

    Only the gather that follows shows whether the links that were read belonged to these rows.
    """
    context = context_at(address, 0)
    lowest, _ = ring.live_range(context)
    view = ring.view_from(context, lowest)
    is_real, is_first = uint8s(mask), uint8s(firsts)
    for index in range(len(windows)):
        window = windows[index]
        for cell in range(window * width, (window + 1) * width):
            ids[cell], is_real[cell], is_first[cell] = PADDING, 0, 0
        ids[window * width + burn_in] = anchors[window]
        prefetch(ring.row_in(view, anchors[window]))
    for hop in range(width + 1):
        forwards = hop < width - burn_in
        column = burn_in + hop if forwards else width - hop
        for index in range(len(windows)):
            cell = windows[index] * width + column
            row_id = ids[cell]
            if row_id < 0:
                continue
            row = ring.row_in(view, row_id)
            if row_id < lowest or not ring.holds(row, row_id):
                ids[cell] = PADDING if column < burn_in else LOST
                continue
            previous, first = link_back(row, row_id)
            is_real[cell], is_first[cell] = 1, first
            neighbour, boundary = follow_link(row, row_id) if forwards else (previous, first)
            step = 1 if forwards else -1
            if 0 <= column + step < width and (cross_episodes or not boundary):
                ids[cell + step] = neighbour
                prefetch(ring.row_in(view, neighbour))
