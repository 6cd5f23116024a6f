"""One thread's way out of a buffer: its randomness, blueprints and private indexes."""

from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from shmreplay.sampling.blueprint import NO_EXTRAS, POOL_BYTES, Blueprint, Extras, SlabBudget
from shmreplay.sampling.destination import Helpers
from shmreplay.sampling.dice import Dice, Seeds
from shmreplay.sampling.episodes import Episodes
from shmreplay.sampling.positions import Positions
from shmreplay.sampling.proportional import ByMass
from shmreplay.sampling.rank import ByRank
from shmreplay.sampling.selector import Selector
from shmreplay.sampling.uniform import Uniform
from shmreplay.settings import Proportional, Rank
from shmreplay.store import pacing, recovery
from shmreplay.store.context import KernelContext
from shmreplay.support.lazy import lazy
from shmreplay.support.nested import Path

_BLUEPRINTS = 32


class Sampler:
    """One call uses it at a time: `Handle` gives a signal handler's call another."""

    def __init__(self, context: KernelContext, seeds: Seeds) -> None:
        self.context = context
        self.store = context.store
        self.shortcuts: dict[Any, Any] = {}  # What the quickest draws need, by their arguments.
        self.seeds = seeds
        self._blueprints: dict[tuple[Any, ...], Blueprint] = {}
        self._lent: WeakKeyDictionary[Helpers, list[KernelContext]] = WeakKeyDictionary()
        self._budget = SlabBudget()
        self._seats = context.store.seats
        self._rate_limit = context.store.settings.rate_limit
        priority = context.store.settings.priority
        self.selector: Selector
        if isinstance(priority, Proportional):
            self.selector = ByMass(context, priority)
        elif isinstance(priority, Rank):
            self.selector = ByRank(context, priority)
        else:
            self.selector = Uniform(context, None)

    @lazy
    def dice(self) -> Dice:
        """Made late, so that calls which draw nothing at random do not change later draws."""
        return self.seeds.next_dice()

    @lazy
    def episodes(self) -> Episodes:
        return Episodes(self.context)

    @lazy
    def in_episodes(self) -> Positions:
        return Positions(self.context, crosses=False)

    @lazy
    def in_streams(self) -> Positions:
        return Positions(self.context, crosses=True)

    def contexts_for(self, helpers: Helpers) -> list[KernelContext]:
        """One for each of these threads, which copy for this one."""
        if helpers not in self._lent:
            count = helpers.count
            self._lent[helpers] = [KernelContext(self.store, scattered=True) for _ in range(count)]
        return self._lent[helpers]

    def blueprint(
        self,
        shape: tuple[int, ...],
        keys: tuple[str, ...] | None,
        kind: int,
        extras: Extras = NO_EXTRAS,
        under: Path | None = None,
    ) -> Blueprint:
        """For the top-level fields `keys` or, if it is given, for those `under` a path."""
        form = shape, keys, kind, extras, under
        blueprint = self._blueprints.get(form)
        if blueprint is None:
            schema = self.store.settings.schema
            leaves = schema.under(under) if under else schema.select(keys)
            blueprint = Blueprint(schema, leaves, shape, kind, extras, self._budget)
            if len(self._blueprints) >= _BLUEPRINTS or self._budget.nbytes > POOL_BYTES // 2:
                self.shortcuts.clear()
                self._blueprints.clear()
                self._budget.nbytes = 0
            self._blueprints[form] = blueprint
        return blueprint

    def admit(self) -> None:
        """Pace a draw, and clean up after dead handles when that is due."""
        if self._rate_limit:
            pacing.admit_draw(self.store, self._rate_limit)
        if monotonic() > self._seats.next_probe:
            recovery.probe(self.context)
