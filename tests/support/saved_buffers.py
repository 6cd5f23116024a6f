"""The buffer that the fixtures hold, and a comparison of everything that a checkpoint keeps."""

import numpy as np

import shmreplay as sr

FIELDS = {
    "obs": {"screen": sr.Frames((3, 2, 4), stack=4, axis=-1), "speed": sr.Field(2)},
    "action": sr.Field((), "int64"),
    "reward": sr.Field(2, "float16"),
    "next_obs": {"screen": sr.Frames((3, 2, 4), stack=4, axis=-1), "speed": sr.Field(2)},
    "terminated": sr.Field((), bool),
    "truncated": sr.Field((), bool),
}
OPTIONS = {
    "priority": sr.Proportional(0.5, normalize="buffer"),
    "rate_limit": sr.RateLimit(2, slack=1e9, timeout=60),
}
CAPACITY, STEPS = 24, 20

# What needs version 2 of both formats.
_PACKED = {"screen": sr.Frames((9, 8, 4), stack=4, axis=-1, compress=True), "speed": sr.Field(2)}
FIELDS_V2 = FIELDS | {
    "obs": _PACKED,
    "next_obs": _PACKED,
    "action": sr.Field((), "int64", mutable=True),
}

# Version 3: plain frames beside compressed ones.
FIELDS_V3 = FIELDS_V2 | {"next_obs": _PACKED | {"screen": sr.Frames((9, 8, 4), stack=2, axis=-1)}}

# Buffers that one-step episodes crowd, by the name of their fixture: the version, and what for.
_PAIR = dict.fromkeys(["obs", "next_obs"], sr.Frames(2, "int32", stack=2))
CROWDED_CAPACITY = 200
CROWDED = {
    "v1": _PAIR,
    "v2-mutable": _PAIR | {"extra": sr.Field(2, "int32", mutable=True)},
    "v2-mixed": _PAIR | {"extra": sr.Frames(2, "int32", compress=True)},
    "v3-mixed": _PAIR | {"extra": sr.Frames(2, "int32", compress=True)},
}


def unshared(fields, start, stop):
    """Rows that have no frame in common."""
    steps = np.arange(start, stop)[:, None]
    return {name: 10 * steps + 2 * number + np.arange(2) for number, name in enumerate(fields)}


def observation(env, step, shape):
    screen = np.zeros(shape, int) + 100 * env + (step + np.arange(4)) * (shape == (3, 2, 4))
    if shape != (3, 2, 4):  # A dot on one colour for env 0, and on a pattern for env 1.
        screen += env * np.arange(72).reshape(9, 8, 1)
        screen[(step + np.arange(4)) % 9, 0, np.arange(4)] = 200 + step + np.arange(4)
    return {"screen": screen, "speed": [env, step]}


def play(buffer, steps=STEPS):
    """Two interleaved streams. One has flags, the other is ended by hand; both stay unfinished."""
    writer, shape = buffer.writer(2, autoreset=None), buffer.fields["obs"]["screen"].shape
    for step in range(steps):
        for env in range(2):
            writer.add(
                obs=observation(env, step, shape),
                action=2**53 + 2 * step + env,
                reward=[step, -env],
                next_obs=observation(env, step + 1, shape),
                terminated=env == 0 and step % 6 == 5,
                truncated=env == 0 and step == 14,
                priority=1 + step % 7 + env / 2,
                env_ids=[env],
            )
        if step % 8 == 7:
            writer.end_episode([1])
    if buffer.fields["action"].mutable:
        buffer.update(buffer.ids()[-8::3], action=[-1, -2, -3])
    return buffer


def flat(batch):
    arrays = {"ids": batch.ids, "steps": batch.steps, "discount": batch.discount}
    for name, value in batch.items():
        group = value if isinstance(value, dict) else {"": value}
        arrays |= {f"{name}.{key}": array for key, array in group.items()}
    return arrays


def contents(buffer, newest=None):
    """Rows, links, priorities and episodes, through the public calls."""
    ids = buffer.latest(newest, keys=[]).ids
    starts = buffer.sample_starts().ids
    return {
        "rows": flat(buffer.get(ids)),
        "windows": flat(buffer.get(ids, n_step=5, gamma=0.5)),
        "priorities": buffer.priorities(ids),
        "starts": starts[np.isin(starts, ids)],
    }


def assert_same(loaded, original):
    np.testing.assert_equal(contents(loaded), contents(original))
    assert loaded.fields == original.fields
    for key in ("size", "capacity", "added", "sampled", "episodes", "breaks"):
        assert loaded.stats()[key] == original.stats()[key], key
    for key in ("priority", "rate_limit"):
        assert loaded.stats()[key] == original.stats()[key], key
