from shmreplay.checkpoint.frames import FrameSaver

__all__ = ["FrameSaver"]
