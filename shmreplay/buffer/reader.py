"""`Reader`: every row once, in order."""

import os
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, NoReturn, TypeVar

import numpy as np

from shmreplay.batch import Batch
from shmreplay.checkpoint.pieces import Cutter
from shmreplay.errors import ClosedError, ReplayError
from shmreplay.kernels import draw
from shmreplay.kernels.layout import FLOOR
from shmreplay.sampling import options
from shmreplay.sampling.gather import Copy
from shmreplay.sampling.sampler import Sampler
from shmreplay.sampling.slab import ById, Contents, Layout, Slab
from shmreplay.sampling.source import Destination
from shmreplay.store import pacing
from shmreplay.store.context import KernelContext
from shmreplay.store.handle import Handle
from shmreplay.store.queues import RowQueue, WindowQueue
from shmreplay.store.roles import check_roles
from shmreplay.store.walk import Walk
from shmreplay.support import checks
from shmreplay.support.arrays import INT64, NO_INTS
from shmreplay.support.lazy import lazy
from shmreplay.support.nested import Path

Result = TypeVar("Result")


class Reader:
    """Gives every row once, and each env's in order. Make one with `buffer.reader(...)`.

    Close it, or use it in a `with` block, so that writers stop waiting for it. Its calls raise
    `ClosedError` once it or its buffer is closed, and in a forked child.
    """

    def __init__(
        self, handle: Handle, length: Any, burn_in: Any, keys: Iterable[str] | None, hold: Any
    ) -> None:
        capacity = handle.store().capacity
        burn_in = checks.integer("burn_in", burn_in, 0)
        if length is not None:
            length = checks.integer("length", length, 1, capacity)
        elif burn_in:
            raise ValueError("burn_in is for windows, so it needs a length")
        keys, hold = options.names_in(keys), checks.flag("hold", hold)
        self._owner = _Owner(Cursor(handle, length, burn_in, keys, hold))
        handle.dependents.add(self._owner)

    def take(self, count: int, *, timeout: float | None = None) -> Batch:
        """Wait for the next rows or windows, and return them.

        They count in `sampled`, but a `RateLimit` does not make this call wait.

        Args:
            count: How many rows, or with a `length` how many windows.
            timeout: Seconds to wait, or `None` for no limit.

        Returns:
            A batch whose fields have the shape `(count, ...)`. With a `length` that is
            `(count, burn_in + length, ...)`, and the batch has `mask` and `first`.

        Raises:
            TimeoutError: The time ran out, or all writers have ended. Nothing is taken.
            ValueError: They would be more rows than the buffer's capacity.
        """
        if timeout is not None:
            timeout = checks.seconds("timeout", timeout)
        cursor = self._owner.adopted()
        return cursor.take(count, timeout, cursor.fetcher)

    def available(self) -> int:
        """Count what `take` could give now.

        Returns:
            A number of rows, or with a `length` of windows.
        """
        return self._owner.open().count(None)

    @property
    def missed(self) -> int:
        """How many rows were overwritten or cleared before their turn."""
        cursor = self._owner.cursor
        return cursor.missed() if cursor else self._owner.missed

    def export(self, limit: int | None = None, *, timeout: float | None = 0.0) -> bytes | None:
        """Take the next rows as a piece, which `ingest` adds to a buffer anywhere.

        Args:
            limit: How many rows at most, or `None` for all that are there.
            timeout: Seconds to wait for the first, or `None` for no limit.

        Returns:
            The piece, or `None` if no row came in time.

        Raises:
            ValueError: This reader has a `length`, or `keys` that leave a field out.

        Example:
            >>> import shmreplay as sr
            >>> near, far = (sr.ReplayBuffer(10, {"x": sr.Field()}) for _ in range(2))
            >>> _ = near.extend(x=[1, 2, 3])
            >>> with near.reader() as reader:
            ...     far.ingest(reader.export())
            3
        """
        limit = None if limit is None else checks.integer("limit", limit, 1)
        return self._owner.adopted().export(limit, checks.seconds("timeout", timeout))

    def close(self) -> None:
        """Stop reading, so that no writer waits for this reader any more."""
        self._owner.reset()

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Reader cannot be pickled. Send the buffer, and call reader() there.")


class _Owner:
    """Drops the cursor when it is closed, so that a closed reader keeps no buffer in memory."""

    def __init__(self, cursor: "Cursor") -> None:
        self.cursor: Cursor | None = cursor
        self.missed = 0

    def open(self) -> "Cursor":
        if self.cursor is None:
            raise _closed()
        return self.cursor

    def adopted(self) -> "Cursor":
        """For the thread that consumes the rows, whose own writes must not wait for them."""
        cursor = self.open()
        if cursor.hold:
            cursor.hold.thread = threading.get_ident()
        return cursor

    def reset(self) -> None:
        """The handle calls it too, when it is closed and in a forked child."""
        if cursor := self.cursor:
            cursor.close()
            self.missed, self.cursor = cursor.missed(), None


