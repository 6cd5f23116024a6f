"""What a row holds, and checking the values that users give for it."""

from shmreplay.schema.fields import Field, Frames

__all__ = ["Field", "Frames"]  # Stored pickles look for these here.
