"""Pieces: some rows with their frames, on their way from one buffer to another.

The rows are a checkpoint's records. The frames lie in one segment of the piece's own, each once and
packed as they were, and a frame's id is its offset in words. As bytes, a piece is:

    | magic | CRC-32 of the rest | _HEADER | fields as JSON | rows | padding | frames |
"""

import functools
import json
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shmreplay.checkpoint import contents
from shmreplay.errors import FormatError
from shmreplay.kernels import export, tables
from shmreplay.kernels.copying import planes
from shmreplay.kernels.frames import packed, plain
from shmreplay.kernels.layout import (
    CONTROL_WORDS,
    MAX_ID,
    PACKED_HEADER,
    RAW,
    WORD,
    BlockLayout,
    FrameRing,
    align,
)
from shmreplay.memory.header import LAYOUT_VERSIONS
from shmreplay.schema.leaves import Schema
from shmreplay.settings import FLOAT32_MAX, Settings
from shmreplay.store.context import KernelContext
from shmreplay.support.arrays import address_of, aligned_zeros
from shmreplay.support.text import printable

VERSION = 1

_MAGIC = b"SHMRPIEC"
_START = struct.Struct("<8sI")
# The version, the reader, its count of pieces, whether it has missed rows since the last, whether
# there are priorities, and the three lengths.
_HEADER = struct.Struct("<H16sQ??IQQ")
_STAMP = np.ones(1, np.int64)  # Starts the frames, as that of the segment with id 0.
_UNPACKED_BYTES = 1 << 20  # At a time, so that the stacks are still in the cache when written.
CACHE_BYTES = 4 << 20  # For the streams' last frames, unpacked.


class Piece(NamedTuple):
    fields: bytes  # As JSON.
    has_priorities: bool
    rows: np.ndarray
    frames: np.ndarray  # int64

    def to_bytes(self, reader: bytes, number: int, after_miss: bool) -> bytes:
        lengths = len(self.fields), self.rows.nbytes, self.frames.nbytes
        header = _HEADER.pack(VERSION, reader, number, after_miss, self.has_priorities, *lengths)
        padding = bytes(-(_START.size + len(header) + sum(lengths)) % WORD)
        parts: list[Any] = [header, self.fields, self.rows.view(np.uint8), padding, self.frames]
        checksum = functools.reduce(lambda so_far, part: zlib.crc32(part, so_far), parts, 0)
        return b"".join([_START.pack(_MAGIC, checksum), *parts])


