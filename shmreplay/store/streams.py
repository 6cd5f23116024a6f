from shmreplay.store.append import Streams

__all__ = ["Streams"]
