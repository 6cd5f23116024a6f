"""The one way to go through the rows in order, for saves, copies and readers."""

from collections.abc import Iterator
from time import monotonic

import numpy as np

from shmreplay.kernels import atomics, tables
from shmreplay.kernels import walk as kernels
from shmreplay.kernels.layout import FLOOR, HEAD, NOT_HELD, PREVIOUS_LINK, STAMP, VOID_BELOW, WORD
from shmreplay.store import recovery, scan
from shmreplay.store.context import KernelContext
from shmreplay.store.holds import Hold
from shmreplay.support.arrays import NO_INTS, address_of

PATIENCE = 0.25  # Seconds for which a reader leaves an unfilled id to its writer.


class Walk:
    """The rows that are stored when it begins, or with `follow` also all later ones.

    `peek` lists the next rows, and `passed` moves on. Ids are taken before they are filled, so a
    walk that follows keeps those without a row in `skipped`, and comes back to them.

    A held row stays untouched, although it may have expired. Its stamp shows that.
    """

    def __init__(
        self,
        context: KernelContext,
        hold: bool = True,
        *,
        latest: int | None = None,
        follow: bool = False,
    ) -> None:
        self._context, self._store = context, context.store
        self._address, self._control = context.address, context.store.control
        self._latest, self._follows = latest, follow
        self._find = kernels.find_rows.run
        self._unfilled = 0, 0.0  # The skipped ids below this one have had no row since then.
        self.hold = Hold(self._store) if hold else None
        self.capacity, self.skipped = self._store.capacity, NO_INTS
        self.start = self.next = self.end = self.missed = 0

    def __enter__(self) -> "Walk":
        try:
            if self.hold:
                self.hold.begin()
            self.start, self.end = self._store.live_range()
            if self._latest is not None:
                self.start = max(self.start, scan.start_of_newest(self._context, self._latest))
                self.end = self._control[HEAD]
            self.next = self.start
            self.let_go(self.start)
            return self
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self.hold:
            self.hold.release()

    def lowest(self) -> int:
        """No row below this id may be given. Only a copy goes on with rows that were cleared."""
        if not self.hold:
            return self._store.live_range()[0]
        return self.floor() if self._follows else 0

    def floor(self) -> int:
        """The rows below this id have been cleared."""
        return self._control[FLOOR]

    def oldest(self) -> int:
        """The first id that is still to come."""
        return int(self.skipped[0]) if len(self.skipped) else self.next

    def stops_writers(self) -> bool:
        return self.hold is not None and self._control[HEAD] - self.capacity >= self.hold.oldest

    def peek(self, ids: np.ndarray, links: np.ndarray | None = None) -> int:
        """Fill in the next rows' rising ids, and return how many. With no `ids`, count them all."""
        lowest, end = self.lowest(), self._control[HEAD] if self._follows else self.end
        if lowest > self.oldest():
            self.miss_below(min(lowest, end))
        table = 0 if links is None else address_of(links)
        return self._find(self._address, self.skipped, self.next, end, bool(self.hold), ids, table)

    def peek_links(self, count: int) -> scan.Rows:
        ids, links = np.empty(count, np.int64), np.empty(count, tables.LINKS)
        found = self.peek(ids, links)
        return ids[:found], links[:found]

    def passed(self, ids: np.ndarray) -> None:
        """Move past these rows, which are the first that `peek` listed."""
        end, skipped = max(self.next, int(ids[-1]) + 1 if len(ids) else 0), self.skipped
        if self._follows and (len(skipped) or end - self.next != len(ids)):
            skipped = np.setdiff1d(np.append(skipped, np.arange(self.next, end)), ids, True)
        self.skipped, self.next = skipped, end

    def let_go(self, row_id: int) -> None:
        """Writers may overwrite the rows below this id."""
        if self.hold and row_id > self.hold.oldest:
            self.hold.advance(row_id)

    def miss_below(self, row_id: int) -> None:
        """Give up the rows below this id, and count them."""
        gone, end = self.skipped[self.skipped < row_id], max(self.next, row_id)
        count = len(gone) + end - self.next
        if self.hold:  # Then they are untouched, and can be told from ids without a row.
            count = self._find(self._address, gone, self.next, end, True, NO_INTS, 0)
        self.skipped, self.next, self.missed = self.skipped[len(gone) :], end, self.missed + count

    def pieces(self, size: int) -> Iterator[scan.Rows]:
        """The rows, `size` at a time. Each piece is held until the next is asked for."""
        while len((piece := self.peek_links(size))[0]):
            self.passed(piece[0])
            yield piece
            self.let_go(self.next)
        self.close()

    def episodes(self) -> Iterator[np.ndarray]:
        """The ids of each whole, finished episode, oldest first, and held until the next."""
        finished: list[np.ndarray] = []
        open_after: dict[int, list[int]] = {}  # By the id of the last row so far.
        while len((piece := self.peek_links(scan.PIECE_ROWS))[0]):
            self.passed(piece[0])
            pairs = piece[1][["previous", "marks"]].tolist()
            for row_id, (previous, marks) in zip(piece[0].tolist(), pairs, strict=True):
                episode = [] if marks & tables.FIRST else open_after.pop(previous, None)
                if episode is None:
                    continue
                episode.append(row_id)
                if marks & tables.ENDED:
                    finished.append(np.array(episode))
                else:
                    open_after[row_id] = episode
        for ids in sorted(finished, key=lambda ids: ids[0]):
            self.let_go(int(ids[0]))
            yield ids
        self.close()

    def stream_locks(self, ids: np.ndarray) -> np.ndarray:
        """For rows that start a stream, the number of its lock, or 0 if that is not known."""
        numbers = -(self._words(ids, PREVIOUS_LINK) >> 1)
        # Pairs with the fence in claim(): who saw a later row's link sees that this id has expired.
        atomics.fence.run()
        return np.where(ids >= self.lowest(), np.maximum(numbers, 0), 0)

    def find_ends(self, locks: np.ndarray) -> np.ndarray:
        """For streams with these locks, an id above all their rows, or `NOT_HELD` if they go on."""
        has_ended = np.isin(locks, self._store.seats.unlocked(np.unique(locks)))
        return np.where(has_ended, self._control[HEAD], NOT_HELD)

    def skip_unfilled(self, at_once: bool = False) -> int:
        """Keep ids without a row from stopping the writers. Returns the oldest id to hold."""
        head, first = self._control[HEAD], np.empty(1, np.int64)
        if self.next < head:
            found = self._find(self._address, NO_INTS, self.next, head, bool(self.hold), first, 0)
            end = int(first[0]) if found else head
            self.skipped, self.next = np.append(self.skipped, np.arange(self.next, end)), end
        below, since = self._unfilled
        if at_once:
            self._settle(self.next)
        elif self.oldest() >= below:
            self._unfilled = self.next, monotonic()
        elif monotonic() - since > PATIENCE:
            self._settle(below)
            self._unfilled = self.next, monotonic()
        return self._pass_paused_writers() if self.hold and len(self.skipped) else self.oldest()

    def _settle(self, below: int) -> None:
        """Forget the skipped ids below this one that no writer has claimed."""
        recovery.probe(self._context)  # Frees the claims of the dead.
        # Pairs with the load in is_void(): a writer that claims one of them later gives it back.
        atomics.raise_word.run(np.asarray(self._control), VOID_BELOW, below)
        atomics.fence.run()
        ids, stamps = self.skipped, self._words(self.skipped, STAMP)
        self.skipped = ids[(ids >= below) | (stamps < 0) | (stamps > ids)]

    def _pass_paused_writers(self) -> int:
        """A writer that is paused inside a row keeps its slot, while the others go round it.

        When the next id is that slot's, we take it and leave it empty. So nobody can overwrite
        the late row before we have seen it. Its frames would not last, so for those we wait.
        """
        ids, capacity, head = self.skipped, self.capacity, self._control[HEAD]
        if self._store.layout.rings:
            return self.oldest()
        claimed, first = self._words(ids, STAMP) < 0, head - capacity
        paused = ids[claimed & (ids < self._control[VOID_BELOW])]
        if ((first - paused) % capacity == 0)[paused <= first].any():
            atomics.swap_word.run(np.asarray(self._control), HEAD, head, head + 1)
        # The empty id will be skipped too, and is held in place of the late row's.
        return int(ids[~claimed | (ids >= first)].min(initial=self.next))

    def _words(self, ids: np.ndarray, offset: int) -> np.ndarray:
        store = self._store
        rows = store.records(store.layout.rows, store.capacity, store.layout.slot_bytes)
        return rows[ids % store.capacity, offset // WORD]


class StreamNumbers:
    """Numbers the streams of a walk's rows, by each row's link to the one before."""

    def __init__(self) -> None:
        self.lasts = NO_INTS  # By number, the id of the stream's last row, or -1 if it is unused.

    def of(self, ids: np.ndarray, links: np.ndarray) -> np.ndarray:
        """The number of each row's stream. A new stream gets the lowest that is unused."""
        lasts, streams = self.lasts, np.empty(len(ids), np.int64)
        order = lasts.argsort(kind="stable")
        idle = np.count_nonzero(lasts < 0)
        known = order[idle:]
        unused = np.append(order[:idle], np.arange(len(lasts), len(lasts) + len(ids)))
        taken = kernels.find_streams.run(
            ids, address_of(links), lasts[known], known, unused, streams
        )
        lasts = np.append(lasts, unused[idle:taken])
        lasts[streams] = ids
        self.lasts = lasts
        return streams
