"""Replay buffers for Stable-Baselines3's off-policy algorithms, in shared memory."""

from shmreplay.integrations.sb3.her import SharedHerReplayBuffer
from shmreplay.integrations.sb3.replay_buffer import SharedReplayBuffer
from shmreplay.support import pickles

__all__ = ["SharedHerReplayBuffer", "SharedReplayBuffer"]

pickles.publish(__name__)
