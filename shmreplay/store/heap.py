"""The heap of frames from Python's side: how large it is, and making it larger."""

import numpy as np

from shmreplay.kernels import layout
from shmreplay.kernels.atomics import raise_word
from shmreplay.kernels.frames.heap import TAKEN
from shmreplay.kernels.layout import HAND, SEGMENTS, HeapLayout
from shmreplay.memory import room
from shmreplay.memory.block import Block

_SHARE = 64  # It grows by this part of its size, and only if less than that part is free.
_WIDE_ROWS = 12  # It grows by about this many rows that each take more than a segment.
_MOST_GROWTH_BYTES = 4 << 20  # At once, so that no write takes long.

HEADER = np.dtype(
    {
        "names": ["stamp", "last_user", "owner", "filled", "plain_bytes"],
        "formats": [np.int64] * 5,
        "offsets": [
            layout.STAMP,
            layout.LAST_USER,
            layout.OWNER,
            layout.FILLED,
            layout.PLAIN_BYTES,
        ],
    }
)


class Heap:
    def __init__(self, block: Block, heap_layout: HeapLayout, control: memoryview) -> None:
        self.layout = heap_layout
        # All that it may ever take is mapped now, so no address moves. Only SEGMENTS are touched.
        self.body = block.map_body(heap_layout.end(heap_layout.most))
        self._block = block
        self._control = control

    def segments(self) -> np.ndarray:
        """The bytes of those that the file has."""
        end = self.layout.end(self._control[SEGMENTS])
        return self.body[self.layout.start : end].reshape(-1, self.layout.segment_bytes)

    def headers(self) -> np.ndarray:
        place = self.body, self.layout.start, (self.layout.segment_bytes,)
        return np.ndarray(self._control[SEGMENTS], HEADER, *place)

    def is_cut_short(self) -> bool:
        return self._control[SEGMENTS] > self._in_file()

    def sizes(self, lowest: int) -> tuple[int, int]:
        """What the frames in use would take unpacked, and what they take."""
        headers = self.headers()
        used = headers[headers["last_user"] > lowest]
        return int(used["plain_bytes"].sum()), int(used["filled"].sum())

    def find_room(self, lowest: int) -> bool:
        """Point the hand at segments that no row from `lowest` on uses, if enough can be had.

        With fewer than a row may need, it would fill them, start over and need as many again.
        """
        headers, needed = self.headers(), self.layout.per_row
        users, count = headers["last_user"], len(headers)
        free = np.flatnonzero(((users <= lowest) | (users == TAKEN)) & (headers["owner"] == 0))
        if len(free) < needed or len(free) * _SHARE < count:
            # What a row had stored before it ran out is lost, so wide rows must run out rarely.
            wanted = min(count // _SHARE, _MOST_GROWTH_BYTES // self.layout.segment_bytes)
            wanted = max(wanted, min(_WIDE_ROWS * (needed - 2), count), needed)
            if self._block.in_memory:
                wanted = int(min(wanted, room.free_to_grow() / self.layout.segment_bytes))
            self.grow_to(count + wanted)
            free = np.append(np.arange(count, self._control[SEGMENTS]), free)
        if len(free) >= needed:
            self._control[HAND] = int(free[0])
        return len(free) >= needed

    def grow_to(self, segments: int) -> bool:
        """Have this many segments, or as many as there is room for. Return whether it has."""
        while (count := self._in_file()) < min(segments, self.layout.most):
            end = self.layout.end(min(segments, self.layout.most))
            before = self._body_bytes()
            self._block.grow(self.body, max(min(end - before, _MOST_GROWTH_BYTES), 0))
            if self._body_bytes() == before < end:
                break
        # Pairs with the load in segment_at(): the pages are there before anybody hears of them.
        raise_word.run(np.asarray(self._control), SEGMENTS, count)
        return count >= segments

    def _body_bytes(self) -> int:
        return self._block.nbytes - self._block.header.body_offset

    def _in_file(self) -> int:
        segments = (self._body_bytes() - self.layout.start) // self.layout.segment_bytes
        return min(max(segments, 0), self.layout.most)
