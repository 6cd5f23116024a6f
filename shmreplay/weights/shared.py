"""`SharedWeights`: a network's weights in shared memory, from one publisher to many pullers.

`layout` copies a module's arrays into and out of one version's bytes, and `slots` hands those on.
"""

import contextlib
import copy
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from shmreplay.errors import ClosedError
from shmreplay.memory import header, names
from shmreplay.memory.block import Block
from shmreplay.memory.names import Directory, resolve
from shmreplay.support import checks, nested, pickles
from shmreplay.support.arrays import is_tensor
from shmreplay.support.nested import Path
from shmreplay.weights import slots
from shmreplay.weights.layout import Version, WeightLayout, Weights

KIND = "weights"
_PUBLISHER_LOCK = names.FIRST_FREE_LOCK


class SharedWeights:
    """Shares a torch module's state, or a dict of arrays, from one publisher.

    Construction publishes version 1. Pass the object to collectors in `args`, or `attach` to its
    name from another program. A puller never gets a mix of two versions, even if the publisher is
    killed halfway. The name lives until this object is closed or its process ends.

    Args:
        source: A torch module on any device, or a dict, nested or not, of arrays, tensors and
            numbers. It fixes the keys, shapes and dtypes of every version.
        name: What `attach` finds the weights by. By default a new one is made up.
        directory: A folder on a local disk to keep the weights in, instead of `/dev/shm`.

    Raises:
        SchemaError: `source` holds something other than dense arrays of numbers.
        FileExistsError: A buffer or weights that are in use have this name.
        MemoryError: There is no room for three copies of the weights.

    Example:
        >>> import numpy as np, shmreplay as sr
        >>> policy = {"w": np.zeros(2)}
        >>> with sr.SharedWeights({"w": np.ones(2)}) as weights:
        ...     weights.publish({"w": np.full(2, 5.0)})
        ...     with sr.SharedWeights.attach(weights.name) as remote:
        ...         print(remote.pull(policy), remote.version, policy["w"])
        True 2 [5. 5.]
    """

    _block: "WeightBlock | None"
    _version = 0
    _at_collection: weakref.finalize | None = None

    def __init__(
        self, source: Weights, *, name: str | None = None, directory: Directory = None
    ) -> None:
        def publish_first(block: Block) -> None:
            WeightBlock(block).publish(source)

        layout = WeightLayout.of(source)
        settings, nbytes = layout.to_json(), slots.body_bytes(layout.nbytes)
        block = Block.create(KIND, settings, nbytes, publish_first, name=name, directory=directory)
        self._open(block, named=name is not None, follows=False)
        self._version = 1
        self._at_collection = weakref.finalize(self, block.release_name)

    @classmethod
    def attach(
        cls, name: str, *, directory: Directory = None, timeout: float | None = 0.0
    ) -> "SharedWeights":
        """Open the weights that another process created under `name`.

        The handle follows the name: once a restarted learner has created weights of that name,
        `pull` gives those. Until then the last version of the old ones stays available.

        Args:
            name: The creator's `name`.
            directory: The creator's `directory`.
            timeout: Seconds to wait for the name to appear, or `None` to wait for ever.

        Returns:
            A handle that has pulled nothing yet.

        Raises:
            FileNotFoundError: No running process has created weights of this name.
            FormatError: The name is a buffer's, or its file is damaged.
            PermissionError: The file belongs to another user, or others can write to it.
        """
        block = _find(name, directory, checks.seconds("timeout", timeout))
        return cls.__new__(cls)._open(block, named=True, follows=True)

    @property
    def name(self) -> str:
        """What `attach` finds these weights by."""
        return self._name

    @property
    def version(self) -> int:
        """The number of the version that this handle last published or pulled, or 0 if none.

        Versions count from 1, and do so again when a restarted learner creates the weights anew.
        """
        return self._version

    def publish(self, source: Weights) -> None:
        """Make the values of `source` the newest version. This never waits for a puller.

        Args:
            source: A module or dict with the keys and shapes of the first version. Wrappers from
                `torch.compile` and `DistributedDataParallel` do not matter.

        Raises:
            SchemaError: A key, shape or dtype does not fit. Nothing is published.
            RuntimeError: Another handle is publishing at this moment, or the caller is a signal
                handler that interrupted `publish`.
            ClosedError: The handle is closed.
        """
        block = self._current_block()
        block.memory.check_not_made_by_import()
        with self._one_at_a_time("publish"):
            self._version = block.publish(source)

    def pull(self, target: Weights) -> bool:
        """Copy the newest whole version into `target`, unless this handle has put it there.

        In that case it copies nothing, and is cheap enough to call at every step. Changes that you
        have made to the target's values then stay until the next version.

        Args:
            target: A module, or a dict of writable arrays or tensors, with the keys and shapes
                that were published. It is changed in place. Floats may differ in width.

        Returns:
            Whether a version was copied.

        Raises:
            SchemaError: A key, shape or dtype does not fit. `target` is unchanged.
            RuntimeError: The caller is a signal handler that interrupted `pull`.
            ClosedError: The handle is closed.
        """
        block = self._current_block()
        if block.is_pulled_into(target):
            return False
        block.memory.check_not_made_by_import()
        with self._one_at_a_time("pull"):
            if (version := block.pull(target)) is not None:
                self._version = version
        return version is not None

    def close(self) -> None:
        """Let go of the handle. Closing the creating one also removes the name.

        Other handles keep working. Closing twice does no harm.
        """
        if block := self._block:
            block.memory.release_name()
        if self._at_collection:
            self._at_collection.detach()
        self._block = None

    def __enter__(self) -> "SharedWeights":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        refusal = (
            "SharedWeights can be pickled only on their way to another process, since a pickle "
            "holds none of their values. For a file, save the module or dict itself. For Ray, "
            "joblib and the like, send weights.name and call SharedWeights.attach(name)."
        )
        directory = self._open_block().memory.directory
        return pickles.as_handle(refusal, _attach, self._name, directory, self._named)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SharedWeights":
        return copy.copy(self)

    def __repr__(self) -> str:
        return f"<SharedWeights {self._name!r} at version {self._version}>"

    def _open(self, memory: Block, named: bool, follows: bool) -> "SharedWeights":
        self._name, self._named, self._follows = memory.name, named, follows
        self._locks = {"publish": threading.RLock(), "pull": threading.RLock()}
        self._running: set[str] = set()
        self._block = WeightBlock(memory)
        self._pid = os.getpid()
        return self

    def _open_block(self) -> "WeightBlock":
        if (block := self._block) is None:
            raise ClosedError("these SharedWeights are closed; use them before close()")
        return block

    def _current_block(self) -> "WeightBlock":
        block = self._open_block()
        if self._pid != os.getpid():  # A forked child has pulled nothing yet, and holds no lock.
            block = self._open(block.memory, self._named, follows=self._named)._open_block()
        if self._follows and (successor := block.successor()):
            block = self._block = successor
        return block

    @contextlib.contextmanager
    def _one_at_a_time(self, call: str) -> Iterator[None]:
        """Other threads wait. A signal handler cannot, and would tear the version being copied."""
        with self._locks[call]:
            if call in self._running:
                raise RuntimeError(
                    f"a signal handler called {call}() of these SharedWeights while the same call "
                    "was in progress. Set a flag in the handler, and make the call from your loop."
                )
            try:
                self._running.add(call)
                yield
            finally:
                self._running.discard(call)


