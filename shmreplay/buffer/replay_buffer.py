"""`ReplayBuffer`: making, finding, describing, saving and closing one."""

import os
import tempfile
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import numpy as np

from shmreplay import checkpoint
from shmreplay.buffer import merge
from shmreplay.buffer.changing import Changing
from shmreplay.buffer.reading import Reading
from shmreplay.memory import names
from shmreplay.memory.names import Directory
from shmreplay.schema.fields import Field
from shmreplay.schema.leaves import Schema
from shmreplay.settings import Proportional, Rank, RateLimit, Settings
from shmreplay.store import pacing, scan
from shmreplay.store.handle import Handle
from shmreplay.store.store import Store
from shmreplay.support import checks, pickles
from shmreplay.support.nested import nest
from shmreplay.support.text import printable

_Class = TypeVar("_Class")


def _with_own_methods(cls: type[_Class]) -> type[_Class]:
    """Have `help` and Python's errors show the bases' methods as this class's own."""
    for base in cls.__bases__:
        for name, method in vars(base).items():
            if not name.startswith("_"):
                method.__qualname__ = f"{cls.__name__}.{name}"
                setattr(cls, name, method)
    return cls


@_with_own_methods
class ReplayBuffer(Reading, Changing):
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
        """The memory that the buffer takes. With compressed frames it grows as rows need it."""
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

    def extend_from(self, other: "ReplayBuffer", latest: int | None = None) -> None:
        """Add the rows of another buffer, with their episodes and priorities, under new ids.

        Args:
            other: A buffer with the same names, shapes and dtypes.
            latest: How many of its newest rows, or `None` for all.

        Raises:
            ValueError: The fields differ, or `other` is this buffer.
        """
        if not isinstance(other, ReplayBuffer):
            raise ValueError(
                f"other must be a ReplayBuffer, got {type(other).__name__}; for arrays use extend()"
            )
        with other._handle.sampler() as sampler:
            merge.extend_from(self._handle.appender(), sampler, latest)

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
