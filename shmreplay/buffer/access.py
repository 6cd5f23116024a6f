"""What shmreplay's other packages may do with a buffer, beyond what its users can."""

from shmreplay.batch import Batch
from shmreplay.buffer.mix import Mix
from shmreplay.buffer.replay_buffer import ReplayBuffer
from shmreplay.memory.names import Directory
from shmreplay.sampling import batches
from shmreplay.sampling.destination import Destination
from shmreplay.sampling.request import Request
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


def draw(source: ReplayBuffer | Mix, wanted: Request, into: Destination) -> Batch:
    """What `sample` or `sample_sequences` would, but into a destination."""
    if isinstance(source, Mix):
        return source._draw(wanted, into)
    with source._handle.sampler() as sampler:
        return batches.sample_from(sampler, wanted, into)