class WeightBlock:
    """One handle's use of one block. One thread at a time may publish, and one may pull."""

    def __init__(self, memory: Block) -> None:
        try:
            layout = WeightLayout.from_json(memory.header.settings)
        except (KeyError, TypeError, ValueError):
            raise header.damaged(memory.path, "its list of arrays cannot be parsed") from None
        if slots.body_bytes(layout.nbytes) != len(memory.body):
            raise header.damaged(memory.path, "its size does not match its list of arrays")
        self.memory = memory
        self._layout = layout
        self._slots = slots.Slots(memory.body)
        self._versions = [Version(layout, slot) for slot in self._slots.memory]
        # A version is copied here first, so that a target never sees a torn one.
        self._private = Version(layout, np.empty(layout.nbytes, np.uint8))
        # Its serial and number. Targets are noted as holding this very tuple.
        self._pulled: tuple[int, int] | None = None

    def publish(self, source: Weights) -> int:
        """Return the new version's number."""
        values, locks = self._layout.values_of(source, writable=False), self.memory.locks
        try:
            if not locks.try_lock(_PUBLISHER_LOCK):
                raise RuntimeError(
                    "another handle is in the middle of publishing these weights. "
                    "Publish from one process only, such as rank 0."
                )
            return self._slots.publish(lambda slot: self._versions[slot].read_from(values))
        finally:
            locks.unlock(_PUBLISHER_LOCK)

    def is_pulled_into(self, target: Weights) -> bool:
        """Whether the target holds the newest version. Any thread may ask."""
        pulled = self._newest_if_pulled()
        return pulled is not None and _holds(target, pulled, len(self._layout.entries))

    def pull(self, target: Weights) -> int | None:
        """Return the number of the version that was copied, if one was."""
        if self.is_pulled_into(target):  # By the thread whose turn it was.
            return None
        values = self._layout.values_of(target, writable=True)
        if (pulled := self._newest_if_pulled()) is None:
            self._pulled = None
            self._pulled = pulled = self._slots.copy_newest(self._private.memory)
        _note(target, None)  # If Ctrl-C cuts the copy short, the next pull makes it again.
        self._private.write_to(values)
        _note(target, pulled)
        return pulled[1]

    def successor(self) -> "WeightBlock | None":
        """The block that has this one's name now, as after a learner's restart."""
        memory = self.memory
        try:
            if os.path.samestat(os.lstat(memory.path), memory.file):
                return None
            return WeightBlock(Block.attach(KIND, memory.name, memory.directory))
        except FileNotFoundError:
            return None

    def _newest_if_pulled(self) -> tuple[int, int] | None:
        pulled, serial = self._pulled, self._slots.newest_serial()
        is_newest = pulled and (serial == pulled[0] or self._slots.version_of(serial) == pulled[1])
        return pulled if is_newest else None


