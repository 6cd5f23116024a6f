"""Changing and reading the priorities of stored rows."""

from typing import Any

import numpy as np
from numpy import ndarray

from shmreplay.kernels import priorities as kernels
from shmreplay.kernels.tables import PADDING
from shmreplay.sampling.sampler import Sampler
from shmreplay.schema import values
from shmreplay.store import scan
from shmreplay.support.arrays import FLOAT64, INT64, squeezed

_FLOAT32 = np.dtype(np.float32)


def update(sampler: Sampler, ids: Any, priorities: Any) -> int:
    settings = sampler.store.settings
    if settings.priority is None:
        settings.require_priorities("update_priorities()")
    if type(ids) is not ndarray or ids.dtype is not INT64:
        ids = values.as_ids("ids", ids)
    if type(priorities) is ndarray and priorities.dtype is _FLOAT32:  # A TD error, nearly always.
        priorities = priorities.astype(FLOAT64)
    else:
        priorities = values.as_priorities("priorities", priorities)
    if ids.shape != priorities.shape and (squeezed(ids.shape) != squeezed(priorities.shape)):
        raise ValueError(
            f"ids have shape {ids.shape} and priorities {priorities.shape}; pass one for each id. "
            "For sequences, the anchors are batch.ids[:, burn_in]."
        )
    applied = kernels.update_priorities.run(sampler.address, ids.ravel(), priorities.ravel())
    if applied >= 0:
        return applied
    if applied == kernels.BAD_PRIORITY:
        raise values.bad_priority(priorities, settings.priority_limit)
    raise _never_issued(sampler, ids)


def read(sampler: Sampler, ids: Any) -> np.ndarray:
    sampler.store.settings.require_priorities("priorities()")
    ids = values.as_ids("ids", ids)
    if ids.size and (ids.min() < PADDING or ids.max() >= sampler.store.live_range()[1]):
        raise _never_issued(sampler, ids)
    links = scan.links_of(sampler.context, ids.ravel())
    return links["priority"].astype(np.float32).reshape(ids.shape)


def _never_issued(sampler: Sampler, ids: np.ndarray) -> ValueError:
    culprit = ids.min() if ids.min() < PADDING else ids.max()
    return ValueError(
        f"ids has {culprit}, which this buffer never issued (its next id is "
        f"{sampler.store.live_range()[1]}). Pass ids that add() or a batch of this buffer gave."
    )
