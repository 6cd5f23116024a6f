"""The one way to draw. A call's arguments are checked and compiled once into a `Plan`.

`Plan.run` then admits the draw, has each part's selector choose ids, has a filler copy their rows
into a slab, draws again for those that were not whole, and weighs the batch.
"""

import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

from shmreplay.batch import Batch
from shmreplay.errors import SchemaError
from shmreplay.kernels import draw
from shmreplay.kernels.tables import LOST, PADDING
from shmreplay.sampling import windows
from shmreplay.sampling.draw import Part
from shmreplay.sampling.options import Options
from shmreplay.sampling.rows import Rows
from shmreplay.sampling.selectors import Listed, Selector, Uniform
from shmreplay.sampling.shares import Arrangement, split
from shmreplay.sampling.slab import Contents
from shmreplay.sampling.source import Source, Sources
from shmreplay.store import pacing, recovery
from shmreplay.store.roles import check_roles
from shmreplay.support import checks
from shmreplay.support.arrays import INT64, NO_FLOATS

_SHARES_STREAM = 7  # Of a seed. Those below it are the buffers'.
_ATTEMPTS = 4


class Plan:
    """It has one part for a plain buffer, or one for each buffer of a `Mix` whose share is not 0.

    One call uses it at a time, and it lasts no longer than its sampler.
    """

    def __init__(
        self, sampler: Sources, options: Options, shares: tuple[float, ...] | None = None
    ) -> None:
        self.sources, self.options, self.destination = sampler, options, sampler.destination
        self.slab_for, self._finish = self.destination.slab_for, self.destination.finish
        self._size = size = math.prod(options.shape)
        self._split = shares and split(shares, size)  # `None` but for a `Mix`, as is `arrangement`.
        numbers = [number for number, share in enumerate(shares or [1]) if share]
        sources = [sampler.source(number) for number in numbers]
        schema = self.schema = sources[0].store.settings.schema
        for source in sources[1:]:
            _check_same_fields(sources[0], source, options)
        self.layout = sampler.layout(schema, self._contents())
        self.parts = [self._part(source) for source in sources]
        for part in self.parts:
            part.stores = [source.store for source in sources]
        self.parts[0].positions = np.arange(size)
        self._filler: Callable[..., Rows | windows.Windows]
        self._filler = windows.Windows if options.windows else Rows
        self._check_roles = _role_check(options)

    def run(self, beta: Any, gamma: Any, seed: Any) -> Batch:
        """Draw a batch. `gamma` is `None` unless the options have `returns`."""
        if type(beta) is not float or not 0.0 <= beta <= 1.0:
            beta = checks.number("beta", beta, 0, 1)
        if gamma is None:
            gamma = 1.0
        elif type(gamma) is not float or not 0.0 <= gamma <= 1.0:
            gamma = checks.number("gamma", gamma, 0, 1)
        if seed is not None and (type(seed) is not int or seed < 0):
            seed = checks.seed(seed)
        parts, arrangement = self.parts, None
        if self._split:
            parts, arrangement = self._share_out(seed)
        for part in parts:
            self._admit(part, seed)

        filler, drawn, lost = self._filler(self, parts, gamma), np.empty(self._size, INT64), 0
        for part in parts:
            if arrangement:
                part.masses = part.draw(own := np.empty(len(part.positions), INT64))
                drawn[part.positions] = own
            else:
                part.masses = part.draw(drawn)
            lost += filler.fetch(part, drawn, part.positions)
        while lost:
            for part in parts:
                part.replace_lost(drawn, partial(filler.fetch, part, drawn))
            lost = int(np.count_nonzero(drawn == LOST))

        ids, layout, slab, odds = filler.finish(drawn), filler.layout, filler.slab, None
        weights = slab.arrays[layout.weights]
        if arrangement:
            _weigh_together(parts, weights, beta)
            slab.arrays[layout.attributes["source"]][:] = arrangement.sources
            ids += (
                arrangement.tags[:, None] * (ids != PADDING) if ids.ndim > 1 else arrangement.tags
            )
        elif self.options.starts:
            weights.fill(1)  # They do not count as drawn.
        else:  # `part` is the only one.
            population, total = part.selector.finish(part.masses, weights, beta)
            if part.is_whole_buffer:
                odds = beta, population, part.masses, total
        return self._finish(layout, slab, ids, odds)

    def read(self, ids: np.ndarray, gamma: Any = None, seed: Any = None) -> Batch:
        """Fetch the rows with these flat ids. Those that are gone are `LOST` in the batch's."""
        gamma = 1.0 if gamma is None else checks.number("gamma", gamma, 0, 1)
        (part,), options, seed = self.parts, self.options, checks.seed(seed)
        if self._check_roles:
            self._check_roles(part.store)
        if options.future or options.hindsight:  # No other read may move the random sequence.
            part.rng = part.source.rng if seed is None else part.source.seeded(seed, 0)
        filler, found, positions = Rows(self, self.parts, gamma), np.empty_like(ids), part.positions
        for _ in range(_ATTEMPTS):  # A row may be there while the one that it led to has gone.
            found[positions] = ids[positions]
            if not len(positions) or not filler.fetch(part, found, positions):
                filler.finish(found)
                break
            positions = np.flatnonzero(found == LOST)
        filler.slab.arrays[self.layout.weights].fill(1)
        return self._finish(self.layout, filler.slab, found.reshape(options.shape), None)

    def _contents(self) -> Contents:
        options, future = self.options, self.options.future
        width = (options.burn_in + (options.length or 1),) if options.windows else ()
        return Contents(
            options.shape + width,
            tuple(leaf.path for leaf in self.schema.select(options.keys)),
            options.returns,
            options.windows,
            tuple(leaf.path for leaf in self.schema.select(future.keys)) if future else None,
            relabelled=bool(options.hindsight),
            source=bool(self._split),
            by_id=self.destination.by_id,
        )

    def _part(self, source: Source) -> Part:
        options, subject = self.options, "the buffer"
        if self._split:
            subject = f"buffer {source.number} of the Mix, {source.store.block.name!r},"
        selector: Selector = source.selector
        if options.starts:
            selector = Listed(source.context, "first rows of episodes", source.starts.ids)
        elif options.latest is not None:
            selector = Uniform(source.context, options.latest)
        if options.windows:
            selector = windows.selector_for(source, options, selector)
        return Part(source, selector, source.gather(self.layout), options.replace, subject)

    def _admit(self, part: Part, seed: int | None) -> None:
        """Refuse or pace a draw, clean up after dead handles when that is due, and set the rng."""
        store, source = part.store, part.source
        if store.closed:
            store.check_open()
        if self._check_roles:
            self._check_roles(store)
        if (limit := store.settings.rate_limit) and not self.options.starts:
            if self._split:
                others = [other for other in part.stores if other is not store]
                pacing.admit_mixed_draw(store, limit, others)
            else:
                pacing.admit_draw(store, limit)
        if monotonic() > store.seats.next_probe:
            recovery.probe(source.context)
        part.rng = source.rng if seed is None else source.seeded(seed, source.number)

    def _share_out(self, seed: int | None) -> tuple[list[Part], Arrangement]:
        """Give the parts of a `Mix` their positions, and return those that have any."""
        assert self._split
        fraction, first = 0.0, self.parts[0].source
        if self._split.has_remainders:
            rng = first.rng if seed is None else first.seeded(seed, _SHARES_STREAM)
            fraction = draw.fraction.run(rng.state)
        arrangement, parts = self._split.arrangement(fraction), []
        for part in self.parts:
            part.positions = arrangement.positions[part.source.number]
            if len(part.positions):
                parts.append(part)
            elif not part.store.size():
                raise part.too_few(0)
        return parts, arrangement


