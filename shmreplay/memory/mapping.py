"""A file's pages as a NumPy array, which stay mapped for as long as any view of it lives.

Python's own `mmap` cannot align to a huge page, and keeps a descriptor per mapping.
"""

import ctypes
import mmap
import os
import weakref

import numpy as np

HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25
_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class _Pages:
    def __init__(self, descriptor: int, nbytes: int) -> None:
        span = nbytes + HUGE_PAGE
        reserved = _map(None, span, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        # Daemon threads may still be inside a kernel when the interpreter exits.
        weakref.finalize(self, _libc.munmap, reserved, span).atexit = False
        address = reserved + -reserved % HUGE_PAGE
        access = mmap.PROT_READ | mmap.PROT_WRITE
        _map(address, nbytes, access, mmap.MAP_SHARED | _MAP_FIXED, descriptor)
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }


def _map(address: int | None, nbytes: int, access: int, flags: int, descriptor: int) -> int:
    mapped = _libc.mmap(address, nbytes, access, flags, descriptor, 0)
    if mapped == _FAILED:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map {nbytes:,} bytes: {os.strerror(code)}")
    return mapped


def map_file(descriptor: int, nbytes: int) -> np.ndarray:
    return np.asarray(_Pages(descriptor, nbytes))


def prefer_huge_pages(descriptor: int, memory: np.ndarray) -> None:
    """Back a new, sparse block with huge pages where Linux allows: random reads miss less."""
    address = memory.ctypes.data
    for offset in range(0, len(memory) - HUGE_PAGE + 1, HUGE_PAGE):
        os.pwrite(descriptor, b"\0", offset)  # Only a range that has a page can be collapsed.
        if _libc.madvise(address + offset, HUGE_PAGE, _MADV_COLLAPSE):
            return
