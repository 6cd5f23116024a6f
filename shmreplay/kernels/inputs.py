"""Finding the bytes of the caller's values, and seeing which arrays are idle, in one call.

This reads lists, floats, NumPy scalars and arrays as a C extension's macros do, by the layouts
that CPython's and NumPy's binary interfaces fix. It must run with the GIL held. Only inputs that
are plainly right are taken; Python converts or refuses the rest.
"""

import ctypes
import math
from typing import Any

import numpy as np
from llvmlite import ir

from shmreplay.kernels.jit import INT, INTS, VOID, inline, kernel, primitive, routine
from shmreplay.kernels.raw import (
    I8,
    I32,
    I64,
    call,
    float32s,
    float64s,
    int32s,
    int64s,
    pointer,
    uint8s,
)
from shmreplay.kernels.tables import BOOLEAN, FLOATING, SIGNED, UNSIGNED, Record, column_at

ALL_FOUND = -1
BRIEF_BYTES = 16_384  # Less is copied faster than the GIL changes hands.

# Addresses differ between processes, so they reach the cached kernel in a table.
KNOWN_OBJECTS = np.array(
    [id(x) for x in (np.ndarray, float, np.float64, np.int32, int, True, False)]
)
_ARRAY, _FLOAT, _FLOAT64, _INT32, _INT, _TRUE, _FALSE = range(7)

# The type is the last word of an object's header, and a scalar's value follows it.
_HEADER = object.__basicsize__
_LIST_ITEMS = _HEADER + 8
_DATA, _NDIM, _SHAPE, _STRIDES, _, _DTYPE, _FLAGS, _WEAK = range(_HEADER, _HEADER + 64, 8)
_CONTIGUOUS_AND_ALIGNED = 0x101
_SCALAR_TYPE, _BYTE_ORDER = _HEADER, _HEADER + 10  # In a dtype.
_BIG_ENDIAN = ord(">")


def layouts_are_as_expected() -> bool:
    """Whether this Python and NumPy keep their objects as the constants above say."""

    def word(address: int, kind: Any = ctypes.c_int64) -> int:
        return kind.from_address(address).value

    array, scalar = np.zeros((3, 5), ">i4"), np.int64(7)
    items = [array]
    return (
        word(id(array) + _HEADER - 8) == id(np.ndarray)
        and word(id(items) + _HEADER) == len(items)
        and word(word(id(items) + _LIST_ITEMS)) == id(array)
        and word(id(array) + _DATA) == array.__array_interface__["data"][0]
        and word(id(array) + _NDIM, ctypes.c_int32) == array.ndim
        and word(id(array) + _DTYPE) == id(array.dtype)
        and word(id(array) + _FLAGS, ctypes.c_int32) == array.flags.num
        and word(word(id(array) + _SHAPE) + 8) == array.shape[1]
        and word(word(id(array) + _STRIDES) + 8) == array.strides[1]
        and np.ndarray.__weakrefoffset__ == _WEAK
        and word(id(array.dtype) + _SCALAR_TYPE) == id(np.int32)
        and word(id(array.dtype) + _BYTE_ORDER, ctypes.c_uint8) == _BIG_ENDIAN
        and word(id(scalar) + _HEADER) == scalar
    )


@primitive(INT, INT, INT)
def _mixed(builder: ir.IRBuilder, state: ir.Value, word: ir.Value) -> ir.Value:
    """One-to-one in each argument, so that a change to any one word always shows."""
    product = builder.mul(builder.xor(state, word), I64(0x2545F4914F6CDD1D))
    return builder.xor(product, builder.lshr(product, I64(32)))


@kernel(INTS, INTS, nogil=False)
def fingerprint(arrays: np.ndarray, counts: np.ndarray) -> int:
    """A hash of all that can be changed in place about the arrays with these `id`s, but values.

    `counts` has pairs of an address and a value. If one of those words differs, the result is 0.
    """
    for index in range(0, len(counts), 2):
        if int64s(counts[index])[0] != counts[index + 1]:
            return 0
    total = 0
    for index in range(len(arrays)):
        array = arrays[index]
        state = _mixed(int64s(array + _DATA)[0], int32s(array + _FLAGS)[0])
        state = _mixed(_mixed(state, int64s(array + _DTYPE)[0]), int64s(array + _WEAK)[0])
        shape, strides = int64s(int64s(array + _SHAPE)[0]), int64s(int64s(array + _STRIDES)[0])
        for axis in range(int32s(array + _NDIM)[0]):
            state = _mixed(_mixed(state, shape[axis]), strides[axis])
        total = _mixed(total, state)
    return total if total else 1


@primitive(INT, INT, INT)
def _int_value(builder: ir.IRBuilder, value: ir.Value, overflow: ir.Value) -> ir.Value:
    arguments = pointer(builder, value, I8), pointer(builder, overflow, I32)
    return call(builder, "PyLong_AsLongLongAndOverflow", I64, *arguments)


@primitive(INT)
def release_gil(builder: ir.IRBuilder) -> ir.Value:
    return builder.ptrtoint(call(builder, "PyEval_SaveThread", I8.as_pointer()), I64)


