"""One process's use of one block of weights: who may publish, and what has been pulled."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from shmreplay.memory import header, names
from shmreplay.memory.block import Block
from shmreplay.weights import slots
from shmreplay.weights.copying import Version
from shmreplay.weights.layout import WeightLayout, Weights

KIND = "weights"
_PUBLISHER_LOCK = names.FIRST_FREE_LOCK


class Exchange:
    """One thread at a time may publish, and one may pull."""

    def __init__(self, block: Block) -> None:
        try:
            layout = WeightLayout.from_json(block.header.settings)
        except (KeyError, TypeError, ValueError):
            raise header.damaged(block.path, "its list of arrays cannot be parsed") from None
        if slots.body_bytes(layout.nbytes) != len(block.body):
            raise header.damaged(block.path, "its size does not match its list of arrays")
        self.block = block
        self._layout = layout
        self._slots = slots.Slots(block.body)
        self._versions = [Version(layout, memory) for memory in self._slots.memory]
        # A version is copied here first, so that a target never sees a torn one.
        self._private = Version(layout, np.empty(layout.nbytes, np.uint8))
        self._pulled = 0, 0  # A serial and its version.
        self._checked_target: Any = None

    def publish(self, source: Weights) -> int:
        """Return the new version's number."""
        values, locks = self._layout.values_of(source, writable=False), self.block.locks
        try:
            if not locks.try_lock(_PUBLISHER_LOCK):
                raise RuntimeError(
                    "another handle is in the middle of publishing these weights. "
                    "Publish from one process only, such as rank 0."
                )
            version = self._slots.publish(lambda slot: self._versions[slot].read_from(values))
            locks.unlock(_PUBLISHER_LOCK)
            return version
        except BaseException:  # Not `finally`, which Ctrl-C can cut short after a good call.
            locks.unlock(_PUBLISHER_LOCK)
            raise

    def has_nothing_for(self, target: Weights) -> bool:
        """A quick look that any thread may take. If it says no, `pull` decides."""
        return target is self._checked_target and self._slots.newest_serial() == self._pulled[0]

    def pull(self, target: Weights, note_version: Callable[[int], None]) -> bool:
        """Return whether there was a new version."""
        newest, (serial, version) = self._slots.newest_serial(), self._pulled
        is_new = newest != serial and self._slots.version_of(newest) != version
        if is_new or target is not self._checked_target:
            values = self._layout.values_of(target, writable=True)
            self._checked_target = target
        if is_new:
            serial, version = self._slots.copy_newest(self._private.memory)
            self._private.write_to(values)
            note_version(version)
            self._pulled = serial, version  # Last, so that an interrupted pull is made again.
        return is_new

    def successor(self) -> "Exchange | None":
        """That of the block which has this one's name now, as after a learner's restart."""
        block = self.block
        try:
            if os.path.samestat(os.lstat(block.path), block.file):
                return None
            return Exchange(Block.attach(KIND, block.name, block.directory))
        except FileNotFoundError:
            return None
