"""The private tables through which Python describes a block, and a call, to the kernels.

Each is a NumPy structured dtype on Python's side and a record, found by its address, on the
kernels' side. Addresses are absolute, and 0 means that there is none.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir

from shmreplay.kernels.jit import INT, Function, primitive
from shmreplay.kernels.raw import I8, I64, pointer

Record = Any

# In an array of ids: no row belongs here; a row belongs here but could not be had.
PADDING = -1
LOST = -2

# What is known of a row.
LIVE, FIRST, ENDED = 1, 2, 4


def _table(*integers: str, floats: tuple[str, ...] = ()) -> tuple[np.dtype, Function]:
    """A dtype, and the function `(address, index)` that finds its records."""
    members = [(name, np.int64) for name in integers] + [(name, np.float64) for name in floats]
    dtype = np.dtype(members, align=True)

    def emit(builder: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
        record = builder.add(address, builder.mul(index, I64(dtype.itemsize)))
        return pointer(builder, record, ir.ArrayType(I8, dtype.itemsize))

    return dtype, primitive(numba.from_dtype(dtype), INT, INT)(emit)


# One thread's view of one block.
CONTEXT, context_at = _table(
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
    "random",  # The state of the random generator.
    "known_objects",
    "tally",  # Where this process counts its rows.
    "written",  # How far a blocked write came.
    floats=("alpha", "eps", "priority_limit"),
)

# One field of a row.
COLUMN, column_at = _table(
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

# One ring of frames.
RING, ring_at = _table(
    "head",
    "tags",
    "frames",
    "slots",
    "frame_bytes",
    "stack",
    "pieces",
    "column",
    "twin",
    "carry",  # Where a stream keeps the frame ids of its last stack.
    "watched",  # Whether a changed stack is a break in the episode.
    "planes",  # Room for one stack, frame after frame.
    "addresses",  # Room for the address of each frame of two stacks.
)

# The start of a stream's state; the carried values follow it.
STREAM, stream_at = _table(
    "started",
    "last",  # The id of the newest row, once started.
    "open",  # Whether that row's episode goes on.
    "autoreset",
    "drop",  # Whether the next row is a reset and no transition.
)

# One array of a batch. While a stack is copied, the next row's stack at `warms` is prefetched.
OUTPUT, output_at = _table("offset", "nbytes", "ring", "from_last", "target", "warms")

# What a gather writes, as offsets into a slab; -1 for what is not wanted.
PLAN, plan_at = _table(
    "outputs",
    "output_count",
    "column_count",  # So many outputs come first and are no stacks.
    "reward",
    "reward_itemsize",
    "discount",
    "steps",
    "rewards_per_flag",  # 0 if a reward is terminated only when all agents are.
    "sums",  # Room for the returns of a chunk of rows,
    "powers",  # and for their discounts.
    "streaming",  # Whether the batch is too large for the cache to keep.
    "step_bytes",  # How much of a row is read in the middle of an n-step window,
    "last_bytes",  # and at its end.
)

# What `read_links` tells of a row.
LINKS, links_at = _table("marks", "previous", floats=("priority",))