class Fetcher:
    """Copies held rows into the batches of one destination."""

    slab: Slab  # The one that was filled last.

    def __init__(self, sampler: Sampler, paths: tuple[Path, ...]) -> None:
        self._sampler, self._paths = sampler, paths
        self._last: tuple[Any, Layout, Copy] | None = None
        self.destination = sampler.destination

    def fetch(self, ids: np.ndarray, by_id: bool = False) -> tuple[Layout, list[np.ndarray]] | None:
        """The arrays, fields first, or `None` if a row is gone. Its id then becomes `LOST`."""
        if not self._last or self._last[0] != (ids.shape, by_id):
            source = self._sampler.source(0)
            kept = self.destination.by_id if by_id else ById()
            contents = Contents(ids.shape, self._paths, windows=ids.ndim > 1, by_id=kept)
            layout = self._sampler.layout(source.store.settings.schema, contents)
            self._last = (ids.shape, by_id), layout, source.gather(layout, held=True)
        _, layout, copy = self._last
        slab = self.slab = self.destination.slab_for(layout)
        return None if copy(slab.address, ids.ravel(), NO_INTS, 1, 1.0) else (layout, slab.arrays)


class Cursor:
    """A reader's place in the buffer. Threads take turns, but none waits while it has the lock."""

    def __init__(
        self,
        handle: Handle,
        length: int | None,
        burn_in: int,
        keys: tuple[str, ...] | None,
        hold: bool,
    ) -> None:
        self._handle, self._store = handle, handle.store()
        self.paths = tuple(leaf.path for leaf in self._store.settings.schema.select(keys))
        self.width = () if length is None else (burn_in + length,)
        self.fetcher, self._keeper = self.fetcher_for(None), self.fetcher_for(None)
        self._length, self._keys = length or 1, keys
        self._context = KernelContext(self._store)
        self._lock, self._pid, self._is_open = threading.RLock(), os.getpid(), True
        self._kept: dict[int, bytes] = {}  # By id, the fields of the rows that the queue keeps.
        self._name, self._pieces = secrets.token_bytes(16), 0
        self._floor = self._missed_before = 0
        self._walk = walk = Walk(self._context, hold, follow=True)
        self._queue = RowQueue(walk) if length is None else WindowQueue(walk, burn_in, length)
        self.hold = walk.hold
        walk.__enter__()
        if walk.hold:
            walk.hold.loosen = weakref.WeakMethod(self._loosen)

    def fetcher_for(self, destination: Destination | None) -> Fetcher:
        return Fetcher(Sampler([self._handle], destination), self.paths)

    def take(self, count: Any, timeout: float | None, fetcher: Fetcher) -> Batch:
        if type(count) is not int or not 0 < count * self._length <= self._walk.capacity:
            count = self._checked(count)
        if self.width:
            check_roles(self._store, streams=True, keys=self._keys)
        batch = self._take(count, fetcher)
        if batch is None:
            batch = self._wait(lambda: self._take(count, fetcher), count, timeout)
        if batch is None:
            raise TimeoutError(
                f"after {timeout} s the reader has {self.count(count):,} of {count:,} "
                f"{'windows' if self.width else 'rows'}, and took none. Check that the writers run "
                "(Collectors start only in a `with` block), or raise timeout."
            )
        return batch

    def count(self, awaited: int | None) -> int:
        """How many there are, up to about `awaited`. Also lets the writers bring the rest."""
        with self._lock:
            self._catch_up()
            count = self._queue.count(awaited)
            self._queue.make_room(self._keep, awaited or 0)
            self._walk.let_go(min(self._walk.skip_unfilled(), self._queue.oldest()))
            return count

    def missed(self) -> int:
        with self._lock:
            if self._is_open:
                self._catch_up()
            return self._walk.missed

    def export(self, limit: int | None, timeout: float | None) -> bytes | None:
        if self.width or len(self.paths) < len(self._store.settings.schema.leaves):
            raise ValueError(
                "a piece has whole rows, so export() needs a reader() without length and keys"
            )
        try:
            return self._export(limit) or self._wait(lambda: self._export(limit), 1, timeout)
        except TimeoutError:  # All writers have ended.
            if timeout is None:
                raise
            return None

    def close(self) -> None:
        if self._pid != os.getpid():  # Another thread may have had it at the fork.
            self._lock = threading.RLock()
        with self._lock:
            self._is_open = False
            self._walk.close()
            self._kept.clear()

    @lazy
    def _cutter(self) -> Cutter:
        return Cutter(self._context)

    def _checked(self, count: Any) -> int:
        count, capacity = checks.integer("count", count, 1), self._walk.capacity
        if count * self._length > capacity:
            raise ValueError(
                f"count={count:,} asks for {count * self._length:,} rows at once, and the buffer's "
                f"capacity is {capacity:,}. Take fewer, or raise the capacity."
            )
        return count

    def _take(self, count: int, fetcher: Fetcher) -> Batch | None:
        queue, ids, margin = self._queue, np.empty((count, *self.width), INT64), 0
        with self._lock:
            while True:
                self._catch_up()
                if not queue.peek(ids):
                    return None
                places, kept = queue.next_kept(count) if self._kept else (NO_INTS, NO_INTS)
                # A device's cache could not read the rows that are kept here.
                if fetched := fetcher.fetch(ids, by_id=not len(kept)):
                    break
                margin = self._outrun_writers(margin)
            layout, arrays = fetched
            arrays[layout.weights].fill(1)
            if isinstance(queue, WindowQueue):
                queue.describe(*(arrays[layout.attributes[name]] for name in ("mask", "first")))
            any_kept = self._kept and self._put_kept(places, kept, ids, arrays)
            batch = fetcher.destination.finish(layout, fetcher.slab, ids, None)
            self._move_past(ids)
            if any_kept:
                self._forget_kept()
            return batch

    def _export(self, limit: int | None) -> bytes | None:
        walk, margin = self._walk, 0
        with self._lock:
            while True:
                self._catch_up()
                if self._kept:
                    raise ReplayError("a take() that timed out keeps the next rows. Repeat it.")
                most = self._store.live_range()[1] - walk.next + len(walk.skipped)
                ids = np.empty(min(limit or most, most), INT64)
                if not len(ids := ids[: walk.peek(ids)]):
                    return None
                if piece := self._cutter.cut(ids):
                    break
                margin = self._outrun_writers(margin)
            data = piece.to_bytes(self._name, self._pieces, walk.missed > self._missed_before)
            self._pieces, self._missed_before = self._pieces + 1, walk.missed
            self._move_past(ids)
            return data

    def _wait(
        self, attempt: Callable[[], Result | None], count: int, timeout: float | None
    ) -> Result | None:
        def missing() -> int:
            return (count - self.count(count)) * self._length

        started, result = monotonic(), None
        try:
            if self.hold:
                self.hold.is_waiting = True
            while result is None:  # Another thread may take them first, or a writer.
                left = None if timeout is None else timeout - (monotonic() - started)
                if not pacing.wait_for_rows(self._store, missing, "a reader", left):
                    return None
                result = attempt()
            return result
        finally:
            if self.hold:
                self.hold.is_waiting = False

    def _move_past(self, ids: np.ndarray) -> None:
        walk, queue = self._walk, self._queue
        queue.pop(ids)
        oldest = walk.skip_unfilled() if len(walk.skipped) else walk.next
        if self.width:
            queue.make_room(self._keep)
            oldest = min(oldest, queue.oldest())
        walk.let_go(oldest)
        draw.count_rows.run(self._context.address, len(ids))

    def _catch_up(self) -> None:
        """Give up what was cleared or, without a hold, overwritten."""
        if not self._is_open:
            raise _closed()
        floor, walk = self._store.control[FLOOR], self._walk
        if floor != self._floor or (
            not self.hold and walk.lowest() > min(walk.oldest(), self._queue.oldest())
        ):
            self._miss_below(walk.lowest())
            self._floor = floor

    def _outrun_writers(self, margin: int) -> int:
        """After a row was overwritten while it was copied: start further ahead each time."""
        lowest, head = self._store.live_range()
        self._miss_below(min(lowest + margin, head))
        return max(4 * margin, 1)

    def _miss_below(self, row_id: int) -> None:
        self._queue.miss_below(row_id)
        self._forget_kept()

    def _loosen(self) -> None:
        """For a write of the consuming thread, which will not call again while that waits."""
        with self._lock:
            if self._is_open:
                self._catch_up()
                self._walk.skip_unfilled(at_once=True)
                self._queue.make_room(self._keep, for_a_write=True)
                self.count(None)

    def _keep(self, ids: np.ndarray) -> bool:
        self._forget_kept()  # Those of streams that have ended.
        if fetched := self._keeper.fetch(ids.copy()):
            columns = [_bytes_of(x, len(ids)) for x in fetched[1][: len(self.paths)]]
            rows = np.hstack([np.empty((len(ids), 0), np.uint8), *columns])  # There may be none.
            self._kept.update(zip(ids.tolist(), map(bytes, rows), strict=True))
        return bool(fetched)

    def _put_kept(
        self, positions: np.ndarray, kept: np.ndarray, ids: np.ndarray, arrays: list[np.ndarray]
    ) -> bool:
        if not len(kept):
            return False
        joined = b"".join(map(self._kept.__getitem__, kept.tolist()))
        rows, ids.ravel()[positions] = np.frombuffer(joined, np.uint8).reshape(len(kept), -1), kept
        for array in arrays[: len(self.paths)]:
            target = _bytes_of(array, ids.size)
            target[positions], rows = np.hsplit(rows, [target.shape[1]])
        return True

    def _forget_kept(self) -> None:
        if self._kept:
            self._kept = {row_id: self._kept[row_id] for row_id in self._queue.all_kept().tolist()}


def _closed() -> ClosedError:
    return ClosedError(
        "this reader or its buffer is closed, or it belongs to the parent of this process. "
        "Call buffer.reader() for a new one."
    )


def _bytes_of(array: np.ndarray, rows: int) -> np.ndarray:
    return array.reshape(rows, -1).view(np.uint8)
