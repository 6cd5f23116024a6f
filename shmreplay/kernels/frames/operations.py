"""What a way of storing frames provides, as hooks.

A frame never changes under its id, and stays for as long as a live row uses it. `stream` is the
address of the state of the row's stream.
"""

from shmreplay.kernels.jit import INT, WORDS, hook
from shmreplay.kernels.tables import CONTEXT_RECORD, RING_RECORD

# Why a write cannot go on until Python has seen to it.
NO_FREE_SLOT = -1  # Every slot is claimed.
NO_ROOM = -2  # The heap must grow.
HELD = -3  # A hold covers the row that would be overwritten.
NO_OVERFLOW = -4  # A plain frame has no slot, and is larger than a segment of the heap.

# `(context, frames, stream, pixels, row_id)`: store a frame for a row. Gives its id, or a reason.
puts, put = hook(CONTEXT_RECORD, RING_RECORD, INT, INT, INT)

# `(frames, stream, pixels, frame_id, row_id)`: if a stored frame has these pixels, make the row a
# user of it.
compares, compare = hook(RING_RECORD, INT, INT, INT, INT)
SHARED, DIFFERENT, GONE = range(3)

# `(frames, ids, upcoming, target, streaming)`: copy out a stack, and give 0 if it must be
# discarded. `upcoming` are ids that will be read next. Any of the ids may be garbage.
reads, read = hook(RING_RECORD, WORDS, WORDS, INT, INT)
