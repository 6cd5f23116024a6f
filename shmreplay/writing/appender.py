"""One thread's way into a buffer: from the caller's values to the kernel that writes rows."""

import operator
from time import monotonic
from typing import Any

import numpy as np

from shmreplay.errors import ReplayError, SchemaError
from shmreplay.kernels import tables, write
from shmreplay.kernels.write import WRITTEN
from shmreplay.schema import values
from shmreplay.store import pacing
from shmreplay.store.context import KernelContext
from shmreplay.store.store import Store, warn_crowded
from shmreplay.support import waiting
from shmreplay.support.arrays import INT64, NO_FLOATS, NO_INTS, address_of, squeezed

_PATIENCE = 0.5  # For a free slot: long enough for a descheduled writer to finish its row.


class Streams:
    """Where each of some streams left off. It is private memory, which only kernels change."""

    def __init__(self, context: KernelContext, count: int, autoreset: bool = False) -> None:
        self.stride = context.stream_bytes
        self._memory = np.zeros(0, np.uint8)
        self.grow(context.store, count)
        self.states["autoreset"] = autoreset

    def grow(self, store: Store, count: int) -> None:
        memory = np.zeros(count * self.stride, np.uint8)
        memory[: len(self._memory)] = self._memory
        self._memory = memory
        self.address = address_of(memory)
        self.states = np.ndarray(count, tables.STREAM, memory, strides=(self.stride,))
        store.seats.count_streams(self, count)


class Appender:
    def __init__(self, context: KernelContext) -> None:
        self.context = context
        self._store = context.store
        self._seats = context.store.seats
        self._address = context.address
        self._rate_limit = context.store.settings.rate_limit
        self._schema = schema = context.store.settings.schema
        self._write_rows = write.write_rows.run
        # A getter of a single name would not return a tuple.
        self._flat_count = len(schema.leaves) if schema.flat and len(schema.leaves) > 1 else -1
        self._get_flat = operator.itemgetter(*schema.fields)
        self._one_id = np.empty(1, INT64)
        self._stream = Streams(context, 1)

    def add(self, row: Any, keywords: dict[str, Any], priority: Any) -> int:
        ids = self._one_id
        self.write(self.listed(row, keywords), None, ids, self._stream, 0, NO_INTS, priority)
        return ids.item()

    def extend(self, rows: Any, keywords: dict[str, Any], priority: Any) -> np.ndarray:
        listed = self.listed(rows, keywords)
        leaf = self._schema.leaves[0]
        first = listed[0] = values.field_array(leaf, listed[0])
        count, rest = divmod(first.size, leaf.size)
        if rest:
            count = len(first) if first.ndim > len(leaf.field.shape) else 1  # For the message.
        ids = np.empty(count, INT64)
        try:
            self.write(listed, count, ids, self._stream, 0, NO_INTS, priority)
        except values.ShapeError as error:
            counted = f"The rows were counted from {leaf.label!r}, of shape {first.shape}."
            raise SchemaError(f"{error} {counted}") from None
        return ids

    def end_episodes(self, streams: Streams | None = None, lanes: np.ndarray | None = None) -> None:
        streams = streams or self._stream
        lanes = np.arange(len(streams.states)) if lanes is None else lanes
        write.end_episodes.run(self._address, streams.address, streams.stride, lanes)

    def listed(self, rows: Any, keywords: dict[str, Any]) -> list[Any]:
        """One value for each leaf of the schema."""
        if rows is None:
            rows = keywords
        elif keywords:
            rows = _merged(rows, keywords)
        if type(rows) is dict and len(rows) == self._flat_count:
            try:
                return [*self._get_flat(rows)]
            except KeyError:
                pass
        return values.flatten(self._schema.fields, rows, [])

    def write(
        self,
        listed: list[Any],
        count: int | None,
        ids: np.ndarray,
        streams: Streams,
        stride: int,
        lanes: np.ndarray,
        priority: Any,
        marks: np.ndarray = NO_INTS,
        paced: bool = True,
    ) -> None:
        """Store `count` rows, or one without a leading axis, and fill in their `ids`."""
        given = NO_FLOATS if priority is None else self._priorities(priority, len(ids))
        if self._rate_limit and paced:
            pacing.admit_write(self._store, self._rate_limit)
        if monotonic() > self._seats.next_probe:
            self._seats.probe(self._address)
        start = misfits = 0
        blocked_since = None
        while True:
            outcome = self._write_rows(
                self._address, id(listed), streams.address, stride, start, ids, lanes, given, marks
            )
            if outcome == WRITTEN:
                return
            if outcome >= 0:
                self._convert(listed, count, outcome, rest_too=misfits > 1)
                misfits += 1
            elif outcome == write.BAD_PRIORITY:
                raise values.bad_priority(given, self._store.settings.priority_limit)
            elif outcome == write.WRITTEN_BUT_CROWDED:
                return warn_crowded(self._store)
            else:
                start = int(self.context.record["written"][0])
                blocked_since = blocked_since or monotonic()
                self._make_way(blocked_since, start)

    def _convert(self, listed: list[Any], count: int | None, index: int, rest_too: bool) -> None:
        rows = () if count is None else (count,)
        for number in range(index, len(listed) if rest_too else index + 1):
            listed[number] = values.convert(self._schema.leaves[number], listed[number], rows)

    def _priorities(self, priority: Any, count: int) -> np.ndarray:
        self._store.settings.require_priorities("priority=")
        given = values.as_priorities("priority", priority)
        if given.size != 1 and given.shape != (count,) != squeezed(given.shape):
            raise ValueError(
                f"priority must be one number or one for each of the {count} rows, "
                f"got shape {given.shape}"
            )
        return given.ravel()

    def _make_way(self, blocked_since: float, written: int) -> None:
        if monotonic() - blocked_since > _PATIENCE:
            raise ReplayError(
                f"paused writers hold every slot of this buffer, so the call ended after {written} "
                f"rows. Raise the capacity of {self._store.capacity} above the number of writers."
            )
        self._seats.probe(self._address)
        waiting.poll(lambda: False, waiting.FIRST_PAUSE)


def _merged(rows: Any, keywords: dict[str, Any]) -> Any:
    if not hasattr(rows, "keys"):
        return rows  # Refused later, as without keywords.
    if twice := [name for name in rows.keys() if name in keywords]:  # noqa: SIM118
        raise SchemaError(f"{twice} are given both in the mapping and as keywords; pass each once")
    return {**rows, **keywords}
