"""The half of `ReplayBuffer` that adds and changes rows."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from shmreplay.buffer.writer import Writer
from shmreplay.kernels import upkeep
from shmreplay.kernels.layout import MAX_ID
from shmreplay.schema.values import Value
from shmreplay.store import priorities as row_priorities
from shmreplay.store import updates
from shmreplay.store.handle import Handle


class Changing:
    _handle: Handle

    def add(
        self,
        row: Mapping[str, Value] | None = None,
        /,
        *,
        priority: ArrayLike | None = None,
        **fields: Value,
    ) -> int:
        """Store one row, as the next step of this thread's env.

        Args:
            row: The values by field: arrays, tensors, lists or numbers. They are copied.
            priority: For a prioritized buffer. By default the largest so far.
            **fields: The values as keywords, beside or in place of `row`.

        Returns:
            The row's id.

        Raises:
            SchemaError: A key, shape or value does not fit its field. Nothing is stored.
            ValueError: `priority` is negative or not finite, or the buffer is uniform.
            TimeoutError: A `RateLimit` ran out of time.
            MemoryError: The frames need more room, and there is none.

        Example:
            >>> import shmreplay as sr
            >>> buffer = sr.ReplayBuffer(10, {"obs": sr.Field(2), "action": sr.Field((), "int64")})
            >>> buffer.add(obs=[0.1, 0.2], action=1)
            0
        """
        return self._handle.appender().add(row, fields, priority)

    def extend(
        self,
        rows: Mapping[str, Value] | None = None,
        /,
        *,
        priority: ArrayLike | None = None,
        **fields: Value,
    ) -> np.ndarray:
        """Store consecutive steps of this thread's env. For a step of many envs, use `writer`.

        Args:
            rows: The values by field, each with a leading axis for the steps.
            priority: One number, or one for each row. By default the largest so far.
            **fields: The values as keywords, beside or in place of `rows`.

        Returns:
            The rows' ids.

        Raises:
            SchemaError: A key, shape or value does not fit its field. No row is stored.
            ValueError: A priority is negative or not finite, or the buffer is uniform.
            TimeoutError: A `RateLimit` ran out of time.
            MemoryError: The frames need more room, and there is none.
        """
        return self._handle.appender().extend(rows, fields, priority)

    def end_episode(self) -> None:
        """End the episode that this thread's `add` and `extend` write, as if truncated."""
        self._handle.appender().end_episodes()

    def writer(self, num_envs: int, *, autoreset: Literal["next_step"] | None) -> Writer:
        """Make a `Writer`, which stores steps of a vector env and keeps its envs apart.

        Args:
            num_envs: How many envs there are.
            autoreset: With "next_step", Gymnasium's default, an env's row after a flag is only a
                reset and is dropped. With `None` every row is a transition.

        Returns:
            The writer, for use in this process.

        Raises:
            ValueError: "next_step" is given and the buffer has no flag.

        Example:
            >>> import shmreplay as sr
            >>> buffer = sr.ReplayBuffer(10, {"reward": sr.Field(), "done": sr.Field((), bool)})
            >>> writer = buffer.writer(2, autoreset="next_step")
            >>> writer.add(reward=[1, 1], done=[True, False]).tolist()
            [0, 1]
            >>> writer.add(reward=[0, 1], done=[False, False]).tolist()
            [-1, 2]
        """
        return Writer(self._handle, num_envs, autoreset)

    def update(
        self, ids: ArrayLike, rows: Mapping[str, Value] | None = None, /, **fields: Value
    ) -> int:
        """Change mutable fields of stored rows. A reader gets all of a row's change or none of it.

        Args:
            ids: Of any shape. Padding (-1) and rows that are gone are skipped. Of a repeated id
                the last wins.
            rows: New values for any of the mutable fields, each with the shape of `ids` in front.
            **fields: The values as keywords, beside or in place of `rows`.

        Returns:
            How many rows were changed.

        Raises:
            SchemaError: A field is not mutable, or a value does not fit it. Nothing is changed.
            ValueError: An id was never issued. Nothing is changed.
            ReplayError: Another process stays paused in its update of one of the rows.

        Example:
            >>> import shmreplay as sr
            >>> fields = {"reward": sr.Field(), "value": sr.Field(mutable=True)}
            >>> buffer = sr.ReplayBuffer(10, fields)
            >>> ids = buffer.extend(reward=[1, 2])
            >>> buffer.update(ids, value=[3, 2])
            2
        """
        return updates.update(self._handle.context(), ids, rows, fields)

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        """Set the priorities of stored rows.

        Args:
            ids: Usually `batch.ids`. Padding (-1) and rows that are gone are skipped. Of a repeated
                id the last wins.
            priorities: A number of at least 0 for each id, usually the absolute TD error. It may be
                a tensor on any device.

        Returns:
            How many of the values were applied.

        Raises:
            ValueError: A priority is negative, not finite or too large, an id was never issued, or
                the buffer is uniform. Nothing is changed.

        Example:
            >>> import shmreplay as sr
            >>> buffer = sr.ReplayBuffer(10, {"x": sr.Field()}, priority=sr.Proportional())
            >>> ids = buffer.extend(x=[1, 2])
            >>> buffer.update_priorities(ids, [0.5, 4.0])
            2
        """
        return row_priorities.update(self._handle.context(), ids, priorities)

    def priorities(self, ids: ArrayLike) -> np.ndarray:
        """The priorities of some rows.

        Args:
            ids: Of any shape.

        Returns:
            A float32 for each id, and NaN for a row that is gone.

        Raises:
            ValueError: An id was never issued, or the buffer is uniform.
        """
        return row_priorities.read(self._handle.context(), ids)

    def clear(self) -> None:
        """Drop all rows, also while others write. Ids and counters go on."""
        context = self._handle.sequential_context()
        upkeep.tidy.run(context.address, 2 * MAX_ID, 0, 0)
