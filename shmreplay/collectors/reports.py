"""What collectors tell their parent: reports, counters, and the first exception.

Each process appends its reports to a mailbox of its own, so one that is cut short by a kill is the
last one there, and is never delivered. No lock is shared, and no word guards other memory.
"""

from __future__ import annotations

import io
import mmap
import os
import pickle
import struct
import tempfile
import threading
import time
from typing import Any

import numpy as np

from shmreplay.memory import files, linux
from shmreplay.support import activity, interrupts, pickles
from shmreplay.support.text import printable, warn

# A collector's words begin with those of `activity`, and are kept through its restarts.
REPORTS = activity.WORD_COUNT
STARTED = REPORTS + 1  # Whether its present process has got past importing the main script.
RETURNED = STARTED + 1  # Whether the target has. The process may then still wait to exit.
_IN_USE = RETURNED + 1  # Which of its mailbox's two files is appended to.
_WORDS = 16  # Whole cache lines.

# A file's turn is this long at least, so that no thread is still about to write to the other.
_TURN_BYTES = 1 << 20
_TURN_SECONDS = 0.5
_PREFIX = struct.Struct("<qq")  # When a report was posted, and its length.

# Pickled reports, by when they were posted, by which collector, and where in its file.
Unread = dict[tuple[int, int, int], bytes]


class Collector:
    """The first argument of a target that `Collectors` runs. You do not create one yourself.

    Attributes:
        index: Which collector this is, from 0 to `count - 1`.
        restarts: How often this collector has been restarted.
        seed: A seed far from that of any other collector or restart of the run, so that adding
            an env's index to it is safe.
    """

    index: int
    restarts: int
    seed: int

    def __init__(self, index: int, restarts: int, seed: int, mailbox: Mailbox) -> None:
        self.index = index
        self.restarts = restarts
        self.seed = seed
        self._mailbox = mailbox

    def report(self, /, **values: object) -> None:
        """Send a dict to the parent's `reports()`. This never blocks.

        Unread reports wait in a temporary file. For `stall_timeout`, a report is a sign of life.

        Args:
            **values: The dict's items: anything that pickles, such as numbers and arrays.
        """
        pickled = io.BytesIO()
        _ReportPickler(pickled, pickle.HIGHEST_PROTOCOL).dump(values)
        self._mailbox.post(pickled.getvalue())

    def __repr__(self) -> str:
        return f"Collector(index={self.index}, restarts={self.restarts}, seed={self.seed})"


class _ReportPickler(pickle.Pickler):
    """It lets a buffer pass. That of `multiprocessing` would also move tensors to shared memory."""

    def reducer_override(self, value: Any) -> Any:
        reduce = pickles.FOR_PROCESSES.get(type(value))
        return reduce(value) if reduce else NotImplemented


class SharedFile:
    """An unnamed temporary file, which reaches another process as an argument of that process.

    An append never blocks, needs no thread and is kept if the writer dies right after it. Unlike
    shared memory, what waits here can be written to disk when memory runs short.
    """

    def __init__(self, inherited: Any = None) -> None:
        if inherited:
            self._file = files.OpenFile(inherited.detach(), "r+")
            os.set_inheritable(self._file.fileno(), False)
        else:
            with tempfile.TemporaryFile(prefix="shmreplay-") as unnamed:
                self._file = files.OpenFile(os.dup(unnamed.fileno()), "r+")
            linux.always_append(self._file.fileno())
        self.descriptor = self._file.fileno()

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocess.reduction import DupFd

        return SharedFile, (DupFd(self.descriptor),)

    def size(self) -> int:
        return os.lseek(self.descriptor, 0, os.SEEK_END)

    def append(self, data: bytes) -> None:
        unwritten = memoryview(data)
        try:
            while unwritten:  # One write, which others cannot interleave, for anything under 2 GiB.
                unwritten = unwritten[os.write(self.descriptor, unwritten) :]
        except OSError as error:
            if written := len(data) - len(unwritten):
                os.ftruncate(self.descriptor, self.size() - written)
            raise OSError(
                error.errno,
                f"{error.strerror}: a collector's arguments and unread reports are kept in "
                f"{printable(tempfile.gettempdir())}. Call reports() more often, or set TMPDIR.",
            ) from None

    def read(self, start: int, stop: int) -> bytes:
        data = b""
        while start < stop and (part := os.pread(self.descriptor, stop - start, start)):
            data, start = data + part, start + len(part)
        return data

    def empty(self) -> None:
        os.ftruncate(self.descriptor, 0)


