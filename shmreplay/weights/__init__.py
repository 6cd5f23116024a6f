"""A network's weights in shared memory."""

from shmreplay.weights.shared import SharedWeights

__all__ = ["SharedWeights"]
