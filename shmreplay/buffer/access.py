"""What shmreplay's other packages may do with a buffer, beyond what its users can."""

from shmreplay.buffer.replay_buffer import ReplayBuffer
from shmreplay.memory.names import Directory
from shmreplay.store.context import KernelContext
from shmreplay.store.store import Store


def observe(name: str, directory: Directory = None) -> ReplayBuffer:
    """A handle without a seat, which no counter shows. It must neither write nor draw."""
    return ReplayBuffer.__new__(ReplayBuffer)._open(
        Store.attach(name, directory), None, seated=False
    )


def store_of(buffer: ReplayBuffer) -> Store:
    return buffer._handle.store()


def context_of(buffer: ReplayBuffer) -> KernelContext:
    """For the walks of `store.scan`, in this thread."""
    return buffer._handle.sequential_context()
