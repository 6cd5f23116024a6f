"""A row's rewards and flags, of any dtype and for any number of agents."""

import math

from shmreplay.kernels.jit import inline, routine
from shmreplay.kernels.raw import float32s, float64s, int32s, int64s, uint8s
from shmreplay.kernels.tables import BOOLEAN, FLOATING, SIGNED, UNSIGNED, Record, column_at


@inline
def flag_is_set(column_address: int, row: int, agent: int) -> bool:
    """A missing flag is never set, and a single one stands for all agents."""
    if not column_address:
        return False
    column = column_at(column_address, 0)
    value = uint8s(row + column.offset + min(agent, column.size - 1) * column.itemsize)
    # Without a float's sign, so that -0.0 is unset.
    bits = value[column.itemsize - 1] & (0x7F if column.kind == FLOATING else 0xFF)
    for index in range(column.itemsize - 1):
        bits |= value[index] & 0xFF
    return bits != 0


@inline
def all_flagged(context: Record, row: int, other_flag: int) -> bool:
    """Whether every agent is terminated, or has the flag in the column `other_flag`."""
    for agent in range(context.agents):
        if not flag_is_set(context.terminated, row, agent) and not flag_is_set(
            other_flag, row, agent
        ):
            return False
    return context.agents > 0


@routine
def any_comes_back(context: Record, row: int, following: int) -> bool:
    """Whether an agent that is out in one row has played again in the following row."""
    ends, cuts = context.terminated, context.truncated
    for agent in range(context.agents):
        is_terminated = flag_is_set(ends, following, agent)
        if flag_is_set(ends, row, agent):
            if not is_terminated:
                return True
        elif flag_is_set(cuts, row, agent) and (
            is_terminated or not flag_is_set(cuts, following, agent)
        ):
            return True
    return False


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
