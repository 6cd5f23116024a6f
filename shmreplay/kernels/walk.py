"""Going through the rows in order: holding them, finding them, and sorting them into streams."""

import numpy as np

from shmreplay.kernels import atomics, ring
from shmreplay.kernels.jit import INT, INTS, inline, kernel, routine
from shmreplay.kernels.layout import HOLD_BITS, HOLDS, NOT_HELD, PRIORITY, WORD
from shmreplay.kernels.links import follow_link, link_back
from shmreplay.kernels.raw import address_of, float32_from_bits, prefetch
from shmreplay.kernels.tables import ENDED, FIRST, LIVE, PADDING, Record, context_at, links_at

_LOOK_AHEAD = 16


@kernel(INTS, INT, INT, nogil=False)
def set_hold(control: np.ndarray, number: int, row_id: int) -> None:
    """Hold the rows from this id on, or none with `NOT_HELD`. The caller has the hold's lock."""
    bits = address_of(control) + WORD * HOLD_BITS
    # Pairs with the second load in first_held().
    atomics.store_release(address_of(control) + WORD * (HOLDS + number), row_id)
    change = (1 if row_id != NOT_HELD else 0) - (atomics.load_relaxed(bits) >> number & 1)
    if change:
        atomics.fetch_add(bits, change << number)
        atomics.fence_full()  # Pairs with the first load in first_held().


@routine
def _scan(
    context: Record, skipped: np.ndarray, start: int, end: int, is_held: int, ids: np.ndarray
) -> tuple[int, int, bool]:
    """How many rows it listed, the last one's id, and whether it passed an id without a row."""
    view = ring.view_from(context, start)
    found, last, any_gap = 0, -1, False
    for place in range(-len(skipped), end - start):
        row_id = start + place if place >= 0 else skipped[len(skipped) + place]
        prefetch(ring.row_in(view, row_id + _LOOK_AHEAD))
        if not ring.holds(ring.row_in(view, row_id), row_id) and (
            is_held or row_id >= ring.live_range(context)[0]
        ):
            any_gap = True
            continue
        if len(ids):
            ids[found] = row_id
        found, last = found + 1, row_id
        if found == len(ids):
            break
    return found, last, any_gap


@kernel(INT, INTS, INT, INT, INT, INTS, INT, nogil=False)
def find_rows(
    address: int,
    skipped: np.ndarray,
    start: int,
    end: int,
    is_held: int,
    ids: np.ndarray,
    table: int,
) -> int:
    """List in `ids` the rows among the `skipped` ids and in a range; with no `ids`, count them.

    Without a hold, an id that has just expired is listed too, so that it is seen to be lost.
    `table`, if not 0, gets the `LINKS` of each. Only fetching the row shows that they are its own.
    """
    context = context_at(address, 0)
    found, last, any_gap = _scan(context, skipped, start, end, is_held, ids)
    # A stream's row must not come before an earlier one that was committed just after we passed it.
    while any_gap:
        before = found, last
        found, last, any_gap = _scan(context, skipped, start, end, is_held, ids)
        any_gap &= (found, last) != before
    view = ring.view_from(context, start)
    for index in range(found if table else 0):
        row, links = ring.row_in(view, ids[index]), links_at(table, index)
        previous, first = link_back(row, ids[index])
        successor, ended = follow_link(row, ids[index])
        links.marks = LIVE | FIRST * first | ENDED * ended
        links.previous, links.next = previous, successor
        bits = atomics.load_relaxed(row + PRIORITY) if context.prioritized else 0
        links.priority = float32_from_bits(bits)
    return found


@inline
def _place_of(keys: np.ndarray, count: int, key: int) -> int:
    """Among the first `count` of the sorted keys, or -1."""
    if count == 0 or key < keys[0]:
        return -1
    low = count - 1
    if keys[low] > key:  # Else it is the usual case of one stream: the row just before.
        low = 0
        while count > 1:
            half = count >> 1
            low, count = low + half * (keys[low + half] <= key), count - half
    return low if keys[low] == key else -1


@kernel(INTS, INT, INTS, INTS, INTS, INTS, nogil=False)
def find_streams(
    ids: np.ndarray,
    table: int,
    lasts: np.ndarray,
    numbers: np.ndarray,
    unused: np.ndarray,
    streams: np.ndarray,
) -> int:
    """Give each row the number of its stream, and return how many of the `unused` that took.

    `ids` rise, and `table` has their `LINKS`. The known streams end at the rising ids `lasts`.
    """
    taken = 0
    for index in range(len(ids)):
        previous = links_at(table, index).previous
        earlier = _place_of(ids, index, previous)
        known = _place_of(lasts, len(lasts), previous) if earlier < 0 else -1
        if earlier >= 0:
            streams[index] = streams[earlier]
        elif known >= 0:
            streams[index] = numbers[known]
        else:
            streams[index], taken = unused[taken], taken + 1
    return taken


@kernel(INTS, INT, INTS, INTS, INTS, INT, INT, INTS, nogil=False)
def fill_windows(
    ids: np.ndarray,
    table: int,
    streams: np.ndarray,
    steps: np.ndarray,
    windows: np.ndarray,
    burn_in: int,
    length: int,
    full: np.ndarray,
) -> int:
    """Put rows into their streams' `windows`, move those that fill up to `full`, and count these.

    A window has `steps` rows after its burn-in. A cell is `id << 1 | first`, or `PADDING`.
    """
    width, count = burn_in + length, 0
    for index in range(len(ids)):
        stream = streams[index]
        start, is_first = stream * width, links_at(table, index).marks & FIRST != 0
        windows[start + burn_in + steps[stream]] = ids[index] << 1 | is_first
        steps[stream] += 1
        if steps[stream] == length:
            for cell in range(width):
                full[count * width + cell] = windows[start + cell]
                windows[start + cell] = (
                    windows[start + cell + length] if cell < burn_in else PADDING
                )
            steps[stream], count = 0, count + 1
    return count
