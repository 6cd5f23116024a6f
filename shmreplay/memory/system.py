"""Old names, until their last users have moved."""

from shmreplay.memory.files import OpenFile, open_file
from shmreplay.memory.linux import require_linux

__all__ = ["OpenFile", "open_file", "require_linux"]
