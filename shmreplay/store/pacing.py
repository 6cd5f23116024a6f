"""The waits of a `RateLimit`. They read shared counters and hold nothing, so a kill is harmless.

A reader that lacks rows asks for them, by raising `WRITE_UNTIL`. Until they are there the limit
stops none of their writers, at this buffer or another, so the two sides never wait for each other.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from time import monotonic

import numpy as np

from shmreplay.errors import ReplayError
from shmreplay.kernels.layout import ADDED, LAST_ACTIVE, ROWS_IN, SAMPLED, WRITE_UNTIL
from shmreplay.settings import RateLimit
from shmreplay.store import holds
from shmreplay.store.store import Store
from shmreplay.support import activity, waiting
from shmreplay.support.forks import register_at_fork

_STANDSTILL_SECONDS = 0.5
_ASKING_NANOSECONDS = 10**9  # A reader that has not looked for so long has stopped waiting.
_ABANDONED_SECONDS = 1.0
_LONELY_SECONDS = 10.0


class _NoWritersError(ReplayError, TimeoutError):
    """A program that is ready for the wait's timeout is ready for this."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.writes_to: set[weakref.ref[Store]] = set()  # Its paced buffers.


_thread = _Thread()
register_at_fork(after_in_child=lambda: _thread.writes_to.clear())


def admit_write(store: Store, limit: RateLimit) -> None:
    _thread.writes_to.add(weakref.ref(store))
    if _may_write(store, limit):
        return
    _thread.writes_to = {each for each in _thread.writes_to if each()}
    quiet = _Quiet(store, SAMPLED)

    def may() -> bool:
        if _may_write(store, limit) or any(_is_asked_for_rows(x()) for x in _thread.writes_to):
            return True
        if monotonic() > store.block.next_check:
            store.block.check_in_use()
        if quiet.seconds() >= _LONELY_SECONDS:
            _say_if_alone(
                store,
                "a write is waiting for a learner to draw, as its RateLimit demands",
                "To only add rows, make or load the buffer with rate_limit=None.",
            )
        return False

    if not wait_for_turn(store, may, limit.timeout):
        raise _timed_out(store, limit, "a write", "the learner has stalled: no samples were drawn")


def admit_draw(store: Store, limit: RateLimit) -> None:
    if not _may_draw(store, limit):
        _wait_to_draw(store, limit, ())


def admit_mixed_draw(store: Store, limit: RateLimit, others: Sequence[Store]) -> None:
    """`others` are the other buffers of the `Mix`."""
    if not _may_draw(store, limit):
        _wait_to_draw(store, limit, others)


def wait_for_size(store: Store, size: int, timeout: float | None) -> None:
    if size > store.capacity:
        raise ValueError(f"size={size:,} can never be reached: capacity is {store.capacity:,}")
    if not wait_for_rows(store, lambda: size - store.size(), f"wait({size:,})", timeout):
        raise TimeoutError(
            f"after {timeout} s the buffer has {store.size():,} of {size:,} rows. Check that "
            "its writers run (Collectors start only in a `with` block), or raise timeout."
        )


def wait_for_rows(
    store: Store, missing: Callable[[], int], call: str, timeout: float | None
) -> bool:
    """Wait until none is `missing()`, or return False in time. Raises if none can ever come."""
    quiet = _Quiet(store, ADDED)

    def enough() -> bool:
        store.check_open()
        if missing() <= 0:
            return True
        let_writers_go_on(store, missing)
        _check_writers(store, quiet, call)
        return False

    return waiting.poll(enough, timeout)


def let_writers_go_on(store: Store, missing: Callable[[], int]) -> None:
    """For a reader that lacks rows: it cannot draw, so the limit must not wait for its draws."""
    if store.settings.rate_limit:
        added = store.control[ADDED]  # First, or rows that come meanwhile would be granted twice.
        store.control[WRITE_UNTIL] = max(store.control[WRITE_UNTIL], added + missing())
        store.seats.mark_active()


def feed_starved_draw(store: Store, missing: int) -> None:
    """Nobody knows how many rows an episode needs, so each failed draw doubles the extra rows."""
    if limit := store.settings.rate_limit:
        extra = (_surplus(store, limit) - limit.slack) / limit.samples_per_insert
        let_writers_go_on(store, lambda: int(min(max(missing, extra, 1), store.capacity)))


def wait_for_turn(store: Store, ready: Callable[[], bool], timeout: float | None) -> bool:
    """A wait that does not count as being idle or stuck."""

    def look() -> bool:
        store.check_open()
        store.seats.mark_active()
        activity.beat()
        return ready()

    return waiting.poll(look, timeout)


def _surplus(store: Store, limit: RateLimit) -> float:
    """How many draws are owed for the rows added so far."""
    control = store.control
    return limit.samples_per_insert * (control[ADDED] - limit.min_size) - control[SAMPLED]


def _may_write(store: Store, limit: RateLimit) -> bool:
    if _surplus(store, limit) <= limit.slack:
        return True
    return store.size() < limit.min_size or store.control[ADDED] < store.control[WRITE_UNTIL]


def _may_draw(store: Store, limit: RateLimit) -> bool:
    return _surplus(store, limit) >= -limit.slack and store.size() >= limit.min_size


