"""`batches.sample` for the commonest draws, which are short enough for each call to show."""

from typing import Any

import numpy as np

from shmreplay.batch import Batch
from shmreplay.kernels.gather import gather
from shmreplay.kernels.links import trace_windows
from shmreplay.sampling import request
from shmreplay.sampling.arrangement import Arrangement
from shmreplay.sampling.blueprint import Extras
from shmreplay.sampling.drawing import Drawing
from shmreplay.sampling.options import Keys, names_in
from shmreplay.sampling.plan import plan_for
from shmreplay.sampling.request import PLAIN, RETURNS, WINDOWS, Request
from shmreplay.sampling.sampler import Sampler
from shmreplay.sampling.selector import Masses
from shmreplay.store import doubts
from shmreplay.support import checks
from shmreplay.support.arrays import INT64, NO_INTS

_WITH_SOURCE = Extras(source=True)


def rows(
    sampler: Sampler, batch_size: Any, beta: Any, n_step: Any, gamma: Any, keys: Keys
) -> Batch:
    if type(beta) is not float or not 0 <= beta <= 1:
        beta = checks.number("beta", beta, 0, 1)
    if gamma is None and n_step == 1:
        kind, n_step, gamma = PLAIN, 1, 1.0
    else:
        kind, n_step, gamma = request.returns(n_step, gamma)
    if type(batch_size) is not int:
        batch_size = request.size(batch_size)
    form = batch_size, kind, keys if keys is None else names_in(keys)
    try:
        blueprint, plan = sampler.shortcuts[form]
    except KeyError:
        blueprint = sampler.blueprint((request.size(batch_size),), form[2], kind)
        blueprint, plan = sampler.shortcuts[form] = blueprint, plan_for(blueprint, sampler.context)
    if kind == RETURNS:
        doubts.check_returns(sampler.store, n_step)
    sampler.admit()

    selector, slab, ids = sampler.selector, blueprint.idle_slab(), np.empty(batch_size, INT64)
    masses = selector.draw(sampler.dice, ids)
    if gather.run(plan, slab.address, ids, NO_INTS, n_step, gamma):
        _replace_lost(sampler, ids, masses, (plan, slab.address), (n_step, gamma))
    population, total = selector.finish(masses, slab.arrays[blueprint.weights_index], beta)
    return blueprint.batch_in(slab, ids, (beta, population, masses, total))


def _replace_lost(
    sampler: Sampler, ids: np.ndarray, masses: Masses, into: tuple[int, int], how: tuple[int, float]
) -> None:
    """Apart from `rows`, all of whose calls a closure would make slower."""
    drawing = Drawing(sampler.selector, sampler.dice, ids, np.arange(len(ids)), True)
    drawing.masses = masses
    drawing.replace_lost(lambda places: gather.run(*into, ids, places, *how))


def mixed_rows(samplers: list[Sampler], arrangement: Arrangement, wanted: Request) -> Batch | None:
    """With a sampler for each buffer that has places. `None` if a row was not whole."""
    blueprint = samplers[0].blueprint(wanted.shape, wanted.keys, wanted.kind, _WITH_SOURCE)
    plans = [plan_for(blueprint, sampler.context) for sampler in samplers]
    for sampler in samplers:
        if wanted.kind == RETURNS:
            doubts.check_returns(sampler.store, wanted.n_step)
        sampler.admit()

    slab, arrays = blueprint.take()
    ids, draws = np.zeros(wanted.shape, INT64), []
    for sampler, plan, places in zip(samplers, plans, arrangement.places.values()):  # noqa: B905
        drawn = np.empty(len(places), INT64)
        draws.append((sampler.selector, places, sampler.selector.draw(sampler.dice, drawn)))
        ids[places] = drawn
        if gather.run(plan, slab, ids, places, wanted.n_step, wanted.gamma):
            return None
    for selector, places, masses in draws:
        weights = np.empty(len(places), np.float32)
        selector.finish(masses, weights, wanted.beta)
        arrays[blueprint.weights_index][places] = weights
    arrays[blueprint.attributes["source"]][:] = arrangement.sources
    return blueprint.batch(arrays, ids + arrangement.tags)


def windows(
    sampler: Sampler,
    batch_size: Any,
    length: Any,
    burn_in: Any,
    cross_episodes: bool,
    beta: Any,
    keys: tuple[str, ...] | None,
) -> Batch | None:
    """`None` if an argument needs a closer look, or if a window was not whole."""
    if not (type(batch_size) is type(length) is type(burn_in) is int and type(beta) is float):
        return None
    if batch_size < 1 or length < 1 or burn_in < 0 or not 0 <= beta <= 1:
        return None
    shape = batch_size, burn_in + length
    try:
        blueprint, plan, places, mask, first = sampler.shortcuts[shape, keys]
    except KeyError:
        blueprint = sampler.blueprint(shape, keys, WINDOWS)
        plan, places = plan_for(blueprint, sampler.context), np.arange(batch_size)
        mask, first = blueprint.offset_of("mask"), blueprint.offset_of("first")
        sampler.shortcuts[shape, keys] = blueprint, plan, places, mask, first
    doubts.check_episodes(sampler.store)
    sampler.admit()

    selector, slab = sampler.selector, blueprint.idle_slab()
    anchors, ids = np.empty(batch_size, INT64), np.empty(shape, INT64)
    masses, cells, at = selector.draw(sampler.dice, anchors), ids.ravel(), slab.address
    window = burn_in, shape[1], int(bool(cross_episodes))
    trace_windows.run(
        sampler.context.address, anchors, places, cells, at + mask, at + first, *window
    )
    if gather.run(plan, at, cells, NO_INTS, 1, 1.0):
        return None
    population, total = selector.finish(masses, slab.arrays[blueprint.weights_index], beta)
    return blueprint.batch_in(slab, ids, (beta, population, masses, total))
