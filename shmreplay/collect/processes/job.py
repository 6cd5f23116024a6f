"""How a collector's function and arguments reach its process."""

import ast
import contextlib
import inspect
import io
import multiprocessing.context
import multiprocessing.reduction
import os
import queue
import sys
import threading
import tokenize
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

from multiprocess.context import get_spawning_popen
from multiprocess.reduction import ForkingPickler

from shmreplay.buffer import ReplayBuffer
from shmreplay.collect.processes.mailbox import Mailbox
from shmreplay.weights import SharedWeights

_FOR_THREADS = (threading.Event, queue.Queue, queue.SimpleQueue)


class Job:
    """A call that a forked child inherits, and any other gets as a `_PackedJob`."""

    def __init__(self, target: Callable[..., object], args: Sequence[Any]) -> None:
        _check_call(target, args)
        self._target = target
        self._args = tuple(args)
        self._parcel: Mailbox | None = None

    def run(self, collector: Any) -> None:
        self._target(collector, *self._args)

    def __reduce__(self) -> tuple[Any, ...]:
        # Not through the pipe that starts the child: a large write to it blocks the parent while
        # the child imports, and for ever if the child dies there.
        pickled = io.BytesIO()
        # The standard library's queues and locks pickle only while it thinks that it spawns.
        multiprocessing.context.set_spawning_popen(get_spawning_popen())
        try:
            _Pickler(pickled).dump((self._target, self._args))
        finally:
            multiprocessing.context.set_spawning_popen(None)
        self._parcel = Mailbox()
        self._parcel.post(pickled.getvalue())
        return _PackedJob, (self._parcel, _buffers_of_main())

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


class _PackedJob:
    """Unpickles as late as it can, so that a failure there is reported like any other."""

    def __init__(self, parcel: Mailbox, parents_buffers: set[str]) -> None:
        self._parcel = parcel
        self._parents_buffers = parents_buffers

    def run(self, collector: Any) -> None:
        _warn_of_own_blocks(self._parents_buffers)
        target, args = ForkingPickler.loads(self._parcel.collect()[0].body)
        target(collector, *args)


class _Pickler(ForkingPickler):
    """Sends what the child will define itself by name, and other code with the globals it uses."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, recurse=True)
        self._importable = _names_defined_on_import()
        # Not torch's reducers, with which a collector would share the learner's own tensors.
        standard = multiprocessing.reduction.ForkingPickler(io.BytesIO()).dispatch_table
        self.dispatch_table |= {
            kind: reduce
            for kind, reduce in standard.items()
            if getattr(reduce, "__module__", "").startswith("multiprocessing.")
        }

    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, FunctionType | type) and value.__module__ == "__main__"
        name = value.__qualname__ if is_code else None
        if name in self._importable and getattr(sys.modules["__main__"], name, None) is value:
            return _from_main, (name,)
        return NotImplemented


def _buffers_of_main() -> set[str]:
    values = list(vars(sys.modules["__main__"]).values())
    return {value.name for value in values if issubclass(type(value), ReplayBuffer)}


def _warn_of_own_blocks(parents_buffers: set[str]) -> None:
    """Importing the main script may have made blocks that look like the parent's, and are not."""
    for name, value in list(vars(sys.modules["__main__"]).items()):
        is_own_buffer = issubclass(type(value), ReplayBuffer) and value.name not in parents_buffers
        if is_own_buffer or issubclass(type(value), SharedWeights):
            warnings.warn(
                f"this collector made its own {name!r} when it imported the main script, and the "
                'parent does not see it. Create it under `if __name__ == "__main__":`, and pass '
                "it in args.",
                RuntimeWarning,
                stacklevel=1,
            )


def _from_main(name: str) -> Any:
    return getattr(sys.modules["__main__"], name)


def _names_defined_on_import() -> set[str]:
    """The functions and classes of the main script that stand outside any `if`."""
    path = getattr(sys.modules["__main__"], "__file__", None)
    if path is None or os.path.basename(path) == "__main__.py":  # The child imports neither.
        return set()
    try:
        with tokenize.open(path) as file:
            statements = ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError):
        return set()
    return {node.name for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef)}
