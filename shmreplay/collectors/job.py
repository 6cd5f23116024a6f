"""A collector's function and arguments, and how they reach its process."""

import ast
import contextlib
import inspect
import io
import multiprocessing.context
import multiprocessing.reduction
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle
import multiprocess.context
import multiprocess.reduction

from shmreplay.collectors.reports import Collector, SharedFile
from shmreplay.support import activity

_FOR_THREADS = (threading.Event, queue.Queue, queue.SimpleQueue)
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}


class Job:
    """A call that a forked child inherits, and any other gets as a `_PackedJob`."""

    def __init__(self, target: Callable[..., object], args: Sequence[Any]) -> None:
        _check_call(target, args)
        self._target = target
        self._args = tuple(args)
        self._file: SharedFile | None = None
        self._imported = _defined_by_import()

    def run(self, collector: Collector) -> None:
        self._target(collector, *self._args)

    def __reduce__(self) -> tuple[Any, ...]:
        pickled = io.BytesIO()
        # The standard library's queues and locks pickle only while it thinks that it spawns.
        multiprocessing.context.set_spawning_popen(multiprocess.context.get_spawning_popen())
        try:
            _Pickler(pickled, self._imported).dump((self._target, self._args))
        finally:
            multiprocessing.context.set_spawning_popen(None)
        # Not through the pipe that starts the child: a large write to it blocks the parent while
        # the child imports, and for ever if the child dies there.
        self._file = SharedFile()
        self._file.append(pickled.getvalue())
        return _PackedJob, (self._file, _count_decorators(self._target))

    @contextlib.contextmanager
    def sending(self) -> Iterator[None]:
        """The context in which to start one process with this job."""
        main = vars(sys.modules["__main__"])
        # A program read from standard input names a file that the child would fail to import.
        hidden = main.pop("__file__") if main.get("__file__") == "<stdin>" else None
        try:
            yield
        finally:
            self._file = None
            if hidden:
                main["__file__"] = hidden


class _PackedJob:
    """Unpickles as late as it can, so that a failure there is reported like any other."""

    def __init__(self, file: SharedFile, decorators: int) -> None:
        self._file = file
        self._decorators = decorators

    def run(self, collector: Collector) -> None:
        activity.is_loading_target = True
        target, args = pickle.loads(self._file.read(0, self._file.size()))
        activity.is_loading_target = False
        self._file.empty()
        if _count_decorators(target) < self._decorators:
            raise TypeError(
                f"the target was replaced by a decorated one after its import, and this process "
                f"has only the bare {target!r}. Give the decorated one a name of its own."
            )
        target(collector, *args)


class _Pickler(cloudpickle.Pickler):
    """Sends what `Process` would in the same way, and by value the code that a child lacks."""

    def __init__(self, file: io.BytesIO, imported: set[str]) -> None:
        super().__init__(file)
        self._imported = imported
        self._reducers = {
            **multiprocess.reduction.ForkingPickler._extra_reducers,
            **multiprocessing.reduction.ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
        }

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type) and self._is_in_childs_main(value):
            return NotImplemented  # By name, so it uses the child's globals and needs no copies.
        if make := _LOCKS.get(type(value)):  # A copy of an object gets a lock of its own.
            return make, ()
        reduce = self._reducers.get(type(value))
        if reduce and (not reduce.__module__.startswith("torch.") or _is_shared_storage(value)):
            return reduce(value)
        return super().reducer_override(value)

    def _is_in_childs_main(self, definition: FunctionType | type) -> bool:
        found, path = sys.modules["__main__"], definition.__qualname__.split(".")
        if definition.__module__ != "__main__" or path[0] not in self._imported:
            return False
        for name in path:
            found = getattr(found, name, None)  # type: ignore[assignment]
        return found is definition


def _is_shared_storage(value: Any) -> bool:
    """Torch would move any other tensor there too, and a `pull` would then write the learner's."""
    storage = getattr(value, "_untyped_storage", value)
    is_storage = isinstance(storage, sys.modules["torch"].UntypedStorage)
    return is_storage and storage.device.type == "cpu" and storage.is_shared()


def _defined_by_import() -> set[str]:
    """The main script's functions and classes that a child has too, once it has imported it.

    Those are defined at the top level, and not replaced under the main guard or by a function.
    """
    path = getattr(sys.modules["__main__"], "__file__", None)
    if path is None or os.path.basename(path) == "__main__.py":  # The child imports neither.
        return set()
    try:
        script = ast.parse(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return set()
    defined, replaced = set(), set()
    for statement in script.body:
        is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
        for node in ast.walk(statement):
            match node:
                case ast.Global(names):
                    replaced.update(names)
                case ast.FunctionDef(name) | ast.ClassDef(name) if node is statement:
                    defined.add(name)
                case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                    if not (is_definition or isinstance(statement, ast.Assign)):
                        replaced.add(name)
    return defined - replaced


def _count_decorators(target: Any) -> int:
    wrappers: list[object] = []
    inspect.unwrap(target, stop=wrappers.append)
    return len(wrappers)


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
