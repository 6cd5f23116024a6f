"""The waits of a `RateLimit`. They read shared counters and hold nothing, so a kill is harmless."""

from collections.abc import Callable

from shmreplay.kernels.layout import ADDED, SAMPLED
from shmreplay.settings import RateLimit
from shmreplay.store.store import Store
from shmreplay.support import activity, waiting


def admit_write(store: Store, limit: RateLimit) -> None:
    if not _may_write(store, limit):
        _wait(store, limit, _may_write, "a write", "the learner has stalled: no samples were drawn")


def admit_draw(store: Store, limit: RateLimit) -> None:
    if not _may_draw(store, limit):
        _wait(store, limit, _may_draw, "a draw", "the writers have stalled: no rows were added")


def check_reachable(store: Store, size: int) -> None:
    """Refuse to wait for more rows than writers may add before the first draw."""
    limit = store.settings.rate_limit
    if limit and not store.control[SAMPLED] and store.size() < size:
        reach = limit.min_size + limit.slack / limit.samples_per_insert + 1
        if size > reach:
            raise ValueError(
                f"size={size:,} can never be reached: the rate limit stops writers at about "
                f"{int(reach):,} rows until something is sampled. Raise its min_size to {size:,}."
            )


def _surplus(store: Store, limit: RateLimit) -> float:
    """How many draws are owed for the rows added so far."""
    control = store.control
    return limit.samples_per_insert * (control[ADDED] - limit.min_size) - control[SAMPLED]


def _may_write(store: Store, limit: RateLimit) -> bool:
    return _surplus(store, limit) <= limit.slack or store.size() < limit.min_size


def _may_draw(store: Store, limit: RateLimit) -> bool:
    return _surplus(store, limit) >= -limit.slack and store.size() >= limit.min_size


def _wait(
    store: Store, limit: RateLimit, may: Callable[[Store, RateLimit], bool], call: str, cause: str
) -> None:
    def ready() -> bool:
        store.check_open()
        activity.beat()
        return may(store, limit)

    if not waiting.poll(ready, limit.timeout):
        raise TimeoutError(
            f"{call} waited {limit.timeout} s for the rate limit, so {cause} to release it "
            f"({store.control[ADDED]:,} added, {store.control[SAMPLED]:,} sampled, "
            f"{store.size():,} stored; {limit}). Check that side, or raise timeout."
        )
