"""Copying cold frames into a stack in which they lie end to end, as in channels first.

One core reads memory fastest from several places at once, so the frames take turns. A batch that
is too large for the cache is written past it, which saves reading the lines that it replaces.
"""

from llvmlite import ir

from shmreplay.kernels.copying import interleave
from shmreplay.kernels.jit import INT, VOID, inline, primitive
from shmreplay.kernels.raw import (
    CACHE_LINE,
    I32,
    I64,
    Pointer,
    copy_bytes,
    mover,
    pointer,
    prefetch,
)
from shmreplay.kernels.tables import Record

_TURN_BYTES = 512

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
        interleave.move(frames.join, frames, target, addresses)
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
