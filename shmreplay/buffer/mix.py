"""`Mix`: several buffers in one batch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from shmreplay.batch import Batch
from shmreplay.buffer.replay_buffer import ReplayBuffer
from shmreplay.kernels.layout import MAX_ID
from shmreplay.kernels.tables import PADDING
from shmreplay.sampling.options import Future, Hindsight, for_rows, for_windows, frozen
from shmreplay.sampling.sampler import samplers_of
from shmreplay.schema import values
from shmreplay.schema.values import Value
from shmreplay.store import priorities as row_priorities
from shmreplay.store import updates
from shmreplay.support import checks
from shmreplay.support.arrays import to_array

MAX_BUFFERS = 7  # An id has three spare bits, and 0 there means a plain buffer.


class Mix:
    """Draws each batch from several buffers in fixed shares, as for demonstrations or offline data.

    The sources are spread evenly through a batch, and `batch.source` names each row's. Each buffer
    draws its own part. A row's weight is `(rows in its buffer * chance) ** -beta`, over the largest
    in the batch. A `Mix` travels to other processes as its buffers do, and goes into a `Loader`.

    Args:
        buffers: From 2 to 7, with the same names, shapes and dtypes in the fields that you draw.
        shares: A number of at least 0 for each buffer, in any unit. By default they are equal.

    Raises:
        ValueError: There are too few or too many buffers, or the shares do not fit them.

    Example:
        >>> import shmreplay as sr
        >>> online, demos = (sr.ReplayBuffer(10, {"x": sr.Field()}) for _ in range(2))
        >>> _ = online.add(x=1), demos.add(x=2)
        >>> sr.Mix([online, demos], [3, 1]).sample(4)["x"].tolist()
        [1.0, 1.0, 2.0, 1.0]
    """

    def __init__(self, buffers: Sequence[ReplayBuffer], shares: ArrayLike | None = None) -> None:
        listed = tuple(buffers) if isinstance(buffers, Iterable) else (buffers,)
        if not 2 <= len(listed) <= MAX_BUFFERS or not all(
            isinstance(x, ReplayBuffer) for x in listed
        ):
            raise ValueError(
                f"buffers must be a list of 2 to {MAX_BUFFERS} ReplayBuffers, got {buffers!r:.200}"
            )
        self._buffers = listed
        self._samplers = samplers_of(*(buffer._handle for buffer in listed))
        self.shares = shares

    @property
    def buffers(self) -> tuple[ReplayBuffer, ...]:
        """The buffers, in the order that `batch.source` counts them."""
        return self._buffers

    @property
    def shares(self) -> Any:
        """Each buffer's part of a batch, as a tuple that sums to 1. You may set it at any time."""
        return self._shares

    @shares.setter
    def shares(self, shares: ArrayLike | None) -> None:
        count = len(self._buffers)
        given = [1] * count if shares is None else to_array(shares).ravel().tolist()
        numbers = [checks.number("each of shares", share, 0, 1e300) for share in given]
        if len(numbers) != count or not sum(numbers):
            raise ValueError(f"shares must be {count} numbers, not all 0, got {shares!r:.200}")
        self._shares = tuple(share / sum(numbers) for share in numbers)

    def sample(
        self,
        batch_size: int,
        *,
        beta: float = 0.4,
        n_step: int = 1,
        gamma: float | None = None,
        replace: bool = True,
        latest: int | None = None,
        keys: Iterable[str] | None = None,
        seed: int | None = None,
        future: Future | None = None,
        hindsight: Hindsight | None = None,
    ) -> Batch:
        """Draw rows or n-step transitions, as `ReplayBuffer.sample` does from each buffer.

        Args:
            batch_size: How many in all. Each buffer gives its share, rounded at random.
            beta: The exponent of the importance weights.
            n_step: How many steps a transition spans.
            gamma: The discount.
            replace: Whether a row may come more than once.
            latest: Draw uniformly from only this many of each buffer's newest rows.
            keys: The top-level fields to fetch. The buffers may differ in the others.
            seed: Makes the draw depend only on this number and on the stored rows and priorities.
            future: Also fetch a later row of each row's episode.
            hindsight: Give some rows a goal that their episode reached.

        Returns:
            A batch with `source`. Each id is its buffer's own plus `(source + 1) * 2**60`.

        Raises:
            EmptyError: A buffer with a share has nothing to draw.
            SchemaError: The buffers differ in a field that is fetched.
        """
        keys, returns = None if keys is None else frozen(keys), gamma is not None
        arguments = batch_size, keys, n_step, returns, future, hindsight, replace, latest
        return self._samplers.draw((self._shares, for_rows, *arguments), beta, gamma, seed)

    def sample_sequences(
        self,
        batch_size: int,
        length: int | None,
        *,
        burn_in: int = 0,
        by: Literal["step", "episode"] = "step",
        cross_episodes: bool = False,
        beta: float = 0.4,
        replace: bool = True,
        latest: int | None = None,
        keys: Iterable[str] | None = None,
        seed: int | None = None,
        pad: bool = True,
    ) -> Batch:
        """Draw windows or episodes, as `ReplayBuffer.sample_sequences` does from each buffer.

        Args:
            batch_size: How many in all. Each buffer gives its share, rounded at random.
            length: The steps from the drawn row on, or `None` for whole episodes.
            burn_in: The steps before the drawn row.
            by: Whether rows or finished episodes are drawn.
            cross_episodes: Whether a window runs on into the env's neighbouring episodes.
            beta: The exponent of the importance weights.
            replace: Whether a row or episode may come more than once.
            latest: Draw uniformly from only this many of each buffer's newest rows or episodes.
            keys: The top-level fields to fetch. The buffers may differ in the others.
            seed: Makes the draw depend only on this number and on the stored rows and priorities.
            pad: Whether missing steps are zeros. If not, only complete windows are drawn.

        Returns:
            A batch with a `source` for each window, and ids as for `sample`.

        Raises:
            EmptyError: A buffer with a share has nothing to draw.
            SchemaError: The buffers differ in a field that is fetched.
        """
        keys, form = None if keys is None else frozen(keys), (length, burn_in, by, cross_episodes)
        call = self._shares, for_windows, batch_size, keys, *form, pad, replace, latest
        return self._samplers.draw(call, beta, None, seed)

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        """Set priorities in the buffers that the rows came from. Uniform buffers are skipped.

        Args:
            ids: From a batch of this `Mix`. Padding (-1) and rows that are gone are skipped.
            priorities: A number of at least 0 for each id.

        Returns:
            How many of the values were applied.

        Raises:
            ValueError: A priority is negative or not finite, or an id is not from this `Mix`.
                Nothing is changed.
        """
        ids, given = values.as_ids("ids", ids), values.as_priorities("priorities", priorities)
        row_priorities.check_shapes(ids, given)
        changes = []
        for buffer, own in zip(self._buffers, self._own_ids(ids), strict=True):
            context = buffer._handle.context()
            row_priorities.check(context, own.ravel(), given.ravel())
            if context.store.settings.priority:
                changes.append((context, own, given))
        return sum(row_priorities.update(*change) for change in changes)

    def update(
        self, ids: ArrayLike, rows: Mapping[str, Value] | None = None, /, **fields: Value
    ) -> int:
        """Change mutable fields in the buffers that the rows came from, as `ReplayBuffer.update`.

        Args:
            ids: From a batch of this `Mix`. Padding (-1) and rows that are gone are skipped.
            rows: New values for any of the mutable fields, each with the shape of `ids` in front.
            **fields: The values as keywords, beside or in place of `rows`.

        Returns:
            How many rows were changed.

        Raises:
            SchemaError: A field is not mutable in a buffer that has one of the rows, or a value
                does not fit it. Nothing is changed.
            ValueError: An id is not from this `Mix`. Nothing is changed.
        """
        changes = []
        for buffer, own in zip(
            self._buffers, self._own_ids(values.as_ids("ids", ids)), strict=True
        ):
            if (own != PADDING).any():
                context = buffer._handle.context()
                row_priorities.check_issued(context, own)
                changes.append((context, own, updates.converted(context, own, rows, fields)))
        return sum(updates.apply(*change) for change in changes)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._buffers, self._shares)

    def __repr__(self) -> str:
        parts = zip(self._shares, self._buffers, strict=True)
        return f"<Mix of {', '.join(f'{share:.0%} {buffer.name!r}' for share, buffer in parts)}>"

    def _own_ids(self, ids: np.ndarray) -> list[np.ndarray]:
        """For each buffer, the ids as it knows them, with padding for the others' rows."""
        sources, own = np.divmod(ids, MAX_ID)
        foreign = (ids != PADDING) & ((sources < 1) | (sources > len(self._buffers)))
        if foreign.any():
            raise ValueError(f"ids has {ids[foreign][0]}, which no batch of this Mix can have")
        return [np.where(sources == 1 + n, own, PADDING) for n in range(len(self._buffers))]
