"""Filling a new block from a checkpoint. Nothing from the file reaches a kernel unchecked."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shmreplay.checkpoint import contents
from shmreplay.checkpoint.archive import Archive, reading
from shmreplay.checkpoint.contents import Manifest
from shmreplay.checkpoint.packed_frames import SegmentRestorer
from shmreplay.checkpoint.plain_frames import FrameRestorer
from shmreplay.kernels import layout, upkeep
from shmreplay.kernels.tables import ENDED, FIRST, LIVE, PADDING
from shmreplay.store.context import KernelContext
from shmreplay.store.store import COUNTERS, Store, warn_crowded
from shmreplay.support import checks
from shmreplay.support.arrays import NO_INTS

Restorer = FrameRestorer | SegmentRestorer


def describe(path: str | os.PathLike[str]) -> dict[str, Any]:
    """What `stats()` says of a buffer, and its fields. Only the manifest is read."""
    with reading(path, verify=False) as archive:
        manifest = Manifest.read(archive)
    return {
        "size": manifest.size,
        **manifest.counters,
        "nbytes": archive.nbytes,
        "format": archive.version,
        **manifest.settings.summary(),
        "fields": manifest.settings.schema.fields,
    }


def load(
    path: str | os.PathLike[str], capacity: int | None, progress: bool, where: dict[str, Any]
) -> Store:
    with reading(path) as archive:
        manifest = Manifest.read(archive)
        settings = manifest.settings
        if capacity is not None:
            least = settings.rate_limit.min_size if settings.rate_limit else 0
            if checks.integer("capacity", capacity, 1) < least:
                raise ValueError(
                    f"capacity={capacity:,} is below the saved rate limit's min_size={least:,}. "
                    "Load it whole, and extend_from() it into a buffer with other settings."
                )
            settings = dataclasses.replace(settings, capacity=capacity)
        if manifest.max_priority > settings.priority_limit:
            raise ValueError(
                f"with capacity={capacity:,} the saved priority {manifest.max_priority:.3g} would "
                "overflow the sums. Load with a smaller capacity."
            )

        def fill(store: Store) -> None:
            with contents.progress_bar(progress, "loading", archive.nbytes) as advance:
                _Restorer(archive, manifest, store, advance).fill()

        return Store.create(settings, fill, **where)


class _Restorer:
    """Row ids are kept. Frames are numbered anew, so that they fit a ring of any size."""

    def __init__(
        self, archive: Archive, manifest: Manifest, store: Store, advance: Callable[[int], object]
    ) -> None:
        self._archive = archive
        self._manifest = manifest
        self._store = store
        self._advance = advance
        self._schema = store.settings.schema
        self._columns = contents.columns(self._schema)
        self._slots = contents.block_rows(store)
        self._floor = max(manifest.first_id, manifest.next_id - store.capacity)

    def fill(self) -> None:
        store, control = self._store, self._store.control
        restorers = self._frame_restorers()
        for restorer in dict.fromkeys(restorers):
            restorer.load(self._archive, self._manifest, self._advance)
        size = unbroken = 0
        for rows in self._rows():
            self._load_rows(rows, restorers)
            in_place = rows["id"] == self._floor + size + np.arange(len(rows))
            size, unbroken = size + len(rows), unbroken + int(in_place.sum())
            self._advance(rows.nbytes)
        control[layout.HEAD], control[layout.FLOOR] = self._manifest.next_id, self._floor
        control[layout.LOADED_HOLES] = self._manifest.next_id - self._floor - size
        control[layout.FIRST_HOLE] = self._floor + unbroken
        control[layout.MAX_SEEN] = int(np.float32(self._manifest.max_priority).view(np.int32))
        for name, word in COUNTERS.items():
            control[word] = self._manifest.counters[name]
        if store.layout.trees:
            context = KernelContext(store)
            upkeep.tidy.run(context.address, 0, 0, store.capacity)

    def _rows(self) -> Iterator[np.ndarray]:
        """The checked rows at or above the floor, a member at a time."""
        manifest = self._manifest
        names = map(contents.rows_member, range(manifest.row_members))
        last, size = -1, 0
        for rows in contents.read_members(self._archive, names, contents.row_dtype(self._schema)):
            ids, previous, priorities = rows["id"], rows["previous"], rows["priority"]
            valid = (ids > np.append(last, ids[:-1])) & (ids < manifest.next_id)
            valid &= (previous >= PADDING) & (previous < ids)
            valid &= rows["marks"] | FIRST | ENDED == LIVE | FIRST | ENDED
            valid &= ~np.signbit(priorities) & (priorities <= self._store.settings.priority_limit)
            if not len(rows) or not valid.all():
                raise self._archive.damaged("a row's id, link or priority is out of range")
            last, size = int(ids[-1]), size + int((ids >= manifest.first_id).sum())
            if last >= self._floor:
                yield rows[np.searchsorted(ids, self._floor) :]
        if size != manifest.size:
            raise self._archive.damaged(f"it has {size:,} rows and should have {manifest.size:,}")

    def _frame_restorers(self) -> list[Restorer]:
        """One for each ring. Rows expire if they need frames that a plain ring has no room for."""
        store, rings = self._store, self._store.layout.rings
        if not rings:
            return []
        pieces: list[list[np.ndarray]] = [[NO_INTS] for _ in rings]
        for rows in self._rows():
            for ring, found in zip(rings, pieces, strict=True):
                found.append(np.unique(contents.frame_ids(rows, self._schema, ring)))
        needed = [contents.sorted_union(found) for found in pieces]
        kept = [ids[-ring.slots :] for ids, ring in zip(needed, rings, strict=True)]
        if sum(map(len, kept)) < sum(map(len, needed)):
            warn_crowded(store)
            for rows in self._rows():
                for ring, ids in zip(rings, kept, strict=True):
                    short = contents.frame_ids(rows, self._schema, ring).min(axis=1) < ids[0]
                    self._floor = max(self._floor, int(rows["id"][short].max(initial=-1)) + 1)
        packed = [ids for ids, ring in zip(kept, rings, strict=True) if ring.is_packed]
        shared = [SegmentRestorer(store, contents.sorted_union(packed))] if packed else []
        return [
            shared[0] if ring.is_packed else FrameRestorer(store, number, kept[number])
            for number, ring in enumerate(rings)
        ]

    def _load_rows(self, rows: np.ndarray, restorers: list[Restorer]) -> None:
        ids, previous, table = rows["id"], rows["previous"], self._slots
        laps, slots = np.divmod(ids, len(table))
        for name in self._columns.values():
            table[name][slots] = rows[name]
        for ring, restorer in zip(self._store.layout.rings, restorers, strict=True):
            for name in map(self._columns.__getitem__, ring.leaves):
                table[name][slots] = restorer.adopt(rows[name], ids)
        first, ended = rows["marks"] & FIRST != 0, rows["marks"] & ENDED != 0
        table["stamp"][slots] = ids + 1
        table["next"][slots] = ids << 1 | ended
        table["previous"][slots] = np.where(previous < 0, ids, previous) << 1 | first
        if self._store.settings.priority:
            table["priority"][slots] = laps << 32 | rows["priority"].view(np.uint32)
        before = previous % len(table)
        linked = (previous >= self._floor) & (table["stamp"][before] == previous + 1)
        table["next"][before[linked]] = (ids << 1 | first)[linked]
