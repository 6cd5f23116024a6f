"""Vector instructions on one tree node: sixteen 32-bit entries in one cache line."""

import math

from llvmlite import ir

from shmreplay.kernels.jit import INT, primitive
from shmreplay.kernels.layout import FAN_OUT
from shmreplay.kernels.raw import F32, I32, I64, call, pointer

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