# Which version each target of a pull holds. A module is known by its identity, and a dict by its
# arrays, which it may swap or share with another dict. By an object's id and a tensor's offset in
# it, this has the version, the keys that it was written for (several for tied weights), and a
# reference that removes the entry with its object.
_held: dict[tuple[int, int], tuple[object, set[Path], weakref.ref[Any]]] = {}


def _note(target: Any, version: object) -> None:
    """Note what a valid target holds. `None` is no whole version."""
    for path, owner, offset in _owners(target):
        key = id(owner), offset
        entry = _held.get(key)
        if entry is None or entry[0] is not version:
            entry = _held[key] = version, set(), weakref.ref(owner, partial(_held.pop, key))
        entry[1].add(path)


def _holds(target: Any, version: object, arrays: int) -> bool:
    """Whether all of a version's arrays were last copied into this target, under the same keys."""
    count = 0
    for path, owner, offset in _owners(target):
        entry = _held.get((id(owner), offset))
        if entry is None or entry[0] is not version or path not in entry[1]:
            return False
        count += 1 if path else arrays
    return count == arrays


def _owners(target: Any) -> Iterator[tuple[Path, Any, int]]:
    if hasattr(target, "state_dict") and not isinstance(target, type):
        if hasattr(target, "__weakref__"):
            yield (), target, 0
            return
        target = target.state_dict()
    for name, part in target.items() if isinstance(target, Mapping) else [("", target)]:
        if type(part) is np.ndarray:  # The walk would cost several times as much, at every step.
            yield (name,), part, 0
            continue
        for path, value in nested.leaves(part, (name,)):
            # Each `state_dict()` makes new tensors, over the same storage.
            if is_tensor(value) and str(value.layout) == "torch.strided":
                yield path, value.untyped_storage(), value.storage_offset()
            else:
                yield path, value, 0


def _attach(name: str, directory: Directory = None, named: bool = False) -> SharedWeights:
    """A made-up name never comes back, so only a handle of a given one has to follow it."""
    block = _find(name, directory, 0.0)
    return SharedWeights.__new__(SharedWeights)._open(block, named, follows=named)


def _find(name: str, directory: Directory, timeout: float | None) -> Block:
    try:
        return Block.attach(KIND, name, directory, timeout)
    except FileNotFoundError:  # Its advice is for buffers, which can persist.
        raise FileNotFoundError(
            f"no SharedWeights named {name!r} are in {resolve(directory)!r}. Their creator must be "
            "running and have them open; attach(timeout=) waits for that. A pickle holds only "
            "their name, so to keep the values, save the module or dict itself."
        ) from None
