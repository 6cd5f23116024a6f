"""The CRC-32 of a whole from those of its parts, which `zlib` does not offer to Python.

A sum is a polynomial modulo CRC-32's own, with the constant term in the highest bit.
"""

import functools

_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31


def carried(checksum: int, nbytes: int) -> int:
    """`crc32(a + b)` is `carried(crc32(a), len(b)) ^ crc32(b)`."""
    return _product(checksum, _shift_by(nbytes))


@functools.lru_cache(256)
def _shift_by(nbytes: int) -> int:
    """x to the power of `8 * nbytes`."""
    if nbytes < 2:
        return _ONE >> 8 * nbytes
    half = _shift_by(nbytes // 2)
    return _product(_product(half, half), _shift_by(nbytes % 2))


def _product(left: int, right: int) -> int:
    product = 0
    for degree in range(32):
        if left & _ONE >> degree:
            product ^= right
        right = right >> 1 ^ _POLYNOMIAL * (right & 1)
    return product
