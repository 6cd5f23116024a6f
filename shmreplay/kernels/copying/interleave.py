"""Moving between whole frames and a stack in which they are interleaved, as in channels last.

Such a stack is `pieces` groups, each with one piece of every frame. Common shapes get vector
shuffles; any other is copied piece by piece.
"""

from llvmlite import ir
from numba import types

from shmreplay.kernels.jit import INT, VOID, WORDS, Function, hook, inline, primitive
from shmreplay.kernels.raw import I8, I32, I64, Pointer, copy_bytes, pointer
from shmreplay.kernels.tables import RING_RECORD, Record

_GROUPS = 16  # Per shuffle.

# `(frames, stack, the address of each frame)`
_moves, move = hook(RING_RECORD, INT, WORDS)


def _lanes(lanes: list[int]) -> ir.Constant:
    return ir.Constant(ir.VectorType(I32, len(lanes)), lanes)


def _shuffles(stack: int, piece: int) -> tuple[Function, Function]:
    """Functions `(stack address, frame addresses, first group)` that join and split `_GROUPS`."""
    run = _GROUPS * piece
    frame_type, stack_type = ir.VectorType(I8, run), ir.VectorType(I8, run * stack)
    # For each byte of the stack, its place among the frames laid end to end.
    origins = [
        frame * run + group * piece + byte
        for group in range(_GROUPS)
        for frame in range(stack)
        for byte in range(piece)
    ]

    def places(builder: ir.IRBuilder, *arguments: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
        stacked, frames, group = arguments
        offset = builder.mul(group, I64(piece))
        addresses = [builder.load(builder.gep(frames, [I64(frame)])) for frame in range(stack)]
        return (
            pointer(builder, builder.add(stacked, builder.mul(offset, I64(stack))), stack_type),
            [pointer(builder, builder.add(address, offset), frame_type) for address in addresses],
        )

    def join(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
        stacked, frames = places(builder, *arguments)
        parts = [builder.load(frame, align=1) for frame in frames]
        while len(parts) > 2:
            both = _lanes(list(range(2 * parts[0].type.count)))
            pairs = zip(parts[::2], [*parts[1::2], parts[0]], strict=False)
            parts = [builder.shuffle_vector(left, right, both) for left, right in pairs]
        builder.store(builder.shuffle_vector(*parts, _lanes(origins)), stacked, align=1)

    def split(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
        stacked, frames = places(builder, *arguments)
        whole = builder.load(stacked, align=1)
        for index, frame in enumerate(frames):
            lanes = _lanes([origins.index(index * run + byte) for byte in range(run)])
            builder.store(builder.shuffle_vector(whole, whole, lanes), frame, align=1)

    typed = primitive(VOID, INT, types.CPointer(INT), INT)
    return typed(join), typed(split)


def _direction(joining: bool) -> Function:
    gray2, gray3, gray4, rgb2, rgb3, rgb4, float4 = (
        _shuffles(stack, piece)[not joining]
        for stack, piece in ((2, 1), (3, 1), (4, 1), (2, 3), (3, 3), (4, 3), (4, 4))
    )

    def between(frames_ring: Record, stacked: int, frames: Pointer) -> None:
        stack, pieces = frames_ring.stack, frames_ring.pieces
        piece = frames_ring.frame_bytes // pieces
        shape = (stack, piece)
        done = pieces - pieces % _GROUPS
        for group in range(0, done, _GROUPS):
            if shape == (4, 1):
                gray4(stacked, frames, group)
            elif shape == (3, 1):
                gray3(stacked, frames, group)
            elif shape == (2, 1):
                gray2(stacked, frames, group)
            elif shape == (4, 3):
                rgb4(stacked, frames, group)
            elif shape == (3, 3):
                rgb3(stacked, frames, group)
            elif shape == (2, 3):
                rgb2(stacked, frames, group)
            elif shape == (4, 4):
                float4(stacked, frames, group)
            else:
                done = 0
                break
        for frame in range(stack):
            for group in range(done, pieces):
                in_stack = stacked + (group * stack + frame) * piece
                in_frame = frames[frame] + group * piece
                if joining:
                    copy_bytes(in_stack, in_frame, piece)
                else:
                    copy_bytes(in_frame, in_stack, piece)

    between.__qualname__ = "join" if joining else "split"
    return inline(between)


_join, _split = _direction(joining=True), _direction(joining=False)


@_moves
def join_frames(frames_ring: Record, stacked: int, frames: Pointer) -> int:
    _join(frames_ring, stacked, frames)
    return 0


@_moves
def split_frames(frames_ring: Record, stacked: int, frames: Pointer) -> int:
    _split(frames_ring, stacked, frames)
    return 0
