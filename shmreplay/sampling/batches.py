"""A random batch: draw ids from each buffer, fetch them until all are whole, and weigh them."""

from functools import partial
from typing import Protocol

import numpy as np

from shmreplay.batch import Batch
from shmreplay.kernels.layout import MAX_ID
from shmreplay.kernels.tables import LOST
from shmreplay.sampling.destination import ANYWHERE, Destination, claim
from shmreplay.sampling.dice import Dice
from shmreplay.sampling.drawing import Drawing
from shmreplay.sampling.gathering import Gathering, Part
from shmreplay.sampling.request import WINDOWS, Request
from shmreplay.sampling.sampler import Sampler
from shmreplay.sampling.selector import Selector
from shmreplay.sampling.sequences import Windows
from shmreplay.sampling.transitions import Transitions


class Filler(Protocol):
    """What a kind of batch makes of the ids that are put in `drawn`."""

    drawn: np.ndarray
    gathering: Gathering

    def selector(self, sampler: Sampler) -> Selector:
        """What to draw them from."""

    def fetch(self, part: Part, places: np.ndarray) -> int:
        """Read for these places. Those that fail become `LOST`; return 0 only if none did."""

    def batch(self, odds: tuple[object, ...] | None) -> Batch: ...


def dice_for(
    sampler: Sampler, wanted: Request, source: int = 0, into: Destination = ANYWHERE
) -> Dice:
    seed = into.seed(sampler.seeds) if into.seed and wanted.seed is None else wanted.seed
    return sampler.dice if seed is None else Dice((seed, source))


def sample_from(sampler: Sampler, wanted: Request, into: Destination | None = None) -> Batch:
    into = into or claim()
    part = Part(sampler, np.arange(wanted.shape[0]), dice_for(sampler, wanted, 0, into))
    return sample([part], wanted, into)


def sample(parts: list[Part], wanted: Request, into: Destination) -> Batch:
    """Rows from a `Mix` get ids that have their source in the bits above any id."""
    kind = Windows if wanted.kind == WINDOWS else Transitions
    filler: Filler = kind(parts, wanted, into)
    for part in parts:
        part.sampler.admit()
    drawings, lost = [], 0
    for part in parts:
        selector, subject = filler.selector(part.sampler), _subject(part)
        drawings.append(
            Drawing(selector, part.dice, filler.drawn, part.places, wanted.replace, subject)
        )
        drawings[-1].start()
        lost += filler.fetch(part, part.places)
    while lost:
        for part, drawing in zip(parts, drawings, strict=True):
            drawing.replace_lost(partial(filler.fetch, part))
        lost = int(np.count_nonzero(filler.drawn == LOST))
    weights = filler.gathering.attribute("weights")
    if parts[0].source is None:
        selector, masses = drawings[0].selector, drawings[0].masses
        population, total = selector.finish(masses, weights, wanted.beta)
        from_all = selector is parts[0].sampler.selector
        return filler.batch((wanted.beta, population, masses, total) if from_all else None)
    batch = filler.batch(None)
    for part, drawing in zip(parts, drawings, strict=True):
        own = np.empty(len(part.places), np.float32)
        drawing.selector.finish(drawing.masses, own, wanted.beta)
        weights[part.places], batch.source[part.places] = own, part.source
    tags = (batch.source + 1) * MAX_ID
    batch.ids += tags[:, None] * batch.mask if wanted.kind == WINDOWS else tags
    return batch


def _subject(part: Part) -> str:
    if part.source is None:
        return "the buffer"
    return f"buffer {part.source} of the Mix, {part.sampler.store.block.name!r},"
