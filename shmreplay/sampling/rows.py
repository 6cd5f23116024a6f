"""Batches that count as no draw: chosen by id, newest, first in their episodes, or all in turn."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from shmreplay.batch import Batch, map_arrays
from shmreplay.kernels.tables import LOST
from shmreplay.sampling import request
from shmreplay.sampling.batches import dice_for
from shmreplay.sampling.destination import ANYWHERE
from shmreplay.sampling.dice import Dice
from shmreplay.sampling.drawing import Drawing
from shmreplay.sampling.gathering import Gathering, Part
from shmreplay.sampling.options import Keys, names_in
from shmreplay.sampling.request import PLAIN, Request
from shmreplay.sampling.sampler import Sampler
from shmreplay.sampling.transitions import Transitions
from shmreplay.sampling.uniform import Listed
from shmreplay.store import doubts, scan
from shmreplay.support import checks
from shmreplay.support.arrays import NO_INTS

Borrow = Callable[[], AbstractContextManager[Sampler]]

_UNUSED_DICE = Dice((0, 0))
_ATTEMPTS = 4


class UnknownIdError(KeyError, ValueError):
    """An id that was never issued: out of range, and not stored either."""

    __str__ = ValueError.__str__  # KeyError's would put the message in quotes.


def get(sampler: Sampler, ids: np.ndarray, wanted: Request) -> Batch:
    _, head = sampler.store.live_range()
    flat = ids.ravel()
    if flat.size and (flat.min() < 0 or flat.max() >= head):
        unknown = flat[(flat < 0) | (flat >= head)][0]
        raise UnknownIdError(
            f"no row ever had id {unknown}: ids so far are at least 0 and below {head}. "
            "Leave out the -1 of padding and of dropped rows, and the source in an id from a Mix."
        )
    at_random = wanted.future or wanted.hindsight
    places = np.arange(len(flat))
    part = Part(sampler, places, dice_for(sampler, wanted) if at_random else _UNUSED_DICE)
    filler = Transitions([part], wanted, ANYWHERE)
    for _ in range(_ATTEMPTS):  # The row may be there while the one that it was sent to has gone.
        filler.drawn[places] = flat[places]
        if not len(places) or not filler.fetch(part, places):
            filler.gathering.attribute("weights").fill(1.0)
            return filler.batch(None)
        places = np.flatnonzero(filler.drawn == LOST)
    raise KeyError(
        f"the row with id {flat[places[0]]} is gone: overwritten, cleared or never completed. "
        "buffer.ids() lists the stored ones."
    )


def latest(sampler: Sampler, count: Any, keys: Keys) -> Batch:
    if count is not None:
        count = checks.integer("n", count, 0)
        for _ in range(_ATTEMPTS):
            batch, lost = _fetch(sampler, scan.newest(sampler.context, count), keys)
            if not lost:
                return batch
    return _all_of(sampler, lambda: scan.newest(sampler.context, count), keys)


def starts(sampler: Sampler, batch_size: Any, keys: Keys) -> Batch:
    doubts.check_ends(sampler.store)
    if batch_size is None:
        return _all_of(sampler, lambda: sampler.episodes.starts().copy(), keys)
    ids = np.empty(request.size(batch_size), np.int64)
    gathering = _gathering(sampler, ids, keys)
    selector = Listed(sampler.context, "first rows of episodes", sampler.episodes.starts)
    drawing = Drawing(selector, sampler.dice, ids, np.arange(len(ids)), True)
    drawing.start()
    if gathering.gather(sampler, ids):
        drawing.replace_lost(lambda places: gathering.gather(sampler, ids, places))
    return gathering.blueprint.batch(gathering.arrays, ids)


def epoch(
    borrow: Borrow, batch_size: Any, shuffle: bool, drop_last: bool, keys: Keys
) -> Iterator[Batch]:
    """The rows stored now. The iterator holds no sampler, so any thread may advance it."""
    batch_size, keys = request.size(batch_size), names_in(keys)
    ids: np.ndarray | range
    with borrow() as sampler:
        sampler.store.settings.schema.select(keys)
        if shuffle:
            ids = scan.newest(sampler.context)
            sampler.dice.rng.shuffle(ids)
        else:
            ids = range(*sampler.store.live_range())
    return _in_batches(borrow, ids, batch_size, drop_last, keys)


def those_left(sampler: Sampler, ids: np.ndarray, keys: Keys) -> Batch:
    """The rows that are still there. Overwrites `ids`."""
    batch, lost = _fetch(sampler, ids, keys)
    if lost:
        kept = np.flatnonzero(ids != LOST)
        # Rows expire oldest first, so nearly always a view will do.
        rows = slice(lost, None) if (ids[:lost] == LOST).all() else kept
        batch = map_arrays(batch, lambda array: array[rows], ids[kept])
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
    borrow: Borrow,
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
        with borrow() as sampler:
            batch, lost = _fetch(sampler, chosen, keys)
        if lost:  # Top up, so that only the last batch is short.
            chosen = chosen[chosen != LOST]
        else:
            chosen = NO_INTS
            yield batch


def _gathering(sampler: Sampler, ids: np.ndarray, keys: Keys) -> Gathering:
    blueprint = sampler.blueprint(ids.shape, names_in(keys), PLAIN)
    gathering = Gathering(blueprint)
    gathering.attribute("weights").fill(1.0)
    return gathering


def _fetch(sampler: Sampler, ids: np.ndarray, keys: Keys) -> tuple[Batch, int]:
    """A batch that keeps the contiguous `ids`, and how many of those became `LOST`."""
    gathering = _gathering(sampler, ids, keys)
    lost = gathering.gather(sampler, ids)
    return gathering.blueprint.batch(gathering.arrays, ids), lost
