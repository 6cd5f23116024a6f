"""Where everything is in a buffer's block. Offsets follow from the settings and are never stored.

    control | seats | rows | frame rings | trees | heap

Version 2 adds the heap of compressed frames, and the part of a row that holds mutable fields.
Version 3 sizes the heap's segments for plain frames too, and makes those of large frames smaller.
Any other change needs a new version in `header.LAYOUT_VERSIONS`, unless it gives a meaning to a
word that older releases leave at zero.
"""

import math
from dataclasses import dataclass

from shmreplay.schema.fields import Frames
from shmreplay.schema.leaves import Leaf, Schema
from shmreplay.settings import Proportional, Settings

WORD = 8
SECTION = 128  # Two cache lines, since processors fetch them in pairs.

# Control words, in three sections: what writers change, what rarely changes, what readers change.
HEAD, ADDED, EPISODES, BREAKS = range(4)
HAND = 4  # The segment of the heap at which the search for a free one starts.
FLOOR, MAX_SEEN = 16, 17  # Word 18 is unused, and not zero in old blocks.
HOLES_END = 19  # Below this id, a load or a write that raised may have left ids without a row.
FULL = 20  # One more than the lowest live id when a write last found no memory for its frames.
REPAIRS = 21
WRITE_UNTIL = 22  # A rate limit stops no writer while ADDED is below this.
SEGMENTS = 23  # How many of the heap's segments the file has pages for.
SAMPLED = 32
CONTROL_WORDS = 48
MAX_ID = 2**60

# Hold n counts while bit n of HOLD_BITS is set, and control word HOLDS + n has the oldest id that
# it needs. Earlier releases may have left anything in those words, but not in these two.
VOID_BELOW, HOLD_BITS = 30, 31  # An id below VOID_BELOW that is not claimed yet gets no row.
HOLDS = 24
HOLD_NUMBERS = (*range(6), *range(9, 24))  # Around those two, and SAMPLED.
NOT_HELD = 2 * MAX_ID

# One seat per open handle. It is busy while ENTERED is ahead of LEFT.
SEATS = 1024
SEAT_WORDS = 8
PID, ENTERED, LEFT, _, REPAIRED, ROWS_IN, ROWS_OUT, LAST_ACTIVE = range(SEAT_WORDS)

# Byte offsets of the words that start a row. A link to nothing holds the row's own id, or in a
# stream's first row, minus the number of a lock that lasts for as long as the stream can go on.
STAMP = 0
NEXT_LINK = 8  # Successor's id << 1 | the episode ends here.
PREVIOUS_LINK = 16  # Predecessor's id << 1 | the episode starts here.
PRIORITY = 24  # Lap << 32 | float32 bits. Only in prioritized buffers.

# A row with mutable fields ends with a version word and two copies of them. The word is the number
# of updates << OWNER_BITS | one more than the seat of an updater at work. Parity names the copy.
OWNER_BITS = 11
OWNER_MASK = (1 << OWNER_BITS) - 1

# Byte offsets in a frame's tag, which starts with a STAMP too.
LAST_USER = 8  # One more than the largest id of a row that holds the frame.
TAG_BYTES = 24  # The last word is unused.
SPARE_STACKS = 64  # The least spare frame room, so that small rings can serve many envs.

# Byte offsets in the header of a segment of the heap, after a STAMP and a LAST_USER.
OWNER = 16  # The claim of the handle that is changing the segment, or 0.
FILLED = 24  # Bytes in use, with this header.
PLAIN_BYTES = 32  # What its frames take when unpacked.
SEGMENT_HEADER = 40

# A packed frame: the id of its key, or one of these two; an int32 count; then that many changes.
RUNS, RAW = -1, -2
PACKED_COUNT = 8
PACKED_HEADER = 12

OPEN_SEGMENTS = 128  # Words that each hold one more than the id of a segment being filled, or 0.
_FRAMES_PER_SEGMENT = 16  # If they do not compress at all,
_LARGE_FRAMES_PER_SEGMENT = 4  # or as few as this, to keep a segment near the size below.
_LARGE_SEGMENT_BYTES = 2 << 20
_LEAST_SEGMENT_BYTES = 4096
_IDLE_SEGMENTS = 4 * SEATS  # For those that are partly filled.
_MOST_HEAP_BYTES = 2**40

