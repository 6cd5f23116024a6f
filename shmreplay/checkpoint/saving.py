"""Writing a checkpoint beside running writers: oldest rows first, just ahead of the overwriting."""

import os

import numpy as np

from shmreplay.checkpoint import archive, contents
from shmreplay.checkpoint.contents import AddMember
from shmreplay.checkpoint.packed_frames import SegmentSaver
from shmreplay.checkpoint.plain_frames import FrameSaver
from shmreplay.errors import FormatError, ReplayError
from shmreplay.kernels import export
from shmreplay.kernels.layout import MAX_SEEN, stored_bytes
from shmreplay.memory import files
from shmreplay.store import scan
from shmreplay.store.context import KernelContext
from shmreplay.store.holds import Hold
from shmreplay.store.store import Store
from shmreplay.support.text import printable
from shmreplay.support.warning import warn

PREVIOUS = ".previous"

_UNREMARKABLE_LOSS = 0.01  # Beside a writer, a full ring's very oldest rows are always missed.


def save(context: KernelContext, path: str | os.PathLike[str], progress: bool, hold: bool) -> int:
    store, given = context.store, os.fsdecode(path)
    target, shown = archive.checked_target(given), printable(given)
    remedy = "Pass hold=True, which makes writers wait for the save where they would overtake it."
    if hold:
        remedy = (
            "The hold lapsed. This process was paused, one call kept Python's lock for over a "
            "second, a signal handler added rows, or a writer runs release 0.1.0. Save again."
        )
    with (
        files.unnamed(os.path.dirname(target), 0o666) as file,
        contents.progress_bar(progress, "saving", _expected_bytes(store)) as advance,
    ):
        draft = archive.Draft(file, store.settings.version)

        def add_and_show(name: str, array: np.ndarray) -> None:
            draft.add(name, array)
            advance(array.nbytes)

        # The race with the writers starts after this, so whatever is slow to set up comes before.
        saver = _Saver(context, add_and_show, Hold(store) if hold else None)
        try:
            manifest = saver.save_rows()
        finally:
            saver.release()
        if saver.first_id > saver.lowest and not saver.size:
            raise ReplayError(
                "every row was overwritten or cleared before it could be saved, so "
                f"{shown} is unchanged. {remedy}"
            )
        missed = saver.first_id - saver.lowest
        manifest.is_poor = missed > 0 and 2 * saver.size < saver.size_before
        draft.add(contents.MANIFEST, manifest.encode())
        keeps = manifest.is_poor and os.path.exists(target)
        previous = os.path.abspath(os.path.expanduser(given)) + PREVIOUS
        if os.path.islink(previous.removesuffix(PREVIOUS)):
            previous = target + PREVIOUS  # On the file system of the file itself.
        # After a second poor save, the file worth keeping is still the one from before the first.
        moves = keeps and not (os.path.exists(previous) and _is_poor(target))
        draft.finish(target, previous if moves else None)
    if saver.overtaken or missed > _UNREMARKABLE_LOSS * saver.size_before:
        kept = f" An earlier checkpoint is kept as {printable(previous)}." if keeps else ""
        warn(
            f"writers overtook the save, so {shown} holds {saver.size:,} of the "
            f"{saver.size_before:,} rows that were stored when it began.{kept} {remedy}"
        )
    return saver.size


def _expected_bytes(store: Store) -> int:
    packed = store.heap.sizes(store.live_range()[0])[1] if store.heap else 0
    return store.layout.nbytes * store.size() // store.capacity + packed


def _is_poor(path: str) -> bool:
    try:
        with archive.reading(path, verify=False) as file:
            return contents.Manifest.read(file).is_poor
    except (OSError, FormatError):
        return True


def _frame_bytes_per_row(store: Store) -> int:
    packed = store.heap.sizes(store.live_range()[0])[1] // max(store.size(), 1) if store.heap else 0
    return packed + sum(ring.frame_bytes for ring in store.layout.rings if not ring.is_packed)


