"""`SharedWeights`: a network's weights in shared memory, from one publisher to many pullers."""

import os
import weakref
from typing import Any, NoReturn

from shmreplay.errors import ClosedError
from shmreplay.memory.block import Block
from shmreplay.memory.names import Directory, resolve
from shmreplay.support import checks
from shmreplay.support.turns import Turns
from shmreplay.weights import slots
from shmreplay.weights.exchange import KIND, Exchange
from shmreplay.weights.layout import WeightLayout, Weights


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

    _state: "_ProcessState | None"
    _at_collection: weakref.finalize | None = None

    def __init__(
        self, source: Weights, *, name: str | None = None, directory: Directory = None
    ) -> None:
        def publish_first(block: Block) -> None:
            Exchange(block).publish(source)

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
        state = self._live_state()
        if state.follows:
            state.follow_name()
        self._version = state.publishing.take(state.exchange.publish, _refuse_nested_call, source)

    def pull(self, target: Weights) -> bool:
        """Copy the newest whole version into `target`, if it is new to this handle.

        Otherwise it copies nothing, and is cheap enough to call at every step.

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
        state = self._live_state()
        if state.follows:
            state.follow_name()
        if state.exchange.has_nothing_for(target):
            return False
        return state.pulling.take(state.exchange.pull, _refuse_nested_call, target, self._note)

    def close(self) -> None:
        """Let go of the handle. Closing the creating one also removes the name.

        Other handles keep working. Closing twice does no harm.
        """
        if state := self._state:
            state.exchange.block.release_name()
        if self._at_collection:
            self._at_collection.detach()
        self._state = None

    def __enter__(self) -> "SharedWeights":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (self._name, self._live_state().exchange.block.directory, self._named)

    def __repr__(self) -> str:
        return f"<SharedWeights {self._name!r} at version {self._version}>"

    def _open(self, block: Block, named: bool, follows: bool) -> "SharedWeights":
        self._name, self._named, self._version = block.name, named, 0
        self._state = _ProcessState(block, follows)
        return self

    def _note(self, version: int) -> None:
        self._version = version

    def _live_state(self) -> "_ProcessState":
        state = self._state
        if state is None:
            raise ClosedError("these SharedWeights are closed; use them before close()")
        if state.pid != os.getpid():  # A forked child has pulled nothing yet, and holds no lock.
            state = self._state = _ProcessState(state.exchange.block, follows=self._named)
        return state


class _ProcessState:
    """What a handle has in one process."""

    def __init__(self, block: Block, follows: bool) -> None:
        self.pid = os.getpid()
        self.exchange = Exchange(block)
        self.publishing = Turns()
        self.pulling = Turns()
        self.follows = follows

    def follow_name(self) -> None:
        if successor := self.exchange.successor():
            self.exchange = successor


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


def _refuse_nested_call() -> NoReturn:
    raise RuntimeError(
        "a signal handler called publish() or pull() of these SharedWeights while the same call "
        "was in progress. Set a flag in the handler, and make the call from your loop."
    )
