"""`base ** exponent` without a call or a branch, so that a loop of them is vectorised."""

import math

from llvmlite import ir

from shmreplay.kernels.jit import FLOAT, primitive
from shmreplay.kernels.raw import F64, I64, call

_MANTISSA_BITS = 52
_ROUNDER = 1.5 * 2**_MANTISSA_BITS  # Adding it leaves the nearest integer in the low bits.
_ROUNDER_BITS = 0x4338000000000000
_ROOT_OF_HALF_BITS = 0x3FE6A09E667F3BCD
_LARGEST_EXPONENT = 1000.0

# Series in s * s for log2((1 + s) / (1 - s)) / s, and in x for 2 ** x.
_LOG_TERMS = [2 / math.log(2) / (2 * k + 1) for k in range(7)]
_EXP_TERMS = [math.log(2) ** k / math.factorial(k) for k in range(10)]


def _series(builder: ir.IRBuilder, terms: list[float], x: ir.Value) -> ir.Value:
    total = F64(terms[-1])
    for term in reversed(terms[:-1]):
        total = call(builder, "llvm.fmuladd.f64", F64, total, x, F64(term))
    return total


def _log2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    bits = builder.bitcast(x, I64)
    twos = builder.ashr(builder.sub(bits, I64(_ROOT_OF_HALF_BITS)), I64(_MANTISSA_BITS))
    near_one = builder.bitcast(builder.sub(bits, builder.shl(twos, I64(_MANTISSA_BITS))), F64)
    s = builder.fdiv(builder.fsub(near_one, F64(1)), builder.fadd(near_one, F64(1)))
    whole = builder.fsub(builder.bitcast(builder.add(twos, I64(_ROUNDER_BITS)), F64), F64(_ROUNDER))
    return builder.fadd(whole, builder.fmul(s, _series(builder, _LOG_TERMS, builder.fmul(s, s))))


def _exp2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    for side, limit in (("<", F64(-_LARGEST_EXPONENT)), (">", F64(_LARGEST_EXPONENT))):
        x = builder.select(builder.fcmp_ordered(side, x, limit), limit, x)
    rounded = builder.fadd(x, F64(_ROUNDER))
    near_one = _series(builder, _EXP_TERMS, builder.fsub(x, builder.fsub(rounded, F64(_ROUNDER))))
    twos = builder.shl(builder.bitcast(rounded, I64), I64(_MANTISSA_BITS))
    return builder.bitcast(builder.add(builder.bitcast(near_one, I64), twos), F64)


@primitive(FLOAT, FLOAT, FLOAT)
def power(builder: ir.IRBuilder, base: ir.Value, exponent: ir.Value) -> ir.Value:
    """For a positive, normal base. It is right to 10 digits, between 2 ** -1000 and 2 ** 1000."""
    return _exp2(builder, builder.fmul(exponent, _log2(builder, base)))
