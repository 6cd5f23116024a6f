"""Frames, into a checkpoint and out of it.

Plain frames are in the file one by one, wherever they lay. Compressed ones stay packed, in whole
segments. Both get new ids when they are loaded, so that they fit a block of any capacity.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from shmreplay.checkpoint import contents
from shmreplay.checkpoint.archive import Archive
from shmreplay.checkpoint.contents import AddMember, Manifest
from shmreplay.kernels import export
from shmreplay.kernels.frames.plain import IN_HEAP
from shmreplay.kernels.layout import (
    LAST_USER,
    PACKED_HEADER,
    RAW,
    SEGMENT_HEADER,
    STAMP,
    TAG_BYTES,
    WORD,
    FrameRing,
    raw_bytes,
)
from shmreplay.kernels.tables import LOST
from shmreplay.memory import room
from shmreplay.store.append import no_overflow
from shmreplay.store.context import KernelContext
from shmreplay.store.heap import HEADER
from shmreplay.store.store import Store
from shmreplay.support.arrays import NO_INTS


class FramesSaver:
    """Saves the frames of any rows, which come in the order of their ids."""

    def __init__(self, context: KernelContext, add: AddMember) -> None:
        self._rings = rings = context.store.layout.rings
        self._plain = {
            number: FrameSaver(context, add, number)
            for number, ring in enumerate(rings)
            if not ring.is_packed
        }
        self._packed = SegmentSaver(context, add) if len(self._plain) < len(rings) else None

    @property
    def frame_members(self) -> list[int]:
        return [self._plain[n].members if n in self._plain else 0 for n in range(len(self._rings))]

    @property
    def segment_members(self) -> int:
        return self._packed.members if self._packed else 0

    def save_for(self, rows: np.ndarray) -> np.ndarray:
        """Save the frames that are not yet in the file; return the rows that lost none."""
        for saver in self._plain.values():
            rows = saver.save_for(rows)
        return self._packed.save_for(rows) if self._packed else rows

    def flush(self) -> None:
        if self._packed:
            self._packed.flush()


class FrameSaver:
    """A row shares frames only with its stream's row before, so the last of each is remembered."""

    def __init__(self, context: KernelContext, add: AddMember, number: int) -> None:
        self._context = context
        self._add = add
        self._number = number
        self._ring = ring = context.store.layout.rings[number]
        dtype = contents.frame_dtype(ring)
        self._records = np.empty(contents.items_per_member(dtype), dtype)
        self._last_rows = NO_INTS
        self._last_frames = np.empty((0, ring.stack * len(ring.leaves)), np.int64)
        self.members = 0
        self._read(NO_INTS)  # Loads the kernels.

    def save_for(self, rows: np.ndarray) -> np.ndarray:
        used = contents.frame_ids(rows, self._context.store.settings.schema, self._ring)
        continued = np.isin(self._last_rows, rows["previous"])
        ids = contents.sorted_union([used.ravel()])
        ids = ids[~np.isin(ids, self._last_frames[continued])]
        lost = []
        for start in range(0, len(ids), len(self._records)):
            part = ids[start : start + len(self._records)]
            frames = self._read(part.copy())
            whole = frames["id"] != LOST
            name = contents.frames_member(self._number, self.members)
            self._add(name, frames if whole.all() else frames[whole])
            self.members += 1
            lost += part[~whole].tolist()
        if lost:
            whole = ~np.isin(used, lost).any(axis=1)
            rows, used = rows[whole], used[whole]
        last = ~np.isin(rows["id"], rows["previous"])
        self._last_rows = np.append(self._last_rows[~continued], rows["id"][last])
        self._last_frames = np.vstack([self._last_frames[~continued], used[last]])
        return rows

    def _read(self, ids: np.ndarray) -> np.ndarray:
        pixels = self._records.view(np.uint8)[WORD:]
        self._context.rings.read_frames(self._number, ids, pixels, self._records.itemsize)
        self._records["id"][: len(ids)] = ids
        return self._records[: len(ids)]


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


