"""The decorators that kernels are built with, and loading kernels from Numba's cache.

| Decorator | Called by                  | Compiled                                       |
|-----------|----------------------------|------------------------------------------------|
| `kernel`  | Python                     | at its first use                               |
| `hook`    | kernels, by its address    | once, and only for a buffer that needs it      |
| `routine` | kernels, by its name       | into each kernel that calls it                 |
| `inline`  | the same, without the call | the same                                       |
"""

import hashlib
import inspect
import pickle
import platform
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from shmreplay.support.forks import register_at_fork
from shmreplay.support.lazy import lazy

_UNREMARKABLE_SECONDS = 1.0

# A child that was forked in the middle of a compilation would wait for this lock for ever.
register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


def _digest() -> str:
    """Numba misses an edit to a callee in another file. And processes that compile one function
    for two kinds of processor at once can swap their code, unless their files' names differ.
    """
    config = numba.config
    name, features = config.CPU_NAME or binding.get_host_cpu_name(), config.CPU_FEATURES
    if features is None:  # With NUMBA_CPU_NAME=generic they are set, and one cache serves all.
        features = binding.get_host_cpu_features().flatten()
    target = platform.machine(), name, features, config.ENABLE_AVX
    digest = hashlib.sha256(repr((target, numba.__version__)).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


DIGEST = _digest()


class _Notice(event.Listener):
    """Tells a person at a terminal, once, why the program seems to hang."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._since = 0.0
        self._told = False

    def resume(self) -> "_Notice":
        self._since = 0.0
        return self

    def on_start(self, _: Any) -> None:
        now = time.monotonic()
        self._seconds += now - (self._since or now)
        self._since = now
        if self._seconds > _UNREMARKABLE_SECONDS and not self._told:
            self._told = True
            if sys.stderr and sys.stderr.isatty():
                print(
                    "shmreplay: compiling kernels, only this once (`shmreplay warm` does it ahead)",
                    file=sys.stderr,
                )

    on_end = on_start


_notice = _Notice()


def _load(function: Callable[..., Any], compile_it: Callable[[bool], Any]) -> Any:
    """Call `compile_it(cache)` for `function`, with a cache if there can be one."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("shmreplay's atomics need Numba's compiler. Unset NUMBA_DISABLE_JIT.")
    with global_compiler_lock, event.install_listener("numba:compile", _notice.resume()):
        try:
            try:
                return compile_it(True)
            except (EOFError, pickle.UnpicklingError, ValueError):  # A full disk or a power cut.
                numba.njit(cache=True)(function).recompile()  # Forgets what was cached.
                return compile_it(True)
        except (RuntimeError, OSError):  # No cache directory can be written.
            return compile_it(False)


Function = Callable[..., Any]

INT = types.int64
FLOAT = types.float64
VOID = types.void
INTS = types.int64[::1]
FLOATS = types.float64[::1]
FLOAT32S = types.float32[::1]
# For arrays that users pass, which may be read-only.
GIVEN_INTS, GIVEN_FLOATS, GIVEN_FLOAT32S = (x.copy(readonly=True) for x in (INTS, FLOATS, FLOAT32S))
WORDS = types.CPointer(INT)
BYTES = types.uint8[::1]

# Kernels allocate nothing, so they need no reference counting.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}
_INNER = {**_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


class Kernel:
    """A function that Python calls as `kernel.run(...)`.

    `run` skips Numba's dispatch, and so checks nothing: arrays must be contiguous and of the
    declared dtype.
    """

    def __init__(self, function: Function, arguments: tuple[Any, ...], nogil: bool) -> None:
        function.__qualname__ += f"_{DIGEST}"  # Numba names cache files after the function.
        self.function = function
        self.arguments = arguments
        self._options = {**_OPTIONS, "no_cfunc_wrapper": True, "nogil": nogil}

    @lazy
    def run(self) -> Function:
        def compile_it(cached: bool) -> Function:
            self.dispatcher = numba.njit(cache=cached, **self._options)(self.function)
            return self.dispatcher.compile(self.arguments)

        return _load(self.function, compile_it)


class Hook:
    """A function whose `address` Python puts in a table, for kernels to call."""

    def __init__(self, function: Function, arguments: tuple[Any, ...]) -> None:
        function.__qualname__ += f"_{DIGEST}"
        self.function = function
        self.arguments = arguments
        self.compiled: list[Any] = []  # Two threads may both load it, and code must not be freed.

    @lazy
    def address(self) -> int:
        def compile_it(cached: bool) -> Any:
            return numba.cfunc(INT(*self.arguments), cache=cached, **_OPTIONS)(self.function)

        self.compiled.append(_load(self.function, compile_it))
        return self.compiled[0].address


def hook(*arguments: Any) -> tuple[Callable[[Function], Hook], Function]:
    """The decorator for hooks of one signature, and the call `(address, *arguments) -> int`."""

    def emit(builder: ir.IRBuilder, address: ir.Value, *values: ir.Value) -> ir.Value:
        signature = ir.FunctionType(address.type, [value.type for value in values])
        return builder.call(builder.inttoptr(address, signature.as_pointer()), values)

    return lambda function: Hook(function, arguments), primitive(INT, INT, *arguments)(emit)


def kernel(*arguments: Any, nogil: bool = True) -> Callable[[Function], Kernel]:
    return lambda function: Kernel(function, arguments, nogil)


def routine(function: Function) -> Function:
    """A function that only kernels call."""
    # Unless told, it inherits `forceinline` from its first caller, which doubles compile time.
    return numba.njit(forceinline=False, **_INNER)(function)


def inline(function: Function) -> Function:
    """A routine that is always compiled into its callers."""
    return numba.njit(forceinline=True, **_INNER)(function)


def primitive(result: Any, *arguments: Any) -> Callable[[Function], Function]:
    """Turn `emit(builder, *values)`, which writes LLVM IR, into a function for kernels."""

    def decorate(emit: Function) -> Function:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is VOID else value

        def typed(*_: Any) -> tuple[Any, Function]:
            return result(*arguments), generate

        names = ["typing", *(f"argument{number}" for number in range(len(arguments)))]
        vars(typed)["__signature__"] = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        )
        return intrinsic(typed)

    return decorate
