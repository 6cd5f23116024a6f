"""SplitMix64, whose state, the `rng`, is an array of one word."""

import numpy as np
from llvmlite import ir

from shmreplay.kernels.jit import INT, inline, primitive
from shmreplay.kernels.raw import I64

_STEP = 0x9E3779B97F4A7C15 - 2**64


@primitive(INT, INT, INT)
def advance(builder: ir.IRBuilder, state: ir.Value, draws: ir.Value) -> ir.Value:
    """The state so many draws later. This wraps, which Numba's own arithmetic need not."""
    return builder.add(state, builder.mul(draws, I64(_STEP)))


@primitive(INT, INT, INT)
def scramble(builder: ir.IRBuilder, bits: ir.Value, bound: ir.Value) -> ir.Value:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = builder.mul(builder.xor(bits, builder.lshr(bits, I64(shift))), I64(factor))
    wide = ir.IntType(128)
    product = builder.mul(builder.zext(bits, wide), builder.zext(bound, wide))
    return builder.trunc(builder.lshr(product, wide(64)), I64)


@inline
def below(rng: np.ndarray, bound: int) -> int:
    rng[0] = advance(rng[0], 1)
    return scramble(rng[0], bound)


@inline
def hash_below(key: int, bound: int) -> int:
    return scramble(key, bound)
