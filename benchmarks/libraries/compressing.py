"""Peers that compress each stack with zstd. `row_bytes` counts only the compressed bytes."""

import warnings
from typing import Any

import torch
import zstd
from gymnasium import spaces
from sb3_extra_buffers.compressed import CompressedReplayBuffer
from torchrl import data

from benchmarks.libraries.contender import Contender
from benchmarks.libraries.sb3 import StableBaselines3
from benchmarks.libraries.torchrl import TorchRL
from benchmarks.tapes import ENVS, Tape

LEVEL = 3  # The default of both.


class ExtraBuffers(StableBaselines3):
    """With `optimize_memory_usage`, so that a row has one stack and not two."""

    def __init__(self, tape: Tape, capacity: int, prioritized: bool) -> None:
        Contender.__init__(self, tape)
        obs, action = tape.example["obs"], tape.example["action"]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of the memory that it might need.
            self.buffer = CompressedReplayBuffer(
                capacity,
                spaces.Box(0, 255, obs.shape, obs.dtype),
                spaces.Box(0, 255, (1,), action.dtype),
                device="cpu",
                n_envs=ENVS,
                optimize_memory_usage=True,
                handle_timeout_termination=False,
                compression_method=f"zstd{LEVEL}",
            )
        self.fill_by_steps(capacity)
        self.row_bytes = (
            sum(map(len, self.buffer.observations.flat)) / self.buffer.observations.size
        )


class CompressedList(TorchRL):
    """Given zstd, since its default before Python 3.14 is the slower zlib."""

    def __init__(self, tape: Tape, capacity: int, prioritized: bool) -> None:
        Contender.__init__(self, tape)
        self.tensordict, self.threads_before = True, torch.get_num_threads()
        storage = data.CompressedListStorage(
            capacity, compression_fn=_compress, decompression_fn=_decompress
        )
        self.buffer = data.ReplayBuffer(storage=storage, collate_fn=torch.stack)
        for episode in tape.episodes(capacity):
            self.buffer.extend(self.pack(episode))
        self.row_bytes = storage.bytes() / len(storage)

    def modes(self) -> dict[str, Any]:
        return Contender.modes(self)


def _compress(tensor: torch.Tensor) -> Any:
    return zstd.compress(tensor.numpy().tobytes(), LEVEL, 1) if tensor.ndim else tensor.clone()


def _decompress(stored: Any, metadata: dict[str, Any]) -> torch.Tensor:
    if not isinstance(stored, bytes):
        return stored
    return torch.frombuffer(bytearray(zstd.decompress(stored)), dtype=metadata["dtype"]).view(
        metadata["shape"]
    )
