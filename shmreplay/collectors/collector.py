"""An old name, until its last user has moved."""

from shmreplay.collectors.reports import Collector

__all__ = ["Collector"]
