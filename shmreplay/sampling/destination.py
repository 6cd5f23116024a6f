"""Where and how a draw puts its batch, for a caller that takes it on to a device."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import NamedTuple, Protocol

import numpy as np

from shmreplay.batch import Batch
from shmreplay.sampling.dice import Seeds
from shmreplay.store.context import KernelContext
from shmreplay.support.nested import Path

# Copies the frames with these ids into the rows of an array. Returns how many ids became `LOST`.
ReadFrames = Callable[[np.ndarray, np.ndarray], int]


class FrameSink(Protocol):
    """Takes frames one by one, so that a batch holds int64 numbers of its choice for them.

    Each stack of the batch is then an array of `stack` such numbers, and zeros for padding.
    """

    paths: frozenset[Path]  # The fields that it takes.

    def expect(self, stacks: list[tuple[Path, np.ndarray]]) -> None:
        """Hear which arrays of a new batch those are. A draw may start over with others."""

    def take(
        self,
        context: KernelContext,
        ring: int,
        stacks: list[np.ndarray],
        ids: np.ndarray,
        cells: np.ndarray,
        read: ReadFrames,
    ) -> int:
        """Replace a ring's frame ids by numbers, for the whole rows at `cells`, or for all.

        A row with a frame that is gone becomes `LOST` in `ids`. Return how many did.
        """


class Helpers(Protocol):
    """Threads that share the copying with the drawing one."""

    count: int

    def run(self, jobs: list[Callable[[], int]]) -> int:
        """Run the first job here and job k on helper k, after its earlier ones. Return the sum."""


class Destination(NamedTuple):
    allocate: Callable[[int], np.ndarray] | None = None  # Gives that many bytes, or more.
    helpers: Helpers | None = None
    frames: FrameSink | None = None
    seed: Callable[[Seeds], int] | None = None  # For a draw that has no `seed=`.


ANYWHERE = Destination()

pending: ContextVar[Destination | None] = ContextVar("destination", default=None)


def first_draw_into(destination: Destination, call: Callable[[], Batch]) -> Batch:
    """Direct the first `sample` or `sample_sequences` inside `call`, whoever makes it for whom.

    That may be a signal handler, so the destination must leave the batch as a user expects it.
    """
    assert not destination.frames
    context = copy_context()  # Of its own, so that no Ctrl-C can leave the destination behind.
    context.run(pending.set, destination)
    return context.run(call)


def claim() -> Destination:
    destination = pending.get()
    if destination is None:
        return ANYWHERE
    pending.set(None)
    return destination