def _is_asked_for_rows(store: Store | None) -> bool:
    if store is None or store.control[ADDED] >= store.control[WRITE_UNTIL]:
        return False
    return time.monotonic_ns() - int(store.seats.table[:, LAST_ACTIVE].max()) < _ASKING_NANOSECONDS


def _wait_to_draw(store: Store, limit: RateLimit, others: Sequence[Store]) -> None:
    quiet, standstill = _Quiet(store, ADDED), _Quiet(store, ADDED)
    patience = _STANDSTILL_SECONDS if limit.timeout is None else limit.timeout / 2
    added = [other.control[ADDED] for other in others]

    def missing() -> int:
        """Rows that even the count. This buffer's own limit would let them all in anyway."""
        owed = -_surplus(store, limit) / limit.samples_per_insert
        return int(min(max(owed + 1, limit.min_size - store.size()), store.capacity))

    def may() -> bool:
        runs = list(activity.runs)
        # After SIGTERM has ended the collectors, draws go on, so that the program gets to its save.
        if _may_draw(store, limit) or any(run.has_ended and run.had_sigterm for run in runs):
            return True
        let_writers_go_on(store, missing)
        if others and standstill.seconds() >= min(patience, _STANDSTILL_SECONDS):
            # A loop that has yet to write its first row here may be waiting at one of those.
            for other, before in zip(others, added, strict=True):
                rows = min(1 + 4 * (other.control[ADDED] - before), other.capacity)
                let_writers_go_on(other, lambda: rows)  # noqa: B023
            standstill.restart()
        _check_writers(store, quiet, "a draw under a RateLimit")
        return False

    if not wait_for_turn(store, may, limit.timeout):
        raise _timed_out(store, limit, "a draw", "the writers have stalled: no rows were added")


class _Quiet:
    """For how long one of a buffer's counters has stood still."""

    def __init__(self, store: Store, word: int) -> None:
        self._control, self._word = store.control, word
        self.restart()

    def restart(self) -> None:
        self._count, self._since = self._control[self._word], monotonic()

    def seconds(self) -> float:
        if self._count != self._control[self._word]:
            self.restart()
        return monotonic() - self._since


def _check_writers(store: Store, quiet: _Quiet, call: str) -> None:
    """For a reader that lacks rows: raise if none can come, and say so if none is likely to."""
    store.check_room()
    seconds = quiet.seconds()
    if seconds < min(_ABANDONED_SECONDS, _LONELY_SECONDS):
        return
    if holds.own_reader_stops_writers(store):
        raise _NoWritersError(
            f"{call} would never end: the writers wait until another reader of this same thread "
            "takes its rows. Take those first, close it, or pass hold=False to reader()."
        )
    if _is_abandoned(store):
        raise _NoWritersError(
            f"{call} would never end: the buffer has {store.size():,} rows, all collectors have "
            "ended, and no other handle is open. Let them play for longer, or stop once "
            "collectors.status() shows that they have finished."
        )
    # A loader's thread waits whenever the loop that both plays and learns does something else.
    is_ahead = threading.current_thread() is not threading.main_thread() and _has_written(store)
    if seconds >= _LONELY_SECONDS and not is_ahead:
        remedy = "Start its writers (Collectors start only in a `with` block)."
        _say_if_alone(store, f"{call} is waiting for more than {store.size():,} rows", remedy)


def _is_abandoned(store: Store) -> bool:
    """Whether this process's collectors have used the buffer and ended, and nobody else writes."""
    runs, seats = list(activity.runs), store.seats
    if not runs and threading.current_thread() is threading.main_thread():
        runs = activity.last_left  # Another thread may be waiting for the next block.
    if not runs or not all(run.has_ended for run in runs):
        return False
    others = np.delete(seats.table[:, LAST_ACTIVE], [] if seats.own is None else seats.own)
    if not min(run.began for run in runs) <= others.max() <= max(run.left for run in runs):
        return False
    if any(occupant.seat != seats.own for occupant in seats.occupants()):
        return False
    # Threads share a handle. Most daemons are some library's, and the main one waits for a batch.
    return not any(
        _has_written(store) or not (thread.daemon or thread is threading.main_thread())
        for thread in threading.enumerate()
        if thread is not threading.current_thread() and not thread.name.startswith("shmreplay")
    )


def _has_written(store: Store) -> bool:
    return store.seats.own is not None and bool(store.seats.table[store.seats.own, ROWS_IN])


def _say_if_alone(store: Store, waiting_for: str, remedy: str) -> None:
    are_coming = any(not run.has_ended for run in list(activity.runs))
    if not are_coming and all(each.pid == os.getpid() for each in store.seats.occupants()):
        store.warn_once(
            "lonely",
            f"{waiting_for}, but no other process has buffer {store.block.name!r} open. {remedy}",
        )


def _timed_out(store: Store, limit: RateLimit, call: str, cause: str) -> TimeoutError:
    return TimeoutError(
        f"{call} waited {limit.timeout} s for the rate limit, so {cause} to release it "
        f"({store.control[ADDED]:,} added, {store.control[SAMPLED]:,} sampled, "
        f"{store.size():,} stored; {limit}). Check that side, or raise timeout."
    )
