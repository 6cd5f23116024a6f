"""One open buffer block: its settings, its counters and its table of handles."""

import weakref
from collections import deque
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np

from shmreplay.errors import ClosedError
from shmreplay.kernels import layout
from shmreplay.kernels.atomics import raise_word
from shmreplay.kernels.layout import FLOOR, FULL, HEAD, HOLES_END, WORD, BlockLayout
from shmreplay.memory import header, room
from shmreplay.memory.block import Block
from shmreplay.memory.names import Directory
from shmreplay.settings import Settings
from shmreplay.store.heap import Heap
from shmreplay.store.seats import Seats
from shmreplay.support.arrays import NO_INTS
from shmreplay.support.lazy import lazy
from shmreplay.support.text import warn

KIND = "buffer"
COUNTERS = {
    "added": layout.ADDED,
    "sampled": layout.SAMPLED,
    "episodes": layout.EPISODES,
    "breaks": layout.BREAKS,
}

_IMAGE_BYTES = 2048
_IDS_AT_ONCE = 65_536
_FITTING_SHARE = 0.9  # Of the rows that did fit, since rows vary and segments are reused whole.


class Store:
    """Whoever holds a store holds the mapping, so a call that has begun outlasts `close`."""

    def __init__(self, block: Block) -> None:
        self.block = block
        try:
            self.settings = Settings.from_json(block.header.settings)
            self.token = f"{int(block.header.settings['token'], 16):032x}"
        except (ValueError, KeyError, TypeError) as error:
            raise header.damaged(block.path, f"its settings are invalid ({error})") from None
        self.capacity = self.settings.capacity
        self.version = block.header.version
        self.layout = BlockLayout(self.settings, self.version)
        nbytes = len(block.body) if self.layout.heap else block.nbytes - block.header.body_offset
        fits = self.layout.nbytes == nbytes == len(block.body)
        if not fits or self.version not in layout.versions_of(self.settings):
            raise header.damaged(block.path, "its size does not match its settings")
        self.control = self.words(self.layout.control, layout.CONTROL_WORDS).data
        table = self.words(self.layout.seats, layout.SEATS * layout.SEAT_WORDS)
        self.seats = Seats(block, table.reshape(layout.SEATS, -1), self.control)
        self.heap = Heap(block, self.layout.heap, self.control) if self.layout.heap else None
        self.body = self.heap.body if self.heap else block.body
        self.closed = False
        # Those of this handle's `Rank` selectors, which take the ids of each priority update.
        self.update_logs: list[weakref.ref[deque[np.ndarray]]] = []
        self._warned: set[str] = set()
        self._holes = 0, 0, NO_INTS  # HOLES_END and ADDED when they were listed, and their ids.
        self._check_counters()

    @classmethod
    def create(
        cls,
        settings: Settings,
        fill: Callable[["Store"], None] | None = None,
        version: int | None = None,
        **where: Any,
    ) -> "Store":
        """Make a block. `fill` writes its first contents before anybody else can attach."""

        def fill_block(block: Block) -> None:
            store = cls(block)
            if store.heap:
                store.control[layout.SEGMENTS] = store.heap.layout.least
            if fill:
                fill(store)

        smaller = "Or lower the capacity."
        if any(x.nbytes > _IMAGE_BYTES and not x.is_compressed for x in settings.schema.leaves):
            smaller = "Or lower the capacity, or declare images as Frames(..., compress=True)."
        version = version or layout.versions_of(settings)[-1]
        options = {"version": version, "smaller": smaller, **where}
        nbytes = BlockLayout(settings, version).nbytes
        return cls(Block.create(KIND, settings.to_json(), nbytes, fill_block, **options))

    @classmethod
    def attach(cls, name: str, directory: Directory, timeout: float | None = 0.0) -> "Store":
        return cls(Block.attach(KIND, name, directory, timeout))

    def words(self, offset: int, count: int) -> np.ndarray:
        return self.block.body[offset : offset + WORD * count].view(np.int64)

    def records(self, offset: int, count: int, nbytes: int) -> np.ndarray:
        """Slots or tags, as a table of words."""
        return self.words(offset, count * nbytes // WORD).reshape(count, -1)

    @lazy
    def scattered_body(self) -> np.ndarray:
        """The body for draws. On a disk, writes and scans need reading ahead, and draws do not."""
        return self.body if self.block.in_memory else self.block.map_body(len(self.body), True)

    def live_range(self) -> tuple[int, int]:
        """The lowest id that may be live, and the next to be issued."""
        floor, head = self.control[FLOOR], self.control[HEAD]
        return min(max(floor, head - self.capacity, 0), head), head

    def size(self) -> int:
        lowest, head = self.live_range()
        if lowest < self.control[HOLES_END]:
            return max(head - lowest - self._count_holes(lowest), 0)
        return head - lowest

    def note_holes(self, end: int) -> None:
        """Some ids below `end` will never have a row."""
        raise_word.run(np.asarray(self.control), HOLES_END, end)

    def frame_bytes_per_row(self) -> int:
        """What a stored row takes for its frames, on average."""
        lowest, nbytes = self.live_range()[0], 0
        if self.heap:
            used = np.count_nonzero(self.heap.headers()["last_user"] > lowest)
            nbytes = int(used) * self.heap.layout.segment_bytes
        for ring in self.layout.rings:
            if not ring.is_packed:
                filled = min(int(self.words(ring.head, 1)[0]), ring.slots)
                nbytes += filled * (ring.frame_bytes + layout.TAG_BYTES)
        return nbytes // max(self.size(), 1)

    def check_room(self) -> None:
        """For one who waits for rows: raise if writers have run out of memory, and still would."""
        if self.heap and self.control[FULL] == (lowest := self.live_range()[0]) + 1:
            if not self.heap.find_room(lowest):
                raise self.out_of_memory("No more rows can come.")
            self.control[FULL] = 0

    def out_of_memory(self, outcome: str) -> MemoryError:
        assert self.heap
        heap, size = self.heap.layout, self.size()
        trees = 5 * len(self.layout.trees)
        frames = self.frame_bytes_per_row() if size else self.settings.schema.value_bytes
        need = self.layout.slot_bytes + trees + frames
        fitting = max(int(_FITTING_SHARE * size), 1)
        return MemoryError(
            f"the buffer has no room for more frames, at {size:,} of its {self.capacity:,} rows. "
            f"{outcome} A row takes about {need:,} bytes, so capacity={fitting} would fit: save() "
            "the buffer, and load() it with that in a new run. "
            + room.why_full(self.block.directory, heap.per_row * heap.segment_bytes)
        )

    def counters(self) -> dict[str, int]:
        return {name: self.control[word] for name, word in COUNTERS.items()}

    def stats(self) -> dict[str, Any]:
        pids = [occupant.pid for occupant in self.seats.occupants()]
        return {
            "name": self.block.name,
            "size": self.size(),
            **self.counters(),
            "handles": len(pids),
            "pids": pids,
            "nbytes": self.block.nbytes,
            "frame_ratio": self._frame_ratio(),
            "persist": self.block.header.persist,
            **self.settings.summary(),
        }

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def check_open(self) -> None:
        if self.closed:
            raise closed_error(self.block.name)

    def close(self) -> None:
        self.closed = True
        self.seats.leave()
        self.block.release_name()

    def _count_holes(self, lowest: int) -> int:
        """A listed id may be one that a writer was still busy with, so new rows cause a check."""
        end, added = min(self.control[HOLES_END], self.control[HEAD]), self.control[layout.ADDED]
        listed_end, listed_added, ids = self._holes
        if (listed_end, listed_added) != (end, added):
            stamps = self.records(self.layout.rows, self.capacity, self.layout.slot_bytes)[:, 0]
            starts = range(max(listed_end, lowest), end, _IDS_AT_ONCE)
            pieces = chain([ids], (np.arange(x, min(x + _IDS_AT_ONCE, end)) for x in starts))
            ids = np.concatenate([x[stamps[x % self.capacity] != x + 1] for x in pieces])
            self._holes = end, added, ids
        return len(ids) - int(ids.searchsorted(lowest))

    def _frame_ratio(self) -> float | None:
        if not self.heap:
            return None
        is_packed = any(ring.is_packed for ring in self.layout.rings)
        plain, actual = self.heap.sizes(self.live_range()[0])
        as_they_are = sum(
            self.size() * ring.frame_bytes for ring in self.layout.rings if not ring.is_packed
        )
        return (plain + as_they_are) / (actual + as_they_are) if is_packed and actual else 1.0

    def _check_counters(self) -> None:
        floor = self.control[FLOOR]
        heads = [
            int(self.words(ring.head, 1)[0]) for ring in self.layout.rings if not ring.is_packed
        ]
        in_range = all(0 <= word <= 2 * layout.MAX_ID for word in [*self.control, *heads])
        if not in_range or floor > self.control[HEAD] or (self.heap and self.heap.is_cut_short()):
            raise header.damaged(self.block.path, "its counters are out of range")


def closed_error(name: str) -> ClosedError:
    return ClosedError(f"this handle of buffer {name!r} is closed. Attach again, or close later.")
