"""Batches of single rows or n-step transitions: drawn, chosen by id, newest, or all in turn."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shmreplay.batch import Batch
from shmreplay.kernels.draw import count_sampled
from shmreplay.kernels.gather import gather
from shmreplay.kernels.tables import LOST
from shmreplay.sampling.plan import PLAIN, RETURNS
from shmreplay.sampling.sampler import MAX_BATCH, Keys, Sampler, names_in
from shmreplay.sampling.selector import Fetch, draw_whole, replace_lost
from shmreplay.sampling.uniform import Listed
from shmreplay.schema import values
from shmreplay.store import scan
from shmreplay.support import checks
from shmreplay.support.arrays import INT64, NO_INTS

_ATTEMPTS = 4


class UnknownIdError(KeyError, ValueError):
    """An id that was never issued: out of range, and not stored either."""

    __str__ = ValueError.__str__  # KeyError's would put the message in quotes.


def sample(
    sampler: Sampler,
    batch_size: Any,
    beta: Any,
    n_step: Any,
    gamma: Any,
    replace: bool,
    latest: Any,
    keys: Keys,
) -> Batch:
    if type(batch_size) is not int or batch_size < 1:
        batch_size = checks.integer("batch_size", batch_size, 1)
    if type(beta) is not float or not 0 <= beta <= 1:
        beta = checks.number("beta", beta, 0, 1)
    if gamma is None and n_step == 1:
        kind, n_step, gamma = PLAIN, 1, 1.0
    else:
        kind, n_step, gamma = _returns(sampler, n_step, gamma)
    plan = sampler.plan((batch_size,), keys, kind)
    selector = sampler.selector if latest is None else sampler.newest_rows(latest)
    sampler.admit()

    address = sampler.address
    slab, arrays = plan.take(sampler.allocate)
    if replace:
        ids = np.empty(batch_size, INT64)
        masses = selector.draw(ids)
        if gather.run(address, plan.address, slab, ids, NO_INTS, n_step, gamma):
            fetch = _fetcher(address, plan.address, slab, n_step, gamma)
            replace_lost(selector, ids, masses, True, fetch)
    else:
        fetch = _fetcher(address, plan.address, slab, n_step, gamma)
        ids, masses = draw_whole(selector, batch_size, False, fetch)
    total = selector.finish(masses, arrays[plan.weights_index], slab + plan.weights_offset, beta)
    population = count_sampled.run(address, batch_size)
    return plan.batch(arrays, ids, (beta, population, masses, total) if latest is None else None)


def get(sampler: Sampler, ids: Any, n_step: Any, gamma: Any, keys: Keys) -> Batch:
    wanted = np.atleast_1d(values.as_ids("ids", ids))
    _, head = sampler.store.live_range()
    if wanted.size and (wanted.min() < 0 or wanted.max() >= head):
        unknown = wanted[(wanted < 0) | (wanted >= head)][0]
        raise UnknownIdError(
            f"no row ever had id {unknown}: ids so far are at least 0 and below {head}. "
            "Leave out the -1 of padding and of dropped rows."
        )
    batch, lost = _fetch(sampler, wanted.copy(), keys, *_returns(sampler, n_step, gamma))
    if lost:
        raise KeyError(
            f"the row with id {wanted[batch.ids == LOST][0]} is gone: overwritten, cleared or "
            "never completed. buffer.ids() lists the stored ones."
        )
    return batch


def latest(sampler: Sampler, count: Any, keys: Keys) -> Batch:
    if count is not None:
        count = checks.integer("n", count, 0)
        for _ in range(_ATTEMPTS):
            batch, lost = _fetch(sampler, scan.newest(sampler.context, count), keys)
            if not lost:
                return batch
    return _all_of(sampler, lambda: scan.newest(sampler.context, count), keys)


def starts(sampler: Sampler, batch_size: Any, keys: Keys) -> Batch:
    if batch_size is None:
        return _all_of(sampler, lambda: sampler.episodes.starts().copy(), keys)
    plan = sampler.plan((checks.integer("batch_size", batch_size, 1),), keys, PLAIN)
    slab, arrays = plan.take(sampler.allocate)
    selector = Listed(
        sampler.context, sampler.rng, "first rows of episodes", sampler.episodes.starts
    )
    fetch = _fetcher(sampler.address, plan.address, slab, 1, 1.0)
    ids, _ = draw_whole(selector, plan.shape[0], True, fetch)
    arrays[plan.weights_index].fill(1.0)
    return plan.batch(arrays, ids)


def epoch(
    sampler_now: Callable[[], Sampler], batch_size: Any, shuffle: bool, drop_last: bool, keys: Keys
) -> Iterator[Batch]:
    """The rows stored now. The iterator holds no sampler, so any thread may advance it."""
    batch_size = checks.integer("batch_size", batch_size, 1, MAX_BATCH)
    sampler = sampler_now()
    keys = names_in(keys)
    sampler.store.settings.schema.select(keys)
    ids: np.ndarray | range
    if shuffle:
        ids = scan.newest(sampler.context)
        sampler.rng.shuffle(ids)
    else:
        ids = range(*sampler.store.live_range())
    return _in_batches(sampler_now, ids, batch_size, drop_last, keys)


def those_left(sampler: Sampler, ids: np.ndarray, keys: Keys) -> Batch:
    """The rows that are still there. Overwrites `ids`."""
    batch, lost = _fetch(sampler, ids, keys)
    if lost:
        kept = np.flatnonzero(ids != LOST)
        # Rows expire oldest first, so nearly always a view will do.
        rows = slice(lost, None) if (ids[:lost] == LOST).all() else kept
        batch = batch._map(lambda array: array[rows])
        batch.ids = ids[kept]
    return batch


def _all_of(sampler: Sampler, listing: Callable[[], np.ndarray], keys: Keys) -> Batch:
    """The listed rows, listed again if writers took much of the ring in the meantime."""
    store = sampler.store
    for _ in range(_ATTEMPTS):
        lowest, _ = store.live_range()
        batch = those_left(sampler, listing(), keys)
        if 2 * (store.live_range()[0] - lowest) < store.capacity:
            break
    return batch


def _in_batches(
    sampler_now: Callable[[], Sampler],
    ids: np.ndarray | range,
    batch_size: int,
    drop_last: bool,
    keys: Keys,
) -> Iterator[Batch]:
    position, chosen = 0, NO_INTS
    while True:
        more = ids[position : position + batch_size - len(chosen)]
        position += len(more)
        more = np.arange(more.start, more.stop) if isinstance(more, range) else more
        chosen = np.concatenate([chosen, more])
        if len(chosen) < (batch_size if drop_last else 1):
            return
        batch, lost = _fetch(sampler_now(), chosen, keys)
        if lost:  # Top up, so that only the last batch is short.
            chosen = chosen[chosen != LOST]
        else:
            chosen = NO_INTS
            yield batch


def _returns(sampler: Sampler, n_step: Any, gamma: Any) -> tuple[int, int, float]:
    """The kind of plan, and the checked arguments."""
    n_step = checks.integer("n_step", n_step, 1, MAX_BATCH)
    if gamma is None:
        if n_step > 1:
            raise ValueError(f"n_step={n_step} needs gamma, to discount the rewards that it sums")
        return PLAIN, 1, 1.0
    if n_step > 1:
        sampler.warn_if_mostly_breaks()
    return RETURNS, n_step, checks.number("gamma", gamma, 0, 1)


def _fetcher(address: int, plan: int, slab: int, n_step: int, gamma: float) -> Fetch:
    return lambda ids, positions: gather.run(address, plan, slab, ids, positions, n_step, gamma)


def _fetch(
    sampler: Sampler,
    ids: np.ndarray,
    keys: Keys,
    kind: int = PLAIN,
    n_step: int = 1,
    gamma: float = 1.0,
) -> tuple[Batch, int]:
    """A batch that keeps the contiguous `ids`, and how many of those became `LOST`."""
    plan = sampler.plan(ids.shape, keys, kind)
    slab, arrays = plan.take(sampler.allocate)
    lost = gather.run(sampler.address, plan.address, slab, ids.ravel(), NO_INTS, n_step, gamma)
    arrays[plan.weights_index].fill(1.0)
    return plan.batch(arrays, ids), lost