class FramesLoader:
    """Puts the frames that some rows use into a new block. `rows()` goes through those rows."""

    def __init__(
        self,
        store: Store,
        archive: Archive,
        manifest: Manifest,
        rows: Callable[[], Iterator[np.ndarray]],
        advance: Callable[[int], object],
    ) -> None:
        assert store.heap
        self.store, self.heap = store, store.heap
        self.archive, self.manifest, self.advance = archive, manifest, advance
        self._rows = rows
        self._segments = 0
        rings = store.layout.rings
        packed = _PackedLoader(self) if any(ring.is_packed for ring in rings) else None
        self._loaders = [
            packed if packed and ring.is_packed else _PlainLoader(self, number)
            for number, ring in enumerate(rings)
        ]

    def adopt(self, ring: int, frame_ids: np.ndarray, row_ids: np.ndarray) -> np.ndarray:
        """Make rows the users of their frames in a ring, and return those frames' new ids."""
        users = np.repeat(row_ids + 1, frame_ids.shape[1])
        return self._loaders[ring].adopt(frame_ids.ravel(), users).reshape(frame_ids.shape)

    def used_frames(self, rings: list[FrameRing]) -> Iterator[np.ndarray]:
        """Their ids in the file, a piece at a time."""
        schema = self.store.settings.schema
        for rows, ring in ((rows, ring) for rows in self._rows() for ring in rings):
            yield contents.sorted_union([contents.frame_ids(rows, schema, ring).ravel()])

    def take_segments(self, count: int, ahead: int = 0) -> range:
        """The places of some empty ones. `ahead` is how many may be wanted, with these."""
        places, layout = range(self._segments, self._segments + count), self.heap.layout
        self._segments += count
        if self._segments > len(self.heap.headers()):
            step = min(ahead, contents.MEMBER_BYTES // layout.segment_bytes)
            self.heap.grow_to(places.start + max(count, step))
        if self._segments > len(self.heap.headers()):
            block, needed = self.store.block, layout.end(places.start + max(count, ahead))
            raise MemoryError(
                f"the checkpoint needs at least {needed / 2**20:,.0f} MiB, and "
                f"there is room for {block.nbytes / 2**20:,.0f}. "
                f"{room.why_full(block.directory, layout.segment_bytes)} Or load it with a lower "
                "capacity."
            )
        return places


class _PlainLoader:
    """Frames are numbered in the order of their old ids. Those past the ring go to the heap."""

    def __init__(self, loader: FramesLoader, number: int) -> None:
        store, self._heap = loader.store, loader.heap
        self._ring = ring = store.layout.rings[number]
        self._old_ids = old = contents.sorted_union([NO_INTS, *loader.used_frames([ring])])
        self._tags = store.records(ring.tags, ring.slots, TAG_BYTES)
        in_ring = min(len(old), ring.slots)
        self._tags[:in_ring, STAMP // WORD] = np.arange(1, in_ring + 1)
        store.words(ring.head, 1)[0] = in_ring
        slots = np.ndarray((ring.slots, ring.frame_bytes), np.uint8, store.body, ring.frames)
        overflow = self._overflow(loader, len(old) - in_ring)

        found = np.zeros(len(old), bool)
        count = loader.manifest.frame_members[number] if len(old) else 0
        names = (contents.frames_member(number, member) for member in range(count))
        for frames in contents.read_members(loader.archive, names, contents.frame_dtype(ring)):
            numbers = np.minimum(np.searchsorted(old, frames["id"]), len(old) - 1)
            wanted = old[numbers] == frames["id"]
            near, far = wanted & (numbers < ring.slots), wanted & (numbers >= ring.slots)
            slots[numbers[near]] = frames["bytes"][near]
            overflow[np.divmod(numbers[far] - ring.slots, self._fitting)] = frames["bytes"][far]
            found[numbers[wanted]] = True
            loader.advance(frames.nbytes)
        if not found.all():
            raise loader.archive.damaged("a row's frame is missing")

    def adopt(self, frame_ids: np.ndarray, users: np.ndarray) -> np.ndarray:
        ids, ring = np.searchsorted(self._old_ids, frame_ids), self._ring
        far = ids >= ring.slots
        np.maximum.at(self._tags[:, LAST_USER // WORD], ids[~far], users[~far])
        segments, places = np.divmod(ids[far] - ring.slots, self._fitting)
        segments += self._first_segment
        np.maximum.at(self._heap.headers()["last_user"], segments, users[far])
        offsets = (SEGMENT_HEADER + places * raw_bytes(ring.frame_bytes)) // WORD
        ids[far] = IN_HEAP + (segments << self._heap.layout.offset_bits | offsets)
        return ids

    def _overflow(self, loader: FramesLoader, count: int) -> np.ndarray:
        """Room for the pixels of `count` frames, by segment and place."""
        layout, nbytes = self._heap.layout, self._ring.frame_bytes
        if count and not layout.fitting(nbytes):
            raise no_overflow("Load it with the capacity that it had.")
        self._fitting = max(layout.fitting(nbytes), 1)
        taken = loader.take_segments(math.ceil(count / self._fitting))
        self._first_segment, places = taken.start, np.array(taken, np.int64)
        counts = np.minimum(count - self._fitting * (places - taken.start), self._fitting)
        headers = self._heap.headers()
        headers["stamp"][places] = places + 1
        headers["filled"][places] = SEGMENT_HEADER + counts * raw_bytes(nbytes)
        headers["plain_bytes"][places] = counts * nbytes
        start = layout.end(taken.start) + SEGMENT_HEADER + PACKED_HEADER
        strides = layout.segment_bytes, raw_bytes(nbytes), 1
        shape = len(taken), self._fitting, nbytes
        return np.ndarray(shape, np.uint8, self._heap.body, start, strides)


class _PackedLoader:
    """Loads the segments that hold the frames or their keys. It keeps nothing for each frame.

    Unpacking is safe on any bytes, so what is checked is that every frame and key can be found.
    """

    def __init__(self, loader: FramesLoader) -> None:
        self._archive, self._heap = loader.archive, loader.heap
        self._members = loader.manifest.segment_members
        self._bits = self._heap.layout.offset_bits
        self._words = self._heap.body.view(np.int64)
        self._places: dict[int, int] = {}  # Of each loaded segment, by its id in the file.
        rings = [ring for ring in loader.store.layout.rings if ring.is_packed]
        self._load_segments_of(loader, loader.used_frames(rings), loader.advance)
        keys = map(self._keys_of, loader.used_frames(rings))
        self._load_segments_of(loader, keys, lambda nbytes: None)
        # No new id is an old one too, so a key's id can be replaced any number of times.
        step, stamps = 1 << self._heap.layout.index_bits, self._heap.headers()["stamp"]
        for place in list(self._places.values()):
            new_id = next(x for x in itertools.count(place, step) if x not in self._places)
            self._places[new_id], stamps[place] = place, new_id + 1
        self._sort_places()

    def adopt(self, frame_ids: np.ndarray, users: np.ndarray) -> np.ndarray:
        new_ids, cells = self._adopt(frame_ids, users)
        is_patch = self._words[cells] >= 0
        cells = cells[is_patch]
        self._words[cells], _ = self._adopt(self._words[cells], users[is_patch])
        return new_ids

    def _adopt(self, ids: np.ndarray, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (places, cells), headers = self._find(ids), self._heap.headers()
        np.maximum.at(headers["last_user"], places, users)
        return headers["stamp"][places] - 1 << self._bits | ids & (1 << self._bits) - 1, cells

    def _keys_of(self, ids: np.ndarray) -> np.ndarray:
        bases = self._words[self._find(ids)[1]]
        if (bases < RAW).any():
            raise self._archive.damaged("a frame is of no known kind")
        return bases[bases >= 0]

    def _find(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places of these frames' segments, and where they start, in words of the block."""
        layout, offsets = self._heap.layout, WORD * (ids & (1 << self._bits) - 1)
        places = self._sorted_places[np.searchsorted(self._sorted_ids, ids >> self._bits)]
        filled = self._heap.headers()["filled"][places]
        if ((offsets < SEGMENT_HEADER) | (offsets + PACKED_HEADER > filled)).any():
            raise self._archive.damaged("a row's frame is missing")
        return places, (layout.start + places * layout.segment_bytes + offsets) // WORD

    def _sort_places(self) -> None:
        pairs = np.array(sorted(self._places.items()), np.int64).reshape(-1, 2)
        self._sorted_ids, self._sorted_places = pairs.T.copy()

    def _load_segments_of(
        self, loader: FramesLoader, frames: Iterator[np.ndarray], advance: Callable[[int], object]
    ) -> None:
        """One that had grown during the save is in the file again, and longer."""
        wanted = {x for ids in frames for x in np.unique(ids >> self._bits).tolist()}
        wanted -= self._places.keys()
        missing = len(wanted)
        for segment_id, segment in self._segments() if wanted else ():
            advance(len(segment))
            if segment_id in wanted:
                if segment_id not in self._places:
                    self._places[segment_id] = loader.take_segments(1, ahead=missing).start
                    missing -= 1
                place = self._places[segment_id]
                self._heap.segments()[place, : len(segment)] = segment
                header = self._heap.headers()[place]
                header["last_user"], header["owner"] = 0, 0
        if not wanted <= self._places.keys() or min(wanted, default=0) < 0:
            raise self._archive.damaged("a row's frame is missing")
        self._sort_places()

    def _segments(self) -> Iterator[tuple[int, np.ndarray]]:
        largest = self._heap.layout.segment_bytes
        names = map(contents.segments_member, range(self._members))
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
