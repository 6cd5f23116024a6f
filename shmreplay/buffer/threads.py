"""The life of one handle: its seat, each thread's own state, forks and closing."""

import os
import threading
import weakref

import numpy as np

from shmreplay.sampling.sampler import Sampler
from shmreplay.store.context import KernelContext
from shmreplay.store.store import Store, closed_error
from shmreplay.writing.appender import Appender


class ThreadStates:
    """Closing and forking replace `local`, so the hot paths need not check for either.

    `era` changes with a fork, which tells a writer that its streams are the parent's.
    """

    def __init__(self, store: Store, seed: int | None, seated: bool = True) -> None:
        self._store: Store | None = store
        self._name = store.block.name
        self._seated = seated
        self._close_store = weakref.finalize(self, store.close)
        self._begin(seed)
        _handles.add(self)
        try:
            self.store()
        except BaseException:
            self.close()
            raise

    def store(self) -> Store:
        store = self._store
        if store is None:
            raise closed_error(self._name)
        if self._seated and not self._has_seat:
            self._sit(store)
        return store

    def appender(self) -> Appender:
        local = self.local
        try:
            return local.appender
        except AttributeError:
            pass
        local.appender = Appender(KernelContext(self.store()))
        return local.appender

    def sampler(self) -> Sampler:
        local = self.local
        try:
            return local.sampler
        except AttributeError:
            pass
        context = KernelContext(self.store())
        with self._lock:
            (seed,) = self._seeds.spawn(1)
        local.sampler = Sampler(context, np.random.default_rng(seed))
        return local.sampler

    def close(self) -> None:
        self._store = None
        self.local = threading.local()
        self._close_store()

    def _begin(self, seed: int | None) -> None:
        self.local = threading.local()
        self.era = object()
        self._seeds = np.random.SeedSequence(seed)
        self._lock = threading.RLock()
        self._has_seat = False

    def _sit(self, store: Store) -> None:
        with self._lock:
            seats = store.seats
            if not self._has_seat:
                if seats.own is not None or seats.take():  # Taken already if interrupted below.
                    assert seats.own is not None
                    context = KernelContext(store)
                    seats.mend(context.address, seats.own)
                self._has_seat = True

    def _restart_in_child(self) -> None:
        """A child takes a seat of its own, but only if it uses the buffer."""
        self._begin(None)
        if self._store:
            self._store.seats.start_unseated()


def _after_fork_in_child() -> None:
    for handle in list(_handles):
        handle._restart_in_child()


_handles: "weakref.WeakSet[ThreadStates]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork_in_child)
