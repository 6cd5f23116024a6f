"""A collector's function and arguments, and how they reach its process."""

import contextlib
import inspect
import queue
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shmreplay.buffer import ReplayBuffer
from shmreplay.collectors import pickling
from shmreplay.collectors.collector import Collector
from shmreplay.collectors.memory_file import MemoryFile
from shmreplay.weights import SharedWeights

_FOR_THREADS = (threading.Event, queue.Queue, queue.SimpleQueue)


class Job:
    """A call that a forked child inherits, and any other gets as a `_PackedJob`."""

    def __init__(self, target: Callable[..., object], args: Sequence[Any]) -> None:
        _check_call(target, args)
        self._target = target
        self._args = tuple(args)
        self._parcel: MemoryFile | None = None
        self._by_name: dict[str, bool] = {}

    def run(self, collector: Collector) -> None:
        self._target(collector, *self._args)

    def __reduce__(self) -> tuple[Any, ...]:
        # Not through the pipe that starts the child: a large write to it blocks the parent while
        # the child imports, and for ever if the child dies there.
        self._parcel = MemoryFile()
        self._parcel.append(pickling.dumps((self._target, self._args), self._by_name))
        return _PackedJob, (self._parcel, set(_blocks_of_main().values()))

    @contextlib.contextmanager
    def sending(self) -> Iterator[None]:
        """The context in which to start one process with this job."""
        main = vars(sys.modules["__main__"])
        # A program read from standard input names a file that the child would fail to import.
        hidden = main.pop("__file__") if main.get("__file__") == "<stdin>" else None
        try:
            yield
        finally:
            self._parcel = None
            if hidden:
                main["__file__"] = hidden


class _PackedJob:
    """Unpickles as late as it can, so that a failure there is reported like any other."""

    def __init__(self, parcel: MemoryFile, parents_blocks: set[str]) -> None:
        self._parcel = parcel
        self._parents_blocks = parents_blocks

    def run(self, collector: Collector) -> None:
        for variable, name in _blocks_of_main().items():
            if name not in self._parents_blocks:
                warnings.warn(
                    f"this collector made its own {variable!r} when it imported the main script, "
                    'and the parent does not see it. Create it under `if __name__ == "__main__":`, '
                    "and pass it in args.",
                    RuntimeWarning,
                    stacklevel=1,
                )
        target, args = pickling.loads(self._parcel.read(0, self._parcel.size()))
        self._parcel.empty()
        target(collector, *args)


def _blocks_of_main() -> dict[str, str]:
    """The names of the buffers and weights that are variables of the main script."""
    return {
        variable: value.name
        for variable, value in list(vars(sys.modules["__main__"]).items())
        if issubclass(type(value), ReplayBuffer | SharedWeights)
    }


def _check_call(target: Callable[..., object], args: Sequence[Any]) -> None:
    """Refuse here what would fail only after a process has started, or do nothing in silence."""
    if not callable(target):
        raise TypeError(f"target must be a function that takes a collector, got {target!r}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, such as (buffer,), got {type(args).__name__}")
    lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if any(is_lazy(target) for is_lazy in lazy):
        raise TypeError(
            "target has `yield` or `async`, so calling it would run none of its code. Use a plain "
            "function, which can send values with collector.report()."
        )
    try:
        with contextlib.suppress(ValueError):  # Some built-ins have no signature.
            inspect.signature(target, follow_wrapped=False).bind(None, *args)
    except TypeError as error:
        raise TypeError(
            f"target cannot be called as target(collector, *args) with {len(args)} args: {error}. "
            "Give it a first parameter for the collector, and then one for each of args."
        ) from None
    for index, value in enumerate(args):
        if isinstance(value, _FOR_THREADS):
            raise TypeError(
                f"args[{index}] is a {type(value).__name__} for threads, of which each collector "
                'would get a copy. Make one with multiprocessing.get_context("spawn").'
            )
