"""The decorators that kernels are built with.

| Decorator | Called by                  | Compiled                                       |
|-----------|----------------------------|------------------------------------------------|
| `kernel`  | Python                     | at its first use                               |
| `hook`    | kernels, by its address    | once, and only for a buffer that needs it      |
| `routine` | kernels, by its name       | into each kernel that calls it                 |
| `inline`  | the same, without the call | the same                                       |
"""

import inspect
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from shmreplay.kernels import cache
from shmreplay.support.lazy import lazy

Function = Callable[..., Any]

INT = types.int64
FLOAT = types.float64
VOID = types.void
INTS = types.int64[::1]
FLOATS = types.float64[::1]
FLOAT32S = types.float32[::1]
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
        function.__qualname__ += f"_{cache.DIGEST}"  # Numba names cache files after the function.
        self.function = function
        self.arguments = arguments
        self._options = {**_OPTIONS, "no_cfunc_wrapper": True, "nogil": nogil}

    @lazy
    def run(self) -> Function:
        def compile_it(cached: bool) -> Function:
            self.dispatcher = numba.njit(cache=cached, **self._options)(self.function)
            return self.dispatcher.compile(self.arguments)

        return cache.load(self.function, compile_it)


class Hook:
    """A function whose `address` Python puts in a table, for kernels to call."""

    def __init__(self, function: Function, arguments: tuple[Any, ...]) -> None:
        function.__qualname__ += f"_{cache.DIGEST}"
        self.function = function
        self.arguments = arguments
        self.compiled: list[Any] = []  # Two threads may both load it, and code must not be freed.

    @lazy
    def address(self) -> int:
        def compile_it(cached: bool) -> Any:
            return numba.cfunc(INT(*self.arguments), cache=cached, **_OPTIONS)(self.function)

        self.compiled.append(cache.load(self.function, compile_it))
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
