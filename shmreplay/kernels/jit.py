"""The decorators that kernels are built with."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.extending import intrinsic

Function = Callable[..., Any]

INT = types.int64
FLOAT = types.float64
VOID = types.void
INTS = types.int64[::1]
FLOATS = types.float64[::1]
BYTES = types.uint8[::1]

# Kernels allocate nothing, so they need no reference counting.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def _source_digest() -> str:
    package = Path(__file__).parent
    digest = hashlib.sha256()
    for source in sorted(package.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


_SOURCE_DIGEST = _source_digest()


class Kernel:
    """A function that Python calls as `kernel.run(...)`, compiled or loaded at first use.

    `run` skips Numba's dispatch, and so checks nothing: arrays must be contiguous and of the
    declared dtype.
    """

    def __init__(self, function: Function, arguments: tuple[Any, ...], nogil: bool) -> None:
        # Numba names cache files after the function, and does not notice edits to other files.
        function.__qualname__ += f"_{_SOURCE_DIGEST}"
        self.function = function
        self.arguments = arguments
        self.options = {**_OPTIONS, "nogil": nogil}

    @functools.cached_property
    def run(self) -> Function:
        try:
            return self._compile(cache=True)
        except (RuntimeError, OSError):  # No cache directory can be written.
            return self._compile(cache=False)

    def _compile(self, cache: bool) -> Function:
        if numba.config.DISABLE_JIT:
            raise RuntimeError(
                "shmreplay's atomics need Numba's compiler. Unset NUMBA_DISABLE_JIT."
            )
        self.dispatcher = numba.njit(cache=cache, **self.options)(self.function)
        return self.dispatcher.compile(self.arguments)


def kernel(*arguments: Any, nogil: bool = True) -> Callable[[Function], Kernel]:
    return lambda function: Kernel(function, arguments, nogil)


def routine(function: Function) -> Function:
    """A function that only kernels call."""
    # Unless told, it inherits `forceinline` from its first caller, which doubles compile time.
    return numba.njit(no_cpython_wrapper=True, forceinline=False, **_OPTIONS)(function)


def inline(function: Function) -> Function:
    """A routine that is always compiled into its callers."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def primitive(result: Any, *arguments: Any) -> Callable[[Function], Function]:
    """Turn `emit(builder, *values)`, which writes LLVM IR, into a function for kernels."""

    def decorate(emit: Function) -> Function:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is VOID else value

        typed = result(*arguments), generate
        by_arity = (
            lambda typing: typed,
            lambda typing, a: typed,
            lambda typing, a, b: typed,
            lambda typing, a, b, c: typed,
        )
        return intrinsic(by_arity[len(arguments)])

    return decorate
