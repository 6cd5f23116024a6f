"""Checkpoints: a buffer in one file. `archive` and `contents` describe the format."""

from shmreplay.checkpoint.loading import describe, load
from shmreplay.checkpoint.saving import save

__all__ = ["describe", "load", "save"]
