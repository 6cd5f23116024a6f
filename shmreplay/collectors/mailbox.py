"""How reports travel from collectors to their parent.

Each process appends to a mailbox of its own, so a report cut short by a kill is the last one there,
and is never delivered. A mailbox has two files that take turns, so that memory is given back by
emptying the one not in use. Sandboxes such as gVisor cannot free the front of a file.
"""

import pickle
import struct
import time
from typing import Any

import numpy as np

from shmreplay.collectors import board
from shmreplay.collectors.memory_file import MemoryFile
from shmreplay.support import warning
from shmreplay.support.turns import Turns

MAX_BACKLOG = 32 << 20
# A turn is this long at least, so that no thread is still about to write to the other file.
_TURN_BYTES = 1 << 20
_TURN_SECONDS = 0.5

_IN_USE = board.MAILBOX  # Which file is appended to.
_READ = _IN_USE + 1  # For each file, how far the parent has read.

_PREFIX = struct.Struct("<qq")  # When it was posted, and its length.

# Pickled reports, by when they were posted, by which collector, and where in its file.
Letters = dict[tuple[int, int, int], bytes]


class Mailbox:
    """It reaches a collector as an argument of its process."""

    def __init__(self, shared: board.Board, index: int) -> None:
        self._board = shared
        self._index = index
        self._files = MemoryFile(), MemoryFile()
        self._turn_began = 0.0
        self._words[board.MAILBOX :] = 0

    @property
    def _words(self) -> np.ndarray:
        return self._board.words[self._index]

    def post(self, body: bytes) -> bool:
        """Append a report, unless too many are unread."""
        words, (first, second) = self._words, self._files
        words[board.REPORTS] += 1
        if first.size() + second.size() - words[_READ] - words[_READ + 1] >= MAX_BACKLOG:
            return False
        letter = _PREFIX.pack(time.monotonic_ns(), len(body)) + body
        self._files[words[_IN_USE]].append(letter)
        return True

    def move_to(self, letters: Letters) -> None:
        """Add the whole reports that are unread. If this is cut short, repeating it is right."""
        words = self._words
        new = int(words[_IN_USE])
        old = 1 - new
        # In this order, no report is seen without all earlier ones.
        sizes = {new: self._files[new].size(), old: self._files[old].size()}
        for file, size in sizes.items():
            words[_READ + file] = self._read(file, int(words[_READ + file]), size, letters)
        now = time.monotonic()
        is_over = sizes[new] >= _TURN_BYTES and now - self._turn_began >= _TURN_SECONDS
        if is_over and self._files[old].size() <= words[_READ + old]:
            self._files[old].empty()
            words[_READ + old] = 0
            self._turn_began = now
            words[_IN_USE] = old

    def _read(self, file: int, start: int, stop: int, letters: Letters) -> int:
        data, position = self._files[file].read(start, stop), 0
        while (body := position + _PREFIX.size) <= len(data):
            posted, length = _PREFIX.unpack_from(data, position)
            if not body <= body + length <= len(data):
                break
            letters[posted, self._index, start + position] = data[body : body + length]
            position = body + length
        return start + position


class Inbox:
    """The parent's end of every mailbox."""

    def __init__(self) -> None:
        self._mailboxes: dict[int, Mailbox] = {}
        self._letters: Letters = {}
        self._turns = Turns()

    def new_mailbox(self, shared: board.Board, index: int) -> Mailbox:
        """One for a collector's next process. What its last one reported is kept."""

        def replace() -> None:
            if index in self._mailboxes:
                self._mailboxes.pop(index).move_to(self._letters)
            self._mailboxes[index] = Mailbox(shared, index)

        self._turns.take(replace, replace)
        return self._mailboxes[index]

    def reports(self) -> list[dict[str, Any]]:
        """A signal handler that interrupts this gets none: the interrupted call delivers them."""
        return self._turns.take(self._deliver, list)

    def _deliver(self) -> list[dict[str, Any]]:
        for mailbox in self._mailboxes.values():
            mailbox.move_to(self._letters)
        reports = []
        for key in sorted(self._letters):
            try:
                reports.append(pickle.loads(self._letters[key]))
            except Exception as error:
                del self._letters[key]  # First, since the warning may be raised as an error.
                warning.warn(
                    f"a report of collector {key[1]} was dropped, since it cannot be unpickled "
                    f"here: {error!r}. Report plain values, such as numbers, strings and arrays.",
                    RuntimeWarning,
                )
        self._letters = {}  # Last, so that an interrupted call loses none.
        return reports
