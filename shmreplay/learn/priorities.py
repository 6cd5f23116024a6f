"""New priorities on their way from the learner's device to the buffer."""

import collections
from collections.abc import Callable
from functools import partial
from typing import Any

from numpy import ndarray

from shmreplay.learn.threads import Job, Worker
from shmreplay.support.arrays import is_tensor, to_array
from shmreplay.support.text import warn


class PriorityUpdates:
    """Values on the host are applied at once, unless they must queue behind some that are not.

    Errors are kept for later in either case, so that a program acts alike on every device.
    """

    def __init__(self, source: Any) -> None:
        self._source = source
        self._update: Any = getattr(source, "update_priorities", None)
        self._worker = Worker("shmreplay-loader-priorities")
        self._is_abandoned = False
        self.last: Job | None = None  # The newest that had to queue.
        self.errors: collections.deque[Exception] = collections.deque()

    def add(self, ids: Any, priorities: Any) -> None:
        if not self._update:
            raise TypeError(f"{self._source!r:.80} has no update_priorities() to pass these on to")
        try:
            if (
                (self.last and not self.last.is_done)
                or (type(ids) is not ndarray and _is_on_its_way(ids))
                or _is_on_its_way(priorities)
            ):
                apply = partial(self._apply, _snapshot(ids), _snapshot(priorities))
                self.last = self._worker.submit(apply)
            else:
                self._update(ids, priorities)
        except Exception as error:
            self.errors.append(error)

    def close(self) -> None:
        """Apply those that are left. Raise the first error, the likely cause of any others."""
        self._worker.close()
        errors, self.errors = self.errors, collections.deque()
        if errors:
            raise errors[0]

    def abandon(self) -> None:
        """No call is left that could raise an error."""
        self._is_abandoned = True
        errors, self.errors = self.errors, collections.deque()
        if errors:
            warn(f"a Loader was dropped without close(), and an update failed: {errors[0]!r}")

    def _apply(self, ids: Callable[[], Any], priorities: Callable[[], Any]) -> None:
        try:
            self._update(ids(), priorities())
        except Exception as error:
            self.errors.append(error)
            if self._is_abandoned:
                self.abandon()


def _is_on_its_way(value: Any) -> bool:
    """Whether reading it could wait for a device, as for a CUDA tensor or any array of JAX's."""
    return value.is_cuda if is_tensor(value) else hasattr(value, "copy_to_host_async")


def _snapshot(value: Any) -> Callable[[], Any]:
    """A call that gives on the host what `value` is now, whatever the caller does to it next."""
    if not _is_on_its_way(value):
        copy = to_array(value).copy()
        return lambda: copy
    if is_tensor(value):
        from shmreplay.learn.cuda import download

        return download(value)
    copy = value.copy()  # JAX's arrays never change, but one that is donated is deleted.
    copy.copy_to_host_async()
    return lambda: copy