@primitive(VOID, INT)
def take_gil(builder: ir.IRBuilder, thread: ir.Value) -> None:
    call(builder, "PyEval_RestoreThread", ir.VoidType(), pointer(builder, thread, I8))


@inline
def _has_shape(array: int, column: Record, count: int) -> bool:
    """Whether an array is `count` values of a column, axes of length 1 aside."""
    shape = int64s(int64s(array + _SHAPE)[0])
    matched = 0 if count == 1 else -1
    for axis in range(int32s(array + _NDIM)[0]):
        if shape[axis] != 1:
            if matched == column.axis_count:
                return False
            if shape[axis] != (count if matched < 0 else int64s(column.axes)[matched]):
                return False
            matched += 1
    return matched == column.axis_count


@inline
def _takes_float32s(column: Record, size: int) -> bool:
    return column.kind == FLOATING and column.itemsize == 4 and 4 * size <= column.converted_bytes


@inline
def _from_int32(column: Record, values: int, size: int) -> int:
    """For ALE's rewards."""
    if not _takes_float32s(column, size):
        return 0
    for index in range(size):
        float32s(column.converted)[index] = int32s(values)[index]
    return column.converted


@inline
def _from_float64(column: Record, values: int, size: int) -> int:
    if column.kind == FLOATING and column.itemsize == 8:
        return values
    if not _takes_float32s(column, size):
        return 0
    overflow = False
    for index in range(size):
        value = float64s(values)[index]
        float32s(column.converted)[index] = value
        overflow |= math.isinf(np.float32(value)) != math.isinf(value)
    return 0 if overflow else column.converted


@inline
def _from_int(column: Record, value: int) -> int:
    """Machines are little-endian, so a small integer is the start of the word that holds it."""
    unused_bits = 64 - 8 * column.itemsize
    if column.kind == FLOATING and abs(value) <= 2**24:
        float64s(column.converted + 8)[0] = value
        return _from_float64(column, column.converted + 8, column.size)
    if column.kind == SIGNED:
        exact = value << unused_bits >> unused_bits == value
    elif column.kind == UNSIGNED:
        exact = value >= 0 and (unused_bits == 0 or value >> 8 * column.itemsize == 0)
    else:
        exact = column.kind == BOOLEAN and 0 <= value <= 1
    int64s(column.converted)[0] = value
    return column.converted if exact else 0


@inline
def _bytes_of(value: int, column: Record, count: int, known_objects: int) -> int:
    known = int64s(known_objects)
    kind = int64s(value + _HEADER)[-1]
    if kind == known[_ARRAY]:
        data, dtype = int64s(value + _DATA)[0], int64s(value + _DTYPE)[0]
        flags = int32s(value + _FLAGS)[0] & _CONTIGUOUS_AND_ALIGNED
        if flags != _CONTIGUOUS_AND_ALIGNED or not _has_shape(value, column, count):
            return 0
        # Not the dtype itself: every unpickled array has one of its own.
        element = int64s(dtype + _SCALAR_TYPE)[0]
        if uint8s(dtype + _BYTE_ORDER)[0] == _BIG_ENDIAN:
            return 0
        if element == column.scalar_type:
            return data
        if element == known[_INT32]:
            return _from_int32(column, data, count * column.size)
        return _from_float64(column, data, count * column.size) if element == known[_FLOAT64] else 0
    if count * column.size != 1:
        return 0
    if kind == column.scalar_type:
        return value + _HEADER
    if kind == known[_FLOAT] or kind == known[_FLOAT64]:
        return _from_float64(column, value + _HEADER, count)
    if value == known[_TRUE] or value == known[_FALSE]:
        return _from_int(column, np.int64(value == known[_TRUE]))
    if kind == known[_INT]:
        number = _int_value(value, column.converted)
        return 0 if int32s(column.converted)[0] or number == -(2**63) else _from_int(column, number)
    return 0


@routine
def flags_are_finite(context: Record, count: int) -> bool:
    """Whether no input of a float flag is NaN or infinite: none has all bits of its exponent."""
    finite = True
    for flag in (context.terminated, context.truncated):
        column = column_at(flag, 0)
        if flag and column.kind == FLOATING:
            size = column.itemsize
            exponent = 0x7C00 if size == 2 else 0x7F80 if size == 4 else 0x7FF0
            for index in range(count * column.size):
                top = uint8s(column.source + (index + 1) * size - 2)
                finite &= (top[1] << 8 | top[0] & 0xFF) & exponent != exponent
    return finite


@inline
def data_of_item(values: int, index: int) -> int:
    """The bytes of an array in the list `values`."""
    return int64s(int64s(int64s(values + _LIST_ITEMS)[0])[index] + _DATA)[0]


@routine
def find_sources(context: Record, values: int, count: int) -> int:
    """Point each column at its item of the list `values`; return the first that does not fit."""
    items = int64s(int64s(values + _LIST_ITEMS)[0])
    for index in range(context.column_count):
        column = column_at(context.columns, index)
        column.source = _bytes_of(items[index], column, count, context.known_objects)
        if not column.source:
            return index
    return ALL_FOUND
