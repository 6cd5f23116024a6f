"""How a collector's function and arguments reach its process."""

import ast
import contextlib
import io
import multiprocessing.context
import multiprocessing.reduction
import os
import sys
import tokenize
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from multiprocess.context import get_spawning_popen
from multiprocess.reduction import ForkingPickler

from shmreplay.collect.mailbox import Mailbox


class Job:
    """A call that a forked child inherits, and any other gets as a `_PackedJob`."""

    def __init__(self, target: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._target = target
        self._args = args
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
        return _PackedJob, (self._parcel,)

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

    def __init__(self, parcel: Mailbox) -> None:
        self._parcel = parcel

    def run(self, collector: Any) -> None:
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
