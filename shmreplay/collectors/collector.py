"""`Collector`: what a target is given in its process."""

from __future__ import annotations

import pickle
from typing import TYPE_CHECKING

from shmreplay.support import warning

if TYPE_CHECKING:
    from shmreplay.collectors.mailbox import Mailbox


class Collector:
    """The first argument of a target that `Collectors` runs. You do not create one yourself.

    Attributes:
        index: Which collector this is, from 0 to `count - 1`.
        restarts: How often this collector has been restarted.
        seed: A seed far from that of any other collector or restart of the run, so that adding
            an env's index to it is safe.
    """

    index: int
    restarts: int
    seed: int

    def __init__(self, index: int, restarts: int, seed: int, mailbox: Mailbox) -> None:
        self.index = index
        self.restarts = restarts
        self.seed = seed
        self._mailbox = mailbox
        self._warned = False

    def report(self, /, **values: object) -> None:
        """Send a dict to the parent's `reports()`. This never blocks.

        While 32 MiB of this collector's reports are unread, new ones are dropped, with a warning.
        For `stall_timeout`, a report is a sign of life.

        Args:
            **values: The dict's items: anything that pickles, such as numbers and arrays.
        """
        is_sent = self._mailbox.post(pickle.dumps(values, pickle.HIGHEST_PROTOCOL))
        if not (is_sent or self._warned):
            self._warned = True
            warning.warn(
                f"collector {self.index} has 32 MiB of unread reports and drops new ones. "
                "Call reports() more often in the parent, or report less.",
                RuntimeWarning,
            )

    def __repr__(self) -> str:
        return f"Collector(index={self.index}, restarts={self.restarts}, seed={self.seed})"