def _check_same_fields(first: Source, other: Source, options: Options) -> None:
    fetched = {"keys=": options.keys} | (
        {"Future(keys=)": options.future.keys} if options.future else {}
    )
    for argument, keys in fetched.items():
        if differences := first.store.settings.schema.differences(
            other.store.settings.schema, keys
        ):
            raise SchemaError(
                f"buffers {first.number} and {other.number} of the Mix differ: {differences}. Give "
                "them the same fields (from_d4rl and from_minari take fields=), or name in "
                f"{argument} those that they have in common."
            )


def _weigh_together(parts: list[Part], weights: np.ndarray, beta: float) -> None:
    """By each row's chance over that of a uniform draw from its buffer."""
    relative = NO_FLOATS
    for part in parts:
        population, total = part.selector.count(len(part.positions))
        if part.masses is not None and population and total:
            relative = relative if len(relative) else np.ones(len(weights))
            relative[part.positions] = part.masses * (population / total)
    draw.weigh.run(relative, weights, beta)


def _role_check(options: Options) -> Callable[[Any], None] | None:
    streams = options.cross_episodes and not options.by_episode
    follows = options.windows or options.starts or options.future or options.hindsight
    episodes = bool(follows or options.n_step > 1) and not streams
    if not (streams or episodes or options.returns):
        return None
    return partial(
        check_roles,
        streams=streams,
        episodes=episodes,
        returns=options.returns,
        next_fields=options.n_step > 1,
        keys=options.keys,
    )
