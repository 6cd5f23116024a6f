from shmreplay.store.context import Rings

__all__ = ["Rings"]
