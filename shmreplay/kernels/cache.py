"""Compiling a kernel, or loading it from Numba's cache, whatever state that is in."""

import hashlib
import pickle
import platform
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

from shmreplay.support.forks import register_at_fork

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


def load(function: Callable[..., Any], compile_it: Callable[[bool], Any]) -> Any:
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
