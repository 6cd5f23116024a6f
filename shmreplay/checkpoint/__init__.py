"""Checkpoints: a buffer in one file. `docs/checkpoints.md` describes the format."""

from shmreplay.checkpoint.loading import describe, load
from shmreplay.checkpoint.saving import save

__all__ = ["describe", "load", "save"]
