"""`Writer`: one stream for each env of a vector env."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from shmreplay.schema import values
from shmreplay.schema.values import Value
from shmreplay.store.append import Appender, Streams
from shmreplay.store.handle import Handle
from shmreplay.store.roles import check_flags
from shmreplay.support import checks
from shmreplay.support.arrays import INT64, NO_INTS

MAX_ENVS = 2**20


class Writer:
    """Writes one step of many envs at a time. Make one with `buffer.writer(...)`."""

    def __init__(self, handle: Handle, num_envs: int, autoreset: str | None) -> None:
        self._count = checks.integer("num_envs", num_envs, 1, MAX_ENVS)
        checks.choice("autoreset", autoreset, "next_step", None)
        appender = handle.appender()
        store = appender.context.store
        if autoreset and not store.settings.schema.flags:
            raise ValueError(
                "autoreset='next_step' drops the row after a flag, but the buffer has no "
                "'terminated', 'done' or 'truncated' field. Declare one, or pass autoreset=None."
            )
        if autoreset:
            check_flags(store)
        self._handle = handle
        self._generation = handle.generation
        self._streams = Streams(appender.context, self._count, autoreset is not None)

    def add(
        self,
        rows: Mapping[str, Value] | None = None,
        /,
        *,
        priority: ArrayLike | None = None,
        env_ids: ArrayLike | None = None,
        **fields: Value,
    ) -> np.ndarray:
        """Store one step of each env, or of some.

        Args:
            rows: The values by field, each with a leading axis for the envs.
            priority: One number, or one for each row. By default the largest so far.
            env_ids: Which envs the rows are from, if not all in order.
            **fields: The values as keywords, beside or in place of `rows`.

        Returns:
            The rows' ids. With `autoreset="next_step"`, an env's row that follows a flag is dropped
            and has -1.

        Raises:
            SchemaError: A key, shape or value does not fit its field. No row is stored.
            ValueError: `priority` or `env_ids` is out of range.
            TimeoutError: A `RateLimit` ran out of time.
            MemoryError: The frames need more room, and there is none.
        """
        appender, streams = self._handle.appender(), self._streams
        if self._generation is not self._handle.generation:
            streams = self._start_over(appender)
        if env_ids is None:
            env_indices, count = NO_INTS, self._count
        else:
            env_indices = self._checked(env_ids)
            count = len(env_indices)
        ids = np.empty(count, INT64)
        appender.write(
            appender.listed(rows, fields),
            count,
            ids,
            streams,
            streams.stride,
            env_indices,
            priority,
        )
        return ids

    def end_episode(self, env_ids: ArrayLike | None = None) -> None:
        """End the open episode of each env, or of those in `env_ids`, as if truncated.

        Args:
            env_ids: Which envs, if not all.

        Raises:
            ValueError: `env_ids` is out of range.
        """
        appender, streams = self._handle.appender(), self._streams
        if self._generation is not self._handle.generation:
            streams = self._start_over(appender)
        appender.end_episodes(streams, None if env_ids is None else self._checked(env_ids))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Writer cannot be pickled. Send the buffer, and call writer() there.")

    def _start_over(self, appender: Appender) -> Streams:
        """New streams for a forked child, whose envs may still owe a reset row."""
        streams = Streams(appender.context, self._count)
        for kept in ("autoreset", "drop"):
            streams.states[kept] = self._streams.states[kept]
        self._streams, self._generation = streams, self._handle.generation
        return streams

    def _checked(self, env_ids: Any) -> np.ndarray:
        # A copy, which nobody else changes.
        env_indices = values.as_ids("env_ids", env_ids).flatten()
        listed = env_indices.tolist()
        in_range = not listed or (min(listed) >= 0 and max(listed) < self._count)
        if not in_range or len(set(listed)) < len(listed):
            raise ValueError(
                f"env_ids must be distinct and between 0 and {self._count - 1}, got {env_indices}"
            )
        return env_indices
