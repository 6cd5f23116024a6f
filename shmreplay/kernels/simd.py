"""Vector instructions for the trees: on one node, and for the powers of priorities.

A node is sixteen 32-bit entries in one cache line.
"""

import math

from llvmlite import ir

from shmreplay.kernels.jit import FLOAT, INT, primitive
from shmreplay.kernels.layout import FAN_OUT
from shmreplay.kernels.raw import F32, F64, I32, I64, call, pointer

RESOLUTION = 1 << 24  # As many values as a float32 in [0, 1) tells apart.

_LANES = range(FAN_OUT)
_STEPS = [1 << bit for bit in range(int(math.log2(FAN_OUT)))]
_MASSES = ir.VectorType(F32, FAN_OUT)
_ZEROS = ir.Constant(_MASSES, [0.0] * FAN_OUT)


def _load(builder: ir.IRBuilder, node: ir.Value, element: ir.Type) -> ir.Value:
    return builder.load(pointer(builder, node, ir.VectorType(element, FAN_OUT)), align=4)


def _shuffle(builder: ir.IRBuilder, masses: ir.Value, lanes: list[int]) -> ir.Value:
    """Rearrange masses; lane `FAN_OUT` is a zero."""
    return builder.shuffle_vector(masses, _ZEROS, ir.Constant(ir.VectorType(I32, FAN_OUT), lanes))


def _prefix_sums(builder: ir.IRBuilder, masses: ir.Value) -> ir.Value:
    """Each stretch adds the last sum of the one before: few values cross a register's halves."""
    for step in _STEPS:
        lanes = [(lane & -step) - 1 if lane & step else FAN_OUT for lane in _LANES]
        masses = builder.fadd(masses, _shuffle(builder, masses, lanes))
    return masses


@primitive(INT, INT)
def node_sum(builder: ir.IRBuilder, node: ir.Value) -> ir.Value:
    """The float32 bits of the sum, added in one fixed order so that all processes agree."""
    masses = _load(builder, node, F32)
    for step in reversed(_STEPS):
        masses = builder.fadd(masses, _shuffle(builder, masses, [lane ^ step for lane in _LANES]))
    return builder.zext(builder.bitcast(builder.extract_element(masses, I32(0)), I32), I64)


@primitive(INT, INT)
def node_max(builder: ir.IRBuilder, node: ir.Value) -> ir.Value:
    largest = call(
        builder, f"llvm.vector.reduce.umax.v{FAN_OUT}i32", I32, _load(builder, node, I32)
    )
    return builder.zext(largest, I64)


@primitive(INT, INT, INT)
def pick_child(builder: ir.IRBuilder, node: ir.Value, draw: ir.Value) -> ir.Value:
    """The child that owns the point `draw / RESOLUTION` of the node's mass; -1 if it has none.

    Lanes round differently, so a prefix can rise across a child without mass, or never pass the
    target. Hence: the first child with mass whose prefix passes, else the last with mass.
    """
    masses = _load(builder, node, F32)
    prefixes = _prefix_sums(builder, masses)
    fraction = builder.fmul(builder.sitofp(draw, F32), F32(1 / RESOLUTION))
    target = builder.fmul(builder.extract_element(prefixes, I32(FAN_OUT - 1)), fraction)
    targets = _shuffle(builder, builder.insert_element(_ZEROS, target, I32(0)), [0] * FAN_OUT)

    def lanes_above(left: ir.Value, right: ir.Value) -> ir.Value:
        above = builder.fcmp_ordered(">", left, right)
        return builder.zext(builder.bitcast(above, ir.IntType(FAN_OUT)), I64)

    with_mass = lanes_above(masses, _ZEROS)
    passing = builder.and_(with_mass, lanes_above(prefixes, targets))
    defined_at_zero = ir.IntType(1)(0)
    first = builder.cttz(passing, defined_at_zero)
    last = builder.sub(I64(63), builder.ctlz(with_mass, defined_at_zero))
    return builder.select(builder.icmp_unsigned("!=", passing, I64(0)), first, last)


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
    """`base ** exponent` without a call or a branch, so that a loop of them is vectorised.

    For a positive, normal base. It is right to 10 digits, between 2 ** -1000 and 2 ** 1000.
    """
    return _exp2(builder, builder.fmul(exponent, _log2(builder, base)))
