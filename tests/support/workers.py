"""What the child processes and threads of these tests run. It imports little, to start fast."""

import time

import numpy as np

from support.processes import PATIENCE
from support.self_checking import GAMMA, check, episode_length, fields, rows

ENVS, EPISODE = 4, episode_length(0)
CHECKED_FIELDS = fields(3, 40, spare=1)


def add_number(buffer, number):
    buffer.add(x=number)


def write_checked(buffer, index, stop):
    """Write until `stop()`, and return how many rows that was."""
    streams = (ENVS + 1) * index + np.arange(ENVS + 1)
    writer, written = buffer.writer(ENVS, autoreset=None), 0
    while not stop():
        block = rows(streams[:, None], written // len(streams) + np.arange(16), (3, 40))
        for step in range(16):
            writer.add({name: value[:ENVS, step] for name, value in block.items()})
        buffer.extend({name: value[ENVS] for name, value in block.items()})
        written += block["step"].size
    return written


def read_checked(buffer):
    """Read in every way, check each row, and return how many draws count."""
    by_step = buffer.sample_sequences(8, 4, burn_in=2)
    episodes = buffer.sample_sequences(8, None, by="episode", burn_in=2)
    assert by_step.mask[:, 2].all()
    assert episodes.mask[:, 2:].all() and episodes.mask.shape[1] == 2 + EPISODE

    distinct, starts = buffer.sample(32, replace=False), buffer.sample_starts(8)
    assert len(set(distinct.ids)) == 32 and not (starts["step"] % EPISODE).any()
    newest = buffer.sample(16, latest=50), buffer.latest()
    for batch in (by_step, episodes, distinct, starts, *newest, *buffer.epoch(256)):
        check(batch)

    batch = buffer.sample(64, n_step=3, gamma=GAMMA)
    check(batch)
    assert np.all((batch.weights > 0) & (batch.weights <= 1 + 1e-6))
    buffer.update_priorities(batch.ids, 1 + batch["step"] % 5)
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