class Board:
    """A row of words for each collector, and after them the tracebacks of those that raised."""

    def __init__(self, count: int, inherited: SharedFile | None = None) -> None:
        self._file = inherited or SharedFile()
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


class Mailbox:
    """Two files take turns, so that room is given back by emptying the one that is not in use."""

    def __init__(self, board: Board, index: int) -> None:
        self._board = board
        self._index = index
        self._files = SharedFile(), SharedFile()
        self._read_up_to = [0, 0]
        self._turn_began = 0.0
        board.words[index, _IN_USE] = 0

    def post(self, body: bytes) -> None:
        words = self._board.words[self._index]
        words[REPORTS] += 1
        self._files[words[_IN_USE]].append(_PREFIX.pack(time.monotonic_ns(), len(body)) + body)

    def move_to(self, unread: Unread) -> None:
        """Add the whole reports that are unread."""
        words = self._board.words[self._index]
        new = int(words[_IN_USE])
        old = 1 - new
        # In this order, no report is seen without all earlier ones.
        sizes = {new: self._files[new].size(), old: self._files[old].size()}
        for file, size in sizes.items():
            self._read_up_to[file] = self._read(file, self._read_up_to[file], size, unread)
        now = time.monotonic()
        is_over = sizes[new] >= _TURN_BYTES and now - self._turn_began >= _TURN_SECONDS
        if is_over and self._files[old].size() <= self._read_up_to[old]:
            self._files[old].empty()
            self._read_up_to[old] = 0
            self._turn_began = now
            words[_IN_USE] = old

    def _read(self, file: int, start: int, stop: int, unread: Unread) -> int:
        data, position = self._files[file].read(start, stop), 0
        while (body := position + _PREFIX.size) <= len(data):
            posted, length = _PREFIX.unpack_from(data, position)
            if not body <= body + length <= len(data):
                break
            unread[posted, self._index, start + position] = data[body : body + length]
            position = body + length
        return start + position


class Inbox:
    """The parent's end of every mailbox."""

    def __init__(self) -> None:
        self._mailboxes: dict[int, Mailbox] = {}
        self._unread: Unread = {}
        self._lock = threading.RLock()

    def new_mailbox(self, board: Board, index: int) -> Mailbox:
        """One for a collector's next process. What its last one reported is kept."""
        with self._lock:
            if index in self._mailboxes:
                self._mailboxes.pop(index).move_to(self._unread)
            self._mailboxes[index] = Mailbox(board, index)
            return self._mailboxes[index]

    def reports(self) -> list[dict[str, Any]]:
        # Deferred, or a `CollectorError` would be taken for a report's fault.
        with interrupts.deferred(), self._lock:
            for mailbox in self._mailboxes.values():
                mailbox.move_to(self._unread)
            reports = []
            for key in sorted(self._unread):
                try:
                    reports.append(pickle.loads(self._unread[key]))
                except Exception as error:
                    del self._unread[key]  # First, since the warning may be raised as an error.
                    warn(
                        f"a report of collector {key[1]} was dropped, since it cannot be "
                        f"unpickled here: {error!r}. Report plain values, such as numbers, strings "
                        "and arrays.",
                        RuntimeWarning,
                    )
            self._unread = {}  # Last, so that an interrupted call loses none.
            return reports
