"""The waits of a `RateLimit`. They read shared counters and hold nothing, so a kill is harmless."""

from collections.abc import Callable, Sequence
from time import monotonic

from shmreplay.kernels.layout import ADDED, SAMPLED, WRITE_UNTIL
from shmreplay.settings import RateLimit
from shmreplay.store.store import Store
from shmreplay.support import activity, waiting

_May = Callable[[Store, RateLimit], bool]

_STANDSTILL_SECONDS = 0.5
_LONELY_SECONDS = 10.0


def admit_write(store: Store, limit: RateLimit) -> None:
    if not _may_write(store, limit):
        _wait(store, limit, _may_write, "a write", "the learner has stalled: no samples were drawn")


def admit_draw(store: Store, limit: RateLimit) -> None:
    if not _may_draw(store, limit):
        _wait_for_rows(store, limit, _may_draw)


def admit_mixed_draw(store: Store, limit: RateLimit, others: Sequence[Store]) -> None:
    """If this buffer gets no rows, its writers may be waiting at one of the others."""
    patience = _STANDSTILL_SECONDS if limit.timeout is None else limit.timeout / 2
    added, since = store.control[ADDED], monotonic()

    def may(store: Store, limit: RateLimit) -> bool:
        nonlocal added, since
        if _may_draw(store, limit):
            return True
        if added != store.control[ADDED]:
            added, since = store.control[ADDED], monotonic()
        elif monotonic() - since >= min(patience, _STANDSTILL_SECONDS):
            owed = (-limit.slack - _surplus(store, limit)) / limit.samples_per_insert
            missing = int(min(max(owed, limit.min_size - store.size()), store.capacity)) + 1
            for other in others:
                feed_starved_draw(other, missing)
            since = monotonic()
        return False

    if not _may_draw(store, limit):
        _wait_for_rows(store, limit, may)


def wait_for_size(store: Store, size: int, timeout: float | None) -> None:
    if size > store.capacity:
        raise ValueError(f"size={size:,} can never be reached: capacity is {store.capacity:,}")

    def enough() -> bool:
        store.check_open()
        let_writers_go_on(store, lambda: size - store.size())
        return store.size() >= size

    if not waiting.poll(enough, timeout):
        raise TimeoutError(
            f"after {timeout} s the buffer has {store.size():,} of {size:,} rows. Check that "
            "its writers run (Collectors start only in a `with` block), or raise timeout."
        )


def let_writers_go_on(store: Store, missing: Callable[[], int]) -> None:
    """For a reader that lacks rows: it cannot draw, so the limit must not wait for its draws."""
    if store.settings.rate_limit:
        added = store.control[ADDED]  # First, or rows that come meanwhile would be granted twice.
        store.control[WRITE_UNTIL] = max(store.control[WRITE_UNTIL], added + missing())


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


def _wait_for_rows(store: Store, limit: RateLimit, may: _May) -> None:
    """After SIGTERM has ended the collectors, draws go on, so that the program gets to its save."""
    started = monotonic()

    def may_or_must(store: Store, limit: RateLimit) -> bool:
        ended = list(activity.ended.values())
        if ended and monotonic() - started > _LONELY_SECONDS:
            store.warn_once(
                "lonely",
                "a draw is waiting for its RateLimit, but all collectors have returned. Unless "
                "another process adds rows, it will wait for ever. Stop drawing once "
                "collectors.status() shows that they have finished, or give the limit a timeout.",
            )
        return may(store, limit) or any(ended)

    _wait(store, limit, may_or_must, "a draw", "the writers have stalled: no rows were added")


def _wait(store: Store, limit: RateLimit, may: _May, call: str, cause: str) -> None:
    if not wait_for_turn(store, lambda: may(store, limit), limit.timeout):
        raise TimeoutError(
            f"{call} waited {limit.timeout} s for the rate limit, so {cause} to release it "
            f"({store.control[ADDED]:,} added, {store.control[SAMPLED]:,} sampled, "
            f"{store.size():,} stored; {limit}). Check that side, or raise timeout."
        )
