"""Plain access to memory by address, and the integer arithmetic that Numba lacks."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from shmreplay.kernels.jit import FLOAT, INT, VOID, Function, inline, primitive

Pointer = Any  # Indexed like an array, without bounds.

BOOL = types.boolean
I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
F32, F64 = ir.FloatType(), ir.DoubleType()

CACHE_LINE = 64
_PREFETCH_BYTES = 512
CHUNK = 256  # The most rows that a kernel works on at once.


def pointer(builder: ir.IRBuilder, address: ir.Value, element: ir.Type) -> ir.Value:
    return builder.inttoptr(address, element.as_pointer())


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a C function of this process."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _array_of(kind: Any, element: ir.Type) -> Function:
    return primitive(types.CPointer(kind), INT)(
        lambda builder, address: pointer(builder, address, element)
    )


int64s = _array_of(types.int64, I64)
int32s = _array_of(types.int32, I32)
uint8s = _array_of(types.uint8, I8)
float32s = _array_of(types.float32, F32)
float64s = _array_of(types.float64, F64)


@primitive(types.CPointer(INT))
def scratch(builder: ir.IRBuilder) -> ir.Value:
    """`CHUNK` uninitialised words on the calling function's stack."""
    return builder.bitcast(cgutils.alloca_once(builder, ir.ArrayType(I64, CHUNK)), I64.as_pointer())


@primitive(INT, types.CPointer(INT))
def address_of_words(builder: ir.IRBuilder, words: ir.Value) -> ir.Value:
    return builder.ptrtoint(words, I64)


def _prefetch(write: int) -> Function:
    def emit(builder: ir.IRBuilder, address: ir.Value) -> None:
        arguments = pointer(builder, address, I8), I32(write), I32(3), I32(1)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), *arguments)

    return primitive(VOID, INT)(emit)


prefetch = _prefetch(write=0)
prefetch_to_write = _prefetch(write=1)

# Unsigned, so that any id, however damaged, gives a slot inside its ring.
remainder = primitive(INT, INT, INT)(lambda builder, a, b: builder.urem(a, b))
quotient = primitive(INT, INT, INT)(lambda builder, a, b: builder.udiv(a, b))


@primitive(INT, FLOAT)
def float32_bits(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.zext(builder.bitcast(builder.fptrunc(value, F32), I32), I64)


@primitive(FLOAT, INT)
def float32_from_bits(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """The float32 in the low half of a word."""
    return builder.fpext(builder.bitcast(builder.trunc(bits, I32), F32), F64)


@primitive(VOID, INT, INT, INT)
def memcpy(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, nbytes: ir.Value) -> None:
    cgutils.raw_memcpy(
        builder, pointer(builder, target, I8), pointer(builder, source, I8), nbytes, 1
    )


@primitive(VOID, INT, INT)
def zero_bytes(builder: ir.IRBuilder, target: ir.Value, nbytes: ir.Value) -> None:
    cgutils.memset(builder, pointer(builder, target, I8), nbytes, 0)


@primitive(BOOL, INT, INT, INT)
def same_bytes(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, nbytes: ir.Value) -> ir.Value:
    order = call(builder, "memcmp", I32, pointer(builder, a, I8), pointer(builder, b, I8), nbytes)
    return builder.icmp_signed("==", order, I32(0))


def mover(nbytes: int) -> Function:
    """A function `(target, source)` that copies this many bytes."""

    def emit(builder: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
        vector = ir.VectorType(I8, nbytes)
        value = builder.load(pointer(builder, source, vector), align=1)
        builder.store(value, pointer(builder, target, vector), align=1)

    return primitive(VOID, INT, INT)(emit)


_move1, _move4, _move16, _move32 = map(mover, (1, 4, 16, 32))


@inline
def copy_bytes(target: int, source: int, nbytes: int) -> None:
    """`memcpy` without the call for small sizes: overlapping moves from both ends."""
    if nbytes > 128:
        memcpy(target, source, nbytes)
    elif nbytes >= 32:
        _move32(target, source)
        _move32(target + nbytes - 32, source + nbytes - 32)
        if nbytes > 64:
            _move32(target + 32, source + 32)
            _move32(target + nbytes - 64, source + nbytes - 64)
    elif nbytes >= 16:
        _move16(target, source)
        _move16(target + nbytes - 16, source + nbytes - 16)
    elif nbytes >= 4:
        _move4(target, source)
        _move4(target + nbytes - 4, source + nbytes - 4)
        if nbytes > 8:
            _move4(target + 4, source + 4)
            _move4(target + nbytes - 8, source + nbytes - 8)
    else:
        _move1(target, source)
        if nbytes > 1:
            _move1(target + 1, source + 1)
            _move1(target + nbytes - 1, source + nbytes - 1)


@inline
def prefetch_bytes(start: int, nbytes: int) -> None:
    """The first few lines. Branches depend on the size and not the alignment, so are predicted."""
    last = min(nbytes, _PREFETCH_BYTES) - 1
    for offset in range(0, _PREFETCH_BYTES, CACHE_LINE):
        if offset >= last:
            break
        prefetch(start + offset)
    prefetch(start + last)


@inline
def address_of(array: np.ndarray) -> int:
    return int(np.int64(array.ctypes.data))
