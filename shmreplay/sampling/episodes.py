"""A private index of episodes, which each use brings up to date from where it left off."""

import numpy as np

from shmreplay.kernels import links as link_kernels
from shmreplay.kernels.layout import EPISODES, MAX_ID, REPAIRS
from shmreplay.kernels.links import WAYPOINT_HOPS
from shmreplay.kernels.tables import FIRST, LOST
from shmreplay.sampling.dice import Dice
from shmreplay.sampling.id_table import IdTable
from shmreplay.store import scan
from shmreplay.store.context import KernelContext
from shmreplay.support.arrays import NO_INTS

_CHECKS_PER_LAP = 8
_LONG_SHARE = 0.1  # Of the rows: less than this in long episodes is not worth a warning.


class Episodes:
    """An episode goes by the id of its first row, and leaves the index with that row.

    Of a finished one the index keeps every few rows' ids, so that any step is a short walk away.
    """

    def __init__(self, context: KernelContext) -> None:
        self._context = context
        self._next_check = 0
        self._reset()

    def starts(self) -> np.ndarray:
        """The first rows of all episodes, finished or not."""
        self._update(finished=False)
        return self._starts.columns[0]

    def finished(self, latest: int | None) -> np.ndarray:
        """All finished episodes, or the `latest` that finished last."""
        self._update(finished=True)
        if latest is None:
            return self._by_start.columns[0]
        _, starts = self._by_end.columns
        span = latest
        while True:
            whole = starts[-span:][starts[-span:] >= self._lowest]
            if len(whole) >= latest or span >= len(starts):
                return whole[-latest:]
            span *= 2

    def lengths(self, starts: np.ndarray) -> np.ndarray:
        """The lengths of episodes that `finished` has just listed; anything for other ids."""
        known, lengths = self._by_start.columns
        return lengths.take(known.searchsorted(starts), mode="clip") if len(known) else 0 * starts

    def move_to_anchors(self, dice: Dice, ids: np.ndarray, length: int) -> None:
        """Replace each such episode by a random row that leaves `length` steps, or by `LOST`."""
        hops = np.empty(len(ids), np.int64)
        episodes, waypoints = self._by_start.columns, self._waypoints.columns
        link_kernels.aim_within_episodes.run(
            self._context.address,
            dice.state,
            ids,
            hops,
            length,
            episodes[0],
            episodes[1],
            waypoints[0],
            waypoints[1],
        )
        self._advance(ids, hops)

    def warn_if_too_long(self) -> None:
        """Look a few times in each lap of the ring."""
        store = self._context.store
        if (head := store.live_range()[1]) >= self._next_check:
            self._next_check = head + store.capacity // _CHECKS_PER_LAP + 1
            if problem := self.too_long():
                store.warn_once(
                    "long episodes", f"long episodes are drawn rarely or never. {problem}"
                )

    def too_long(self) -> str:
        """Say so if an episode's first row goes soon after it has ended, or before."""
        store = self._context.store
        lowest, head = store.live_range()
        if head <= store.capacity:
            return ""
        self._update(finished=True)
        oldest, links = next(scan.live_rows(self._context, lowest, head), (NO_INTS, None))
        if links is not None:  # The episodes that have lost their first row.
            oldest = oldest[(links["marks"] & FIRST == 0) & (links["previous"] < lowest)]
        ends, finished = self._by_end.columns
        long_ones = finished[(finished >= lowest) & (2 * (ends - finished) > store.capacity)]
        starts = np.concatenate([oldest, self._unfinished.columns[0], long_ones])
        reached, hops = starts.copy(), np.full(len(starts), MAX_ID, np.int64)
        self._advance(reached, hops)
        spans, lengths = reached - starts, MAX_ID - hops
        is_long = 2 * spans > store.capacity
        # The episode of an env that merely paused spans many ids too, but has few rows.
        if lengths[is_long].sum() < _LONG_SHARE * store.capacity:
            return ""
        worst = np.where(is_long, lengths, 0).argmax()
        steps, envs = int(lengths[worst]), round(spans[worst] / lengths[worst])
        return (
            f"An episode can be drawn only from its end until its first row is overwritten, and "
            f"here {envs:,} env{'s' * (envs > 1)} with episodes of at least {steps + 1:,} steps "
            f"fill a capacity of {store.capacity:,}. Raise it well above envs times length, or "
            "draw with by='step'."
        )

    def _reset(self) -> None:
        self._cursor = scan.Cursor(self._context)
        self._starts = IdTable()
        self._by_start = IdTable(2)  # And the length.
        self._by_end = IdTable(2)  # And the start.
        self._waypoints = IdTable(2)  # Start and id, in the episode's order.
        self._unfinished = IdTable(3)  # Start, the last row reached, rows so far.
        self._lowest = 0
        self._ends_seen = -1
        self._updating = False

    def _update(self, finished: bool) -> None:
        if self._updating:  # The last update was interrupted.
            self._reset()
        self._updating = True
        # Writers count an end after they have marked it, and before their call returns. For one
        # that never returns, the repair is counted instead.
        control = self._context.store.control
        ends = control[EPISODES] + control[REPAIRS]
        follow = finished and ends != self._ends_seen
        if follow or not finished:
            for ids, links in self._cursor.new_rows():
                starts = ids[links["marks"] & FIRST != 0]
                self._starts.insert(starts)
                self._unfinished.insert(starts, starts, np.ones_like(starts))
        if follow:
            self._follow_unfinished()
            self._ends_seen = ends
        lowest, _ = self._context.store.live_range()
        if lowest != self._lowest:
            self._lowest = lowest
            tables = self._starts, self._by_start, self._by_end, self._waypoints, self._unfinished
            for table in tables:
                table.drop_below(lowest)
        self._updating = False

    def _follow_unfinished(self) -> None:
        starts, reached, lengths = self._unfinished.columns
        hops = np.full(len(starts), MAX_ID, np.int64)
        ended = self._advance(reached, hops) != 0
        lengths += MAX_ID - hops
        present = reached >= 0
        done, going = present & ended, present & ~ended
        if done.any():
            self._by_start.insert(starts[done], lengths[done])
            self._by_end.insert(reached[done], starts[done])
            self._note_waypoints(starts[done], lengths[done])
        self._unfinished = IdTable(3)
        self._unfinished.insert(starts[going], reached[going], lengths[going])

    def _note_waypoints(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        counts = (lengths - 1) // WAYPOINT_HOPS + 1
        trail = np.full(counts.sum(), LOST, np.int64)
        self._advance(starts.copy(), (counts - 1) * WAYPOINT_HOPS, trail, counts.cumsum() - 1)
        self._waypoints.insert(starts.repeat(counts), trail)

    def _advance(
        self,
        ids: np.ndarray,
        hops: np.ndarray,
        trail: np.ndarray = NO_INTS,
        ends: np.ndarray = NO_INTS,
    ) -> np.ndarray:
        """Move ids along their episodes, in place; return which of them reached the end."""
        ended = np.zeros(len(ids), np.int64)
        link_kernels.advance.run(self._context.address, ids, hops, ended, trail, ends)
        return ended
