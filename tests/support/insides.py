"""A look inside a buffer's block, to stage what a stopped process leaves and to see it mended."""

import numpy as np
from scipy import stats

from shmreplay.kernels import layout
from shmreplay.kernels.layout import ENTERED, FAN_OUT, HEAD, LEFT, PID, SUM_TREE, TAG_BYTES, WORD
from shmreplay.store.seats import claim_of


class Insides:
    def __init__(self, buffer):
        self.buffer = buffer
        self.store = store = buffer._handle.store()
        self.control = store.control
        self.seats = store.seats.table
        self.rows = store.records(store.layout.rows, store.capacity, store.layout.slot_bytes)
        self.stamps = self.rows[:, layout.STAMP]
        rings = [ring for ring in store.layout.rings if ring.slots]
        self.tags = [store.records(ring.tags, ring.slots, TAG_BYTES) for ring in rings]
        self.frame_heads = [store.words(ring.head, 1) for ring in rings]

    @property
    def head(self):
        return self.control[HEAD]

    def levels(self, kind=SUM_TREE):
        """A tree, leaves first."""
        starts = self.store.layout.levels
        entries = self.store.block.body[self.store.layout.trees[kind] :][: 4 * starts[-1]]
        return np.split(entries.view(np.float32), starts[1:-1])

    def is_inside_call(self, pid):
        seats = self.seats[self.seats[:, PID] == pid]
        return bool((seats[:, ENTERED] != seats[:, LEFT]).any())

    def claimed_slots(self):
        held = [slots[:, layout.STAMP] < 0 for slots in [self.rows, *self.tags]]
        if word := self.store.layout.version_word:
            held.append(self.rows[:, word // WORD] & layout.OWNER_MASK)
        if self.store.heap:
            held.append(self.store.heap.headers()["owner"])
        return sum(map(np.count_nonzero, held))

    def stop_inside_write(self, count, seat=None):
        """As if this handle, or that in `seat`, had stopped with the next `count` slots claimed."""
        seat = self.store.seats.own if seat is None else seat
        self.seats[seat, ENTERED] += 1
        ids = self.head + np.arange(count)
        self.control[HEAD] += count
        self.stamps[ids % len(self.stamps)] = claim_of(seat)

    def masses(self):
        """The ids of the rows, and what their priorities entitle them to."""
        ids, priority = self.buffer.ids(), self.store.settings.priority
        return ids, (self.buffer.priorities(ids).astype(float) + priority.eps) ** priority.alpha

    def tree_is_true(self):
        return self._sums_are_true() and self._maxima_are_true()

    def _sums_are_true(self):
        ids, masses = self.masses()
        expected = np.zeros(len(self.stamps))
        expected[ids % len(expected)] = masses
        for level in self.levels():
            expected = np.concatenate([expected, np.zeros(len(level) - len(expected))])
            if not (np.abs(level - expected) <= 1e-5 * expected).all():
                return False
            expected = expected.reshape(-1, FAN_OUT).sum(axis=1)
        return True

    def _maxima_are_true(self):
        """The other two trees hold bit patterns: of priorities, and of masses in reverse order."""
        ids, masses = self.buffer.ids(), self.levels()[0].view(np.int32)
        highest = np.zeros_like(masses)
        highest[ids % len(self.stamps)] = self.buffer.priorities(ids).view(np.int32)
        rarest = np.where(masses, np.iinfo(np.int32).max - masses, 0)
        for kind, expected in ((layout.HIGHEST_TREE, highest), (layout.RAREST_TREE, rarest)):
            for level in self.levels(kind) if kind in self.store.layout.trees else ():
                expected = np.pad(expected, (0, len(level) - len(expected)))
                if not np.array_equal(level.view(np.int32), expected):
                    return False
                expected = expected.reshape(-1, FAN_OUT).max(axis=1)
        return True

    def is_mended(self):
        return not self.store.seats.any_busy() and not self.claimed_slots() and self.tree_is_true()

    def distribution_p_value(self, draws, bins=32):
        """A chi-square test of draws against the priorities, in bins of about equal mass."""
        ids, masses = self.masses()
        bin_of = ((masses.cumsum() - masses) * (bins / masses.sum())).astype(int)
        drawn = self.buffer.sample(draws, keys=["step"]).ids
        assert np.isin(drawn, ids).all()
        expected = np.bincount(bin_of, masses) * (draws / masses.sum())
        counts = np.bincount(bin_of[np.searchsorted(ids, drawn)], minlength=len(expected))
        return stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue
