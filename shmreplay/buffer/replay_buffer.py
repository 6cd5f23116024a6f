"""`ReplayBuffer`: the public front of a handle. The work is done in the modules that it calls."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from shmreplay import checkpoint
from shmreplay.batch import Batch
from shmreplay.buffer import merge
from shmreplay.buffer.threads import ThreadStates
from shmreplay.buffer.writer import Writer
from shmreplay.kernels import upkeep
from shmreplay.memory import names
from shmreplay.memory.names import Directory
from shmreplay.sampling import priorities as row_priorities
from shmreplay.sampling import rows as row_batches
from shmreplay.sampling import sequences
from shmreplay.sampling.plan import Allocate
from shmreplay.schema.leaves import Schema
from shmreplay.settings import Proportional, Rank, RateLimit, Settings
from shmreplay.store import pacing, scan
from shmreplay.store.store import Store
from shmreplay.support import checks, waiting
from shmreplay.support.nested import nest


class ReplayBuffer:
    """A ring of `capacity` rows in named shared memory, and this process's handle of it.

    `fields` maps names to `Field`, `Frames` or nested mappings of them. Draws are uniform unless
    `priority` is given. The name lives until this handle is closed or, with `persist=True`, until
    `unlink()`. `directory` puts the block in a file there. `seed` fixes this handle's draws.

    A handle pickles as its name, survives `fork`, and may be used from several threads.
    """

    def __init__(
        self,
        capacity: int,
        fields: Mapping[str, Any],
        *,
        name: str | None = None,
        priority: Proportional | Rank | None = None,
        rate_limit: RateLimit | None = None,
        persist: bool = False,
        directory: Directory = None,
        seed: int | None = None,
    ) -> None:
        settings, seed = Settings(capacity, Schema(fields), priority, rate_limit), _checked(seed)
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
        """Open another handle of a buffer, waiting up to `timeout` seconds for its name."""
        seed = _checked(seed)
        store = Store.attach(name, directory, checks.seconds("timeout", timeout))
        return cls.__new__(cls)._open(store, seed)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        name: str | None = None,
        capacity: int | None = None,
        persist: bool = False,
        directory: Directory = None,
        seed: int | None = None,
        progress: bool = False,
    ) -> "ReplayBuffer":
        """Create a buffer from a checkpoint. A smaller `capacity` keeps the newest rows."""
        seed = _checked(seed)
        where = {"name": name, "persist": persist, "directory": directory}
        return cls.__new__(cls)._open(checkpoint.load(path, capacity, progress, where), seed)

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
        """The size of the block."""
        return self._file.st_size

    def __len__(self) -> int:
        return self._threads.store().size()

    def ids(self) -> np.ndarray:
        """The ids of the stored rows, oldest first."""
        return scan.newest(self._threads.sampler().context)

    def stats(self) -> dict[str, Any]:
        """Size, settings, open handles and the counters since creation, ready for JSON."""
        return self._threads.store().stats()

    def wait(self, size: int, timeout: float | None = None) -> None:
        """Block until at least `size` rows are stored, or raise `TimeoutError`."""
        store, timeout = self._threads.store(), checks.seconds("timeout", timeout)
        size = checks.integer("size", size, 0)
        if size > store.capacity:
            raise ValueError(f"size={size:,} can never be reached: capacity is {store.capacity:,}")
        pacing.check_reachable(store, size)
        if not waiting.poll(lambda: len(self) >= size, timeout):
            raise TimeoutError(
                f"after {timeout} s the buffer has {len(self):,} of {size:,} rows. "
                "Check that its writers run and that Frames have enough spare, or raise timeout."
            )

    def clear(self) -> None:
        """Drop all rows, also while others write. Ids and counters go on."""
        sampler = self._threads.sampler()
        upkeep.clear.run(sampler.address)

    def add(
        self, row: Mapping[str, Any] | None = None, /, *, priority: Any = None, **fields: Any
    ) -> int:
        """Store one row, given as a mapping or as keywords, and return its id."""
        return self._threads.appender().add(row, fields, priority)

    def extend(
        self, rows: Mapping[str, Any] | None = None, /, *, priority: Any = None, **fields: Any
    ) -> np.ndarray:
        """Store consecutive steps of one stream, given along a leading axis; return their ids."""
        return self._threads.appender().extend(rows, fields, priority)

    def end_episode(self) -> None:
        """End the episode that this thread's `add` and `extend` write, as if truncated."""
        self._threads.appender().end_episodes()

    def writer(self, num_envs: int, *, autoreset: str | None) -> Writer:
        """A `Writer` with one stream per env.

        With `autoreset="next_step"`, Gymnasium's default, it drops the row that follows a flag.
        With `None` every row is a transition.
        """
        return Writer(self._threads, num_envs, autoreset)

    def extend_from(self, other: "ReplayBuffer", latest: int | None = None) -> None:
        """Add the rows of `other`, or its `latest` ones, with their episodes and priorities."""
        if not isinstance(other, ReplayBuffer):
            raise ValueError(
                f"other must be a ReplayBuffer, got {type(other).__name__}; for arrays use extend()"
            )
        merge.extend_from(self._threads.appender(), other._threads.sampler(), latest)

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
    ) -> Batch:
        """Draw rows, by priority if there is one, or uniformly from the `latest` rows.

        `beta` is the exponent of the weights. With `gamma`, each row spans up to `n_step` steps
        and the batch has `discount` and `steps`. `keys` names the top-level fields to fetch.
        """
        return row_batches.sample(
            self._threads.sampler(), batch_size, beta, n_step, gamma, replace, latest, keys
        )

    def sample_sequences(
        self,
        batch_size: int,
        length: int | None,
        *,
        burn_in: int = 0,
        by: str = "step",
        cross_episodes: bool = False,
        beta: float = 0.4,
        replace: bool = True,
        latest: int | None = None,
        keys: Iterable[str] | None = None,
    ) -> Batch:
        """Draw windows of shape `(batch_size, burn_in + length, ...)`, padded with zeros.

        Column `burn_in` is the anchor. With `by="step"` anchors are drawn like rows. With
        `by="episode"` finished episodes are equally likely, and `length=None` gives them whole.
        """
        sampler = self._threads.sampler()
        return sequences.sample(
            sampler, batch_size, length, burn_in, by, cross_episodes, beta, replace, latest, keys
        )

    def sample_starts(
        self, batch_size: int | None = None, *, keys: Iterable[str] | None = None
    ) -> Batch:
        """Draw first rows of episodes uniformly, or return them all."""
        return row_batches.starts(self._threads.sampler(), batch_size, keys)

    def get(
        self,
        ids: Any,
        *,
        n_step: int = 1,
        gamma: float | None = None,
        keys: Iterable[str] | None = None,
    ) -> Batch:
        """The rows with these ids, in this order. Raises `KeyError` for one that is gone."""
        return row_batches.get(self._threads.sampler(), ids, n_step, gamma, keys)

    def latest(self, n: int | None = None, *, keys: Iterable[str] | None = None) -> Batch:
        """The newest `n` rows, or all, oldest first."""
        return row_batches.latest(self._threads.sampler(), n, keys)

    def epoch(
        self,
        batch_size: int,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        keys: Iterable[str] | None = None,
    ) -> Iterator[Batch]:
        """Iterate once over the rows stored now. Those that go before their turn are skipped."""
        return row_batches.epoch(self._threads.sampler, batch_size, shuffle, drop_last, keys)

    def update_priorities(self, ids: Any, priorities: Any) -> int:
        """Set priorities and return how many were applied; -1 and rows now gone are skipped."""
        return row_priorities.update(self._threads.sampler(), ids, priorities)

    def priorities(self, ids: Any) -> np.ndarray:
        """The priorities of these rows as float32, with NaN for those that are gone."""
        return row_priorities.read(self._threads.sampler(), ids)

    def save(self, path: str | os.PathLike[str], *, progress: bool = False) -> None:
        """Write a checkpoint that replaces `path` atomically. Writers go on meanwhile."""
        checkpoint.save(self._threads.sampler().context, path, progress)

    def close(self) -> None:
        """Let go of the handle. Closing the creating one removes the name, unless it persists."""
        self._threads.close()

    def unlink(self) -> None:
        """Remove the name. Open handles keep working, and the memory goes with the last."""
        names.unlink_if_same(self._path, self._file)

    def __enter__(self) -> "ReplayBuffer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (type(self), self._name, self._threads.store().block.directory)

    def __repr__(self) -> str:
        fields = ", ".join(self._settings.schema.fields)
        return f"<ReplayBuffer {self._name!r} of capacity {self.capacity:,}: {fields}>"

    def _open(self, store: Store, seed: int | None, seated: bool = True) -> "ReplayBuffer":
        self._name, self._path, self._file = store.block.name, store.block.path, store.block.file
        self._settings, self._token = store.settings, store.token
        self._threads = ThreadStates(store, seed, seated)
        return self

    @classmethod
    def _observe(cls, name: str, directory: Directory = None) -> "ReplayBuffer":
        """A handle without a seat, which no counter shows. It must neither write nor draw."""
        return cls.__new__(cls)._open(Store.attach(name, directory), None, seated=False)

    def _gather_into(self, allocate: Allocate) -> None:
        """Have this thread's batches gathered into the uint8 arrays that `allocate` gives."""
        self._threads.sampler().allocate = allocate


def _attach(kind: type[ReplayBuffer], name: str, directory: str) -> ReplayBuffer:
    return kind.attach(name, directory=directory)


def _checked(seed: int | None) -> int | None:
    return None if seed is None else checks.integer("seed", seed, 0)
