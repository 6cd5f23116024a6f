"""Reading rewards of any dtype, and writing returns."""

import math

from shmreplay.kernels.jit import inline, routine
from shmreplay.kernels.raw import float32s, float64s, int32s, int64s, uint8s
from shmreplay.kernels.tables import BOOLEAN, FLOATING, SIGNED, UNSIGNED, Record


@inline
def read_number(column: Record, row: int, index: int) -> float:
    value = row + column.offset + index * column.itemsize
    if column.kind == FLOATING and column.itemsize == 4:
        return float(float32s(value)[0])
    if column.kind == BOOLEAN:
        return 1.0 if uint8s(value)[0] else 0.0
    return _read_other(value, column.kind, column.itemsize)


@routine
def _read_other(value: int, kind: int, itemsize: int) -> float:
    if itemsize == 8:
        if kind == FLOATING:
            return float64s(value)[0]
        bits = int64s(value)[0]
        return bits + 2.0**64 if kind == UNSIGNED and bits < 0 else float(bits)
    bits = int32s(value)[0] & 0xFFFFFFFF if itemsize == 4 else uint8s(value)[0] & 0xFF
    if itemsize == 2:
        bits |= (uint8s(value)[1] & 0xFF) << 8
    if kind == FLOATING:
        return _from_half(bits)
    negative = kind == SIGNED and bits >> (8 * itemsize - 1)
    return float(bits - (1 << 8 * itemsize) if negative else bits)


@inline
def write_float(target: int, itemsize: int, value: float) -> None:
    if itemsize == 4:
        float32s(target)[0] = value
    elif itemsize == 8:
        float64s(target)[0] = value
    else:
        bits = _to_half(value)
        uint8s(target)[0], uint8s(target)[1] = bits & 0xFF, bits >> 8


# Numba has no float16, and LLVM's needs a runtime library on older processors.
@inline
def _from_half(bits: int) -> float:
    exponent, fraction = bits >> 10 & 31, bits & 1023
    if exponent == 31:
        size = math.nan if fraction else math.inf
    else:
        size = math.ldexp(float(fraction + 1024 if exponent else fraction), max(exponent, 1) - 25)
    return -size if bits >> 15 else size


@routine
def _to_half(value: float) -> int:
    sign = 0x8000 if math.copysign(1.0, value) < 0 else 0
    if not abs(value) < 65520:
        return sign | (0x7E00 if math.isnan(value) else 0x7C00)
    exponent = max(math.frexp(value)[1] - 1, -14) if value else -14
    return sign | ((exponent + 14) << 10) + round(math.ldexp(abs(value), 10 - exponent))
