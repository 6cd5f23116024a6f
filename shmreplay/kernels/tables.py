"""The private tables through which Python describes a block, and a call, to the kernels.

Each is a NumPy structured dtype on Python's side and a record, found by its address, on the
kernels' side. Addresses are absolute, and 0 means that there is none.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir

from shmreplay.kernels.jit import INT, Function, primitive
from shmreplay.kernels.raw import I8, I64, pointer

Record = Any

# In an array of ids: no row belongs here; a row belongs here but could not be had.
PADDING = -1
LOST = -2

# The kinds of dtype.
BOOLEAN, SIGNED, UNSIGNED, FLOATING = map(ord, "biuf")

# What is known of a row.
LIVE, FIRST, ENDED = 1, 2, 4


class Table(NamedTuple):
    dtype: np.dtype
    record: Any  # Numba's type, for a hook's arguments.
    at: Function  # Finds a record, given `(address, index)`.


def table(*integers: str, floats: tuple[str, ...] = ()) -> Table:
    members = [(name, np.int64) for name in integers] + [(name, np.float64) for name in floats]
    dtype = np.dtype(members, align=True)

    def emit(builder: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
        record = builder.add(address, builder.mul(index, I64(dtype.itemsize)))
        return pointer(builder, record, ir.ArrayType(I8, dtype.itemsize))

    record = numba.from_dtype(dtype)
    return Table(dtype, record, primitive(record, INT, INT)(emit))


def fill(records: np.ndarray, index: int, **members: float) -> None:
    record = records[index]
    for name, value in members.items():
        record[name] = value


# One thread's view of one block.
CONTEXT, CONTEXT_RECORD, context_at = table(
    "control",
    "seat",
    "claim",  # The stamp of a slot that this handle is writing.
    "rows",
    "slot_bytes",
    "value_bytes",  # What a row weighs outside the block.
    "capacity",
    "prioritized",
    "trees",  # Three addresses, by kind of tree.
    "levels",
    "depth",
    "columns",
    "column_count",
    "rings",
    "ring_count",
    "reward",  # These three are addresses of columns.
    "terminated",
    "truncated",
    "agents",  # 0 if there are no flags.
    "float_flags",  # Whether any is a float, and so may be NaN.
    "version_word",  # Its offset in a row, if there are mutable fields,
    "copy_bytes",  # and the distance between their two copies.
    "known_objects",
    "tally",  # Where this process counts its rows.
    "refresh",  # Hooks.
    "store_stacks",
    floats=("alpha", "eps", "priority_limit"),
)

# One field of a row.
COLUMN, _, column_at = table(
    "offset",
    "nbytes",  # Of the whole value, also where the row holds only frame ids.
    "size",
    "itemsize",
    "kind",  # The code of NumPy's dtype.kind.
    "ring",
    "twin",  # For a column that is checked against the previous row: its `next_` column,
    "carry",  # and where a stream keeps that column's last value.
    "scalar_type",  # The address of NumPy's type object.
    "axes",  # The shape without its axes of length 1.
    "axis_count",
    "converted",  # Room for an input that had to be converted, in bytes.
    "converted_bytes",
    "source",  # The current call's input.
)

# The frames of one field and its twin.
RING, RING_RECORD, ring_at = table(
    "frame_bytes",
    "stack",
    "pieces",
    "column",
    "twin",
    "watched",  # Whether a changed stack is a break in the episode.
    "carry",  # Where a stream keeps the frame ids of its last stack,
    "key",  # and, if they are compressed, which key it patches,
    "cache",  # and where its cache has the last frames unpacked.
    "planes",  # Room for one stack, frame after frame.
    "addresses",  # Room for the address of each frame of two stacks.
    "put",  # Hooks.
    "compare",
    "read",
    "join",
    "split",
    "head",  # For plain frames.
    "tags",
    "frames",
    "slots",
    "probes",  # How many slots to try before the heap.
    "heap",
    "unpacked",  # For compressed ones: the last that this thread read.
    "packing",  # Room for the changes of one frame.
)

# The heap of frames.
HEAP, _, heap_at = table(
    "control",
    "start",
    "segment_bytes",
    "offset_bits",
    "index_bits",
    "open_segments",
    "groups",  # Into how many groups the writers fall, each with open segments of its own.
)

# The start of a stream's state; the carried values follow it.
STREAM, _, stream_at = table(
    "last",  # The id of the newest row. Before the first, minus the number of the stream's lock.
    "open",  # Whether that row's episode goes on.
    "autoreset",
    "drop",  # Whether the next row is a reset and no transition.
    "cache",  # The address of memory for unpacked frames, which other streams may use too.
)

# What `read_links` tells of a row.
LINKS, _, links_at = table("marks", "previous", "next", floats=("priority",))
