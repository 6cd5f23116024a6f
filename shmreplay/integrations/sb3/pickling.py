"""A buffer's rows as the bytes of a checkpoint, to go inside a pickle."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

import numpy as np

from shmreplay.buffer import ReplayBuffer
from shmreplay.memory.names import Directory, resolve
from shmreplay.support.warning import warn


def to_bytes(buffer: ReplayBuffer, directory: Directory) -> np.ndarray:
    with _scratch_file(directory) as path:
        buffer.save(path, hold=True)
        # The mapping outlives the file, and is pickled without a copy in memory.
        return np.asarray(np.memmap(path, mode="r"))


def from_bytes(
    checkpoint: np.ndarray, name: str | None, directory: Directory, seed: int
) -> ReplayBuffer:
    with _scratch_file(directory) as path:
        checkpoint.tofile(path)
        try:
            return ReplayBuffer.load(path, name=name, directory=directory, seed=seed)
        except FileExistsError:
            # Unpickling takes no arguments, so an error would leave the rows out of reach.
            buffer = ReplayBuffer.load(path, directory=directory, seed=seed)
    warn(
        f"the name {name!r} is taken, so the loaded buffer is named {buffer.name!r}. "
        "To keep the name, close the other buffer first."
    )
    return buffer


@contextlib.contextmanager
def _scratch_file(directory: Directory) -> Iterator[str]:
    """A path beside a file-backed buffer, where there is room, or else in the temporary folder."""
    parent = None if directory is None else resolve(directory)
    if parent:
        os.makedirs(parent, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield os.path.join(folder, "checkpoint.npz")
