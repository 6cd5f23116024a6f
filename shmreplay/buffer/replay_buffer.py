"""`ReplayBuffer`: the documented calls, each of which hands its work to a package below."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from shmreplay import checkpoint
from shmreplay.batch import Batch
from shmreplay.buffer import merge
from shmreplay.buffer.reader import Reader
from shmreplay.buffer.writer import Writer
from shmreplay.kernels import write
from shmreplay.kernels.layout import MAX_ID
from shmreplay.memory import names
from shmreplay.memory.names import Directory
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
from shmreplay.sampling.sampler import samplers_of
from shmreplay.schema import values
from shmreplay.schema.fields import Field
from shmreplay.schema.leaves import Schema
from shmreplay.schema.values import Value
from shmreplay.settings import Proportional, Rank, RateLimit, Settings
from shmreplay.store import pacing, scan, updates
from shmreplay.store import priorities as row_priorities
from shmreplay.store.handle import Handle
from shmreplay.store.store import Store
from shmreplay.support import checks, pickles
from shmreplay.support.nested import nest
from shmreplay.support.text import printable


class ReplayBuffer:
    """A ring of transitions in named shared memory, which many processes write and read at once.

    Pass this object to other processes through `Collectors`, `multiprocessing` or `fork`, and they
    share its rows. Any other pickling raises `TypeError`, and `copy.deepcopy` makes a new buffer.
    Threads may share it. Any call raises `ClosedError` once it is closed.

    Args:
        capacity: How many rows it holds. The oldest are overwritten.
        fields: Maps names to `Field`, `Frames`, or nested mappings of them.
        name: What `attach` finds it by. By default a random one.
        priority: How rows are drawn. `None` is uniform.
        rate_limit: Keeps writers and learners in step.
        persist: Whether the name stays until `unlink()`. Otherwise other processes can attach
            only until you close this object.
        directory: Keeps it in a file there, in place of `/dev/shm`.
        seed: Fixes the draws of this object.

    Raises:
        SchemaError: The fields cannot be stored.
        ValueError: Another argument is out of range.
        FileExistsError: The name is taken.
        MemoryError: There is no room for it.

    Example:
        >>> import shmreplay as sr
        >>> with sr.ReplayBuffer(1000, {"obs": sr.Field(3)}) as buffer:
        ...     _ = buffer.add(obs=[0.1, 0.2, 0.3])
        ...     buffer.sample(32)["obs"].shape
        (32, 3)
    """

    def __init__(
        self,
        capacity: int,
        fields: Mapping[str, Field | Mapping[str, Any]],
        *,
        name: str | None = None,
        priority: Proportional | Rank | None = None,
        rate_limit: RateLimit | None = None,
        persist: bool = False,
        directory: Directory = None,
        seed: int | None = None,
    ) -> None:
        settings, seed = Settings(capacity, Schema(fields), priority, rate_limit), checks.seed(seed)
        self._open(Store.create(settings, name=name, persist=persist, directory=directory), seed)

    @classmethod
    def attach(
        cls,
        name: str,
        *,
        directory: Directory = None,
        timeout: float | None = 0.0,
        seed: int | None = None,
    ) -> "ReplayBuffer":
        """Open a buffer that exists, from any program of the same user.

        Args:
            name: The buffer's name.
            directory: The one that it was created with.
            timeout: Seconds to wait for it to appear, or `None` for no limit.
            seed: Fixes the draws of the new object.

        Returns:
            Another object for the same rows.

        Raises:
            FileNotFoundError: No buffer has that name.
            PermissionError: Its file belongs to another user, or others can change it.
            FormatError: It is damaged, or comes from a later release.
        """
        seed = checks.seed(seed)
        store = Store.attach(name, directory, checks.seconds("timeout", timeout))
        return cls.__new__(cls)._open(store, seed)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        name: str | None = None,
        capacity: int | None = None,
        rate_limit: RateLimit | Literal["saved"] | None = "saved",
        persist: bool = False,
        directory: Directory = None,
        seed: int | None = None,
        progress: bool = False,
    ) -> "ReplayBuffer":
        """Create a buffer from a checkpoint, with its rows, ids, priorities and settings.

        Args:
            path: A file that `save` wrote.
            name: As for a new buffer; the old name is not in the file.
            capacity: In place of the saved one. A smaller one keeps the newest rows.
            rate_limit: A `RateLimit` in place of the saved one, or `None` for none.
            persist: As for a new buffer.
            directory: As for a new buffer.
            seed: As for a new buffer.
            progress: Whether to show a bar, which needs the `progress` extra.

        Returns:
            The new buffer.

        Raises:
            FormatError: The file is damaged, or comes from a later release.
            FileExistsError: The name is taken.
            MemoryError: There is no room for it.
        """
        seed = checks.seed(seed)
        where = {"name": name, "persist": persist, "directory": directory}
        store = checkpoint.load(path, capacity, progress, where, rate_limit)
        return cls.__new__(cls)._open(store, seed)

    @property
    def name(self) -> str:
        """What `attach` finds this buffer by."""
        return self._name

    @property
    def capacity(self) -> int:
        """A row stays until this many later ids are issued."""
        return self._settings.capacity

    @property
    def fields(self) -> dict[str, Any]:
        """The fields, nested as declared."""
        return nest(self._settings.schema.leaves)

    @property
    def nbytes(self) -> int:
        """The memory that the buffer takes. With `Frames` it grows as rows need it."""
        return self._handle.nbytes()

    def __len__(self) -> int:
        """How many rows are stored."""
        return self._handle.store().size()

    def ids(self) -> np.ndarray:
        """The ids of the stored rows.

        Returns:
            An int64 array, oldest first.
        """
        return scan.newest(self._handle.sequential_context())

    def stats(self) -> dict[str, Any]:
        """What the buffer holds, and what has happened to it since its creation.

        Returns:
            A dict that is ready for JSON: `name`, `size`, `capacity`, `nbytes` and `frame_ratio`;
            the totals `added`, `sampled`, `episodes` and `breaks`; the open `handles` and their
            `pids`; and `persist`, `priority` and `rate_limit`.
        """
        return self._handle.store().stats()

    def wait(self, size: int, timeout: float | None = None) -> None:
        """Block until enough rows are stored. A `RateLimit` lets the writers go that far.

        Args:
            size: How many rows.
            timeout: Seconds to wait, or `None` for no limit.

        Raises:
            TimeoutError: The time ran out.
            ValueError: `size` is above the capacity.
        """
        size, timeout = checks.integer("size", size, 0), checks.seconds("timeout", timeout)
        pacing.wait_for_size(self._handle.store(), size, timeout)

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
        write.tidy.run(context.address, 2 * MAX_ID, 0, 0)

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

    def extend_from(self, other: "ReplayBuffer", latest: int | None = None) -> None:
        """Add the rows of another buffer, with their episodes and priorities, under new ids.

        The writers of `other` wait before they overwrite a row that is not copied yet.

        Args:
            other: A buffer with the same names, shapes and dtypes.
            latest: How many of its newest rows, or `None` for all.

        Raises:
            ValueError: The fields differ, or `other` is this buffer.
            TimeoutError: A `RateLimit` ran out of time.
            MemoryError: The frames need more room, and there is none.
        """
        if not isinstance(other, ReplayBuffer):
            raise ValueError(
                f"other must be a ReplayBuffer, got {type(other).__name__}; for arrays use extend()"
            )
        merge.extend_from(self._handle.appender(), other._handle.sequential_context(), latest)

    def reader(
        self,
        length: int | None = None,
        *,
        burn_in: int = 0,
        keys: Iterable[str] | None = None,
        hold: bool = True,
    ) -> Reader:
        """Make a `Reader`, which gives every row once, from the oldest that is stored on.

        Args:
            length: With this it gives windows of so many steps, each env's one after another.
            burn_in: The steps before each window, which are the end of the window before.
            keys: The top-level fields to fetch, or `None` for all.
            hold: Whether a writer waits before it overwrites a row that is not taken yet.

        Returns:
            The reader, for use in this process.

        Raises:
            ValueError: An argument is out of range.
            ReplayError: Too many readers and saves hold rows of this buffer already.

        Example:
            >>> import shmreplay as sr
            >>> buffer = sr.ReplayBuffer(10, {"x": sr.Field((), int)})
            >>> _ = buffer.extend(x=[1, 2, 3, 4, 5])
            >>> with buffer.reader(2) as reader:
            ...     reader.take(2)["x"].tolist()
            [[1, 2], [3, 4]]
        """
        return Reader(self._handle, length, burn_in, keys, hold)

    def ingest(self, piece: bytes) -> int:
        """Add the rows that a reader exported, under new ids.

        Given one reader's pieces in order, this object continues each env's stream across them.
        After a missing piece the open episodes end.

        Args:
            piece: What `Reader.export` returned, for a buffer with the same fields.

        Returns:
            How many rows were added. That is 0 for a piece that this object has added before.

        Raises:
            FormatError: The piece is damaged. Nothing is added.
            ValueError: The fields differ.
            TimeoutError: A `RateLimit` ran out of time.
            MemoryError: The frames need more room. Given the piece again, it adds the rest.
        """
        return self._ingester.ingest(piece)

    def save(
        self, path: str | os.PathLike[str], *, progress: bool = False, hold: bool = True
    ) -> int:
        """Write a checkpoint while the writers go on. It replaces the file only once it is whole.

        Args:
            path: The file.
            progress: Whether to show a bar, which needs the `progress` extra.
            hold: Whether a writer waits before it overwrites a row that is not saved yet. With
                `False` none waits, and the file lacks the oldest rows if writers overtake the save.

        Returns:
            How many rows were saved.

        Raises:
            ReplayError: With `hold=False`, under half of the rows were left. The file is unchanged.
            OSError: The file cannot be written.

        Example:
            >>> import shmreplay as sr
            >>> buffer = sr.ReplayBuffer(10, {"x": sr.Field()})
            >>> _ = buffer.extend(x=[1, 2, 3])
            >>> buffer.save("replay.npz")
            3
            >>> len(sr.ReplayBuffer.load("replay.npz"))
            3
        """
        context = self._handle.sequential_context()
        return checkpoint.save(context, path, progress, checks.flag("hold", hold))

    def close(self) -> None:
        """Let go of the buffer. If this object created it without `persist`, the name goes too."""
        self._handle.close()

    def unlink(self) -> None:
        """Remove the name. The memory goes when the last process has closed the buffer."""
        names.unlink_if_token(self._path, self._file, self._token)

    def __enter__(self) -> "ReplayBuffer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        refusal = (
            f"a pickle of buffer {self._name!r} would not hold its rows. To keep them in a file, "
            "use buffer.save(path). To share them with a process that Collectors or "
            "multiprocessing did not start, send buffer.name and call ReplayBuffer.attach(name)."
        )
        directory = self._handle.store().block.directory
        return pickles.as_handle(refusal, _attach, type(self), self._name, directory, self._token)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ReplayBuffer":
        block = self._handle.store().block
        with tempfile.TemporaryDirectory(
            dir=None if block.in_memory else block.directory
        ) as folder:
            self.save(path := os.path.join(folder, "copy.npz"))
            return self.load(path, directory=block.directory)

    def __repr__(self) -> str:
        fields = ", ".join(map(printable, self._settings.schema.fields))
        return f"<ReplayBuffer {self._name!r} of capacity {self.capacity:,}: {fields}>"

    def _open(self, store: Store, seed: int | None, seated: bool = True) -> "ReplayBuffer":
        self._name, self._path, self._file = store.block.name, store.block.path, store.block.file
        self._settings, self._token = store.settings, store.token
        self._handle = Handle(store, seed, seated)
        self._samplers = samplers_of(self._handle)
        self._ingester = merge.Ingester(self._handle)
        return self


def _attach(
    kind: type[ReplayBuffer], name: str, directory: str, token: str | None = None
) -> ReplayBuffer:
    """Pickles of release 0.1.0 have no token."""
    remedy = "A pickle of a buffer holds only its name: to keep the rows, use save()."
    try:
        buffer = kind.attach(name, directory=directory)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error} {remedy}") from None
    if token not in (None, buffer._token):
        buffer.close()
        raise FileNotFoundError(
            f"the buffer that was pickled as {name!r} is gone, and another has its name. {remedy}"
        )
    return buffer
