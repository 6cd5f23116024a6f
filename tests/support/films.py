"""Sequences of frames that compress in different ways, and recording them as stacks."""

import itertools

import numpy as np

import shmreplay as sr

SIDE = 84


def game(steps, envs=1, seed=0):
    """A ball that moves over a textured background: `(steps, envs, SIDE, SIDE)`."""
    rng = np.random.default_rng(seed)
    film = np.tile(rng.integers(0, 256, (envs, SIDE, SIDE), np.uint8), (steps, 1, 1, 1))
    for step, frames in enumerate(film):
        frames[:, step % SIDE, 3 * step % 80 :][..., :4] = step % 251
    return film


def noise(steps, envs=1, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (steps, envs, SIDE, SIDE), np.uint8)


def screens(stack=4, side=SIDE, **options):
    screen = sr.Frames((stack, side, side), stack=stack, **{"compress": True, **options})
    return {"obs": screen, "next_obs": screen}


def stacks_of(film, stack=4):
    """`(steps - stack + 1, envs, stack, ...)`, as a view."""
    return np.moveaxis(np.lib.stride_tricks.sliding_window_view(film, stack, axis=0), -1, 2)


def record(buffer, film, stack=4):
    stacks, writer = stacks_of(film, stack), buffer.writer(film.shape[1], autoreset=None)
    for obs, next_obs in itertools.pairwise(stacks):
        writer.add(obs=obs, next_obs=next_obs)
    return buffer


def assert_holds_the_end_of(buffer, film, stack=4):
    stacks, stored = stacks_of(film, stack), buffer.latest()
    steps = -(-len(stored.ids) // film.shape[1])
    for name, expected in (("obs", stacks[:-1]), ("next_obs", stacks[1:])):
        newest = expected[-steps:].reshape(-1, *expected.shape[2:])
        assert np.array_equal(stored[name], newest[-len(stored.ids) :])
