"""Changing and reading the priorities of stored rows."""

from typing import Any

import numpy as np
from numpy import ndarray

from shmreplay.kernels import priorities as kernels
from shmreplay.kernels.layout import MAX_ID
from shmreplay.kernels.tables import PADDING
from shmreplay.schema import values
from shmreplay.store import scan
from shmreplay.store.context import KernelContext
from shmreplay.support.arrays import FLOAT64, INT64, NO_FLOATS, is_tensor, squeezed, tensor_to_array

_FLOAT32 = np.dtype(np.float32)
_NO_SINGLES = np.empty(0, _FLOAT32)


def update(context: KernelContext, ids: Any, priorities: Any) -> int:
    settings = context.store.settings
    if settings.priority is None:
        settings.require_priorities("update_priorities()")
    if type(ids) is not ndarray or ids.dtype is not INT64:
        ids = values.as_ids("ids", ids)
    if type(priorities) is not ndarray and is_tensor(priorities):
        priorities = tensor_to_array(priorities)
    if type(priorities) is not ndarray or priorities.dtype is not _FLOAT32:  # Unlike a TD error.
        priorities = values.as_priorities("priorities", priorities)
    if ids.strides != (8,) or priorities.strides != (4,) or len(ids) != len(priorities):
        check_shapes(ids, priorities)
        ids, priorities = ids.ravel(), priorities.ravel()
    singles, doubles = priorities, NO_FLOATS
    if priorities.dtype is not _FLOAT32:
        singles, doubles = _NO_SINGLES, priorities
    applied = kernels.update_priorities.run(context.address, ids, singles, doubles)
    if applied >= 0:
        if context.store.update_logs:
            for reference in context.store.update_logs.copy():
                if (log := reference()) is not None:
                    log.append(ids.flatten())
        return applied
    if applied == kernels.BAD_PRIORITY:
        raise values.bad_priority(priorities.astype(FLOAT64), settings.priority_limit)
    raise never_issued(context, ids)


def check(context: KernelContext, ids: np.ndarray, priorities: np.ndarray) -> None:
    """Raise what `update` would, for a caller that must change all of several buffers or none."""
    limit = context.store.settings.priority_limit
    limits = np.where(ids == PADDING, np.inf, limit)
    if not (valid := (priorities >= 0) & (priorities <= limits)).all():
        raise values.bad_priority(priorities[~valid], limit)
    check_issued(context, ids)


def check_issued(context: KernelContext, ids: np.ndarray) -> None:
    if ids.size and (ids.min() < PADDING or ids.max() >= context.store.live_range()[1]):
        raise never_issued(context, ids)


def check_shapes(ids: np.ndarray, priorities: np.ndarray) -> None:
    if squeezed(ids.shape) != squeezed(priorities.shape):
        raise ValueError(
            f"ids have shape {ids.shape} and priorities {priorities.shape}; pass one for each id. "
            "For sequences, the drawn rows are batch.ids[:, burn_in]."
        )


def read(context: KernelContext, ids: Any) -> np.ndarray:
    context.store.settings.require_priorities("priorities()")
    ids = values.as_ids("ids", ids)
    check_issued(context, ids)
    links = scan.links_of(context, ids.ravel())
    return links["priority"].astype(np.float32).reshape(ids.shape)


def never_issued(context: KernelContext, ids: np.ndarray) -> ValueError:
    culprit = ids.min() if ids.min() < PADDING else ids.max()
    if culprit >= MAX_ID:
        return ValueError(
            f"ids has {culprit}, which is from a Mix. Use the Mix's update() or "
            "update_priorities(), or take ids % 2**60 of this buffer's rows, leaving out padding."
        )
    return ValueError(
        f"ids has {culprit}, which this buffer never issued (its next id is "
        f"{context.store.live_range()[1]}). Pass ids that add() or a batch of this buffer gave."
    )
