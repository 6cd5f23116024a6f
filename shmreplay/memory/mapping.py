"""A file's pages as a NumPy array, which stay mapped for as long as any view of it lives.

Python's own `mmap` cannot align to a huge page, and keeps a descriptor per mapping. So it only
reserves the addresses, and the file is mapped over them.
"""

import ctypes
import errno
import mmap
import os

import numpy as np

from shmreplay.memory.system import OpenFile, libc
from shmreplay.support.arrays import address_of

HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25


class _Pages:
    def __init__(self, file: OpenFile, nbytes: int) -> None:
        self._reserved = mmap.mmap(-1, nbytes + HUGE_PAGE, mmap.MAP_PRIVATE, 0)
        start = address_of(np.frombuffer(self._reserved, np.uint8))
        address = start + -start % HUGE_PAGE
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if libc().mmap(address, nbytes, access, flags, file.fileno(), 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }


def map_file(file: OpenFile, nbytes: int, scattered: bool = False) -> np.ndarray:
    """With `scattered`, a page that is read from disk does not bring megabytes of neighbours."""
    try:
        memory = np.asarray(_Pages(file, nbytes))
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        raise MemoryError(
            f"the block needs {nbytes / 2**20:,.0f} MiB of addresses, and this process may not "
            "have that many. Raise its limit on virtual memory (ulimit -v)."
        ) from None
    if scattered:
        libc().madvise(address_of(memory), nbytes, mmap.MADV_RANDOM)
    return memory


def prefer_huge_pages(file: OpenFile, memory: np.ndarray) -> None:
    """Back a new, sparse block with huge pages where Linux allows: random reads miss less."""
    for offset in range(0, len(memory) - HUGE_PAGE + 1, HUGE_PAGE):
        os.pwrite(file.fileno(), b"\0", offset)  # Only a range that has a page can be collapsed.
        if not collapse(memory, offset, HUGE_PAGE):
            return


def collapse(memory: np.ndarray, offset: int, nbytes: int) -> bool:
    """Make huge pages of those that end in this part of `memory`, if Linux allows."""
    start = address_of(memory) + offset
    start, end = (address - address % HUGE_PAGE for address in (start, start + nbytes))
    return start == end or not libc().madvise(start, end - start, _MADV_COLLAPSE)