class Cutter:
    """Copies rows out of one buffer."""

    def __init__(self, context: KernelContext) -> None:
        self._context, store = context, context.store
        self._schema = schema = store.settings.schema
        self.fields = json.dumps(schema.to_json(), separators=(",", ":")).encode()
        self._dtype, self._columns = contents.row_dtype(schema), contents.columns(schema)
        self._parts = contents.field_parts(store)
        self._copy_rows = export.copy_rows.run

    def rows_at_once(self) -> int:
        """How many make a piece of a few megabytes."""
        row_bytes = self._dtype.itemsize + self._context.store.frame_bytes_per_row()
        return max(1, contents.MEMBER_BYTES // row_bytes)

    def cut(self, ids: np.ndarray) -> Piece | None:
        """`None` if one of the rows is overwritten meanwhile."""
        store, rows = self._context.store, np.empty(len(ids), self._dtype)
        address = self._context.address
        if self._copy_rows(address, 0, ids, self._parts, rows.view(np.uint8)) < len(ids):
            return None
        parts = [_STAMP]
        for number, ring in enumerate(store.layout.rings):
            used = contents.frame_ids(rows, self._schema, ring)
            frames, which = np.unique(used.ravel(), return_inverse=True)
            start = sum(map(len, parts))
            copied = (self._packed if ring.is_packed else self._plain)(number, frames, start)
            if copied is None:
                return None
            parts.append(copied[0])
            new_ids = copied[1][which].reshape(len(rows), -1, ring.stack)
            for place, leaf in enumerate(ring.leaves):
                rows[self._columns[leaf]] = new_ids[:, place]
        return Piece(self.fields, bool(store.settings.priority), rows, np.concatenate(parts))

    def _plain(self, number: int, ids: np.ndarray, start: int) -> tuple[np.ndarray, Any] | None:
        """The frames' words, and their ids once those lie at `start`."""
        stride = align(PACKED_HEADER + self._context.store.layout.rings[number].frame_bytes, WORD)
        words = np.zeros(len(ids) * stride // WORD, np.int64)
        words[:: stride // WORD] = RAW
        pixels = words.view(np.uint8)[PACKED_HEADER:]
        if self._context.rings.read_frames(number, ids, pixels, stride):
            return None
        return words, np.arange(start, start + len(words), stride // WORD)

    def _packed(self, number: int, ids: np.ndarray, start: int) -> tuple[np.ndarray, Any] | None:
        """As `_plain`, with the keys that the patches need."""
        heap, ring = self._context.rings.heap, self._context.store.layout.rings[number]

        def measure(ids: np.ndarray) -> np.ndarray:
            found = np.empty((2, len(ids)), np.int64)
            export.measure_frames.run(heap, ring.frame_bytes, ids, *found)
            return found

        bases, _ = measure(ids)
        needed = np.union1d(ids, bases[bases >= 0])
        bases, sizes = measure(needed)
        lengths = -(-sizes // WORD)
        places, words = np.cumsum(lengths) - lengths, np.zeros(lengths.sum(), np.int64)
        if not export.copy_frames.run(heap, needed, sizes, places, words):
            return None
        is_patch = bases >= 0
        words[places[is_patch]] = start + places[np.searchsorted(needed, bases[is_patch])]
        return words, start + places[np.searchsorted(needed, ids)]


class Description:
    """What follows from a piece's fields."""

    def __init__(self, fields: bytes) -> None:
        self.schema = Schema.from_json(json.loads(fields))
        self.dtype, self.columns = contents.row_dtype(self.schema), contents.columns(self.schema)
        self.rings = BlockLayout(Settings(1, self.schema, None, None), LAYOUT_VERSIONS[-1]).rings


describe = functools.lru_cache(8)(Description)


def from_bytes(data: Any) -> tuple[Piece, bytes, int, bool]:
    """A piece that is safe to unpack, and the other arguments of its `to_bytes`."""
    try:
        view = memoryview(data).cast("B")
    except TypeError:
        raise TypeError(
            f"piece must be the bytes that export() returned, got {type(data).__name__}"
            + "; export() gives None if no row came" * (data is None)
        ) from None
    start = _START.size + _HEADER.size
    if len(view) < start or view[: len(_MAGIC)] != _MAGIC:
        raise _damaged("it does not start as one that export() made")
    if zlib.crc32(view[_START.size :]) != _START.unpack_from(view)[1]:
        raise _damaged("it fails its checksum")
    header = _HEADER.unpack_from(view, _START.size)
    version, reader, number, after_miss, has_priorities, *lengths = header
    if version != VERSION:
        raise FormatError(
            f"this piece has format version {version} and this release reads {VERSION}. "
            "Run the same release of shmreplay on both sides."
        )
    if align(start + sum(lengths[:2]), WORD) + lengths[2] != len(view):
        raise _damaged("its parts do not add up")
    try:
        fields = bytes(view[start : start + lengths[0]])
        rows = np.frombuffer(view[start + lengths[0] :][: lengths[1]], describe(fields).dtype)
        frames = np.require(np.frombuffer(view[len(view) - lengths[2] :], np.int64), None, "A")
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as e:
        raise _damaged(f"its fields are invalid ({printable(str(e))})") from None
    piece = Piece(fields, has_priorities, rows, frames)
    _check(piece)
    return piece, reader, number, after_miss


def _check(piece: Piece) -> None:
    rows, frames, description = piece.rows, piece.frames, describe(piece.fields)
    if not contents.are_valid(rows, -1, 2 * MAX_ID, FLOAT32_MAX):
        raise _damaged("a row's id, link or priority is out of range")
    for flag in description.schema.flags:
        if flag.field.dtype.kind == "f" and not np.isfinite(rows[description.columns[flag]]).all():
            raise _damaged("a flag is not a number")
    for ring in description.rings:
        used = contents.frame_ids(rows, description.schema, ring)
        least = PACKED_HEADER + (0 if ring.is_packed else ring.frame_bytes)
        last = (frames.nbytes - least) // WORD
        if not (0 < used.min() <= used.max() <= last and frames[0] == _STAMP[0]):
            raise _damaged("a row's frame is missing")
        if not RAW <= (bases := frames[used]).min() <= bases.max() <= last:
            raise _damaged("a frame's key is missing")


def _damaged(reason: str) -> FormatError:
    return FormatError(f"this piece is damaged: {reason}. Nothing was added; send it again.")


class Unpacker:
    """Gives the values of pieces with these fields, through the hooks that read a block's."""

    def __init__(self, fields: bytes) -> None:
        self._description = description = describe(fields)
        stacks = sum(leaf.nbytes for ring in description.rings for leaf in ring.leaves)
        self._chunk = max(1, _UNPACKED_BYTES // stacks) if stacks else MAX_ID
        self._control = np.ones(CONTROL_WORDS, np.int64)  # There is one segment.
        self._heap = np.zeros(1, tables.HEAP)
        self._rings = [_Stacks(ring, self._heap, self._chunk) for ring in description.rings]

    def chunks(self, piece: Piece, streams: np.ndarray) -> Iterator[tuple[slice, dict[Any, Any]]]:
        """Stretches of the rows, and their values by path, which last until the next."""
        rows, description = piece.rows, self._description
        tables.fill(
            self._heap,
            0,
            control=address_of(self._control),
            start=address_of(piece.frames),
            segment_bytes=piece.frames.nbytes,
            offset_bits=len(piece.frames).bit_length(),
        )
        for stacks in self._rings:
            stacks.start(contents.frame_ids(rows, description.schema, stacks.ring), streams)
        framed = {leaf for ring in description.rings for leaf in ring.leaves}
        columns = {
            leaf.path: np.require(rows[name], None, ["C", "A"])
            for leaf, name in description.columns.items()
            if leaf not in framed
        }
        for start in range(0, len(rows), self._chunk):
            part = slice(start, min(start + self._chunk, len(rows)))
            values = {path: column[part] for path, column in columns.items()}
            for stacks in self._rings:
                values.update(stacks.read(part))
            yield part, values


class _Stacks:
    """Those of one ring."""

    def __init__(self, ring: FrameRing, heap: np.ndarray, chunk: int) -> None:
        self.ring, field = ring, ring.leaves[0]
        self._stride = align(chunk * field.nbytes, 64)
        self._memory = aligned_zeros(len(ring.leaves) * self._stride)
        self._arrays = {
            leaf.path: np.ndarray(
                (chunk, *leaf.field.shape), leaf.field.dtype, self._memory, place * self._stride
            )
            for place, leaf in enumerate(ring.leaves)
        }
        nbytes = packed.cache_bytes(ring.stack, ring.frame_bytes) if ring.is_packed else 64
        self._caches = aligned_zeros(max(1, CACHE_BYTES // nbytes) * nbytes).reshape(-1, nbytes)
        self._addresses = np.empty(2 * ring.stack, np.int64)
        self._record = np.zeros(1, tables.RING)
        self._address = address_of(self._record)
        tables.fill(
            self._record,
            0,
            frame_bytes=ring.frame_bytes,
            stack=ring.stack,
            pieces=ring.pieces,
            addresses=address_of(self._addresses),
            heap=address_of(heap),
            read=(packed if ring.is_packed else plain).read.address,
            join=planes.join_frames.address if ring.pieces > 1 else 0,
        )

    def start(self, ids: np.ndarray, streams: np.ndarray) -> None:
        self._ids = ids if self.ring.is_packed else ids + plain.IN_HEAP
        count, nbytes = self._caches.shape
        self._cache_of = address_of(self._caches) + streams % count * nbytes
        if self.ring.is_packed:  # Ids start anew in each piece, so forget which frames are kept.
            self._caches[: streams.max() + 1, : packed.cache_bytes(self.ring.stack, 0)] = 0

    def read(self, part: slice) -> dict[Any, np.ndarray]:
        ids, caches, count = self._ids[part].ravel(), self._cache_of[part], len(self._arrays)
        export.read_stacks.run(self._address, ids, caches, count, self._memory, self._stride)
        return {path: array[: len(caches)] for path, array in self._arrays.items()}
