"""A network's weights in shared memory, from one publisher to any number of pullers.

The block holds the number of the newest whole version, and version v in slot `v % SLOTS`. The
publisher fills the next slot and only then raises the number, so one that is killed or paused
leaves the newest version alone. The slot of v is rewritten only once the number has reached
`v + SLOTS - 1`: a copy that ends before that is whole.
"""

import os
import threading
import weakref
from typing import Any

import numpy as np

from shmreplay.errors import ClosedError
from shmreplay.kernels.words import fence, load_word, store_word
from shmreplay.memory import header, names
from shmreplay.memory.block import Block
from shmreplay.weights.layout import ALIGNMENT, Version, WeightLayout

KIND = "weights"
SLOTS = 3
_PUBLISHER_LOCK = names.FIRST_FREE_LOCK


class SharedWeights:
    """Shares a torch module's state, or a dict of arrays, from one publisher.

    Construction publishes the first version. It pickles as its name and closes like a buffer.
    """

    _exchange: "_Exchange | None"

    def __init__(self, source: Any) -> None:
        layout = WeightLayout.of(source)

        def publish_first(block: Block) -> None:
            _Exchange(block, layout).publish(source)

        self._open(Block.create(KIND, layout.to_json(), _body_bytes(layout), publish_first))

    def publish(self, source: Any) -> None:
        """Make the values of `source` the newest version. This never waits for a puller."""
        self._live_exchange().publish(source)

    def pull(self, target: Any) -> bool:
        """Copy the newest whole version into `target`, if it is new to this handle.

        Returns whether it did.
        """
        return self._live_exchange().pull(target)

    def close(self) -> None:
        """Let go of the handle. Closing the creating one also removes the name."""
        self._exchange = None
        self._release_name()

    def __enter__(self) -> "SharedWeights":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (self._live_exchange().block.name,)

    def _open(self, block: Block) -> None:
        self._release_name = weakref.finalize(self, block.release_name)
        try:
            layout = WeightLayout.from_json(block.header.settings)
        except (KeyError, TypeError, ValueError):
            raise header.damaged(block.path, "its list of arrays cannot be parsed") from None
        if _body_bytes(layout) != len(block.body):
            raise header.damaged(block.path, "its size does not match its list of arrays")
        self._exchange = _Exchange(block, layout)

    def _live_exchange(self) -> "_Exchange":
        handle = self._exchange
        if handle is None:
            raise ClosedError("these SharedWeights are closed; use them before close()")
        if handle.pid != os.getpid():  # A forked child has pulled nothing yet, and holds no lock.
            handle = self._exchange = _Exchange(handle.block, handle.layout)
        return handle


def _attach(name: str) -> SharedWeights:
    weights = SharedWeights.__new__(SharedWeights)
    weights._open(Block.attach(KIND, name))
    return weights


def _body_bytes(layout: WeightLayout) -> int:
    return ALIGNMENT + SLOTS * layout.nbytes


class _Exchange:
    """One process's view of the block, and what it has pulled."""

    def __init__(self, block: Block, layout: WeightLayout) -> None:
        self.block = block
        self.layout = layout
        self.pid = os.getpid()
        self._newest = block.body[:8].view(np.int64)
        slots = block.body[ALIGNMENT:].reshape(SLOTS, layout.nbytes)
        self._slots = [Version(layout, slot) for slot in slots]
        self._private = Version(layout, np.empty(layout.nbytes, np.uint8))
        self._publishing = threading.Lock()
        self._pulling = threading.Lock()
        self._pulled = 0
        self._checked_target: Any = None

    def publish(self, source: Any) -> None:
        values = self.layout.values_of(source, writable=False)
        with self._publishing:
            try:
                if not self.block.locks.try_lock(_PUBLISHER_LOCK):
                    raise RuntimeError(
                        "another handle is in the middle of publishing these weights. "
                        "Publish from one process only, such as rank 0."
                    )
                number = load_word.run(self._newest, 0) + 1
                # Pairs with the fence in _copy_newest(): a puller that copied any byte written
                # below also sees the number just loaded, and so discards its copy.
                fence.run()
                self._slots[number % SLOTS].read_from(values)
                # Pairs with the first load in _copy_newest(): the number makes its slot visible.
                store_word.run(self._newest, 0, number)
            finally:
                self.block.locks.unlock(_PUBLISHER_LOCK)

    def pull(self, target: Any) -> bool:
        with self._pulling:
            is_new = load_word.run(self._newest, 0) != self._pulled
            if is_new or target is not self._checked_target:
                values = self.layout.values_of(target, writable=True)
                self._checked_target = target
            if is_new:
                number = self._copy_newest()
                self._private.write_to(values)
                self._pulled = number
            return is_new

    def _copy_newest(self) -> int:
        """Copy a whole version to private memory, so that a target never sees a torn one."""
        while True:  # Only a publisher that makes progress causes another round.
            number = load_word.run(self._newest, 0)
            self._private.memory[:] = self._slots[number % SLOTS].memory
            # Pairs with the fence in publish(). Without it the copy could end after the check.
            fence.run()
            if load_word.run(self._newest, 0) < number + SLOTS - 1:
                return number
