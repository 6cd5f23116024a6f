"""Adding another buffer's rows under new ids, piece by piece: `extend_from` and `ingest`."""

import threading
from typing import Any

import numpy as np

from shmreplay.batch import Batch
from shmreplay.buffer.reader import Fetcher
from shmreplay.checkpoint import pieces
from shmreplay.checkpoint.pieces import Piece
from shmreplay.kernels import tables
from shmreplay.sampling.sampler import samplers_of
from shmreplay.schema import values
from shmreplay.schema.leaves import Schema
from shmreplay.store import pacing, scan
from shmreplay.store.append import Appender, Streams, frame_caches
from shmreplay.store.context import KernelContext
from shmreplay.store.handle import Handle
from shmreplay.store.store import Store
from shmreplay.store.walk import StreamNumbers, Walk
from shmreplay.support import checks


class _Copies:
    """The streams here that continue those of another buffer."""

    def __init__(self, context: KernelContext, caches: np.ndarray) -> None:
        self._numbers = StreamNumbers()
        self._streams = Streams(context, 1, caches=caches)
        self.written = 0  # Of the last piece, also if that raised.

    def append(self, appender: Appender, unpacker: pieces.Unpacker, piece: Piece) -> None:
        settings, rows, streams = appender.context.store.settings, piece.rows, self._streams
        ids, marks = rows["id"].copy(), rows["marks"].astype(np.int64)
        links, new_ids = np.empty(len(ids), tables.LINKS), np.full(len(ids), -1)
        links["previous"], before, self.written = rows["previous"], self._numbers.lasts, 0
        priorities = rows["priority"] if settings.priority and piece.has_priorities else None
        try:
            numbers = self._numbers.of(ids, links)
            if len(self._numbers.lasts) > len(streams.states):
                streams.grow(max(len(self._numbers.lasts), 2 * len(streams.states)))
            # These episodes were ended after their last row had been copied.
            ended = (marks & tables.FIRST != 0) & (links["previous"] < ids[0])
            appender.end_episodes(streams, numbers[ended])
            for part, by_path in unpacker.chunks(piece, numbers):
                appender.write(
                    [by_path[leaf.path] for leaf in settings.schema.leaves],
                    part.stop - part.start,
                    new_ids[part],
                    streams,
                    streams.stride,
                    numbers[part],
                    None if priorities is None else priorities[part],
                    marks[part],
                    paced=False,
                )
        finally:
            self.written = int(np.count_nonzero(new_ids >= 0))
            if self.written < len(ids):
                self._numbers.lasts = before
                self._numbers.of(ids[: self.written], links)

    def end_episodes(self, appender: Appender) -> None:
        appender.end_episodes(self._streams)


def _shared_caches(context: KernelContext) -> np.ndarray:
    nbytes = context.scratch.cache_bytes
    return frame_caches(context, max(pieces.CACHE_BYTES // nbytes, 1) if nbytes else 1)


def extend_from(appender: Appender, source: KernelContext, latest: int | None) -> None:
    store, other = appender.context.store, source.store
    if other.token == store.token:
        raise ValueError("other is this same buffer; extend_from needs a second one")
    _check_fields(store, other.settings.schema, "other")
    if latest is not None:
        latest = checks.integer("latest", latest, 0)
    if store.settings.rate_limit:
        pacing.admit_write(store, store.settings.rate_limit)
    cutter = pieces.Cutter(source)
    copies = _Copies(appender.context, _shared_caches(appender.context))
    unpacker = pieces.Unpacker(cutter.fields)
    with Walk(source, latest=latest) as walk:
        if (
            other.settings.priority
            and other.settings.priority_limit > store.settings.priority_limit
        ):
            for _, links in scan.live_rows(source, walk.start, walk.end):
                _check_priorities(store, links["priority"])
        for ids, _ in walk.pieces(min(cutter.rows_at_once(), scan.PIECE_ROWS)):
            store.check_open()
            piece = cutter.cut(ids)
            assert piece, "held rows stay"
            walk.let_go(walk.next)  # Before the write, which may wait for a copy the other way.
            copies.append(appender, unpacker, piece)


def fetch(handle: Handle, ids: np.ndarray) -> Batch:
    """Rows that a walk holds."""
    with samplers_of(handle).borrowed() as sampler:
        fetched = Fetcher(sampler, tuple(handle.store().settings.schema.by_path)).fetch(ids)
        assert fetched, "held rows stay"
        layout, arrays = fetched
        arrays[layout.weights].fill(1)
        return layout.batch(arrays, ids)


class _Sender:
    """How far the pieces of one reader have come."""

    def __init__(self, copies: _Copies) -> None:
        self.copies = copies
        self.expected = 0
        self.missing: list[range] = []
        self.begun: dict[int, int] = {}  # For pieces whose call raised, how many rows are in.


class Ingester:
    """What one handle remembers of the pieces that it has added."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self.reset()
        handle.dependents.add(self)

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._senders: dict[bytes, _Sender] = {}
        self._unpackers: dict[bytes, pieces.Unpacker] = {}
        self._caches: np.ndarray | None = None

    def ingest(self, data: Any) -> int:
        appender = self._handle.appender()
        store = appender.context.store
        piece, reader, number, after_miss = pieces.from_bytes(data)
        _check_priorities(store, piece.rows["priority"])
        with self._lock:
            if piece.fields not in self._unpackers:
                _check_fields(store, pieces.describe(piece.fields).schema, "the piece's")
                self._unpackers[piece.fields] = pieces.Unpacker(piece.fields)
            if reader not in self._senders:
                self._senders[reader] = _Sender(self._new_copies(appender.context))
            sender = self._senders[reader]
            is_late = number < sender.expected
            if is_late and not any(number in gap for gap in sender.missing):
                return 0
            if store.settings.rate_limit:
                pacing.admit_write(store, store.settings.rate_limit)
            if number > sender.expected or (after_miss and not (is_late or number in sender.begun)):
                sender.copies.end_episodes(appender)
                if gap := range(sender.expected, number):
                    sender.missing.append(gap)
                sender.copies, sender.expected = self._new_copies(appender.context), number
            copies = self._new_copies(appender.context) if is_late else sender.copies
            begun, copies.written = sender.begun.get(number, 0), 0
            try:
                if len(rest := piece.rows[begun:]):
                    copies.append(
                        appender, self._unpackers[piece.fields], piece._replace(rows=rest)
                    )
            finally:
                sender.begun[number] = begun + copies.written
            if is_late:
                copies.end_episodes(appender)
                sender.missing = [part for gap in sender.missing for part in _without(gap, number)]
            else:
                sender.expected += 1
            del sender.begun[number]
            return copies.written

    def _new_copies(self, context: KernelContext) -> _Copies:
        """Nothing tells that a sender has gone, so none has caches of its own."""
        if self._caches is None:
            self._caches = _shared_caches(context)
        return _Copies(context, self._caches)


def _without(gap: range, number: int) -> list[range]:
    parts = [range(gap.start, min(number, gap.stop)), range(max(number + 1, gap.start), gap.stop)]
    return [part for part in parts if part]


def _check_fields(store: Store, schema: Schema, other: str) -> None:
    if differences := store.settings.schema.differences(schema):
        raise ValueError(f"this buffer and {other} must have the same fields, but {differences}")


def _check_priorities(store: Store, priorities: np.ndarray) -> None:
    if store.settings.priority and (priorities > store.settings.priority_limit).any():
        raise values.bad_priority(priorities, store.settings.priority_limit)
