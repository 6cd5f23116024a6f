"""What one `ReplayBuffer` object keeps for each thread, through forks and until it is closed."""

import threading
import weakref
from typing import Any

from shmreplay.kernels import write
from shmreplay.store import recovery
from shmreplay.store.append import Appender
from shmreplay.store.context import KernelContext
from shmreplay.store.store import Store, closed_error
from shmreplay.support.forks import register_at_fork
from shmreplay.support.rng import Seeds


class Handle:
    """Closing and forking replace `local`, so the hot paths need not check for either.

    `generation` changes with a fork, which tells a writer that its streams are the parent's. Both
    events also call `reset()` on the `dependents`, which keep state for threads themselves.
    """

    def __init__(self, store: Store, seed: int | None, seated: bool = True) -> None:
        self._store: Store | None = store
        self._name = store.block.name
        self._seated = seated
        self._close_store = weakref.finalize(self, store.close)
        self.dependents: weakref.WeakSet[Any] = weakref.WeakSet()
        self._begin(seed)
        _all_open.add(self)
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

    def nbytes(self) -> int:
        """Also after `close`."""
        return self._store.block.nbytes if self._store else self._last_nbytes

    def context(self) -> KernelContext:
        """For calls that jump from row to row."""
        local = self.local
        try:
            return local.context
        except AttributeError:
            pass
        local.context = KernelContext(self.store(), scattered=True)
        return local.context

    def sequential_context(self) -> KernelContext:
        """For calls that go through rows in order."""
        store = self.store()
        return self.context() if store.block.in_memory else KernelContext(store)

    def appender(self) -> Appender:
        local = self.local
        try:
            return local.appender
        except AttributeError:
            pass
        local.appender = Appender(self.sequential_context())
        return local.appender

    def close(self) -> None:
        """The store goes last, so that a call that was interrupted can be made again."""
        if store := self._store:
            self._last_nbytes = store.block.nbytes
            store.close()
        self._close_store.detach()
        self._store = None
        self._forget_threads()

    def _forget_threads(self) -> None:
        self.local = threading.local()
        for dependent in list(self.dependents):
            dependent.reset()

    def _begin(self, seed: int | None) -> None:
        self._forget_threads()
        self.generation = object()
        self.seeds = Seeds(seed)
        self._sitting = threading.RLock()
        self._has_seat = False

    def _sit(self, store: Store) -> None:
        with self._sitting:
            seats = store.seats
            if not self._has_seat:
                seat = seats.take() if seats.own is None else seats.own  # After an interruption.
                if seats.busy()[seat]:  # Its last owner died in a call, and no other was free.
                    recovery.repair(KernelContext(store), seat, dead=True)
                self._has_seat = True

    def _restart_in_child(self) -> None:
        """A child takes a seat of its own, but only if it uses the buffer."""
        self._begin(None)
        if self._store:
            self._store.seats.start_unseated()


def warm_up_writing() -> None:
    """Compile what writers of this process's buffers need, so that many workers need not each."""
    write.write_rows.run, write.end_episodes.run  # noqa: B018
    for handle in list(_all_open):
        if store := handle._store:
            KernelContext(store).rings.link_writing()


def _after_fork_in_child() -> None:
    for handle in list(_all_open):
        handle._restart_in_child()


_all_open: "weakref.WeakSet[Handle]" = weakref.WeakSet()
register_at_fork(after_in_child=_after_fork_in_child)
