"""One thread's way out of a buffer: its random state, batch plans and private indexes."""

import functools
import math
from collections.abc import Iterable
from time import monotonic
from typing import Any

import numpy as np

from shmreplay.errors import SchemaError
from shmreplay.kernels.layout import ADDED, BREAKS
from shmreplay.sampling.episodes import Episodes
from shmreplay.sampling.plan import POOL_BYTES, Allocate, Plan, Pool
from shmreplay.sampling.proportional import ByMass
from shmreplay.sampling.rank import ByRank
from shmreplay.sampling.selector import Selector
from shmreplay.sampling.uniform import Uniform
from shmreplay.settings import Proportional, Rank
from shmreplay.store import pacing
from shmreplay.store.context import KernelContext
from shmreplay.support import checks

Keys = Iterable[str] | None

MAX_BATCH = 2**31
_PLANS = 32


def names_in(keys: Keys) -> tuple[str, ...] | None:
    """`keys` in a form that can be hashed, and used more than once."""
    if keys is None:
        return None
    names = tuple(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else (keys,)
    if not all(isinstance(name, str) for name in names):
        raise SchemaError(f"keys must be names of top-level fields, such as ['obs'], got {keys!r}")
    return names


class Sampler:
    def __init__(self, context: KernelContext, rng: np.random.Generator) -> None:
        self.context = context
        self.address = context.address
        self.store = context.store
        self.rng = rng
        self.allocate: Allocate | None = None
        self.plans: dict[tuple[Any, ...], Plan] = {}
        self._pool = Pool()
        self._seats = context.store.seats
        self._rate_limit = context.store.settings.rate_limit
        context.record["random"] = rng.integers(2**63)
        priority = context.store.settings.priority
        self.selector: Selector
        if isinstance(priority, Proportional):
            self.selector = ByMass(context, rng, priority)
        elif isinstance(priority, Rank):
            self.selector = ByRank(context, rng, priority)
        else:
            self.selector = Uniform(context, rng, None)

    @functools.cached_property
    def episodes(self) -> Episodes:
        return Episodes(self.context)

    def newest_rows(self, latest: Any) -> Selector:
        return Uniform(self.context, self.rng, checks.integer("latest", latest, 1))

    def plan(self, shape: tuple[int, ...], keys: Keys, kind: int) -> Plan:
        names = None if keys is None else names_in(keys)
        plan = self.plans.get((shape, names, kind))
        if plan is None:
            if math.prod(shape) > MAX_BATCH:
                raise ValueError(
                    f"a batch of shape {shape} is past the limit of {MAX_BATCH:,} rows"
                )
            plan = Plan(self.context, shape, names, kind, self._pool)
            if len(self.plans) >= _PLANS or self._pool.nbytes > POOL_BYTES // 2:
                self.plans.clear()
                self._pool.nbytes = 0
            self.plans[shape, names, kind] = plan
        return plan

    def admit(self) -> None:
        """Pace a draw, and clean up after dead handles when that is due."""
        if self._rate_limit:
            pacing.admit_draw(self.store, self._rate_limit)
        if monotonic() > self._seats.next_probe:
            self._seats.probe(self.address)

    def warn_if_mostly_breaks(self) -> None:
        control = self.store.control
        if 2 * control[BREAKS] > control[ADDED]:
            self.store.warn_once(
                "breaks",
                "most rows are breaks: their obs is not the previous row's next_obs, so n-step "
                "windows and sequences end after one step. Give each env a stream of its own with "
                "buffer.writer(num_envs), and store obs and next_obs with the same preprocessing.",
            )
