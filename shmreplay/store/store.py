"""One open buffer block: its settings, its counters and its table of handles."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shmreplay.errors import ClosedError
from shmreplay.kernels import layout
from shmreplay.kernels.layout import FIRST_HOLE, FLOOR, HEAD, LOADED_HOLES, WORD, BlockLayout
from shmreplay.memory import header
from shmreplay.memory.block import Block
from shmreplay.memory.names import Directory
from shmreplay.settings import Settings
from shmreplay.store.heap import Heap
from shmreplay.store.seats import Seats
from shmreplay.support.lazy import lazy
from shmreplay.support.warning import warn

KIND = "buffer"
COUNTERS = {
    "added": layout.ADDED,
    "sampled": layout.SAMPLED,
    "episodes": layout.EPISODES,
    "breaks": layout.BREAKS,
}

_IMAGE_BYTES = 2048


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
        self.layout = BlockLayout(self.settings)
        if (self.layout.nbytes, self.settings.version) != (len(block.body), block.header.version):
            raise header.damaged(block.path, "its size does not match its settings")
        self.control = self.words(self.layout.control, layout.CONTROL_WORDS).data
        table = self.words(self.layout.seats, layout.SEATS * layout.SEAT_WORDS)
        self.seats = Seats(block, table.reshape(layout.SEATS, -1), self.control)
        self.heap = Heap(block, self.layout.heap, self.control) if self.layout.heap else None
        self.body = self.heap.body if self.heap else block.body
        self.closed = False
        self._warned: set[str] = set()
        self._check_counters()

    @classmethod
    def create(
        cls, settings: Settings, fill: Callable[["Store"], None] | None = None, **where: Any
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
        options = {"version": settings.version, "smaller": smaller, **where}
        nbytes = BlockLayout(settings).nbytes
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
        holes = self.control[LOADED_HOLES] if lowest <= self.control[FIRST_HOLE] else 0
        return max(head - lowest - holes, 0)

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

    def _frame_ratio(self) -> float | None:
        if not self.layout.rings:
            return None
        plain, actual = self.heap.sizes(self.live_range()[0]) if self.heap else (0, 0)
        as_they_are = sum(
            self.size() * ring.frame_bytes for ring in self.layout.rings if not ring.is_packed
        )
        return (plain + as_they_are) / (actual + as_they_are) if actual else 1.0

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


def warn_crowded(store: Store) -> None:
    store.warn_once(
        "spare",
        "the frames need more room than was declared, so the oldest rows expire early and the "
        "buffer holds fewer than its capacity. Raise spare in Frames(...): short episodes and many "
        "envs need more, and so do stacks that do not overlap as stack= and axis= say. With "
        "compress=True the room follows the need.",
    )
