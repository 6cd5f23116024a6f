"""Rows that are a function of their stream and step, so that any batch can be checked alone.

A stream repeats after `period(stream)` steps, so that a writer can replay a tape and spend its
time inside the buffer.
"""

import numpy as np

import shmreplay as sr

GAMMA = 0.5
EPISODES_PER_PERIOD = 4


def fields(stack=2, words=8, spare=0.5, compress=False, mutable=False):
    frames = sr.Frames((stack, words), "int64", stack=stack, spare=spare, compress=compress)
    changing = {
        "note": sr.Field(9, "int64", mutable=True),
        "salt": sr.Field((), "int64", mutable=True),
    }
    return (changing if mutable else {}) | {
        "stream": sr.Field((), "int64"),
        "step": sr.Field((), "int64"),
        "payload": sr.Field(20, "int64"),
        "obs": frames,
        "reward": sr.Field(),
        "next_obs": frames,
        "terminated": sr.Field((), "bool"),
    }


def episode_length(stream):
    """The same for each thousand streams, which can thus share a tape."""
    return 9 + stream // 1000 % 16


def period(stream):
    return EPISODES_PER_PERIOD * episode_length(stream)


def rows(stream, step, shape=(2, 8), n_step=1):
    """The transitions that start at `step`, and span `n_step` steps."""
    stream, step, n_step = np.broadcast_arrays(stream, step % period(stream), n_step)
    episode, position = np.divmod(step, episode_length(stream))
    hops = np.arange(n_step.max(initial=1))
    earned = GAMMA**hops * (1 + (step[..., None] + hops) % 7) * (hops < n_step[..., None])
    return {
        "stream": stream.copy(),
        "step": step.copy(),
        "payload": _words(stream, -1 - step, 20),
        "obs": _stack(stream, episode, position, shape),
        "reward": earned.sum(axis=-1).astype(np.float32),
        "next_obs": _stack(stream, episode, position + n_step, shape),
        "terminated": position + n_step == episode_length(stream),
    }


def notes(stream, step, salt):
    """New values for the mutable fields, which show their row and that they belong together."""
    stream, step, salt = np.broadcast_arrays(stream, step, salt)
    return {"note": _words(stream, step, 9) * salt[..., None], "salt": salt.copy()}


def tape(streams, shape=(2, 8)):
    """One period of steps, each ready for `add`, or for a writer with one env per stream."""
    return [rows(streams, step, shape) for step in range(np.max(period(streams)))]


def check(batch):
    """Check rows, n-step transitions or windows; return how many rows there were."""
    real = np.ones(batch.ids.shape, bool) if batch.mask is None else batch.mask
    stream, step = batch["stream"][real], batch["step"][real]
    steps = 1 if batch.steps is None else batch.steps
    for name, expected in rows(stream, step, batch["obs"].shape[-2:], steps).items():
        assert np.array_equal(batch[name][real], expected), f"bad {name} among ids {batch.ids}"
    if "note" in batch:
        expected = notes(stream, step, batch["salt"][real])["note"]
        assert np.array_equal(batch["note"][real], expected), f"bad note among ids {batch.ids}"
    assert (step % episode_length(stream) + steps <= episode_length(stream)).all()
    if batch.discount is not None:
        assert np.array_equal(batch.discount, GAMMA**steps * ~batch["terminated"])
    if batch.mask is not None:
        _check_windows(batch)
    return len(stream)


def _check_windows(batch):
    real, stream, step = batch.mask, batch["stream"], batch["step"]
    joined = real[:, 1:] & real[:, :-1]
    assert (real.sum(axis=1) == joined.sum(axis=1) + 1).all(), "a window has a gap"
    follows = (np.diff(stream) == 0) & (np.diff(step) == 1) & (np.diff(batch.ids) > 0)
    assert (follows & ~batch["terminated"][:, :-1])[joined].all(), "a window mixes episodes"
    assert np.array_equal(batch.first, real & (step % episode_length(stream) == 0))
    assert not any(array[~real].any() for array in batch.values()), "padding is not zero"


def _stack(stream, episode, position, shape):
    """The newest frames, padded with the episode's first."""
    stack, words = shape
    frames = np.maximum(position[..., None] + np.arange(1 - stack, 1), 0)
    return _words(stream[..., None], 100 * episode[..., None] + frames, words)


def _words(stream, number, count):
    return ((stream << 32) + (number << 16))[..., None] + np.arange(count)
