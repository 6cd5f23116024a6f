"""One thread's way into a buffer: from the caller's values to the kernel that writes rows."""

import functools
import operator
import sys
from time import monotonic
from typing import Any

import numpy as np

from shmreplay.errors import ReplayError, SchemaError
from shmreplay.kernels import inputs, tables, write
from shmreplay.kernels.frames.operations import HELD, NO_OVERFLOW, NO_ROOM
from shmreplay.kernels.layout import FULL
from shmreplay.kernels.write import WRITTEN
from shmreplay.schema import values
from shmreplay.store import holds, pacing, recovery
from shmreplay.store.context import KernelContext
from shmreplay.support import waiting
from shmreplay.support.arrays import INT64, NO_FLOATS, NO_INTS, address_of, aligned_zeros, squeezed

_PATIENCE = 0.5  # For a free slot: long enough for a descheduled writer to finish its row.
_LOOK_SECONDS = 0.05  # How often a writer that waits for a hold checks that the holder lives.


class Streams:
    """Where each of some streams left off. It is private memory, which only kernels change.

    Each has a cache of its last compressed frames, or takes turns with others at the `caches`.
    """

    def __init__(
        self,
        context: KernelContext,
        count: int,
        autoreset: bool = False,
        caches: np.ndarray | None = None,
    ) -> None:
        self.stride = context.scratch.stream_bytes
        self._caches = frame_caches(context, count) if caches is None else caches
        self._memory = np.zeros(0, np.uint8)
        self._lock = context.store.seats.lock_streams(self)
        self.grow(count)
        self.states["autoreset"] = autoreset

    def grow(self, count: int) -> None:
        memory, (caches, nbytes) = aligned_zeros(count * self.stride), self._caches.shape
        states = np.ndarray(count, tables.STREAM, memory, strides=(self.stride,))
        states["last"] = -self._lock
        states["cache"] = address_of(self._caches) + np.arange(count) % caches * nbytes
        memory[: len(self._memory)] = self._memory
        self._memory, self.address, self.states = memory, address_of(memory), states


def frame_caches(context: KernelContext, count: int) -> np.ndarray:
    nbytes = context.scratch.cache_bytes
    return aligned_zeros(count * nbytes).reshape(count, nbytes)


class Appender:
    def __init__(self, context: KernelContext) -> None:
        check_layouts()
        self.context = context
        tables.fill(context.record, 0, store_stacks=context.rings.link_writing())
        self._store = context.store
        self._block, self._seats = context.store.block, context.store.seats
        self._address = context.address
        self._rate_limit = context.store.settings.rate_limit
        self._schema = schema = context.store.settings.schema
        self._write_rows = write.write_rows.run
        # A getter of a single name would not return a tuple.
        self._flat_count = len(schema.leaves) if schema.flat and len(schema.leaves) > 1 else -1
        self._get_flat = operator.itemgetter(*schema.fields)
        self._one_id = np.empty(1, INT64)  # Never read, for a signal handler may add a row too.
        self._stream = Streams(context, 1)

    def add(self, row: Any, keywords: dict[str, Any], priority: Any) -> int:
        listed = self.listed(row, keywords)
        return self.write(listed, None, self._one_id, self._stream, 0, NO_INTS, priority) - 1

    def extend(self, rows: Any, keywords: dict[str, Any], priority: Any) -> np.ndarray:
        listed = self.listed(rows, keywords)
        number = next((n for n, value in enumerate(listed) if value is not values.OMITTED), None)
        if number is None:
            raise SchemaError("extend() needs at least one field, to count the rows by")
        leaf = self._schema.leaves[number]
        first = listed[number] = values.field_array(leaf, listed[number])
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

    def end_episodes(
        self, streams: Streams | None = None, env_indices: np.ndarray | None = None
    ) -> None:
        streams = streams or self._stream
        env_indices = np.arange(len(streams.states)) if env_indices is None else env_indices
        write.end_episodes.run(self._address, streams.address, streams.stride, env_indices)

    def listed(self, rows: Any, keywords: dict[str, Any]) -> list[Any]:
        """One value for each leaf of the schema."""
        if rows is None:
            rows = keywords
        elif keywords:
            rows = merged(rows, keywords)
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
        env_indices: np.ndarray,
        priority: Any,
        marks: np.ndarray = NO_INTS,
        paced: bool = True,
    ) -> int:
        """Store `count` rows, or one without a leading axis, and fill in their `ids`.

        Returns one more than the last id.
        """
        given = NO_FLOATS if priority is None else self._priorities(priority, len(ids))
        now = monotonic()
        if now > self._block.next_check:
            self._block.check_in_use()
        if self._rate_limit and paced:
            pacing.admit_write(self._store, self._rate_limit)
        if now > self._seats.next_probe:
            recovery.probe(self.context)
        done = next_id = end_id = misfits = 0
        obstacles = None
        while True:
            outcome, done, next_id, end_id = self._write_rows(
                self._address,
                id(listed),
                streams.address,
                stride,
                ids,
                env_indices,
                given,
                marks,
                done,
                next_id,
                end_id,
            )
            if outcome == WRITTEN:
                return next_id
            if outcome >= 0:
                if misfits > 2:  # By now every value that it stumbled over has been converted.
                    raise _unknown_layouts()
                self._convert(listed, count, outcome, rest_too=misfits > 1)
                misfits += 1
            elif outcome == write.BAD_PRIORITY:
                raise values.bad_priority(given, self._store.settings.priority_limit)
            elif outcome == write.BAD_FLAG:
                raise values.bad_flag(self._schema, listed)
            else:
                obstacles = obstacles or _Obstacles(self.context)
                try:
                    obstacles.clear(outcome, done, end_id)
                except BaseException:
                    self._store.note_holes(end_id)
                    raise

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


