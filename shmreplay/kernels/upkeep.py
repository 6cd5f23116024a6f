from shmreplay.kernels.write import tidy

__all__ = ["tidy"]
