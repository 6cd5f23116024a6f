"""What collectors and their supervisor see of each other: counters, and the first exception.

No word guards other memory, so plain loads and stores do.
"""

import mmap
from typing import Any

import numpy as np

from shmreplay.collectors.memory_file import MemoryFile
from shmreplay.support import activity

# A collector's words begin with those of `activity`, and are kept through its restarts.
REPORTS = activity.WORD_COUNT
STARTED = REPORTS + 1  # Whether its present process has got past importing the main script.
RETURNED = STARTED + 1  # Whether the target has. The process may then still wait to exit.
MAILBOX = RETURNED + 1  # The words from here on are its mailbox's.
_WORDS = 16  # Whole cache lines.


class Board:
    def __init__(self, count: int, inherited: MemoryFile | None = None) -> None:
        self._file = inherited or MemoryFile()
        nbytes = 8 * _WORDS * count
        if not inherited:
            self._file.append(bytes(nbytes))
        memory = mmap.mmap(self._file.descriptor, nbytes)
        self.words = np.frombuffer(memory, np.int64).reshape(count, _WORDS)

    def __reduce__(self) -> tuple[Any, ...]:
        return Board, (len(self.words), self._file)

    def post_failure(self, text: str) -> None:
        self._file.append(text.encode(errors="backslashreplace").replace(b"\0", b"\\0") + b"\0")

    def first_failure(self) -> str | None:
        text, is_whole, _ = self._file.read(self.words.nbytes, self._file.size()).partition(b"\0")
        return text.decode(errors="replace") if is_whole else None
