"""New priorities on their way from the learner's device to the buffer."""

import collections
from collections.abc import Callable
from typing import Any

from shmreplay.learn.runners import Runner
from shmreplay.support.arrays import is_tensor, to_array
from shmreplay.support.text import warn


class PriorityUpdates:
    """Values on the host are applied at once, unless they must queue behind some that are not.

    Errors are kept for later in either case, so that a program acts alike on every device.
    """

    def __init__(self, source: Any) -> None:
        self._source = source
        self.runner = Runner("shmreplay-loader-priorities")
        # Only the runner takes from it, and only what it has applied.
        self._waiting: collections.deque[list[Callable[[], Any]]] = collections.deque()
        self._errors: collections.deque[BaseException] = collections.deque()
        self._abandoned = False

    def add(self, ids: Any, priorities: Any) -> bool:
        """Return whether the update has had its turn already."""
        if not hasattr(self._source, "update_priorities"):
            raise TypeError(f"{self._source!r:.80} has no update_priorities() to pass these on to")
        try:
            if not (self._waiting or _is_on_its_way(priorities) or _is_on_its_way(ids)):
                self._source.update_priorities(ids, priorities)
                return True
            self.runner.start()
            self._waiting.append([_snapshot(ids), _snapshot(priorities)])
            self.runner.post(self._apply_waiting)
        except Exception as error:
            self._fail(error)
        return False

    def wait(self) -> None:
        if self._waiting:
            self.runner.ask(self._apply_waiting)()

    def raise_next_error(self) -> None:
        if self._errors:
            raise self._errors.popleft()

    def raise_first_error(self) -> None:
        """And drop the later ones, which it has probably caused."""
        errors, self._errors = self._errors, collections.deque()
        if errors:
            raise errors[0]

    def stop(self) -> None:
        self.runner.post(self._apply_waiting)  # Ctrl-C may have kept `add` from posting it.
        self.runner.stop()

    def abandon(self) -> None:
        """No call is left that could raise an error."""
        self._abandoned = True
        self._warn()

    def _apply_waiting(self) -> None:
        while self._waiting:
            try:
                self._source.update_priorities(*(arrive() for arrive in self._waiting[0]))
            except BaseException as error:
                self._fail(error)
            self._waiting.popleft()

    def _fail(self, error: BaseException) -> None:
        self._errors.append(error)
        if self._abandoned:
            self._warn()

    def _warn(self) -> None:
        try:
            self.raise_first_error()
        except BaseException as error:
            warn(f"a Loader was dropped without close(), and a priority update failed: {error!r}")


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
