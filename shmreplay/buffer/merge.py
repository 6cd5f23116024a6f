"""Copying one buffer's rows into another, a few megabytes at a time."""

import numpy as np

from shmreplay.batch import Batch
from shmreplay.kernels.tables import ENDED, PADDING
from shmreplay.sampling import rows
from shmreplay.sampling.sampler import Sampler
from shmreplay.schema import values
from shmreplay.store import pacing, scan
from shmreplay.store.append import Appender, Streams
from shmreplay.store.handle import Handle
from shmreplay.store.store import Store
from shmreplay.support import checks

_CHUNK_BYTES = 4 << 20


def extend_from(appender: Appender, source: Sampler, latest: int | None) -> None:
    store, other = appender.context.store, source.store
    _check_compatible(store, other)
    lowest, head = other.live_range()
    if latest is not None:
        lowest = scan.start_of_newest(source.context, checks.integer("latest", latest, 0))
    with_priorities = bool(store.settings.priority and other.settings.priority)
    if with_priorities and other.settings.priority_limit > (limit := store.settings.priority_limit):
        for _, links in scan.live_rows(source.context, lowest, head):
            if (links["priority"] > limit).any():
                raise values.bad_priority(links["priority"], limit)
    if store.settings.rate_limit:
        pacing.admit_write(store, store.settings.rate_limit)

    streams = Streams(appender.context, 1)
    lane_after: dict[int, int] = {}  # By the id of each source stream's last copied row.
    free_lanes: list[int] = []
    chunk = max(1, min(scan.PIECE_ROWS, _CHUNK_BYTES // other.settings.schema.value_bytes))
    for ids, links in scan.live_rows(source.context, lowest, head, chunk):
        store.check_open()
        batch = rows.those_left(source, ids.copy(), None)
        links = links[np.searchsorted(ids, batch.ids)]
        lanes = []
        for row_id, previous in zip(batch.ids.tolist(), links["previous"].tolist(), strict=True):
            if previous not in lane_after:
                lane_after[previous] = free_lanes.pop() if free_lanes else len(lane_after)
            lanes.append(lane_after.pop(previous))
            lane_after[row_id] = lanes[-1]
        if len(lane_after) > len(streams.states):
            streams.grow(len(lane_after))
        appender.write(
            appender.listed(batch, {}),
            len(lanes),
            np.empty(len(lanes), np.int64),
            streams,
            streams.stride,
            np.array(lanes, np.int64),
            links["priority"] if with_priorities else None,
            marks=links["marks"].copy(),
            paced=False,
        )
        # A stream's state can hold several frames, and a buffer may have had thousands of streams.
        for row_id in batch.ids[
            (links["next"] == PADDING) & (links["marks"] & ENDED != 0)
        ].tolist():
            if row_id in lane_after:
                free_lanes.append(lane_after.pop(row_id))
                streams.states[["started", "open"]][free_lanes[-1]] = 0, 0


def fetch(handle: Handle, ids: np.ndarray) -> Batch:
    """Rows that a walk holds."""
    with handle.sampler() as sampler:
        return rows.those_left(sampler, ids.copy(), None)


def _check_compatible(store: Store, other: Store) -> None:
    if other.token == store.token:
        raise ValueError("other is this same buffer; extend_from needs a second one")
    if differences := store.settings.schema.differences(other.settings.schema):
        raise ValueError(f"this buffer and other must have the same fields, but {differences}")
