"""A replay buffer in shared memory: many collector processes write, a learner samples.

Start from `ReplayBuffer`. `Recorder` fills one from an env, `Collectors` runs that in other
processes, and `Loader` takes batches to a GPU.

>>> import shmreplay as sr
>>> with sr.ReplayBuffer(1_000, {"obs": sr.Field(2), "reward": sr.Field()}) as buffer:
...     _ = buffer.add(obs=[0.1, 0.2], reward=1.0)
...     buffer.sample(32)["obs"].shape
(32, 2)
"""

from shmreplay.batch import Batch
from shmreplay.buffer import ReplayBuffer
from shmreplay.buffer.mix import Mix
from shmreplay.buffer.reader import Reader
from shmreplay.buffer.writer import Writer
from shmreplay.collectors.collectors import Collectors
from shmreplay.collectors.reports import Collector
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
from shmreplay.recording.recorder import Recorder
from shmreplay.recording.spaces import fields_for
from shmreplay.sampling.options import Future, Hindsight
from shmreplay.schema.fields import Field, Frames
from shmreplay.settings import Proportional, Rank, RateLimit
from shmreplay.support import pickles
from shmreplay.weights import SharedWeights

__version__ = "0.3.0"

__all__ = [
    "Batch",
    "ClosedError",
    "Collector",
    "CollectorError",
    "Collectors",
    "EmptyError",
    "Field",
    "FormatError",
    "Frames",
    "Future",
    "Hindsight",
    "Loader",
    "Mix",
    "Proportional",
    "Rank",
    "RateLimit",
    "Reader",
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

pickles.publish(__name__)
