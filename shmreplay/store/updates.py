"""Changing the mutable fields of stored rows."""

from time import monotonic
from typing import Any

import numpy as np

from shmreplay.errors import ReplayError, SchemaError
from shmreplay.kernels import mutable
from shmreplay.kernels.tables import PADDING
from shmreplay.schema import values
from shmreplay.schema.leaves import Leaf, Schema
from shmreplay.store import recovery
from shmreplay.store.append import check_layouts, merged
from shmreplay.store.context import KernelContext
from shmreplay.store.priorities import never_issued
from shmreplay.support import nested, waiting

Changes = tuple[np.ndarray, list[np.ndarray]]  # Which columns, and the values for each.

PATIENCE = 2.0  # Seconds for which another updater may stay inside a row.


def update(context: KernelContext, ids: Any, rows: Any, keywords: dict[str, Any]) -> int:
    ids = values.as_ids("ids", ids)
    return apply(context, ids, converted(context, ids, rows, keywords))


def converted(
    context: KernelContext, ids: np.ndarray, rows: Any, keywords: dict[str, Any]
) -> Changes:
    schema = context.store.settings.schema
    given = _leaves(schema, keywords if rows is None else merged(rows, keywords))
    arrays = [values.convert(leaf, value, ids.shape) for leaf, value in given]
    return np.array([context.numbers[leaf] for leaf, _ in given], np.int64), arrays


def apply(context: KernelContext, ids: np.ndarray, changes: Changes) -> int:
    check_layouts()
    now, store = monotonic(), context.store
    if now > store.block.next_check:
        store.block.check_in_use()
    if now > store.seats.next_probe:
        recovery.probe(context)
    columns, arrays = changes
    updated, busy = _try_rows(context, ids.ravel(), columns, arrays)
    while busy is not None:
        more, busy = _try_again(context, busy, columns, arrays)
        updated += more
    return updated


def _try_rows(
    context: KernelContext, ids: np.ndarray, columns: np.ndarray, arrays: list[np.ndarray]
) -> tuple[int, np.ndarray | None]:
    """How many rows changed and, if others are inside some, `ids` with only those left."""
    room = np.zeros(3 * len(ids) + 1, np.int64)
    updated, count = mutable.update_rows.run(context.address, ids, columns, id(arrays), room)
    if updated == mutable.BAD_ID:
        raise never_issued(context, ids)
    if not count:
        return updated, None
    busy = np.full(len(ids), PADDING)
    busy[room[:count]] = ids[room[:count]]
    return updated, busy


def _try_again(
    context: KernelContext, ids: np.ndarray, columns: np.ndarray, arrays: list[np.ndarray]
) -> tuple[int, np.ndarray | None]:
    """`_try_rows` until it gets anywhere. A dead updater's rows come free with its repair."""
    seats, deadline = context.store.seats, monotonic() + PATIENCE
    while True:
        updated, busy = _try_rows(context, ids, columns, arrays)
        if updated or busy is None:
            return updated, busy
        if not seats.next_probe:  # A repair is under way.
            deadline = monotonic() + PATIENCE
        elif monotonic() > deadline:
            raise ReplayError(
                f"another process has been paused inside an update of the rows with ids "
                f"{busy[busy != PADDING]} for {PATIENCE:g} s, so those did not change. The other "
                "rows did. Resume or end that process, and update again."
            )
        if monotonic() > seats.next_probe:
            recovery.probe(context)
        waiting.poll(lambda: False, waiting.FIRST_PAUSE)


def _leaves(schema: Schema, rows: Any) -> list[tuple[Leaf, Any]]:
    if not hasattr(rows, "keys"):
        raise SchemaError(
            f"the new values must be a mapping or keywords, got {type(rows).__name__}"
        )
    known = {leaf.path: leaf for leaf in schema.mutable}
    given = list(nested.leaves({name: rows[name] for name in rows.keys()}))  # noqa: SIM118
    wrong = [".".join(path) for path, _ in given if path not in known]
    if wrong or not given:
        raise SchemaError(
            f"update() takes one or more of the mutable fields, {[x.label for x in schema.mutable]}"
            f", but got {wrong}. Declare a field with Field(..., mutable=True) to change it later, "
            'or name it in the "mutable" of Stable-Baselines3\'s replay_buffer_kwargs.'
        )
    return [(known[path], value) for path, value in given]
