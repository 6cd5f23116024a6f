"""Windows along streams: which rows or episodes are drawn for them, and filling a batch with them.

An episode goes by the id of its last row, so it can be drawn for as long as any of it is stored.
"""

from functools import partial

import numpy as np

from shmreplay.kernels.episodes import WINDOW_BEFORE
from shmreplay.kernels.links import trace_windows
from shmreplay.kernels.tables import FIRST, LOST, PADDING
from shmreplay.sampling.draw import Part, Prepared
from shmreplay.sampling.episodes import Index
from shmreplay.sampling.options import Options
from shmreplay.sampling.selectors import Listed, Selector, Thinned
from shmreplay.sampling.slab import Slab
from shmreplay.sampling.source import Source
from shmreplay.store import scan
from shmreplay.support.arrays import INT64, NO_INTS

_CHECKS_PER_LAP = 8
_LONG_SHARE = 0.1  # Of the rows: less than this in long episodes hardly skews a draw.


class Windows:
    """The filler of one batch. What is drawn are episodes, or anchors for column `burn_in`."""

    slab: Slab

    def __init__(self, plan: Prepared, parts: list[Part], gamma: float) -> None:
        self._plan, self._options, self.layout = plan, plan.options, plan.layout
        self._ids = NO_INTS
        if self._options.by_episode:
            self._anchors = np.full(self._options.shape, PADDING)
            self._lengths = np.ones(self._options.shape, INT64)
            self._parts = parts
        if self._options.length is None:
            for part in parts:
                _check_lengths(part.source, self._options)

    def fetch(self, part: Part, drawn: np.ndarray, positions: np.ndarray) -> int:
        """Read for these positions. Ids that fail become `LOST`; return 0 only if none did."""
        if not self._options.by_episode:
            return self._fetch_around(part, drawn, positions)
        self._anchors[positions] = self._anchors_in(part, drawn[positions], positions)
        if self.layout.shape == self._ids.shape:
            lost = self._fetch_around(part, self._anchors, positions)
        else:  # A slab of the new width has none of the windows yet.
            lost = sum(self._fetch_around(x, self._anchors, x.positions) for x in self._parts)
        if lost:
            drawn[self._anchors == LOST] = LOST
        return lost

    def finish(self, drawn: np.ndarray) -> np.ndarray:
        """Return the batch's ids."""
        return self._ids

    def _anchors_in(self, part: Part, ends: np.ndarray, positions: np.ndarray) -> np.ndarray:
        options, index = self._options, part.source.episodes
        if options.length is None:
            starts = index.oldest(ends)
            starts[~_are_first(part.source, starts)] = LOST
            self._lengths[positions] = np.where(starts < 0, 0, index.measure(ends)[0]) + 1
            shape = *options.shape, options.burn_in + max(int(self._lengths.max()), 1)
            contents = self.layout.contents._replace(shape=shape)
            self.layout = self._plan.sources.layout(self._plan.schema, contents)
            return starts
        if options.pad:
            lengths = np.full(len(ends), options.length)
            index.aim(part.rng, ends, np.arange(len(ends)), WINDOW_BEFORE, ends, lengths)
            return ends
        starts, low, high, _ = _unpadded_range(part.source, options, ends)
        return index.moved(starts, part.rng.generator.integers(low, np.maximum(low, high) + 1))

    def _fetch_around(self, part: Part, anchors: np.ndarray, positions: np.ndarray) -> int:
        """Fill these windows. The anchor of one that is not whole becomes `LOST`."""
        options, layout, source = self._options, self.layout, part.source
        if self._ids.shape != layout.shape:
            self._ids = np.empty(layout.shape, INT64)
            self.slab = self._plan.slab_for(layout)
        (count, width), ids, addresses = layout.shape, self._ids.ravel(), self.slab.addresses
        marks = addresses[layout.attributes["mask"]], addresses[layout.attributes["first"]]
        form = options.burn_in, width, int(options.cross_episodes)
        trace_windows.run(source.context.address, anchors, positions, ids, *marks, *form)
        if not options.pad:
            # A window's first steps may have gone since it was drawn, or a link is not yet set.
            self._ids[positions[(self._ids[positions] == PADDING).any(axis=1)]] = LOST
        steps = NO_INTS
        if len(positions) < count:
            steps = (width * positions[:, None] + np.arange(width)).ravel()
        if lost := source.gather(layout)(self.slab.address, ids, steps, 1, 1.0):
            anchors[positions[(self._ids[positions] == LOST).any(axis=1)]] = LOST
        return lost


