"""Where everything is in a buffer's block. Offsets follow from the settings and are never stored.

    control | seats | rows | frame rings | trees

A change to anything here needs a new `header.LAYOUT_VERSION` and a migration.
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
FLOOR, MAX_SEEN, STREAMS, LOADED_HOLES, FIRST_HOLE, REPAIRS = range(16, 22)
SAMPLED = 32
CONTROL_WORDS = 48
MAX_ID = 2**60

# One seat per open handle. It is busy while ENTERED is ahead of LEFT.
SEATS = 1024
SEAT_WORDS = 8
PID, ENTERED, LEFT, SEAT_STREAMS, REPAIRED = range(5)

# Byte offsets of the words that start a row. A link to nothing holds the row's own id.
STAMP = 0
NEXT_LINK = 8  # Successor's id << 1 | the episode ends here.
PREVIOUS_LINK = 16  # Predecessor's id << 1 | the episode starts here.
PRIORITY = 24  # Lap << 32 | float32 bits. Only in prioritized buffers.

# Byte offsets in a frame's tag, which starts with a STAMP too.
LAST_USER = 8  # One more than the largest id of a row that holds the frame.
FIRST_USER = 16
TAG_BYTES = 24
SPARE_STACKS = 64  # The least spare frame room, so that small rings can serve many envs.

FAN_OUT = 16
SUM_TREE, RAREST_TREE, HIGHEST_TREE = range(3)


@dataclass(frozen=True)
class FrameRing:
    """The frames of one `Frames` field and of its `next_` twin."""

    leaves: tuple[Leaf, ...]
    stack: int
    frame_bytes: int
    pieces: int  # A frame lies in its stack as this many separate runs of bytes.
    slots: int
    head: int
    tags: int
    frames: int


class BlockLayout:
    def __init__(self, settings: Settings) -> None:
        self.nbytes = 0
        self.control = self._take(CONTROL_WORDS * WORD)
        self.seats = self._take(SEATS * SEAT_WORDS * WORD)
        header_bytes = PRIORITY + WORD if settings.priority else PRIORITY
        self.offsets, self.slot_bytes = _place_columns(settings.schema, header_bytes)
        self.rows = self._take(settings.capacity * self.slot_bytes)
        self.rings = [
            self._place_ring(leaves, settings.capacity) for leaves in frame_groups(settings.schema)
        ]
        self.levels = _level_starts(settings.capacity)
        self.trees = {kind: self._take(4 * self.levels[-1]) for kind in _tree_kinds(settings)}

    def _take(self, nbytes: int) -> int:
        offset = self.nbytes
        self.nbytes = align(offset + nbytes, SECTION)
        return offset

    def _place_ring(self, leaves: tuple[Leaf, ...], capacity: int) -> FrameRing:
        field = leaves[0].field
        assert isinstance(field, Frames)
        spare = max(leaf.field.spare for leaf in leaves if isinstance(leaf.field, Frames))
        slots = capacity + max(math.ceil(spare * capacity), SPARE_STACKS * (field.stack + 1))
        frame_bytes = leaves[0].nbytes // field.stack
        return FrameRing(
            leaves,
            field.stack,
            frame_bytes,
            pieces=math.prod(field.shape[: field.axis]) if field.stack > 1 else 1,
            slots=slots,
            head=self._take(WORD),
            tags=self._take(slots * TAG_BYTES),
            frames=self._take(slots * frame_bytes),
        )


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


def _place_columns(schema: Schema, offset: int) -> tuple[dict[Leaf, int], int]:
    """Put what an n-step window reads from its later rows next to the links."""
    offsets = {}
    roles = [schema.reward, *schema.flags]
    for leaf in sorted(schema.leaves, key=lambda x: (x not in roles, not schema.from_last_step(x))):
        alignment = WORD if isinstance(leaf.field, Frames) else leaf.field.dtype.itemsize
        offsets[leaf] = align(offset, min(alignment, WORD))
        offset = offsets[leaf] + stored_bytes(leaf)
    return offsets, align(offset, WORD)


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
