"""Draws by rank, from a private order of the rows.

New rows, rows that went and this handle's updates move in the order before each draw. Updates by
other handles are seen when it is sorted anew, every `refresh_every` batches.
"""

import collections
import math
import weakref

import numpy as np

from shmreplay.kernels import draw, ranks
from shmreplay.kernels.layout import WORD
from shmreplay.kernels.ranks import NO_ENTRY, PAGE
from shmreplay.kernels.tables import LOST, fill
from shmreplay.sampling.selectors import Masses, Selector
from shmreplay.settings import Rank
from shmreplay.store import scan
from shmreplay.store.context import KernelContext
from shmreplay.support.arrays import NO_FLOATS, NO_INTS, address_of
from shmreplay.support.rng import Rng

MAX_ROWS = 2**31  # An entry has 32 bits for the id.

_LOGGED_UPDATES = 1024  # After more calls without a draw, it sorts anew.
_FILLED = PAGE * 3 // 4


class ByRank(Selector):
    def __init__(self, context: KernelContext, priority: Rank) -> None:
        super().__init__(context)
        if context.store.capacity > MAX_ROWS:
            raise ValueError(f"Rank draws from up to {MAX_ROWS:,} rows. Use Proportional for more.")
        self._priority = priority
        self._cumulative = NO_FLOATS  # The masses of the first ranks, summed.
        self._order = np.zeros(1, ranks.ORDER)
        self._address = address_of(self._order)
        self._tables: tuple[np.ndarray, ...] = ()  # All that the order points to.
        self._base = self._lowest = self._head = self._size = self._batches_left = 0
        self._waiting = NO_INTS  # Ids that had no row yet.
        self._updated: collections.deque[np.ndarray] = collections.deque(maxlen=_LOGGED_UPDATES)
        logs = context.store.update_logs
        logs.append(weakref.ref(self._updated, logs.remove))

    def draw(self, rng: Rng, ids: np.ndarray) -> np.ndarray:
        self._update()
        if not self._size:
            ids.fill(LOST)
            return np.ones(len(ids))
        cumulative = self._cumulative[: self._size]
        drawn = cumulative.searchsorted(rng.generator.random(len(ids)) * cumulative[-1])
        ranks.find.run(self._address, drawn, ids)
        return self._masses(drawn)

    def candidates(self) -> tuple[np.ndarray, np.ndarray]:
        self._update()
        ids, every = np.empty(self._size, np.int64), np.arange(self._size)
        ranks.find.run(self._address, every, ids)
        return ids, self._masses(every)

    def finish(self, masses: Masses, weights: np.ndarray, beta: float) -> tuple[int, float]:
        assert masses is not None
        size = max(self._size, 1)
        rarest = size**-self._priority.alpha if self._priority.normalize == "buffer" else math.inf
        population, _ = draw.finish.run(self.context.address, masses, weights, beta, rarest)
        masses /= self._cumulative[size - 1]
        self._batches_left -= 1
        return population, 0.0

    def count(self, rows: int) -> tuple[int, float]:
        self._batches_left -= 1
        return super().count(rows)[0], self._cumulative[max(self._size, 1) - 1]

    def _masses(self, ranks_from_0: np.ndarray) -> np.ndarray:
        return (ranks_from_0 + 1.0) ** -self._priority.alpha

    def _update(self) -> None:
        # Until the end, so that after an interruption the next draw starts over.
        batches_left, self._batches_left = self._batches_left, 0
        if batches_left <= 0 or not self._move_changed_rows():
            self._sort()
            batches_left = self._priority.refresh_every
        self._size = int(self._order["size"][0])
        if self._size > len(self._cumulative):
            room = min(self._size * 3 // 2, self.context.store.capacity)
            self._cumulative = np.cumsum(self._masses(np.arange(room)))
        self._batches_left = batches_left

    def _move_changed_rows(self) -> bool:
        """False if sorting is quicker, or the only way."""
        updated = [self._updated.popleft() for _ in range(len(self._updated))]
        lowest, head = self.context.store.live_range()  # Now it covers all of those.
        changes = lowest - self._lowest + head - self._head + sum(map(len, updated))
        if len(updated) == _LOGGED_UPDATES or changes > self._size + PAGE:
            return False
        if head - self._base > 2 * MAX_ROWS:
            return False
        if changes or len(self._waiting):
            gone, new = np.arange(self._lowest, lowest), np.arange(self._head, head)
            ids = np.concatenate([gone, self._waiting, new, *updated])
            waiting = ranks.rerank.run(self._address, lowest, head, ids)
            if waiting == ranks.FULL:
                return False
            self._lowest, self._head = lowest, head
            self._waiting = np.unique(ids[:waiting]) if waiting else NO_INTS
        return True

    def _sort(self) -> None:
        self._updated.clear()
        self._tables = ()
        capacity, (lowest, head) = self.context.store.capacity, self.context.store.live_range()
        entries = np.full(capacity, NO_ENTRY)
        for ids, links in scan.live_rows(self.context, lowest, head):
            bits = links["priority"].astype(np.float32).view(np.int32).astype(np.int64)
            entries[ids % capacity] = bits << 32 | ids - lowest
        absent = lowest + (np.flatnonzero(entries == NO_ENTRY) - lowest) % capacity
        rising = np.sort(entries[entries != NO_ENTRY])
        full, rest = divmod(len(rising), _FILLED)
        pages = np.empty((2 * full + 8, PAGE), np.int64)  # The others are for splits.
        pages[:full, :_FILLED] = rising[: full * _FILLED].reshape(full, _FILLED)
        pages[full, :rest] = rising[full * _FILLED :]
        used = max(full + bool(rest), 1)
        directory = fences, counts, addresses, _ = np.zeros((4, len(pages)), np.int64)
        fences[1:used], counts[:full], counts[full] = pages[1:used, 0], _FILLED, rest
        addresses[:] = address_of(pages) + WORD * PAGE * np.arange(len(pages))
        self._tables = entries, pages, directory
        columns = zip(("fences", "counts", "pages", "totals"), directory, strict=True)
        fill(self._order, 0, **{name: address_of(column) for name, column in columns})
        fill(self._order, 0, context=self.context.address, entries=address_of(entries), base=lowest)
        fill(self._order, 0, page_count=used, most_pages=len(pages), first_page=address_of(pages))
        fill(self._order, 0, size=len(rising))
        self._base, self._lowest, self._head = lowest, lowest, head
        self._waiting = absent[absent < head]
