"""Writing a checkpoint beside running writers: oldest rows first, just ahead of the overwriting."""

import os

import numpy as np

from shmreplay.checkpoint import archive, contents
from shmreplay.checkpoint.contents import AddMember
from shmreplay.checkpoint.frames import FramesSaver
from shmreplay.errors import ReplayError
from shmreplay.kernels import export
from shmreplay.kernels.layout import MAX_SEEN
from shmreplay.memory import files
from shmreplay.store import scan
from shmreplay.store.context import KernelContext
from shmreplay.store.store import Store
from shmreplay.store.walk import Walk
from shmreplay.support import interrupts
from shmreplay.support.text import printable


def save(context: KernelContext, path: str | os.PathLike[str], progress: bool, hold: bool) -> int:
    store, given = context.store, os.fsdecode(path)
    target = archive.checked_target(given)
    with (
        interrupts.deferred(),
        files.unnamed(os.path.dirname(target), 0o666) as file,
        contents.progress_bar(progress, "saving", _expected_bytes(store)) as advance,
    ):
        draft = archive.Draft(file, store.version)

        def add_and_show(name: str, array: np.ndarray) -> None:
            draft.add(name, array)
            advance(array.nbytes)

        # Writers wait or race from the walk's start on, so whatever is slow to set up comes before.
        saver = _Saver(context, add_and_show)
        with Walk(context, hold) as walk:
            stored = store.size()
            manifest = saver.save_rows(walk)
        if manifest.first_id > walk.start and 2 * manifest.size < stored:
            raise ReplayError(
                f"all but {manifest.size:,} of {stored:,} rows were overwritten or cleared before "
                f"they could be saved, so {printable(given)} is unchanged. Leave out hold=False."
            )
        draft.add(contents.MANIFEST, manifest.encode())
        draft.finish(target)
    return manifest.size


def _expected_bytes(store: Store) -> int:
    packed = store.heap.sizes(store.live_range()[0])[1] if store.heap else 0
    return store.layout.nbytes * store.size() // store.capacity + packed


class _Saver:
    def __init__(self, context: KernelContext, add: AddMember) -> None:
        self._context, self._store = context, context.store
        self._add = add
        self._frames = FramesSaver(context, add)
        self._parts = contents.field_parts(self._store)
        dtype = contents.row_dtype(self._store.settings.schema)
        chunk = contents.MEMBER_BYTES // max(dtype.itemsize, self._store.frame_bytes_per_row())
        self._records = np.empty(max(1, min(chunk, scan.PIECE_ROWS)), dtype)
        self._copy_rows = export.copy_rows.run

    def save_rows(self, walk: Walk) -> contents.Manifest:
        """Without a hold, the checkpoint is the rows after the last one that writers took first."""
        store, counters = self._store, self._store.counters()
        first_id = walk.start
        size = members = missed = 0
        for ids, _ in walk.pieces(len(self._records)):
            if walk.missed > missed:
                first_id, size, missed = int(ids[0]), 0, walk.missed
            rows = self._frames.save_for(self._copy(ids, walk.lowest()))
            if len(rows) < len(ids):
                first_id, size = int(np.setdiff1d(ids, rows["id"], True)[-1]) + 1, 0
                rows = rows[rows["id"] >= first_id]
            if len(rows):
                self._add(contents.rows_member(members), rows)
                size, members = size + len(rows), members + 1
        if walk.missed > missed:
            first_id, size = walk.end, 0
        self._frames.flush()
        return contents.Manifest(
            store.settings,
            counters,
            float(np.int32(store.control[MAX_SEEN]).view(np.float32)),
            first_id,
            walk.end,
            size,
            members,
            self._frames.frame_members,
            self._frames.segment_members,
        )

    def _copy(self, ids: np.ndarray, lowest: int) -> np.ndarray:
        """Those of the rows that are whole."""
        records = self._records.view(np.uint8)
        count = self._copy_rows(self._context.address, lowest, ids, self._parts, records)
        return self._records[:count]
