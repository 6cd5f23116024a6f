"""A network's weights in shared memory."""

from shmreplay.weights.shared import SharedWeights, _attach

__all__ = ["SharedWeights", "_attach"]  # Stored pickles look for these here.