def selector_for(source: Source, options: Options, rows: Selector) -> Selector:
    """What windows are drawn from, given the selector that single `rows` would have."""
    selector = rows
    if options.by_episode:
        selector = Listed(source.context, "finished episodes", partial(_ends, source, options))
    if options.length is None:
        advice = partial(_too_long, source, "Wait for one to finish, or draw with a length.")
        return Thinned(selector, partial(_are_whole, source), "whole episodes", advice)
    if options.pad:
        return selector
    remedy = "Wait for longer episodes or, if the buffer is full, raise its capacity"
    remedy = remedy if options.latest is None else "Raise latest"
    return Thinned(
        selector,
        partial(_unpadded_share if options.by_episode else _need_no_padding, source, options),
        f"stored runs of {options.burn_in + options.length:,} steps",
        lambda: f"{remedy}. Or lower length or burn_in, or pass pad=True.",
    )


def _ends(source: Source, options: Options) -> np.ndarray:
    return source.ends.ids()[-(options.latest or 0) :]


def _are_first(source: Source, ids: np.ndarray) -> np.ndarray:
    return scan.links_of(source.context, ids)["marks"] & FIRST != 0


def _are_whole(source: Source, ends: np.ndarray) -> np.ndarray:
    return _are_first(source, source.episodes.oldest(ends))


def _index(source: Source, options: Options) -> Index:
    return source.streams if options.cross_episodes else source.episodes


def _need_no_padding(source: Source, options: Options, anchors: np.ndarray) -> np.ndarray:
    before, after = _index(source, options).measure(anchors)
    return (before >= options.burn_in) & (after + 1 >= (options.length or 0))


def _unpadded_range(source: Source, options: Options, ends: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each episode's oldest row, and the steps to its first and last unpadded anchor, and last."""
    starts, length = source.episodes.oldest(ends), options.length or 0
    before, after = _index(source, options).measure(starts)
    last = np.maximum(source.episodes.measure(ends)[0] + 1 - length, 0)
    return (
        starts,
        np.maximum(options.burn_in - before, 0),
        np.minimum(last, after + 1 - length),
        last,
    )


def _unpadded_share(source: Source, options: Options, ends: np.ndarray) -> np.ndarray:
    _, low, high, last = _unpadded_range(source, options, ends)
    return np.maximum(high - low + 1, 0) / (last + 1)


def _check_lengths(source: Source, options: Options) -> None:
    """Refuse to draw whole episodes if only the short ones are. Look a few times in each lap."""
    store = source.store
    if (head := store.live_range()[1]) >= source.next_length_check:
        if (problem := _too_long(source)) and _are_whole(source, _ends(source, options)).any():
            raise ValueError(f"whole episodes cannot be drawn fairly. {problem}")
        source.next_length_check = 0 if problem else head + store.capacity // _CHECKS_PER_LAP + 1


def _too_long(source: Source, otherwise: str = "") -> str:
    """Say so if many rows are in episodes whose first row goes soon after their end, or before."""
    capacity, (lowest, head) = source.store.capacity, source.store.live_range()
    if not lowest or head - lowest < capacity:
        return otherwise
    newest = source.ends.with_open_ends()
    hops, oldest = source.episodes.measure(newest)[0], source.episodes.oldest(newest)
    hops[(oldest < 0) | (2 * (newest - oldest) <= capacity)] = 0
    # The episode of an env that merely paused spans many ids too, but has few rows.
    if hops.sum() < _LONG_SHARE * capacity:
        return otherwise
    worst = hops.argmax()
    envs = round((newest[worst] - oldest[worst]) / hops[worst])
    return (
        "An episode is whole only from its end until its first row is overwritten, and here "
        f"{envs:,} env{'s' * (envs > 1)} with episodes of at least {hops[worst] + 1:,} steps fill "
        f"a capacity of {capacity:,}. Raise it well above envs times length, or draw with a length."
    )
