"""The objects that users hold. They check arguments and hand the work to the packages below."""

from shmreplay.buffer.replay_buffer import ReplayBuffer, _attach

__all__ = ["ReplayBuffer", "_attach"]  # Stored pickles look for these here.
