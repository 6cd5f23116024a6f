"""Atomic operations on the 64-bit word, or the 32-bit tree entry, at an address.

Every read-modify-write is sequentially consistent. The kernels at the end are for Python.
"""

import numpy as np
from llvmlite import ir

from shmreplay.kernels.jit import INT, INTS, VOID, Function, kernel, primitive
from shmreplay.kernels.raw import BOOL, I32, I64, address_of, pointer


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


@kernel(INTS, INT, nogil=False)
def load_word(words: np.ndarray, index: int) -> int:
    """An acquire load; pairs with `store_word`."""
    return load_acquire(address_of(words) + 8 * index)


@kernel(INTS, INT, INT, nogil=False)
def store_word(words: np.ndarray, index: int, value: int) -> None:
    """A release store; pairs with `load_word`."""
    store_release(address_of(words) + 8 * index, value)


@kernel(INTS, INT, INT, nogil=False)
def raise_word(words: np.ndarray, index: int, value: int) -> None:
    """An ordered maximum; pairs with any acquire load of the word."""
    fetch_max(address_of(words) + 8 * index, value)


@kernel(INTS, INT, INT, INT, nogil=False)
def swap_word(words: np.ndarray, index: int, expected: int, value: int) -> bool:
    """An ordered compare-and-swap."""
    return compare_and_swap(address_of(words) + 8 * index, expected, value)


@kernel(nogil=False)
def fence() -> None:
    fence_full()