FAN_OUT = 16
SUM_TREE, RAREST_TREE, HIGHEST_TREE = range(3)


@dataclass(frozen=True)
class FrameRing:
    """The frames of one `Frames` field and of its `next_` twin."""

    leaves: tuple[Leaf, ...]
    stack: int
    frame_bytes: int
    pieces: int  # A frame lies in its stack as this many separate runs of bytes.
    slots: int = 0
    head: int = 0
    tags: int = 0
    frames: int = 0

    @property
    def is_packed(self) -> bool:
        """Whether the frames are compressed, and so all lie in the heap."""
        return not self.slots


@dataclass(frozen=True)
class HeapLayout:
    """Equal segments at the end of the file. A frame's id is its segment's id, then its offset."""

    open_segments: int
    start: int
    segment_bytes: int
    per_row: int  # So many empty segments are enough for any one row.
    least: int  # Segments that a new block has.
    most: int  # Enough for a full buffer in which nothing is shared or compresses.

    @property
    def offset_bits(self) -> int:
        """Offsets count words."""
        return (self.segment_bytes // WORD).bit_length()

    @property
    def index_bits(self) -> int:
        """The low bits of a segment's id are its place, and the rest count its reuses."""
        return self.most.bit_length()

    def fitting(self, frame_bytes: int) -> int:
        """How many raw frames fit in a segment. Before version 3 that may be none."""
        return (self.segment_bytes - SEGMENT_HEADER) // raw_bytes(frame_bytes)

    def end(self, segments: int) -> int:
        return self.start + segments * self.segment_bytes


class BlockLayout:
    def __init__(self, settings: Settings, version: int) -> None:
        self.nbytes = 0
        self.control = self._take(CONTROL_WORDS * WORD)
        self.seats = self._take(SEATS * SEAT_WORDS * WORD)
        header_bytes = PRIORITY + WORD if settings.priority else PRIORITY
        schema, self.offsets = settings.schema, dict[Leaf, int]()
        fixed = [leaf for leaf in schema.leaves if not leaf.field.mutable]
        self.slot_bytes = self._place_columns(schema, fixed, header_bytes)
        self.version_word = self.copy_bytes = 0  # `offsets` are those of the first copy.
        if schema.mutable:
            self.version_word, first_copy = self.slot_bytes, self.slot_bytes + WORD
            self.copy_bytes = self._place_columns(schema, schema.mutable, first_copy) - first_copy
            self.slot_bytes = first_copy + 2 * self.copy_bytes
        self.rows = self._take(settings.capacity * self.slot_bytes)
        self.rings = [
            self._place_ring(leaves, settings.capacity) for leaves in frame_groups(settings.schema)
        ]
        self.levels = _level_starts(settings.capacity)
        self.trees = {kind: self._take(4 * self.levels[-1]) for kind in _tree_kinds(settings)}
        self.heap = self._place_heap(settings.capacity, version) if self.rings else None

    def _take(self, nbytes: int) -> int:
        offset = self.nbytes
        self.nbytes = align(offset + nbytes, SECTION)
        return offset

    def _place_columns(self, schema: Schema, leaves: list[Leaf], offset: int) -> int:
        """Put what an n-step window reads from its later rows first. Return where they end."""
        roles = [schema.reward, *schema.flags]
        for leaf in sorted(leaves, key=lambda x: (x not in roles, not schema.from_last_step(x))):
            alignment = WORD if isinstance(leaf.field, Frames) else leaf.field.dtype.itemsize
            self.offsets[leaf] = align(offset, min(alignment, WORD))
            offset = self.offsets[leaf] + stored_bytes(leaf)
        return align(offset, WORD)

    def _place_ring(self, leaves: tuple[Leaf, ...], capacity: int) -> FrameRing:
        field = leaves[0].field
        assert isinstance(field, Frames)
        frame_bytes = leaves[0].nbytes // field.stack
        pieces = math.prod(field.shape[: field.axis]) if field.stack > 1 else 1
        if any(leaf.is_compressed for leaf in leaves):
            return FrameRing(leaves, field.stack, frame_bytes, pieces)
        spare = max(leaf.field.spare for leaf in leaves if isinstance(leaf.field, Frames))
        slots = capacity + max(math.ceil(spare * capacity), SPARE_STACKS * (field.stack + 1))
        places = map(self._take, (WORD, slots * TAG_BYTES, slots * frame_bytes))
        return FrameRing(leaves, field.stack, frame_bytes, pieces, slots, *places)

    def _place_heap(self, capacity: int, version: int) -> HeapLayout:
        packed = [ring for ring in self.rings if ring.is_packed]
        is_old = version < 3 and bool(packed)
        sizes = [  # Of each frame that one row can add.
            raw_bytes(ring.frame_bytes)
            for ring in (packed if is_old else self.rings)
            for _ in range(ring.stack * len(ring.leaves))
        ]
        largest, frames = max(sizes), _FRAMES_PER_SEGMENT
        if not is_old:
            frames = min(frames, max(_LARGE_SEGMENT_BYTES // largest, _LARGE_FRAMES_PER_SEGMENT))
        room = max(frames * largest, _LEAST_SEGMENT_BYTES)
        segment_bytes = align(SEGMENT_HEADER + room, SECTION)
        share = sum(sizes) / (room - largest)
        per_row = 1 + math.ceil(share)
        most = math.ceil(1.25 * share * capacity) + _IDLE_SEGMENTS
        most = max(min(most, _MOST_HEAP_BYTES // segment_bytes), per_row + 1)
        start = self.nbytes + WORD * OPEN_SEGMENTS
        least = per_row + 1 if packed else 0
        heap = HeapLayout(self.nbytes, start, segment_bytes, per_row, least, most)
        if packed:  # Else all of the heap lies past the body, and the file has none of it yet.
            self.nbytes = heap.end(least)
        return heap


def versions_of(settings: Settings) -> tuple[int, ...]:
    """Those that a block or checkpoint with these settings can have. A new one gets the last."""
    schema = settings.schema
    first = 2 if schema.mutable or any(leaf.is_compressed for leaf in schema.leaves) else 1
    return (first, 3) if frame_groups(schema) else (first,)


def raw_bytes(frame_bytes: int) -> int:
    """What a frame takes in the heap if it is not compressed."""
    return align(PACKED_HEADER + frame_bytes, WORD)


def align(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def stored_bytes(leaf: Leaf) -> int:
    """What a field takes inside a row: its value, or the ids of its frames."""
    return leaf.field.stack * WORD if isinstance(leaf.field, Frames) else leaf.nbytes


def frame_groups(schema: Schema) -> list[tuple[Leaf, ...]]:
    """The `Frames` fields, each paired with its twin if the two split into frames alike."""

    def split(leaf: Leaf | None) -> tuple[int, int] | None:
        if leaf and isinstance(leaf.field, Frames):
            return leaf.field.stack, leaf.field.axis % len(leaf.field.shape)
        return None

    groups: list[tuple[Leaf, ...]] = []
    twins: set[Leaf] = set()
    for leaf in sorted(schema.leaves, key=lambda leaf: len(leaf.path[0])):  # Twins come later.
        if split(leaf) and leaf not in twins:
            twin = schema.twin(leaf)
            groups.append((leaf, twin) if twin and split(twin) == split(leaf) else (leaf,))
            twins.update(groups[-1][1:])
    return groups


def _level_starts(capacity: int) -> list[int]:
    """Where each level of a tree starts, leaves first, and where the last one ends."""
    starts = [0, align(capacity, FAN_OUT)]
    while (entries := starts[-1] - starts[-2]) > FAN_OUT:
        starts.append(starts[-1] + align(entries // FAN_OUT, FAN_OUT))
    return starts


def _tree_kinds(settings: Settings) -> list[int]:
    priority = settings.priority
    if not isinstance(priority, Proportional):
        return []
    wanted = {
        SUM_TREE: True,
        RAREST_TREE: priority.normalize == "buffer",
        HIGHEST_TREE: priority.initial == "max_stored",
    }
    return [kind for kind, needed in wanted.items() if needed]
