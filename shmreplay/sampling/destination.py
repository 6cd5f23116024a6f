"""Where and how a draw puts its batch, for a caller that takes it on to a device."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextvars import ContextVar
from typing import NamedTuple, Protocol

import numpy as np

from shmreplay.schema.fields import Frames
from shmreplay.store.context import KernelContext


class FrameSink(Protocol):
    """Takes frames one by one, so that a batch holds int64 numbers of its choice for them.

    Each stack of the batch is then an array of `stack` such numbers, and zeros for padding.
    """

    def expect(self, stacks: list[tuple[np.ndarray, Frames]]) -> None:
        """Hear which arrays of a new batch those are. A draw may start over with others."""

    def take(self, context: KernelContext, ring: int, field: Frames, ids: np.ndarray) -> None:
        """Replace the ids of a ring's frames by numbers, or by `LOST` for a frame that is gone."""


class Destination(NamedTuple):
    allocate: Callable[[int], np.ndarray] | None = None  # Gives that many bytes, or more.
    helpers: Executor | None = None  # Threads that share the copying with the drawing one.
    helper_count: int = 0
    frames: FrameSink | None = None


ANYWHERE = Destination()

pending: ContextVar[Destination | None] = ContextVar("destination", default=None)


@contextlib.contextmanager
def next_draw_into(destination: Destination) -> Iterator[None]:
    """Direct this thread's next `sample` or `sample_sequences`, whoever calls it for whom."""
    pending.set(destination)
    try:
        yield
    finally:
        pending.set(None)


def claim() -> Destination:
    destination = pending.get()
    if destination is None:
        return ANYWHERE
    pending.set(None)
    return destination
