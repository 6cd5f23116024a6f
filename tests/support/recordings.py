"""Recording `Logged` envs, and comparing the stored rows with their logs."""

import numpy as np

import shmreplay as sr
from shmreplay.support import nested

COLUMNS = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "cost")


def start(make_buffer, env, fields=None, **options):
    """A buffer and a recorder that has reset the env, and takes `cost` from its info."""
    buffer = make_buffer(512, (fields or sr.fields_for(env)) | {"cost": sr.Field()})
    recorder = sr.Recorder(buffer, env, info=("cost",), **options)
    recorder.reset(seed=0)
    return buffer, recorder


def actions(steps, count, first=1):
    """No two are alike, so a row's action tells which step of which env it claims to be."""
    return np.arange(first, first + steps * count).reshape(steps, count)


def _numbers(row):
    return tuple(float(np.ravel(next(nested.leaves(row[name]))[1])[0]) for name in COLUMNS)


def stored(buffer):
    """Each row by its action, as a tuple of `COLUMNS`."""
    batches = [buffer.get([row]) for row in buffer.ids()]
    rows = {int(batch["action"][0]): _numbers(batch) for batch in batches}
    assert len(rows) == len(buffer)
    return rows


def happened(envs):
    return {int(row["action"]): _numbers(row) for env in envs for row in env.log}


def assert_only_real_rows(buffer, envs):
    assert stored(buffer).items() <= happened(envs).items()
    assert_windows_are_real(buffer, envs)


def assert_all_real_rows(buffer, envs):
    assert stored(buffer) == happened(envs) != {}
    assert_windows_are_real(buffer, envs, whole=True)


def assert_windows_are_real(buffer, envs, whole=False):
    """Rows follow each other only as in an episode; with `whole`, they always do."""
    following = {}
    for env in envs:
        for row, after in zip(env.log, env.log[1:], strict=False):
            following[int(row["action"])] = None if after["first"] else int(after["action"])
    ids = buffer.ids()
    firsts, windows = buffer.get(ids), buffer.get(ids, n_step=2, gamma=1.0)
    present = set(firsts["action"].tolist())
    for action, reward, steps in zip(
        firsts["action"].tolist(), windows["reward"], windows.steps, strict=True
    ):
        if steps == 2:
            assert reward - action == following.get(action)  # A step earns its action.
        elif whole:
            assert following.get(action) not in present
    assert buffer.stats()["breaks"] == 0
