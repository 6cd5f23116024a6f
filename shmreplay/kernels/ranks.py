"""A private list of all rows, sorted by priority, in which a row can be moved or found by rank.

An entry is one word: the priority's bits, then the id's distance from `base`, so that of equals the
newer ranks first. The entries lie, rising, in pages. A directory lists the pages in order, each
with its least possible entry and its count. A full page is split in two.
"""

import numpy as np

from shmreplay.kernels import atomics, ring
from shmreplay.kernels.jit import INT, INTS, inline, kernel
from shmreplay.kernels.layout import PRIORITY, WORD
from shmreplay.kernels.raw import Pointer, int64s, prefetch
from shmreplay.kernels.sumtree import LOW_HALF
from shmreplay.kernels.tables import Record, context_at, table

ORDER, _, _order_at = table(
    "context",
    "base",
    "entries",  # For each slot, the entry that the pages have for it, or NO_ENTRY.
    "fences",  # The directory's three columns,
    "counts",
    "pages",
    "totals",  # and room for the running sum of its counts.
    "page_count",
    "most_pages",
    "first_page",
    "size",
)
PAGE = 256
NO_ENTRY = -1
FULL = -1

_LOOK_AHEAD = 8


@inline
def _count_up_to(values: Pointer, count: int, value: int) -> int:
    """How many of these rising values are at most `value`."""
    low = 0
    while count > 1:
        half = count >> 1
        low, count = low + half * (values[low + half - 1] <= value), count - half
    return low + (count > 0 and values[low] <= value)


@inline
def _remove(order: Record, entry: int) -> None:
    number = _count_up_to(int64s(order.fences), order.page_count, entry) - 1
    page, counts = int64s(int64s(order.pages)[number]), int64s(order.counts)
    count = counts[number]
    for position in range(_count_up_to(page, count, entry), count):
        page[position - 1] = page[position]
    counts[number], order.size = count - 1, order.size - 1


@inline
def _insert(order: Record, entry: int) -> None:
    fences, counts, pages = int64s(order.fences), int64s(order.counts), int64s(order.pages)
    number = _count_up_to(fences, order.page_count, entry) - 1
    page, count = int64s(pages[number]), counts[number]
    position = _count_up_to(page, count, entry)
    for moved in range(count, position, -1):
        page[moved] = page[moved - 1]
    page[position], counts[number], order.size = entry, count + 1, order.size + 1
    if count + 1 == PAGE:
        for moved in range(order.page_count, number + 1, -1):
            fences[moved], counts[moved] = fences[moved - 1], counts[moved - 1]
            pages[moved] = pages[moved - 1]
        pages[number + 1] = order.first_page + WORD * PAGE * order.page_count
        for moved in range(PAGE // 2):
            int64s(pages[number + 1])[moved] = page[PAGE // 2 + moved]
        fences[number + 1], order.page_count = page[PAGE // 2], order.page_count + 1
        counts[number] = counts[number + 1] = PAGE // 2


@kernel(INT, INT, INT, INTS)
def rerank(address: int, lowest: int, head: int, ids: np.ndarray) -> int:
    """Enter what the slots of these ids hold now, as far as it is from `lowest` to below `head`.

    Returns how many of the ids may yet get a row, and moves them to the front; or `FULL`.
    """
    order = _order_at(address, 0)
    context, entries, waiting = context_at(order.context, 0), int64s(order.entries), 0
    for index in range(len(ids)):
        if order.page_count == order.most_pages:
            return FULL
        upcoming = ring.slot_of(context, ids[min(index + _LOOK_AHEAD, len(ids) - 1)])
        prefetch(context.rows + upcoming * context.slot_bytes)
        prefetch(order.entries + WORD * upcoming)
        slot = ring.slot_of(context, ids[index])
        row = context.rows + slot * context.slot_bytes
        # Pairs with the store in commit(), which follows the row's first priority.
        row_id, entry = atomics.load_acquire(row) - 1, NO_ENTRY
        if lowest <= row_id < head:
            entry = (atomics.load_relaxed(row + PRIORITY) & LOW_HALF) << 32 | row_id - order.base
        if entry != entries[slot]:
            if entries[slot] != NO_ENTRY:
                _remove(order, entries[slot])
            if entry != NO_ENTRY:
                _insert(order, entry)
            entries[slot] = entry
        ids[waiting] = ids[index]
        waiting += ids[index] >= lowest and row_id < ids[index]
    return waiting


@kernel(INT, INTS, INTS)
def find(address: int, ranks: np.ndarray, ids: np.ndarray) -> None:
    """The ids of the rows with these ranks, which count from 0 and are below the order's size."""
    order = _order_at(address, 0)
    counts, totals, total = int64s(order.counts), int64s(order.totals), 0
    for number in range(order.page_count):
        totals[number], total = total, total + counts[number]
    for index in range(len(ranks)):
        position = total - 1 - ranks[index]
        number = _count_up_to(totals, order.page_count, position) - 1
        ids[index] = int64s(order.pages)[number] + WORD * (position - totals[number])
        prefetch(ids[index])
    for index in range(len(ranks)):
        ids[index] = order.base + (int64s(ids[index])[0] & LOW_HALF)
