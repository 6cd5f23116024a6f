"""Compressed frames, into a checkpoint and out of it. They stay packed, in whole segments."""

from collections.abc import Callable, Iterator

import numpy as np

from shmreplay.checkpoint import contents
from shmreplay.checkpoint.archive import Archive
from shmreplay.checkpoint.contents import AddMember
from shmreplay.kernels import export
from shmreplay.kernels.layout import PACKED_HEADER, RAW, SEGMENT_HEADER, WORD
from shmreplay.memory import room
from shmreplay.store.context import KernelContext
from shmreplay.store.heap import HEADER
from shmreplay.store.store import Store
from shmreplay.support.arrays import NO_INTS


class SegmentSaver:
    def __init__(self, context: KernelContext, add: AddMember) -> None:
        self._context, self._add = context, add
        store = context.store
        assert store.heap
        self._heap = store.heap.layout
        self._rings = [ring for ring in store.layout.rings if ring.is_packed]
        self._saved = np.zeros((self._heap.most, 2), np.int64)  # As `find_segments` describes.
        self._member = np.empty(max(contents.MEMBER_BYTES, self._heap.segment_bytes), np.uint8)
        self._filled = 0
        self._find, self._copy = export.find_segments.run, export.copy_segment.run
        self.members = 0

    def save_for(self, rows: np.ndarray) -> np.ndarray:
        """Save the segments that are not yet in the file; return the rows that lost none."""
        store, heap = self._context.store, self._context.rings.heap
        used = [contents.frame_ids(rows, store.settings.schema, ring) for ring in self._rings]
        ids = (used[0] if len(used) == 1 else np.hstack(used)).ravel()
        wanted = np.empty(2 * len(ids), np.int64)
        count, any_gone = self._find(heap, ids, self._saved.ravel(), wanted)
        for segment_id in wanted[:count].tolist():
            if self._filled + self._heap.segment_bytes > len(self._member):
                self.flush()
            nbytes = self._copy(heap, segment_id, self._member[self._filled :])
            self._saved[segment_id & (1 << self._heap.index_bits) - 1] = segment_id + 1, nbytes
            self._filled, any_gone = self._filled + nbytes, any_gone or not nbytes
        # A segment is reused only when all its users have expired.
        return rows[rows["id"] >= store.live_range()[0]] if any_gone else rows

    def flush(self) -> None:
        if self._filled:
            self._add(contents.segments_member(self.members), self._member[: self._filled])
            self.members, self._filled = self.members + 1, 0


class SegmentRestorer:
    """Loads the segments that hold the sorted `frames` or their keys, under new ids.

    Unpacking is safe on any bytes, so what is checked is that every frame and key can be found.
    """

    def __init__(self, store: Store, frames: np.ndarray) -> None:
        assert store.heap
        self._store, self._heap, self._bits = store, store.heap, store.heap.layout.offset_bits
        self._frames = frames
        self._places: dict[int, int] = {}  # Of each loaded segment, by its id in the file.
        self._new_ids = self._new_keys = NO_INTS

    def load(
        self, archive: Archive, manifest: contents.Manifest, advance: Callable[[int], object]
    ) -> None:
        self._archive, self._count = archive, manifest.segment_members
        self._load_segments_of(self._frames, advance)
        self._new_ids = self._renumbered(self._frames)
        end = self._heap.layout.end(len(self._heap.headers()))
        words, cells = self._heap.body[:end].view(np.int64), self._cells(self._new_ids)
        bases = words[cells]
        is_patch = bases >= 0
        self._load_segments_of(bases[is_patch], lambda nbytes: None)
        self._new_keys = self._new_ids.copy()
        self._new_keys[is_patch] = words[cells[is_patch]] = self._renumbered(bases[is_patch])
        if (bases < RAW).any():
            raise archive.damaged("a frame is of no known kind")

    def adopt(self, frame_ids: np.ndarray, row_ids: np.ndarray) -> np.ndarray:
        """Make rows the users of their frames, and return those frames' new ids."""
        numbers = np.searchsorted(self._frames, frame_ids)
        users = self._heap.headers()["last_user"]
        for ids in (self._new_ids, self._new_keys):
            np.maximum.at(users, ids[numbers] >> self._bits, row_ids[:, None] + 1)
        return self._new_ids[numbers]

    def _cells(self, ids: np.ndarray) -> np.ndarray:
        """Where each loaded frame starts, in words of the block."""
        layout = self._heap.layout
        starts = layout.start + (ids >> self._bits) * layout.segment_bytes
        return starts // WORD + self._offsets(ids)

    def _offsets(self, ids: np.ndarray) -> np.ndarray:
        return ids & (1 << self._bits) - 1

    def _renumbered(self, ids: np.ndarray) -> np.ndarray:
        segments, numbers = np.unique(ids >> self._bits, return_inverse=True)
        known = [self._places.get(each, -1) for each in segments.tolist()]
        places = np.array(known, np.int64)[numbers]
        offsets, filled = WORD * self._offsets(ids), self._heap.headers()["filled"][places]
        if ((places < 0) | (offsets < SEGMENT_HEADER) | (offsets + PACKED_HEADER > filled)).any():
            raise self._archive.damaged("a row's frame is missing")
        return places << self._bits | self._offsets(ids)

    def _load_segments_of(self, ids: np.ndarray, advance: Callable[[int], object]) -> None:
        """One that had grown during the save is in the file again, and longer."""
        wanted = set(np.unique(ids >> self._bits).tolist()) - self._places.keys()
        total = len(self._places) + len(wanted)
        for segment_id, segment in self._segments() if wanted else ():
            advance(len(segment))
            if segment_id in wanted:
                place = self._places.setdefault(segment_id, len(self._places))
                if place >= len(self._heap.headers()) and not self._heap.grow(total - place):
                    nbytes = self._heap.layout.end(total)
                    raise room.no_room(
                        self._store.block.directory, nbytes, "Or lower the capacity."
                    )
                self._heap.segments()[place, : len(segment)] = segment
                header = self._heap.headers()[place]
                header["stamp"], header["last_user"], header["owner"] = place + 1, 0, 0

    def _segments(self) -> Iterator[tuple[int, np.ndarray]]:
        largest = self._heap.layout.segment_bytes
        names = map(contents.segments_member, range(self._count))
        for member in contents.read_members(self._archive, names, np.dtype(np.uint8), largest):
            while len(member):
                start = member[:SEGMENT_HEADER].tobytes().ljust(SEGMENT_HEADER, b"\0")
                header = np.frombuffer(start, HEADER)[0]
                nbytes = int(header["filled"])
                if (
                    not SEGMENT_HEADER <= nbytes <= min(largest, len(member))
                    or not 0 <= header["plain_bytes"] < 2**48
                ):
                    raise self._archive.damaged("a segment of frames has an impossible size")
                yield int(header["stamp"]) - 1, member[:nbytes]
                member = member[nbytes:]
