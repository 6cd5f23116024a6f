"""Buffers whose rows can be told from their ids."""

import numpy as np

import shmreplay as sr

FIELDS = {"value": sr.Field(3, "int64"), "reward": sr.Field(), "done": sr.Field((), bool)}


def values_of(ids):
    """What the rows with these ids hold; zeros for padding."""
    return (np.asarray(ids)[..., None] + 1) * np.array([1, 2, 3])


def add_episode(buffer, length):
    ids = np.arange(length) + buffer.stats()["added"]
    added = buffer.extend(value=values_of(ids), reward=np.ones(length), done=ids == ids[-1])
    np.testing.assert_array_equal(added, ids)


def numbered_buffer(*episode_lengths, **options):
    buffer = sr.ReplayBuffer(4096, FIELDS, seed=0, **options)
    for length in episode_lengths:
        add_episode(buffer, length)
    return buffer
