"""What the child processes and threads of these tests run. It imports little, to start fast."""

import time

import numpy as np

import shmreplay as sr
from support.processes import PATIENCE

ENVS, STACK, EPISODE = 4, 3, 7
STREAM_STRIDE = 2**32
_CAMERA = sr.Frames((STACK, 40), "int64", stack=STACK, spare=1)
CHECKED_FIELDS = {
    "tag": sr.Field((), "int64"),
    "obs": _CAMERA,
    "reward": sr.Field(),
    "next_obs": _CAMERA,
    "terminated": sr.Field((), "bool"),
    "copies": sr.Field(100, "int64"),
}


def add_number(buffer, number):
    buffer.add(x=number)


def step_of(tags):
    return tags % STREAM_STRIDE % EPISODE


def checked_rows(tags):
    """Rows that follow from their tags, which count the steps of a stream."""

    def stack(newest):
        frames = newest[..., None] + np.arange(1 - STACK, 1)
        padded = np.maximum(frames, (tags - step_of(tags))[..., None])
        return padded[..., None] * np.arange(1, 41)

    return {
        "tag": tags,
        "obs": stack(tags),
        "reward": 2.0 ** step_of(tags),
        "next_obs": stack(tags + 1),
        "terminated": step_of(tags) == EPISODE - 1,
        "copies": tags[..., None].repeat(100, -1),
    }


def write_checked(buffer, index, stop):
    """Write until `stop()`, and return how many rows that was."""
    writer, rows = buffer.writer(ENVS, autoreset=None), 0
    tags = STREAM_STRIDE * ((ENVS + 1) * index + np.arange(ENVS + 1))[:, None] + np.arange(16)
    while not stop():
        block = checked_rows(tags)
        for step in range(16):
            writer.add({name: value[:ENVS, step] for name, value in block.items()})
        buffer.extend({name: value[ENVS] for name, value in block.items()})
        tags, rows = tags + 16, rows + tags.size
    return rows


def read_checked(buffer):
    """Read in every way, check each row against its tag, and return how many draws count."""
    windows = [
        buffer.sample_sequences(8, 4, burn_in=2),
        buffer.sample_sequences(8, None, by="episode", burn_in=2),
    ]
    for batch in windows:
        tags, mask = batch["tag"], batch.mask
        assert mask[:, 2].all()
        assert np.array_equal(tags, (tags[:, 2:3] + np.arange(-2, tags.shape[1] - 2)) * mask)
        assert np.array_equal(batch.first, mask & (step_of(tags) == 0))
        assert np.all((tags - step_of(tags) == (tags - step_of(tags))[:, 2:3]) | ~mask)
        for name, expected in checked_rows(tags[mask]).items():
            assert np.array_equal(batch[name][mask], expected), name
    assert windows[1].mask[:, 2:].all() and windows[1].mask.shape[1] == 2 + EPISODE

    distinct, starts = buffer.sample(32, replace=False), buffer.sample_starts(8)
    assert len(set(distinct["tag"])) == 32 and not step_of(starts["tag"]).any()
    for batch in (
        distinct,
        starts,
        buffer.sample(16, latest=50),
        buffer.latest(),
        *buffer.epoch(256),
    ):
        for name, expected in checked_rows(batch["tag"]).items():
            assert np.array_equal(batch[name], expected), name

    batch = buffer.sample(64, n_step=3, gamma=1)
    tags, steps = batch["tag"], batch.steps
    assert np.array_equal(batch["reward"], 2.0 ** step_of(tags) * (2**steps - 1))
    assert np.array_equal(batch["obs"], checked_rows(tags)["obs"])
    assert np.array_equal(batch["next_obs"], checked_rows(tags + steps - 1)["next_obs"])
    assert np.all((batch.weights > 0) & (batch.weights <= 1 + 1e-6))
    buffer.update_priorities(batch.ids, 1 + tags % 5)
    return 8 + 8 + 32 + 16 + 64


def read_through_laps(buffer, laps):
    """Read until writers have gone round the ring `laps` times; return the draws that count."""
    buffer.wait(buffer.capacity // 2, PATIENCE)
    goal, deadline = buffer.stats()["added"] + laps * buffer.capacity, time.monotonic() + PATIENCE
    drawn = rounds = 0
    while rounds < 50 or buffer.stats()["added"] < goal:
        assert time.monotonic() < deadline
        drawn, rounds = drawn + read_checked(buffer), rounds + 1
    return drawn
