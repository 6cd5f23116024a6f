"""The half of `ReplayBuffer` that gives batches."""

from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from shmreplay.batch import Batch
from shmreplay.sampling import reads
from shmreplay.sampling.options import (
    Future,
    Hindsight,
    for_rows,
    for_starts,
    for_windows,
    frozen,
    names_in,
)
from shmreplay.sampling.sampler import Samplers, samplers_of
from shmreplay.schema import values
from shmreplay.store.handle import Handle
from shmreplay.support.lazy import lazy


class Reading:
    _handle: Handle

    @lazy
    def _samplers(self) -> Samplers:
        return samplers_of(self._handle)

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
        """Draw rows or n-step transitions, by priority if the buffer has one.

        Args:
            batch_size: How many.
            beta: The exponent of the importance weights, from 0 to 1.
            n_step: How many steps a transition spans, or fewer where its episode ends.
            gamma: The discount. With it, `reward` is the discounted sum over those steps, the flags
                and `next_` fields come from the last, and the batch has `discount` and `steps`.
            replace: Whether a row may come more than once.
            latest: Draw uniformly from only this many of the newest rows.
            keys: The top-level fields to fetch, or `None` for all.
            seed: Makes the draw depend only on this number and on the stored rows and priorities.
            future: Also fetch a later row of each row's episode.
            hindsight: Give some rows a goal that their episode reached.

        Returns:
            A batch whose fields have the shape `(batch_size, ...)`.

        Raises:
            EmptyError: There is nothing to draw, or too little for `replace=False`.
            ValueError: An argument is out of range, or needs a field that the buffer lacks.
            TimeoutError: A `RateLimit` ran out of time.

        Example:
            >>> import shmreplay as sr
            >>> buffer = sr.ReplayBuffer(10, {"reward": sr.Field(), "done": sr.Field((), bool)})
            >>> _ = buffer.extend(reward=[1, 1, 1], done=[False, False, True])
            >>> batch = buffer.sample(32, n_step=2, gamma=0.5)
            >>> batch["reward"].shape, float(batch["reward"].max())
            ((32,), 1.5)
        """
        keys, returns = None if keys is None else frozen(keys), gamma is not None
        call = None, for_rows, batch_size, keys, n_step, returns, future, hindsight, replace, latest
        return self._samplers.draw(call, beta, gamma, seed)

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
        """Draw windows of consecutive steps of one env, or whole episodes.

        Args:
            batch_size: How many windows.
            length: The steps from the drawn row on, or `None` for whole episodes.
            burn_in: The steps before the drawn row, which is thus in column `burn_in`.
            by: With "step", rows are drawn as by `sample`. With "episode", finished episodes are
                equally likely, and the row is any stored one that leaves `length` steps.
            cross_episodes: Whether a window runs on into the env's neighbouring episodes.
            beta: The exponent of the importance weights, from 0 to 1.
            replace: Whether a row, or with `by="episode"` an episode, may come more than once.
            latest: Draw uniformly from only this many of the newest rows or episodes.
            keys: The top-level fields to fetch, or `None` for all.
            seed: Makes the draw depend only on this number and on the stored rows and priorities.
            pad: Whether missing steps are zeros. If not, only complete windows are drawn.

        Returns:
            A batch whose fields have the shape `(batch_size, burn_in + length, ...)`, with `mask`
            and `first` for each step and `weights` for each window.

        Raises:
            EmptyError: There is nothing to draw, or too little for `replace=False`.
            ValueError: An argument is out of range, or `length=None` does not go with the others,
                or with episodes so long that the buffer seldom holds them whole.
            TimeoutError: A `RateLimit` ran out of time.

        Example:
            >>> import shmreplay as sr
            >>> buffer = sr.ReplayBuffer(10, {"x": sr.Field()})
            >>> _ = buffer.extend(x=[1, 2, 3])
            >>> buffer.sample_sequences(1, 3, pad=False)["x"].tolist()
            [[1.0, 2.0, 3.0]]
        """
        keys, form = None if keys is None else frozen(keys), (length, burn_in, by, cross_episodes)
        call = None, for_windows, batch_size, keys, *form, pad, replace, latest
        return self._samplers.draw(call, beta, None, seed)

    def sample_starts(
        self, batch_size: int | None = None, *, keys: Iterable[str] | None = None
    ) -> Batch:
        """Draw first rows of episodes, finished or not, uniformly.

        Args:
            batch_size: How many, or `None` for all of them, oldest first.
            keys: The top-level fields to fetch, or `None` for all.

        Returns:
            A batch of rows.

        Raises:
            EmptyError: `batch_size` is given and no first row is stored.
        """
        if batch_size is not None:
            return self._samplers.draw(
                (None, for_starts, batch_size, names_in(keys)), 0.0, None, None
            )
        with self._samplers.borrowed() as sampler:
            return reads.all_starts(sampler, keys)

    def get(
        self,
        ids: ArrayLike,
        *,
        n_step: int = 1,
        gamma: float | None = None,
        keys: Iterable[str] | None = None,
        seed: int | None = None,
        future: Future | None = None,
        hindsight: Hindsight | None = None,
    ) -> Batch:
        """The rows with these ids, in this order.

        Args:
            ids: Of any shape.
            n_step: As for `sample`.
            gamma: As for `sample`.
            keys: The top-level fields to fetch, or `None` for all.
            seed: Fixes what `future` and `hindsight` choose at random.
            future: As for `sample`.
            hindsight: As for `sample`.

        Returns:
            A batch whose fields have the shape of `ids` in front.

        Raises:
            KeyError: A row is gone.
            ValueError: An id was never issued, or an argument is out of range.
        """
        ids = np.atleast_1d(values.as_ids("ids", ids))
        arguments = names_in(keys), n_step, gamma is not None, future, hindsight
        with self._samplers.borrowed() as sampler:
            return reads.get(sampler, ids, arguments, gamma, seed)

    def latest(self, n: int | None = None, *, keys: Iterable[str] | None = None) -> Batch:
        """The newest rows, oldest first.

        Args:
            n: How many at most, or `None` for all.
            keys: The top-level fields to fetch, or `None` for all.

        Returns:
            A batch, which may have no rows.
        """
        with self._samplers.borrowed() as sampler:
            return reads.latest(sampler, n, keys)

    def epoch(
        self,
        batch_size: int,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        keys: Iterable[str] | None = None,
    ) -> Iterator[Batch]:
        """Go once over the rows stored now. Those that are overwritten first are skipped.

        Args:
            batch_size: The rows in each batch.
            shuffle: Whether the order is random, or oldest first.
            drop_last: Whether to leave out a last batch that is short.
            keys: The top-level fields to fetch, or `None` for all.

        Returns:
            An iterator of batches.
        """
        return reads.epoch(self._samplers, batch_size, shuffle, drop_last, keys)
