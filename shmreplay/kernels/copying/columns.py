"""Copying one field of many rows. The size is looked at once, so that the loop is a few moves."""

from shmreplay.kernels.jit import Function, inline, routine
from shmreplay.kernels.raw import Pointer, memcpy, mover


def _copier(width: int, moves: int) -> Function:
    """For values that `moves` moves of `width` bytes cover, the last overlapping the others."""
    move = mover(width)

    def copy(
        target: int, nbytes: int, rows: Pointer, offset: int, places: Pointer, count: int
    ) -> None:
        for index in range(count):
            value, cell = rows[index] + offset, target + places[index] * nbytes
            for part in range(moves - 1):
                move(cell + part * width, value + part * width)
            last = nbytes - width if moves > 1 else 0
            move(cell + last, value + last)

    copy.__qualname__ = f"copy_{moves}_of_{width}"
    return inline(copy)


_exactly_1, _exactly_4 = _copier(1, 1), _copier(4, 1)
_up_to_4, _up_to_8, _up_to_16, _up_to_32 = (_copier(width, 2) for width in (2, 4, 8, 16))
_up_to_64, _up_to_96, _up_to_128 = (_copier(32, moves) for moves in (2, 3, 4))


@routine
def copy_column(
    target: int, nbytes: int, rows: Pointer, offset: int, places: Pointer, count: int
) -> None:
    """Copy the `nbytes` at `offset` of each of `rows` to its place in the array at `target`."""
    arguments = target, nbytes, rows, offset, places, count
    if nbytes == 1:
        _exactly_1(*arguments)
    elif nbytes == 4:
        _exactly_4(*arguments)
    elif nbytes < 4:
        _up_to_4(*arguments)
    elif nbytes <= 8:
        _up_to_8(*arguments)
    elif nbytes <= 16:
        _up_to_16(*arguments)
    elif nbytes <= 32:
        _up_to_32(*arguments)
    elif nbytes <= 64:
        _up_to_64(*arguments)
    elif nbytes <= 96:
        _up_to_96(*arguments)
    elif nbytes <= 128:
        _up_to_128(*arguments)
    else:
        for index in range(count):
            memcpy(target + places[index] * nbytes, rows[index] + offset, nbytes)
