"""What a checkpoint's members hold. `archive` describes the file around them.

    manifest            `Manifest` as UTF-8 JSON, and for each ring the numbers of its fields
    rows0, ...          a `row_dtype` record for each row, by rising id
    ring0_frames0, ...  a `frame_dtype` record for each plain frame of a ring
    segments0, ...      compressed frames, as a series of the heap's segments

All is little-endian, and records have no padding. A row's `previous` is the id of the row before it
in its stream, or -1. Its `marks` are 1, plus 2 if an episode starts there, plus 4 if one ends. Its
fields follow in the manifest's order, with `stack` frame ids in place of each `Frames`.

A segment is cut after its last frame, and if its id comes twice, the later one counts.
`kernels.layout` has the bytes of a segment and of a frame's id, and `kernels.copying.changes` those
of a compressed frame. A file has the version of the block that it was saved from.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shmreplay.checkpoint.archive import Archive
from shmreplay.kernels import layout
from shmreplay.kernels.tables import ENDED, FIRST, LIVE, PADDING
from shmreplay.schema.fields import Frames
from shmreplay.schema.leaves import Leaf, Schema
from shmreplay.settings import Settings
from shmreplay.store.store import COUNTERS, Store
from shmreplay.support import checks

AddMember = Callable[[str, np.ndarray], None]

MANIFEST = "manifest"
MEMBER_BYTES = 4 << 20  # Unless a single row or frame is larger.

_MAX_MANIFEST_BYTES = 64 << 20
_MAX_DESCRIPTION_BYTES = 1 << 20


@dataclass
class Manifest:
    settings: Settings
    counters: dict[str, int]
    max_priority: float
    first_id: int  # Rows below it may be in the file, but are not part of the checkpoint.
    next_id: int
    size: int
    row_members: int
    frame_members: list[int]  # By ring.
    segment_members: int  # Stored only with compressed frames or mutable fields.

    def encode(self) -> np.ndarray:
        derived = {"settings": self.settings.to_json(), "rings": _ring_fields(self.settings.schema)}
        stored = {**vars(self), **derived}
        if 1 in layout.versions_of(self.settings):
            del stored["segment_members"]
        text = json.dumps(stored)
        return np.frombuffer(text.encode(), np.uint8)

    @classmethod
    def read(cls, archive: Archive) -> "Manifest":
        text = archive.read(MANIFEST, np.dtype(np.uint8), _MAX_MANIFEST_BYTES).tobytes()
        try:
            return cls._checked(json.loads(text), archive.nbytes, archive.version)
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            raise archive.damaged(f"its manifest is invalid ({error})") from None

    @classmethod
    def _checked(cls, stored: Any, file_bytes: int, version: int) -> "Manifest":
        settings = Settings.from_json(stored["settings"])
        next_id = checks.integer("next_id", stored["next_id"], 0, layout.MAX_ID)
        oldest = max(next_id - settings.capacity, 0)
        first_id = checks.integer("first_id", stored["first_id"], oldest, next_id)
        rings = _ring_fields(settings.schema)
        if stored["rings"] != rings:
            raise ValueError("the rings do not match the fields")
        if version not in layout.versions_of(settings):
            raise ValueError("the format version does not match the fields")
        return cls(
            settings,
            {x: checks.integer(x, stored["counters"][x], 0, layout.MAX_ID) for x in COUNTERS},
            checks.number("max_priority", stored["max_priority"], 0, settings.priority_limit),
            first_id,
            next_id,
            checks.integer("size", stored["size"], 0, next_id - first_id),
            checks.integer("row_members", stored["row_members"], 0, file_bytes),
            [
                checks.integer("frame_members", count, 0, file_bytes)
                for count, _ in zip(stored["frame_members"], rings, strict=True)
            ],
            checks.integer("segment_members", stored.get("segment_members", 0), 0, file_bytes),
        )


def rows_member(number: int) -> str:
    return f"rows{number}"


def frames_member(ring: int, number: int) -> str:
    return f"ring{ring}_frames{number}"


def segments_member(number: int) -> str:
    return f"segments{number}"


def items_per_member(dtype: np.dtype) -> int:
    return max(1, MEMBER_BYTES // dtype.itemsize)


def read_members(
    archive: Archive, names: Iterator[str], dtype: np.dtype, item_bytes: int = 0
) -> Iterator[np.ndarray]:
    for name in names:
        yield archive.read(
            name, dtype, max(MEMBER_BYTES, item_bytes, dtype.itemsize) + _MAX_DESCRIPTION_BYTES
        )


def columns(schema: Schema) -> dict[Leaf, str]:
    """Fields go by number, since their own names may be any text."""
    return {leaf: f"field{number}" for number, leaf in enumerate(schema.leaves)}


def row_dtype(schema: Schema) -> np.dtype:
    links = [("id", "<i8"), ("previous", "<i8"), ("marks", "u1"), ("priority", "<f4")]
    return np.dtype([*links, *((name, _stored(leaf)) for leaf, name in columns(schema).items())])


def field_parts(store: Store) -> np.ndarray:
    """For `copy_rows`: each field's offset and size in a slot."""
    offsets, leaves = store.layout.offsets, store.settings.schema.leaves
    return np.ravel([(offsets[leaf], layout.stored_bytes(leaf)) for leaf in leaves])


