"""Replay buffers for Stable-Baselines3's off-policy algorithms, in shared memory."""

from shmreplay.integrations.sb3.her import SharedHerReplayBuffer
from shmreplay.integrations.sb3.replay_buffer import SharedReplayBuffer

__all__ = ["SharedHerReplayBuffer", "SharedReplayBuffer"]
