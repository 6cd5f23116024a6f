"""A frame as the 4-byte words in which it differs from a guess.

A patch guesses the word at the same place in a key frame. Runs guess that the last byte repeats,
which suits flat colours. Either is `count` words, then for each a byte: how many were skipped
before it. Frames lie in buffers that are padded to whole `BLOCK`s, with `SLACK` on both sides.
Unpacking stays inside its buffer whatever it is given, for it may read bytes that are changing.
"""

from llvmlite import ir

from shmreplay.kernels.jit import INT, VOID, inline, primitive, routine
from shmreplay.kernels.raw import I8, I32, I64, int32s, pointer, uint8s

BLOCK = 256
SLACK = 64
CHANGE_BYTES = 5

_LANES = BLOCK // 4
_LONGEST_GAP = 255
_RUN_START = 32  # Most runs are shorter, and take one store.
_WORDS = ir.VectorType(I32, _LANES)


def _words(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load(pointer(builder, address, _WORDS), align=1)


def _unequal(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.bitcast(builder.icmp_unsigned("!=", left, right), I64)


@primitive(INT, INT, INT)
def _unlike_key(builder: ir.IRBuilder, block: ir.Value, key: ir.Value) -> ir.Value:
    """One bit for each word of a block."""
    return _unequal(builder, _words(builder, block), _words(builder, key))


@primitive(INT, INT)
def _unlike_runs(builder: ir.IRBuilder, block: ir.Value) -> ir.Value:
    before = builder.bitcast(_words(builder, builder.sub(block, I64(4))), ir.VectorType(I8, BLOCK))
    last_bytes = ir.Constant(ir.VectorType(I32, BLOCK), [byte | 3 for byte in range(BLOCK)])
    guess = builder.bitcast(builder.shuffle_vector(before, before, last_bytes), _WORDS)
    return _unequal(builder, _words(builder, block), guess)


@primitive(INT, INT)
def _lowest_bit(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return builder.cttz(bits, ir.IntType(1)(1))


def _spread(builder: ir.IRBuilder, target: ir.Value, word: ir.Value, picks: list[int]) -> None:
    """Store the bytes of a word that `picks` names."""
    loaded = builder.load(pointer(builder, word, ir.VectorType(I8, 4)), align=1)
    mask = ir.Constant(ir.VectorType(I32, len(picks)), picks)
    spread = builder.shuffle_vector(loaded, loaded, mask)
    builder.store(spread, pointer(builder, target, spread.type), align=1)


@primitive(VOID, INT, INT)
def _start_run(builder: ir.IRBuilder, target: ir.Value, word: ir.Value) -> None:
    _spread(builder, target, word, [min(byte, 3) for byte in range(_RUN_START)])


@primitive(VOID, INT, INT)
def _continue_run(builder: ir.IRBuilder, target: ir.Value, word: ir.Value) -> None:
    _spread(builder, target, word, [3] * SLACK)


@inline
def padded(frame_bytes: int) -> int:
    return frame_bytes + (-frame_bytes & BLOCK - 1)


@routine
def find_changes(frame: int, key: int, nbytes: int, words: int, gaps: int, most: int) -> int:
    """List how a frame differs from a key or, with none, from runs. Gives up beyond `most`.

    `words` and `gaps` have room for every word of the padded frame.
    """
    source, changed, skipped = int32s(frame), int32s(words), uint8s(gaps)
    count = position = 0
    for offset in range(0, nbytes, BLOCK):
        if key:
            unlike = _unlike_key(frame + offset, key + offset)
        else:
            unlike = _unlike_runs(frame + offset) | (offset == 0)
        if offset // 4 + _LANES - position > _LONGEST_GAP:
            unlike |= 1  # A word that is no change, so that every gap fits in its byte.
        while unlike:
            index = offset // 4 + _lowest_bit(unlike)
            unlike &= unlike - 1
            changed[count], skipped[count] = source[index], index - position
            count, position = count + 1, index + 1
        if count > most:
            break
    return count


@inline
def apply_patch(frame: int, nbytes: int, changes: int, count: int) -> None:
    """`frame` starts as a copy of the key."""
    target, changed, skipped = int32s(frame), int32s(changes), uint8s(changes + 4 * count)
    position, end = -1, nbytes >> 2
    for index in range(count):
        position += (skipped[index] & 0xFF) + 1
        target[min(position, end)] = changed[index]


@routine
def apply_runs(frame: int, nbytes: int, changes: int, count: int) -> None:
    """Each run is written too long, and the next one overwrites the excess."""
    skipped, place, end = uint8s(changes + 4 * count), frame, frame + nbytes
    for index in range(count):
        length = 4 + 4 * (skipped[index + 1] & 0xFF) if index + 1 < count else nbytes
        word, start = changes + 4 * index, min(place, end)
        _start_run(start, word)
        if length > _RUN_START:
            for more in range(start + _RUN_START, min(start + length, end), SLACK):
                _continue_run(more, word)
        place += length