def are_valid(rows: np.ndarray, after: int, below: int, priority_limit: float) -> bool:
    """Whether there are records, with rising ids in this range and links that could be real."""
    ids, previous, priorities = rows["id"], rows["previous"], rows["priority"]
    valid = (ids > np.append(after, ids[:-1])) & (ids < below)
    valid &= (previous >= PADDING) & (previous < ids)
    valid &= rows["marks"] | FIRST | ENDED == LIVE | FIRST | ENDED
    valid &= ~np.signbit(priorities) & (priorities <= priority_limit)
    return len(rows) > 0 and bool(valid.all())


def frame_dtype(ring: layout.FrameRing) -> np.dtype:
    return np.dtype([("id", "<i8"), ("bytes", "u1", (ring.frame_bytes,))])


def block_rows(store: Store) -> np.ndarray:
    """A block's slots as records, whose fields are named and typed as in a checkpoint."""
    places = store.layout
    words = {"stamp": layout.STAMP, "next": layout.NEXT_LINK, "previous": layout.PREVIOUS_LINK}
    if store.settings.priority:
        words["priority"] = layout.PRIORITY
    members: Any = {name: (np.int64, offset) for name, offset in words.items()}
    for leaf, name in columns(store.settings.schema).items():
        members[name] = _stored(leaf), places.offsets[leaf]
    dtype = np.dtype(members)
    return np.ndarray(store.capacity, dtype, store.block.body, places.rows, (places.slot_bytes,))


def frame_ids(rows: np.ndarray, schema: Schema, ring: layout.FrameRing) -> np.ndarray:
    """For each row, the ids of the frames that it holds in one ring."""
    names = columns(schema)
    return np.concatenate([rows[names[leaf]] for leaf in ring.leaves], axis=1)


def sorted_union(pieces: list[np.ndarray]) -> np.ndarray:
    """`np.unique` of all pieces, with fewer copies. Empties the list."""
    ids = np.concatenate(pieces)
    pieces.clear()
    ids.sort()
    return ids[np.append(True, ids[1:] != ids[:-1])[: len(ids)]]


def _ring_fields(schema: Schema) -> list[list[int]]:
    numbers = {leaf: number for number, leaf in enumerate(schema.leaves)}
    return [[numbers[leaf] for leaf in group] for group in layout.frame_groups(schema)]


def _stored(leaf: Leaf) -> np.dtype:
    if isinstance(leaf.field, Frames):
        return np.dtype((np.int64, (leaf.field.stack,)))
    return np.dtype((leaf.field.dtype, leaf.field.shape))


@contextlib.contextmanager
def progress_bar(shown: bool, action: str, nbytes: int) -> Iterator[Callable[[int], object]]:
    if not shown:
        yield lambda done: None
        return
    tqdm = checks.optional_module("tqdm", "progress").tqdm
    with tqdm(desc=action, total=nbytes, unit="B", unit_scale=True) as bar:
        yield lambda done: bar.update(min(done, nbytes - bar.n))
        bar.update(nbytes - bar.n)