class _Obstacles:
    """What one call does when its kernel has had to stop."""

    def __init__(self, context: KernelContext) -> None:
        self._context = context
        self._store = context.store
        self._blocked: tuple[int, float] | None = None  # At which row, and since when.
        self._searched_at: int | None = None  # The row for which every slot was tried.

    def clear(self, reason: int, written: int, end_id: int) -> None:
        """Return when the kernel is worth another try."""
        if reason == HELD:
            self._wait_for_holds()
        elif reason == NO_ROOM:
            self._make_room(written, end_id)
        elif reason == NO_OVERFLOW:
            raise no_overflow(f"The call ended after {written} rows.")
        else:
            self._wait_for_a_slot(written)

    def _wait_for_holds(self) -> None:
        store, held = self._store, holds.first_held(self._store)
        if held is None or held > store.live_range()[0]:
            return  # It has moved already.
        holds.refuse_own_write(store, held)
        if not pacing.wait_for_turn(store, lambda: holds.first_held(store) != held, _LOOK_SECONDS):
            holds.drop_dead(store)

    def _make_room(self, written: int, end_id: int) -> None:
        store = self._store
        assert store.heap
        lowest, held = store.live_range()[0], holds.first_held(store)
        found = store.heap.find_room(lowest if held is None else min(lowest, held))
        self._context.rings.search_slots(everywhere=not found)
        if found:
            store.control[FULL] = 0
        elif held is not None and held < lowest:
            self._wait_for_holds()
        elif self._searched_at != written:
            self._searched_at = written
        else:
            store.control[FULL] = store.live_range()[0] + 1
            store.note_holes(end_id)  # Now, for the numbers in the message.
            raise store.out_of_memory(f"The call ended after {written} rows.")

    def _wait_for_a_slot(self, written: int) -> None:
        if self._blocked is None or self._blocked[0] != written:
            self._blocked = written, monotonic()
        if monotonic() - self._blocked[1] > _PATIENCE:
            raise ReplayError(
                f"paused writers hold every slot of this buffer, so the call ended after {written} "
                f"rows. Raise the capacity of {self._store.capacity} above the number of writers."
            )
        recovery.probe(self._context)
        waiting.poll(lambda: False, waiting.FIRST_PAUSE)


def no_overflow(outcome: str) -> ReplayError:
    return ReplayError(
        "this buffer is from an older release, and has plain frames beside much smaller compressed "
        f"ones, so its room for the plain ones cannot grow. {outcome} Copy it into a new buffer "
        "with extend_from()."
    )


@functools.cache
def check_layouts() -> None:
    if not inputs.layouts_are_as_expected():
        raise _unknown_layouts()


def _unknown_layouts() -> ReplayError:
    return ReplayError(
        f"shmreplay cannot read the arrays of NumPy {np.__version__} on Python "
        f"{sys.version.split()[0]}, so nothing was stored. Upgrade shmreplay, or use older ones."
    )


def merged(rows: Any, keywords: dict[str, Any]) -> Any:
    if not hasattr(rows, "keys"):
        return rows  # Refused later, as without keywords.
    if twice := [name for name in rows.keys() if name in keywords]:  # noqa: SIM118
        raise SchemaError(f"{twice} are given both in the mapping and as keywords; pass each once")
    return {**rows, **keywords}
