"""The frames of one plain ring, into a checkpoint and out of it. Each is in the file once."""

from collections.abc import Callable

import numpy as np

from shmreplay.checkpoint import contents
from shmreplay.checkpoint.archive import Archive
from shmreplay.checkpoint.contents import AddMember
from shmreplay.kernels.layout import LAST_USER, STAMP, TAG_BYTES, WORD
from shmreplay.kernels.tables import LOST
from shmreplay.store.context import KernelContext
from shmreplay.store.store import Store
from shmreplay.support.arrays import NO_INTS


class FrameSaver:
    def __init__(self, context: KernelContext, add: AddMember, number: int) -> None:
        self._context = context
        self._add = add
        self._number = number
        self._ring = context.store.layout.rings[number]
        dtype = contents.frame_dtype(self._ring)
        self._records = np.empty(contents.items_per_member(dtype), dtype)
        # A save spans at most two laps of frames, so a byte tells which of a slot's is saved.
        self._saved_lap = np.zeros(self._ring.slots, np.uint8)
        self.members = 0
        self._read(NO_INTS)  # Loads the kernels.

    def save_for(self, rows: np.ndarray) -> np.ndarray:
        """Save the frames that are not yet in the file; return the rows that lost none."""
        used = contents.frame_ids(rows, self._context.store.settings.schema, self._ring)
        ids = contents.sorted_union([used.ravel()])
        laps, slots = np.divmod(ids, self._ring.slots)
        tags = laps % 255 + 1
        unsaved = np.flatnonzero(self._saved_lap[slots] != tags)
        lost = []
        for start in range(0, len(unsaved), len(self._records)):
            part = unsaved[start : start + len(self._records)]
            frames = self._read(ids[part])
            whole = frames["id"] != LOST
            name = contents.frames_member(self._number, self.members)
            self._add(name, frames if whole.all() else frames[whole])
            self.members += 1
            self._saved_lap[slots[part[whole]]] = tags[part[whole]]
            lost += ids[part[~whole]].tolist()
        return rows[~np.isin(used, lost).any(axis=1)] if lost else rows

    def _read(self, ids: np.ndarray) -> np.ndarray:
        pixels = self._records.view(np.uint8)[WORD:]
        self._context.rings.read_frames(self._number, ids, pixels, self._records.itemsize)
        self._records["id"][: len(ids)] = ids
        return self._records[: len(ids)]


class FrameRestorer:
    """`kept` are the sorted ids of the frames to load. They are numbered anew, from 0."""

    def __init__(self, store: Store, number: int, kept: np.ndarray) -> None:
        self._store, self._number, self._kept = store, number, kept
        self._ring = ring = store.layout.rings[number]
        self._tags = store.records(ring.tags, ring.slots, TAG_BYTES)

    def load(
        self, archive: Archive, manifest: contents.Manifest, advance: Callable[[int], object]
    ) -> None:
        ring, kept, stamps = self._ring, self._kept, self._tags[:, STAMP // WORD]
        pixels = np.ndarray((ring.slots, ring.frame_bytes), np.uint8, self._store.body, ring.frames)
        count = manifest.frame_members[self._number] if len(kept) else 0
        names = (contents.frames_member(self._number, member) for member in range(count))
        for frames in contents.read_members(archive, names, contents.frame_dtype(ring)):
            slots = np.minimum(np.searchsorted(kept, frames["id"]), len(kept) - 1)
            wanted = kept[slots] == frames["id"]
            slots = slots[wanted]
            pixels[slots], stamps[slots] = frames["bytes"][wanted], slots + 1
            advance(frames.nbytes)
        if not stamps[: len(kept)].all():
            raise archive.damaged("a row's frame is missing")
        self._store.words(ring.head, 1)[0] = len(kept)

    def adopt(self, frame_ids: np.ndarray, row_ids: np.ndarray) -> np.ndarray:
        """Make rows the users of their frames, and return those frames' new ids."""
        new_ids = np.searchsorted(self._kept, frame_ids)
        np.maximum.at(self._tags[:, LAST_USER // WORD], new_ids, row_ids[:, None] + 1)
        return new_ids
