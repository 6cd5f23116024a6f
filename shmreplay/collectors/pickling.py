"""Pickles for a new process: by name what it can import, and other code by value, through dill."""

import contextlib
import dis
import importlib
import inspect
import io
import multiprocessing.context
import multiprocessing.reduction
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import dill.detect
from multiprocess.context import get_spawning_popen
from multiprocess.reduction import ForkingPickler

_DILLS_GLOBALS_USED = dill.detect.globalvars


def dumps(value: object, by_name: dict[str, bool]) -> bytes:
    """Call it while a process is being started.

    `by_name` remembers how each definition of the main script is sent, so that a restart does
    as the start did even if the script has been edited.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, by_name)
    # The standard library's queues and locks pickle only while it thinks that it spawns.
    multiprocessing.context.set_spawning_popen(get_spawning_popen())
    # dill's own search follows calls: for ever between two functions that call each other, and
    # into those sent by name. It also swaps `sys.stdout`, under the learner's prints.
    dill.detect.globalvars = _globals_used
    try:
        pickler.dump(value)
    finally:
        dill.detect.globalvars = _DILLS_GLOBALS_USED
        multiprocessing.context.set_spawning_popen(None)
    return " ".join(pickler.submodules()).encode() + b"\n" + file.getvalue()


def loads(data: bytes) -> Any:
    submodules, _, pickled = data.partition(b"\n")
    for name in submodules.decode().split():
        with contextlib.suppress(ImportError):  # Some library made it up while running.
            importlib.import_module(name)
    return ForkingPickler.loads(pickled)


class _Pickler(ForkingPickler):
    def __init__(self, file: io.BytesIO, by_name: dict[str, bool]) -> None:
        super().__init__(file, recurse=True)  # Code takes along the globals that it uses.
        self._by_name = by_name
        self._modules: list[str] = []
        self._names_in_code: set[str] = set()
        # Not torch's reducers, with which a collector would share the learner's own tensors.
        standard = multiprocessing.reduction.ForkingPickler(io.BytesIO()).dispatch_table
        self.dispatch_table |= {
            kind: reduce
            for kind, reduce in standard.items()
            if getattr(reduce, "__module__", "").startswith("multiprocessing.")
        }

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self._names_in_code.update(value.co_names)
        elif isinstance(value, ModuleType):
            # dill would copy the contents of each module that lies outside site-packages.
            if value is not sys.modules["__main__"] and sys.modules.get(value.__name__) is value:
                self._modules.append(value.__name__)
                return importlib.import_module, (value.__name__,)
        elif isinstance(value, FunctionType | type) and self._is_in_childs_main(value):
            return _from_main, (value.__qualname__,)
        return NotImplemented

    def _is_in_childs_main(self, definition: FunctionType | type) -> bool:
        if definition.__module__ != "__main__":
            return False
        name = definition.__qualname__
        is_global = getattr(sys.modules["__main__"], name, None) is definition
        if is_global and name not in self._by_name:
            self._by_name[name] = _is_defined_on_import(definition)
        return is_global and self._by_name[name]

    def submodules(self) -> Iterator[str]:
        """Those that code may reach as `package.module`, which importing the package omits."""
        parents = list(self._modules)
        for parent in parents:
            for name in sorted(self._names_in_code):
                if (module := f"{parent}.{name}") in sys.modules:
                    parents.append(module)
                    yield module


def _globals_used(function: FunctionType, *_: object, **__: object) -> dict[str, Any]:
    names, codes = set(), [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for instruction in dis.get_instructions(code):
            if instruction.opname.endswith(("_GLOBAL", "_GLOBALS", "LOAD_NAME")):
                names.add(instruction.argval)
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def _is_defined_on_import(definition: FunctionType | type) -> bool:
    """Whether a child has its own, with its own globals: not so under the main guard."""
    path = getattr(sys.modules["__main__"], "__file__", None)
    if path is None or os.path.basename(path) == "__main__.py":  # The child imports neither.
        return False
    try:
        return not inspect.getsource(definition)[0].isspace()
    except (OSError, SyntaxError, TypeError):
        return False


def _from_main(name: str) -> Any:
    return getattr(sys.modules["__main__"], name)
