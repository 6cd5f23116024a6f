"""Atomic operations on the 64-bit word, or the 32-bit tree entry, at an address.

Every read-modify-write is sequentially consistent.
"""

from llvmlite import ir

from shmreplay.kernels.jit import INT, VOID, Function, primitive
from shmreplay.kernels.raw import BOOL, I32, I64, pointer


def _load(ordering: str) -> Function:
    return primitive(INT, INT)(
        lambda builder, address: builder.load_atomic(pointer(builder, address, I64), ordering, 8)
    )


def _store(ordering: str) -> Function:
    return primitive(VOID, INT, INT)(
        lambda builder, address, value: builder.store_atomic(
            value, pointer(builder, address, I64), ordering, 8
        )
    )


def _modify(operation: str) -> Function:
    return primitive(INT, INT, INT)(
        lambda builder, address, value: builder.atomic_rmw(
            operation, pointer(builder, address, I64), value, "seq_cst"
        )
    )


def _fence(ordering: str) -> Function:
    return primitive(VOID)(lambda builder: builder.fence(ordering))


load_relaxed = _load("monotonic")
load_acquire = _load("acquire")
load_ordered = _load("seq_cst")
store_relaxed = _store("monotonic")
store_release = _store("release")
fetch_add = _modify("add")
fetch_max = _modify("max")
fence_acquire = _fence("acquire")
fence_release = _fence("release")
fence_full = _fence("seq_cst")


@primitive(BOOL, INT, INT, INT)
def compare_and_swap(
    builder: ir.IRBuilder, address: ir.Value, expected: ir.Value, value: ir.Value
) -> ir.Value:
    outcome = builder.cmpxchg(pointer(builder, address, I64), expected, value, "seq_cst", "seq_cst")
    return builder.extract_value(outcome, 1)


@primitive(INT, INT)
def load_entry(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.zext(builder.load_atomic(pointer(builder, address, I32), "monotonic", 4), I64)


@primitive(VOID, INT, INT)
def store_entry(builder: ir.IRBuilder, address: ir.Value, bits: ir.Value) -> None:
    builder.store_atomic(builder.trunc(bits, I32), pointer(builder, address, I32), "monotonic", 4)
