"""Moving between whole frames and their stack.

Where frames are interleaved, as in channels last, the stack is `pieces` groups, each with one piece
of every frame. Common shapes get vector shuffles; any other is copied piece by piece.

Where they lie end to end, they take turns, since one core reads memory fastest from several places
at once. A batch that is too large for the cache is written past it, which saves reading the lines
that it replaces.
"""

from llvmlite import ir
from numba import types

from shmreplay.kernels.jit import INT, VOID, WORDS, Function, hook, inline, primitive
from shmreplay.kernels.raw import (
    CACHE_LINE,
    I8,
    I32,
    I64,
    Pointer,
    copy_bytes,
    mover,
    pointer,
    prefetch,
)
from shmreplay.kernels.tables import RING_RECORD, Record

_TURN_BYTES = 512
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


_move_line = mover(CACHE_LINE)


@primitive(VOID, INT, INT)
def _stream_line(builder: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
    line = ir.VectorType(I64, CACHE_LINE // 8)
    value = builder.load(pointer(builder, source, line), align=1)
    store = builder.store(value, pointer(builder, target, line), align=CACHE_LINE)
    store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


@inline
def copy_stack(frames: Record, target: int, addresses: Pointer, streaming: int) -> None:
    """`addresses` has the stack's frames, then those of which to prefetch the first half."""
    if frames.pieces > 1:
        move(frames.join, frames, target, addresses)
        return
    nbytes = frames.frame_bytes
    if nbytes < _TURN_BYTES:
        for index in range(frames.stack):
            copy_bytes(target + index * nbytes, addresses[index], nbytes)
        return
    for turn in range(0, nbytes, _TURN_BYTES):
        for index in range(frames.stack):
            plane, source = target + index * nbytes, addresses[index]
            upcoming = addresses[frames.stack + index]
            start = turn + (-plane & CACHE_LINE - 1)  # Whole lines of the target.
            for offset in range(
                start, min(start + _TURN_BYTES, nbytes - CACHE_LINE + 1), CACHE_LINE
            ):
                prefetch(upcoming + (offset >> 1))
                if streaming:
                    _stream_line(plane + offset, source + offset)
                else:
                    _move_line(plane + offset, source + offset)
    for index in range(frames.stack):
        plane, source = target + index * nbytes, addresses[index]
        head, tail = -plane & CACHE_LINE - 1, plane + nbytes & CACHE_LINE - 1
        if head:
            copy_bytes(plane, source, head)
        if tail:
            copy_bytes(plane + nbytes - tail, source + nbytes - tail, tail)