class _Saver:
    """Keeps the last unbroken run of rows: those before a gap had expired when it was found."""

    def __init__(self, context: KernelContext, add: AddMember, hold: Hold | None) -> None:
        self._context, self._store = context, context.store
        self._add = add
        self._hold = hold
        schema, places = self._store.settings.schema, self._store.layout
        self._rings = {
            n: FrameSaver(context, add, n) for n, x in enumerate(places.rings) if not x.is_packed
        }
        self._segments = SegmentSaver(context, add) if places.heap else None
        self._parts = np.ravel([(places.offsets[x], stored_bytes(x)) for x in schema.leaves])
        dtype = contents.row_dtype(schema)
        chunk = contents.MEMBER_BYTES // max(dtype.itemsize, _frame_bytes_per_row(self._store))
        self._records = np.empty(max(1, min(chunk, scan.PIECE_ROWS)), dtype)
        self._copy_rows = export.copy_rows.run
        self.lowest = self.first_id = self.size_before = self.size = self._members = 0
        self.overtaken = False

    def save_rows(self) -> contents.Manifest:
        store = self._store
        if self._hold:
            self._hold.begin()
        counters, self.size_before = store.counters(), store.size()
        self.lowest, head = store.live_range()
        start = self.first_id = self.lowest
        if self._hold:
            self._hold.advance(start)
        while start < head:
            start = self._save_piece(np.arange(start, min(start + len(self._records), head)), head)
        self.release()
        if self._segments:
            self._segments.flush()
        return contents.Manifest(
            store.settings,
            counters,
            float(np.int32(store.control[MAX_SEEN]).view(np.float32)),
            self.first_id,
            head,
            self.size,
            self._members,
            [
                self._rings[n].members if n in self._rings else 0
                for n in range(len(store.layout.rings))
            ],
            self._segments.members if self._segments else 0,
        )

    def release(self) -> None:
        if self._hold:
            self._hold.release()
            self._hold = None

    def _save_piece(self, ids: np.ndarray, head: int) -> int:
        """Return the id to go on from."""
        end, copied = int(ids[-1]) + 1, self._copy(ids)
        rows = copied
        for frames in filter(None, [*self._rings.values(), self._segments]):
            rows = frames.save_for(rows)
        if self._hold and not (self._hold.is_in_force() and self._has_all(ids, copied, rows)):
            self.release()
        if self._hold:  # Then an id without a row never had one.
            self._hold.advance(end)
        elif len(rows) < len(ids):
            lowest = min(self._store.live_range()[0], head)
            expired = np.setdiff1d(ids[ids < lowest], rows["id"], assume_unique=True)
            if len(expired):
                self.first_id = lowest if lowest > end else int(expired[-1]) + 1
                end = max(end, lowest)
                self.overtaken, self.size = self.overtaken or self.size > 0, 0
                rows = rows[rows["id"] >= self.first_id]
        if len(rows):
            self._add(contents.rows_member(self._members), rows)
            self.size, self._members = self.size + len(rows), self._members + 1
        return end

    def _has_all(self, ids: np.ndarray, copied: np.ndarray, rows: np.ndarray) -> bool:
        """Whether every writer has kept to the hold."""
        if len(rows) == len(ids):
            return True
        missing = np.setdiff1d(ids, copied["id"], assume_unique=True)
        stamps = contents.block_rows(self._store)["stamp"][missing % self._store.capacity]
        return len(rows) == len(copied) and bool((stamps <= missing + 1).all())

    def _copy(self, ids: np.ndarray) -> np.ndarray:
        """The rows that are whole. Those under a hold may have expired, but are untouched."""
        lowest = 0 if self._hold else self._store.live_range()[0]
        records = self._records.view(np.uint8)
        count = self._copy_rows(self._context.address, lowest, ids, self._parts, records)
        return self._records[:count]
