"""Where plans are kept. A `Sampler` serves one call at a time, and `Samplers` lends them out."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shmreplay.batch import Batch
from shmreplay.sampling.options import Options
from shmreplay.sampling.plan import Plan
from shmreplay.sampling.source import Destination, Sources
from shmreplay.store.handle import Handle

_KEPT_PLANS = 32

Shares = tuple[float, ...] | None
Check = Callable[..., Options]  # One of `options.for_...`.


class Sampler(Sources):
    """The plans of one caller, for one buffer or for those of a `Mix`."""

    def __init__(self, handles: Sequence[Handle], destination: Destination | None = None) -> None:
        super().__init__(handles, destination)
        # Through a proxy, so that no cycle keeps a closed buffer's memory. Typed, for True == 1.
        self._make_plan = functools.partial(_make_plan, weakref.proxy(self))
        self._cached_plan = functools.lru_cache(_KEPT_PLANS, typed=True)(self._make_plan)

    def plan(self, call: tuple[Any, ...]) -> Plan:
        """`call` is the `Shares`, a `Check` and its arguments. Those are checked only once."""
        try:
            return self._cached_plan(*call)
        except TypeError:  # One cannot be hashed. If it is wrong too, its check says so.
            pass
        return self._make_plan(*call)


def _make_plan(sampler: Sampler, shares: Shares, check: Check, *arguments: Any) -> Plan:
    return Plan(sampler, check(*arguments), shares)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.idle: list[Sampler] = []


class Samplers:
    """Each thread has its own. A call takes one out, so a signal handler's call gets another."""

    def __init__(self, handles: Sequence[Handle]) -> None:
        self._handles: list[Any] = [weakref.proxy(handle) for handle in handles]
        self.reset()
        for handle in handles:
            handle.dependents.add(self)

    def reset(self) -> None:
        self._thread = _Thread()

    def draw(self, call: tuple[Any, ...], beta: Any, gamma: Any, seed: Any) -> Batch:
        """Run the plan for `call`. `borrowed` is written out, or it would take a third longer."""
        idle = self._thread.idle
        sampler = idle.pop() if idle else Sampler(self._handles)
        try:
            return sampler.plan(call).run(beta, gamma, seed)
        finally:
            idle.append(sampler)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Sampler]:
        idle = self._thread.idle
        sampler = idle.pop() if idle else Sampler(self._handles)
        try:
            yield sampler
        finally:
            idle.append(sampler)


_by_handles: dict[tuple[int, ...], Samplers] = {}


def samplers_of(*handles: Handle) -> Samplers:
    """They last as long as the handles, so a `Mix` that is made anew for each draw keeps them."""
    key = tuple(map(id, handles))
    if key not in _by_handles:
        _by_handles[key] = Samplers(handles)
        for handle in handles:
            weakref.finalize(handle, _by_handles.pop, key, None).atexit = False
    return _by_handles[key]
