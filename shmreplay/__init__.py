"""A replay buffer in shared memory: many collector processes write, a learner samples."""

import sys

if sys.platform != "linux":
    raise ImportError(
        f"shmreplay needs Linux's shared memory and file locks, and this is {sys.platform}. "
        "On Windows use WSL 2; elsewhere, a Linux container."
    )

from shmreplay.batch import Batch
from shmreplay.buffer import ReplayBuffer
from shmreplay.buffer.writer import Writer
from shmreplay.collect.envs.recorder import Recorder
from shmreplay.collect.envs.spaces import fields_for
from shmreplay.collect.processes.collectors import Collectors
from shmreplay.errors import (
    ClosedError,
    CollectorError,
    EmptyError,
    FormatError,
    ReplayError,
    SchemaError,
)
from shmreplay.learn.loader import Loader
from shmreplay.learn.scaler import Scaler
from shmreplay.learn.targets import hard_update, soft_update
from shmreplay.schema.fields import Field, Frames
from shmreplay.settings import Proportional, Rank, RateLimit
from shmreplay.weights import SharedWeights

__all__ = [
    "Batch",
    "ClosedError",
    "CollectorError",
    "Collectors",
    "EmptyError",
    "Field",
    "FormatError",
    "Frames",
    "Loader",
    "Proportional",
    "Rank",
    "RateLimit",
    "Recorder",
    "ReplayBuffer",
    "ReplayError",
    "Scaler",
    "SchemaError",
    "SharedWeights",
    "Writer",
    "fields_for",
    "hard_update",
    "soft_update",
]
