"""An old name, until its last users have moved."""

from shmreplay.memory.files import LockFile

__all__ = ["LockFile"]
