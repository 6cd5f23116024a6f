"""How whole versions pass from a publisher to pullers: a seqlock over three slots.

`NEWEST` holds a serial number, and serial s lies in slot `s % SLOTS`. The publisher fills another
slot and only then raises the serial, so one that is killed or paused leaves the newest alone. The
slot of s is rewritten only once `NEWEST` has reached `s + SLOTS - 1`: a copy that ends before that
is whole.

A publisher that never rests could overtake every copy. So a puller that was overtaken asks for
time, and for that long the publisher spares one version and uses the other two slots. Nobody waits.
"""

import time
from collections.abc import Callable

import numpy as np

from shmreplay.kernels.atomics import fence, load_word, store_word
from shmreplay.weights.layout import ALIGNMENT

SLOTS = 3

# The words in front of the slots.
NEWEST = 0
SPARED = 1  # A serial whose slot is not rewritten while it stands here, or 0.
WANTED = 2  # For how many nanoseconds a puller would like one spared, or 0.
VERSIONS = 3  # Each slot's version number.

_MARGIN = 4  # A puller asks for this many times as long as its copy took.
_FIRST_LIMIT = 50_000_000  # Nanoseconds. A copy that took longer may just have been paused.


def body_bytes(slot_bytes: int) -> int:
    return ALIGNMENT + SLOTS * slot_bytes


class Slots:
    def __init__(self, body: np.ndarray) -> None:
        self.memory = list(body[ALIGNMENT:].reshape(SLOTS, (len(body) - ALIGNMENT) // SLOTS))
        self._words = body[:ALIGNMENT].view(np.int64)
        self._spare_until = 0

    def newest_serial(self) -> int:
        """It changes with every version, and sometimes in between."""
        return load_word.run(self._words, NEWEST)

    def version_of(self, serial: int) -> int:
        """Counted from 1. It is a later one's if the slot has been rewritten."""
        return load_word.run(self._words, VERSIONS + serial % SLOTS)

    def publish(self, fill: Callable[[int], None]) -> int:
        """Have `fill(slot)` write the next version, and return its number. One caller at a time."""
        newest = self.newest_serial()
        version = self.version_of(newest) + 1
        spared = self._spare_if_wanted(newest)
        serial = newest + 1
        if spared and serial % SLOTS == spared % SLOTS:
            # The slot after that one is too recent to be rewritten. So warn off its pullers, by
            # announcing the newest version again under its slot's next serial.
            store_word.run(self._words, NEWEST, newest + SLOTS)
            serial += SLOTS + 1
        # Pairs with the fence in copy_newest(): a puller that copied any byte written below also
        # sees the words as they are now, and so discards its copy.
        fence.run()
        fill(serial % SLOTS)
        store_word.run(self._words, VERSIONS + serial % SLOTS, version)
        # Pairs with the load in newest_serial(): the serial makes its slot visible.
        store_word.run(self._words, NEWEST, serial)
        return version

    def copy_newest(self, private: np.ndarray) -> tuple[int, int]:
        """Copy the version that is newest now, or a later one; return its serial and number."""
        oldest, limit = self.newest_serial(), _FIRST_LIMIT
        while True:  # Only a publisher that makes progress causes another round.
            started = time.monotonic_ns()
            # Pairs with the store in _spare_if_wanted(), which follows that of the serial.
            spared = load_word.run(self._words, SPARED)
            serial = spared if spared >= oldest else self.newest_serial()
            private[:] = self.memory[serial % SLOTS]
            version = self.version_of(serial)
            # Pairs with the fence in publish(). Without it the copy could end after the checks.
            fence.run()
            is_recent = self.newest_serial() < serial + SLOTS - 1
            if is_recent or load_word.run(self._words, SPARED) == serial:
                return serial, version
            wanted = min(_MARGIN * (time.monotonic_ns() - started), limit)
            limit = max(2 * wanted, _FIRST_LIMIT)
            # A request that is lost in a race is made again after the next round.
            store_word.run(self._words, WANTED, max(wanted, load_word.run(self._words, WANTED)))

    def _spare_if_wanted(self, newest: int) -> int:
        """The serial to spare, or 0. It changes only once the time asked for is over."""
        now = time.monotonic_ns()
        if now >= self._spare_until:
            wanted = load_word.run(self._words, WANTED)
            store_word.run(self._words, WANTED, 0)
            store_word.run(self._words, SPARED, newest if wanted else 0)
            self._spare_until = now + wanted
        return load_word.run(self._words, SPARED)
