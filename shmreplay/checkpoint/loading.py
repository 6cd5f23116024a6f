"""Filling a new block from a checkpoint. Nothing from the file reaches a kernel unchecked."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from shmreplay.checkpoint import contents
from shmreplay.checkpoint.archive import Archive, reading
from shmreplay.checkpoint.contents import Manifest
from shmreplay.checkpoint.frames import FramesLoader
from shmreplay.kernels import layout, write
from shmreplay.kernels.tables import ENDED, FIRST
from shmreplay.settings import RateLimit, Settings
from shmreplay.store.context import KernelContext
from shmreplay.store.store import COUNTERS, Store
from shmreplay.support import checks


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
    path: str | os.PathLike[str],
    capacity: int | None,
    progress: bool,
    where: dict[str, Any],
    rate_limit: RateLimit | Literal["saved"] | None = "saved",
) -> Store:
    if not isinstance(rate_limit, RateLimit | None) and rate_limit != "saved":
        raise ValueError(f"rate_limit must be 'saved', a RateLimit or None, got {rate_limit!r}")
    with reading(path) as archive:
        manifest = Manifest.read(archive)
        settings = _changed(manifest.settings, capacity, rate_limit)
        if manifest.max_priority > settings.priority_limit:
            raise ValueError(
                f"with capacity={capacity:,} the saved priority {manifest.max_priority:.3g} would "
                "overflow the sums. Load with a smaller capacity."
            )

        def fill(store: Store) -> None:
            with contents.progress_bar(progress, "loading", archive.nbytes) as advance:
                _Restorer(archive, manifest, store, advance).fill()

        # Segments are loaded as they are, and the version decides their size.
        version = archive.version if manifest.segment_members else None
        return Store.create(settings, fill, version, **where)


def _changed(saved: Settings, capacity: int | None, rate_limit: RateLimit | str | None) -> Settings:
    capacity = saved.capacity if capacity is None else checks.integer("capacity", capacity, 1)
    if isinstance(rate_limit, str):
        rate_limit = saved.rate_limit
        if rate_limit and capacity < rate_limit.min_size:
            raise ValueError(
                f"capacity={capacity:,} is below the saved rate limit's "
                f"min_size={rate_limit.min_size:,}. Pass another rate_limit=, or None."
            )
    return dataclasses.replace(saved, capacity=capacity, rate_limit=rate_limit)


class _Restorer:
    """Row ids are kept."""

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
        self._head = manifest.next_id
        if manifest.size and self._head - manifest.first_id > store.capacity:
            # Ids that a failed write took after the last row must not push out rows that fit.
            last = self._members(range(manifest.row_members)[-1:])
            end = max((int(rows["id"].max(initial=0)) + 1 for rows in last), default=0)
            self._head = min(self._head, max(end, manifest.first_id + store.capacity))
        self._floor = max(manifest.first_id, self._head - store.capacity)

    def fill(self) -> None:
        store, control, frames = self._store, self._store.control, None
        if store.layout.rings:
            frames = FramesLoader(store, self._archive, self._manifest, self._rows, self._advance)
        size = 0
        for rows in self._rows():
            self._load_rows(rows, frames)
            size += len(rows)
            self._advance(rows.nbytes)
        control[layout.HEAD], control[layout.FLOOR] = self._head, self._floor
        if size < self._head - self._floor:
            control[layout.HOLES_END] = self._head
        control[layout.MAX_SEEN] = int(np.float32(self._manifest.max_priority).view(np.int32))
        for name, word in COUNTERS.items():
            control[word] = self._manifest.counters[name]
        if store.layout.trees:
            context = KernelContext(store)
            write.tidy.run(context.address, 0, 0, store.capacity)

    def _members(self, numbers: range) -> Iterator[np.ndarray]:
        names = map(contents.rows_member, numbers)
        return contents.read_members(self._archive, names, contents.row_dtype(self._schema))

    def _rows(self) -> Iterator[np.ndarray]:
        """The checked rows at or above the floor, a member at a time."""
        manifest = self._manifest
        last, size = -1, 0
        for rows in self._members(range(manifest.row_members)):
            ids = rows["id"]
            if not contents.are_valid(rows, last, self._head, self._store.settings.priority_limit):
                raise self._archive.damaged("a row's id, link or priority is out of range")
            last, size = int(ids[-1]), size + int((ids >= manifest.first_id).sum())
            if last >= self._floor:
                yield rows[np.searchsorted(ids, self._floor) :]
        if size != manifest.size:
            raise self._archive.damaged(f"it has {size:,} rows and should have {manifest.size:,}")

    def _load_rows(self, rows: np.ndarray, frames: FramesLoader | None) -> None:
        ids, previous, table = rows["id"], rows["previous"], self._slots
        laps, slots = np.divmod(ids, len(table))
        for name in self._columns.values():
            table[name][slots] = rows[name]
        for number, ring in enumerate(self._store.layout.rings):
            assert frames
            for name in map(self._columns.__getitem__, ring.leaves):
                table[name][slots] = frames.adopt(number, rows[name], ids)
        first, ended = rows["marks"] & FIRST != 0, rows["marks"] & ENDED != 0
        table["stamp"][slots] = ids + 1
        table["next"][slots] = ids << 1 | ended
        table["previous"][slots] = np.where(previous < 0, ids, previous) << 1 | first
        if self._store.settings.priority:
            table["priority"][slots] = laps << 32 | rows["priority"].view(np.uint32)
        before = previous % len(table)
        linked = (previous >= self._floor) & (table["stamp"][before] == previous + 1)
        table["next"][before[linked]] = (ids << 1 | first)[linked]
