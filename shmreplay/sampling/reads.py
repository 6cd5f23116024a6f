"""Batches that count as no draw: chosen by id, newest, first in their episodes, or all in turn."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shmreplay.batch import Batch, map_arrays
from shmreplay.errors import UnknownIdError
from shmreplay.kernels.tables import LOST
from shmreplay.sampling import options
from shmreplay.sampling.options import Keys, names_in
from shmreplay.sampling.sampler import Sampler, Samplers
from shmreplay.store import scan
from shmreplay.store.roles import check_roles
from shmreplay.support import checks
from shmreplay.support.arrays import NO_INTS

_ATTEMPTS = 4


def get(
    sampler: Sampler, ids: np.ndarray, arguments: tuple[Any, ...], gamma: Any, seed: Any
) -> Batch:
    """`arguments` are for `options.for_ids`, after the shape."""
    plan = sampler.plan((None, options.for_ids, ids.shape, *arguments))
    flat, (_, head) = ids.ravel(), sampler.source(0).store.live_range()
    if flat.size and (flat.min() < 0 or flat.max() >= head):
        unknown = flat[(flat < 0) | (flat >= head)][0]
        raise UnknownIdError(
            f"no row ever had id {unknown}: ids so far are at least 0 and below {head}. "
            "Leave out the -1 of padding and of dropped rows, and the source in an id from a Mix."
        )
    batch = plan.read(flat, gamma, seed)
    if len(gone := ids[batch.ids == LOST]):
        raise KeyError(
            f"the row with id {gone[0]} is gone: overwritten, cleared or never completed. "
            "buffer.ids() lists the stored ones."
        )
    return batch


def latest(sampler: Sampler, count: Any, keys: Keys) -> Batch:
    context, keys = sampler.source(0).context, names_in(keys)
    if count is not None:
        count = checks.integer("n", count, 0)
        for _ in range(_ATTEMPTS):
            batch = _read(sampler, scan.newest(context, count), keys)
            if LOST not in batch.ids:
                return batch
    return _all_of(sampler, lambda: scan.newest(context, count), keys)


def all_starts(sampler: Sampler, keys: Keys) -> Batch:
    source = sampler.source(0)
    check_roles(source.store, episodes=True)
    return _all_of(sampler, source.starts.ids, names_in(keys))


def epoch(
    samplers: Samplers, batch_size: Any, shuffle: Any, drop_last: Any, keys: Keys
) -> Iterator[Batch]:
    """The rows stored now. The iterator holds no sampler, so any thread may advance it."""
    batch_size, keys = options.checked_size(batch_size), names_in(keys)
    shuffle, drop_last = checks.flag("shuffle", shuffle), checks.flag("drop_last", drop_last)
    ids: np.ndarray | range
    with samplers.borrowed() as sampler:
        source = sampler.source(0)
        source.store.settings.schema.select(keys)
        if shuffle:
            ids = scan.newest(source.context)
            source.rng.generator.shuffle(ids)
        else:
            ids = range(*source.store.live_range())
    return _in_batches(samplers, ids, batch_size, drop_last, keys)


def those_left(sampler: Sampler, ids: np.ndarray, keys: Keys) -> Batch:
    """The rows that are still there."""
    batch = _read(sampler, ids, keys)
    kept = np.flatnonzero(batch.ids != LOST)
    if lost := len(ids) - len(kept):
        # Rows expire oldest first, so nearly always a view will do.
        rows = slice(lost, None) if (batch.ids[:lost] == LOST).all() else kept
        batch = map_arrays(batch, lambda array: array[rows], ids[kept])
    return batch


def _all_of(sampler: Sampler, listing: Callable[[], np.ndarray], keys: Keys) -> Batch:
    """The listed rows, listed again if writers took much of the ring in the meantime."""
    store = sampler.source(0).store
    for _ in range(_ATTEMPTS):
        lowest, _ = store.live_range()
        batch = those_left(sampler, listing(), keys)
        if 2 * (store.live_range()[0] - lowest) < store.capacity:
            break
    return batch


def _in_batches(
    samplers: Samplers, ids: np.ndarray | range, batch_size: int, drop_last: bool, keys: Keys
) -> Iterator[Batch]:
    position, chosen = 0, NO_INTS
    while True:
        more = ids[position : position + batch_size - len(chosen)]
        position += len(more)
        more = np.arange(more.start, more.stop) if isinstance(more, range) else more
        chosen = np.concatenate([chosen, more])
        if len(chosen) < (batch_size if drop_last else 1):
            return
        with samplers.borrowed() as sampler:
            batch = _read(sampler, chosen, keys)
        if LOST in batch.ids:  # Top up, so that only the last batch is short.
            chosen = chosen[batch.ids != LOST]
        else:
            chosen = NO_INTS
            yield batch


def _read(sampler: Sampler, ids: np.ndarray, keys: Keys) -> Batch:
    return sampler.plan((None, options.for_ids, ids.shape, keys)).read(ids)
