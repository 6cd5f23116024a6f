"""Changing the mutable fields of stored rows."""

from time import monotonic
from typing import Any

import numpy as np

from shmreplay.errors import SchemaError
from shmreplay.kernels import mutable
from shmreplay.schema import values
from shmreplay.schema.leaves import Leaf, Schema
from shmreplay.store import recovery
from shmreplay.store.append import check_layouts, merged
from shmreplay.store.context import KernelContext
from shmreplay.store.priorities import never_issued
from shmreplay.support import nested

Changes = tuple[np.ndarray, list[np.ndarray]]  # Which columns, and the values for each.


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
    if monotonic() > context.store.seats.next_probe:
        recovery.probe(context)
    (columns, arrays), seen = changes, np.zeros(2 * ids.size + 1, np.int64)
    updated = mutable.update_rows.run(context.address, ids.ravel(), columns, id(arrays), seen)
    if updated == mutable.BAD_ID:
        raise never_issued(context, ids)
    return updated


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
            f", but got {wrong}. Declare a field with Field(..., mutable=True) to change it later."
        )
    return [(known[path], value) for path, value in given]
