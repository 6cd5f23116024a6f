"""Writing a checkpoint beside running writers: oldest rows first, just ahead of the overwriting."""

import os
from collections.abc import Callable

import numpy as np

from shmreplay.checkpoint import archive, contents
from shmreplay.errors import ReplayError
from shmreplay.kernels.frames import read_frames
from shmreplay.kernels.layout import MAX_SEEN
from shmreplay.kernels.tables import LOST
from shmreplay.store import scan
from shmreplay.store.context import KernelContext
from shmreplay.support.arrays import NO_INTS
from shmreplay.support.warning import warn

AddMember = Callable[[str, np.ndarray], None]

_UNREMARKABLE_LOSS = 0.01  # Beside a writer, a full ring's very oldest rows are always missed.


def save(context: KernelContext, path: str | os.PathLike[str], progress: bool) -> None:
    store = context.store
    nbytes = store.layout.nbytes * store.size() // store.capacity
    with archive.writing(path) as add, contents.progress_bar(progress, "saving", nbytes) as advance:

        def add_and_show(name: str, array: np.ndarray) -> None:
            add(name, array)
            advance(array.nbytes)

        saver = _Saver(context, add_and_show)
        # The race with the writers starts here, so whatever is slow to set up comes before.
        counters, size = store.counters(), store.size()
        lowest, head = store.live_range()
        saver.save_rows(lowest, head)
        if saver.first_id > lowest and not saver.size:
            raise ReplayError(
                f"every row was overwritten or cleared before it could be saved, so {path} is "
                "unchanged. Save to a faster disk, or slow the writers with a RateLimit."
            )
        max_seen = float(np.int32(store.control[MAX_SEEN]).view(np.float32))
        frame_members = [ring.members for ring in saver.rings]
        manifest = contents.Manifest(
            store.settings,
            counters,
            max_seen,
            saver.first_id,
            head,
            saver.size,
            saver.members,
            frame_members,
        )
        add(contents.MANIFEST, manifest.encode())
    if saver.overtaken or saver.first_id - lowest > _UNREMARKABLE_LOSS * size:
        warn(
            f"writers overtook the save, so {path} holds {saver.size:,} of the {size:,} rows that "
            "were stored when it began. Save to a faster disk, or slow them with a RateLimit."
        )


class _Saver:
    """Keeps the last unbroken run of rows: those before a gap had expired when it was found."""

    def __init__(self, context: KernelContext, add: AddMember) -> None:
        self._context = context
        self._add = add
        self._schema = context.store.settings.schema
        self._dtype = contents.row_dtype(self._schema)
        self._slots = contents.block_rows(context.store)
        self.rings = [_FrameSaver(context, add, n) for n in range(len(context.store.layout.rings))]
        self.first_id = self.size = self.members = 0
        self.overtaken = False
        scan.links_of(context, NO_INTS)  # Loads the kernel.

    def save_rows(self, lowest: int, head: int) -> None:
        store = self._context.store
        row_bytes = max(self._dtype.itemsize, self._schema.value_bytes // 8)  # Stacks share frames.
        chunk = max(1, min(contents.MEMBER_BYTES // row_bytes, scan.PIECE_ROWS))
        start = self.first_id = lowest
        while start < head:
            ids = np.arange(start, min(start + chunk, head))
            rows = self._copy(ids)
            start += len(ids)
            if len(rows) < len(ids):
                lowest = min(store.live_range()[0], head)
                expired = np.setdiff1d(ids[ids < lowest], rows["id"], assume_unique=True)
                if len(expired):
                    self.first_id = lowest if lowest > start else int(expired[-1]) + 1
                    start = max(start, lowest)
                    self.overtaken, self.size = self.overtaken or self.size > 0, 0
                    rows = rows[rows["id"] >= self.first_id]
            if len(rows):
                self._add(contents.rows_member(self.members), rows)
                self.size, self.members = self.size + len(rows), self.members + 1

    def _copy(self, ids: np.ndarray) -> np.ndarray:
        """The rows that are whole, with their frames already in the file."""
        # The two looks at the stamps bracket the copy, and carry the orderings of a gather.
        links = scan.links_of(self._context, ids)
        slots = ids % len(self._slots)
        rows = np.empty(len(ids), self._dtype)
        for name in contents.columns(self._schema).values():
            rows[name] = self._slots[name][slots]
        whole = (links["marks"] != 0) & (scan.links_of(self._context, ids)["marks"] != 0)
        rows["id"] = ids
        for name in ("previous", "marks", "priority"):
            rows[name] = links[name]
        rows = rows if whole.all() else rows[whole]
        for ring in self.rings:
            rows = ring.save_for(rows)
        return rows


class _FrameSaver:
    def __init__(self, context: KernelContext, add: AddMember, number: int) -> None:
        self._context = context
        self._add = add
        self._number = number
        self._ring = context.store.layout.rings[number]
        self._dtype = contents.frame_dtype(self._ring)
        # A save spans at most two laps of frames, so a byte tells which of a slot's is saved.
        self._saved_lap = np.zeros(self._ring.slots, np.uint8)
        self._read_frames = read_frames.run
        self.members = 0

    def save_for(self, rows: np.ndarray) -> np.ndarray:
        """Save the frames that are not yet in the file; return the rows that lost none."""
        used = contents.frame_ids(rows, self._context.store.settings.schema, self._ring)
        ids = np.unique(used)
        laps, slots = np.divmod(ids, self._ring.slots)
        tags = laps % 255 + 1
        unsaved = np.flatnonzero(self._saved_lap[slots] != tags)
        lost = []
        step = contents.items_per_member(self._dtype)
        for start in range(0, len(unsaved), step):
            part = unsaved[start : start + step]
            whole = self._save(ids[part])
            self._saved_lap[slots[part[whole]]] = tags[part[whole]]
            lost += ids[part[~whole]].tolist()
        return rows[~np.isin(used, lost).any(axis=1)] if lost else rows

    def _save(self, ids: np.ndarray) -> np.ndarray:
        pixels = np.empty((len(ids), self._ring.frame_bytes), np.uint8)
        self._read_frames(self._context.ring_address(self._number), ids, pixels.ravel())
        frames = np.empty(len(ids), self._dtype)
        frames["id"], frames["bytes"] = ids, pixels
        whole = ids != LOST
        name = contents.frames_member(self._number, self.members)
        self._add(name, frames if whole.all() else frames[whole])
        self.members += 1
        return whole
