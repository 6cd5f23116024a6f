"""Frames that outgrow the memory or the file system: the write raises, and no row is lost."""

import os
import re
import resource

import numpy as np
import pytest
from support import films
from support.films import screens
from support.insides import Insides
from support.processes import Child, python, run, with_small_shm

import shmreplay as sr
from shmreplay.memory import room

MIB = 2**20
CAPACITY = 400
# Four new frames in each row, so the 720 slots of the plain ring run out before the capacity.
STACKS = films.noise(4 * CAPACITY).reshape(CAPACITY, 4, 84, 84)

both_kinds = pytest.mark.parametrize("compress", [False, True], ids=["plain", "compressed"])


def declared(compress):
    return {"obs": screens(compress=compress)["obs"]}


def limit_memory(monkeypatch, buffer, nbytes):
    """As in a cgroup that lets the buffer grow to this size."""
    limit = nbytes + room.RESERVE_BYTES
    monkeypatch.setattr(room, "_limits", lambda: [(limit, limit - buffer.nbytes)])


def fill_past_the_room(buffer, cause):
    """Return the capacity that the error advises."""
    with pytest.raises(
        MemoryError, match=rf"(?s)takes about (28|29|30),\d+ bytes.*{cause}"
    ) as error:
        buffer.extend(obs=STACKS)
    size, head = len(buffer), Insides(buffer).head
    for _ in range(3):
        with pytest.raises(MemoryError):
            buffer.extend(obs=STACKS[size:])

    assert 200 < size < CAPACITY and (len(buffer), Insides(buffer).head) == (size, head)
    assert np.array_equal(buffer.latest()["obs"], STACKS[:size])
    batch = buffer.sample(64)
    assert np.array_equal(batch["obs"], STACKS[batch.ids])
    message = str(error.value)
    del error  # Its traceback holds the block.
    return int(re.search(r"capacity=(\d+)", message)[1])


def fill_save_and_load(compress, path):
    with sr.ReplayBuffer(CAPACITY, declared(compress)) as buffer:
        fitting = fill_past_the_room(buffer, "--shm-size")
        size = buffer.save(path)
    del buffer
    with sr.ReplayBuffer.load(path) as loaded:
        assert np.array_equal(loaded.latest()["obs"], STACKS[:size]) and len(loaded) == size
    del loaded
    with sr.ReplayBuffer.load(path, capacity=fitting) as loaded:
        for _ in range(3):
            loaded.extend(obs=STACKS)
        assert len(loaded) == fitting > 0.85 * size


def test_on_a_full_file_system_the_rows_stay_and_load_again(tmp_path):
    if not (container := with_small_shm("8m")):
        pytest.skip("needs a private mount namespace")
    source = """
        import sys
        sys.path[:0] = sys.argv[2:]
        from test_no_more_room import fill_save_and_load
        for compress in (False, True):
            fill_save_and_load(compress, sys.argv[1])
    """
    here = os.path.dirname(__file__)

    result = run(python(source, tmp_path / "a.npz", here, os.path.dirname(here), prefix=container))

    assert result.returncode == 0, result.stderr


@both_kinds
def test_under_a_quota_the_rows_stay(make_buffer, tmp_path, compress):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8 * MIB, resource.RLIM_INFINITY))
        fill_past_the_room(buffer, "quota")

    buffer = make_buffer(CAPACITY, declared(compress), directory=tmp_path)
    make_buffer(1, declared(compress)).add(obs=STACKS[0])  # Compiles while files may be large.
    with Child(fill) as child:
        assert child.join() == 0


@both_kinds
def test_growth_leaves_the_reserve_and_goes_on_when_memory_is_back(
    make_buffer, monkeypatch, compress
):
    buffer = make_buffer(CAPACITY, declared(compress), priority=sr.Proportional())
    with monkeypatch.context() as patch:
        limit_memory(patch, buffer, 8 * MIB)
        fill_past_the_room(buffer, "cgroup")
        assert 7 * MIB < buffer.nbytes <= 8 * MIB

    for stack in STACKS:
        buffer.add(obs=stack)
        assert len(buffer) == len(buffer.ids())
    assert np.array_equal(buffer.latest()["obs"], STACKS) and Insides(buffer).is_mended()


@both_kinds
def test_clear_makes_room_again(make_buffer, monkeypatch, compress):
    buffer = make_buffer(CAPACITY, declared(compress))
    limit_memory(monkeypatch, buffer, 8 * MIB)
    fill_past_the_room(buffer, "cgroup")

    buffer.clear()
    buffer.extend(obs=STACKS[:200])

    assert len(buffer) == 200 and np.array_equal(buffer.latest()["obs"], STACKS[:200])


@both_kinds
def test_a_load_may_use_the_reserve_and_names_the_memory_if_that_is_too_little(
    make_buffer, monkeypatch, tmp_path, compress
):
    buffer = make_buffer(CAPACITY, declared(compress))
    buffer.extend(obs=STACKS)
    buffer.save(tmp_path / "saved.npz")

    monkeypatch.setattr(room, "_limits", lambda: [(200 * MIB, 100 * MIB)])
    assert len(sr.ReplayBuffer.load(tmp_path / "saved.npz")) == CAPACITY
    monkeypatch.setattr(room, "_limits", lambda: [(200 * MIB, 10 * MIB)])
    with pytest.raises(MemoryError, match=r"cgroup.*lower capacity"):
        sr.ReplayBuffer.load(tmp_path / "saved.npz")


@pytest.mark.parametrize("call", [lambda x: x.sample(1), lambda x: x.wait(CAPACITY, 5)])
def test_a_wait_for_rows_that_no_longer_fit_raises(make_buffer, monkeypatch, call):
    limit = sr.RateLimit(1, min_size=CAPACITY, timeout=5)
    buffer = make_buffer(CAPACITY, declared(True), rate_limit=limit)
    limit_memory(monkeypatch, buffer, 2 * MIB)
    with pytest.raises(MemoryError):
        buffer.extend(obs=STACKS)

    with sr.ReplayBuffer.attach(buffer.name) as learner, pytest.raises(MemoryError, match="fit"):
        call(learner)


def test_frames_that_fit_the_ring_need_no_growth_although_still_envs_pin_many_slots(
    make_buffer, monkeypatch
):
    frames = sr.Frames(1, "int64")
    buffer = make_buffer(2000, {"obs": frames, "next_obs": frames})
    limit_memory(monkeypatch, buffer, buffer.nbytes)
    writer, moves = buffer.writer(200, autoreset=None), np.arange(200) >= 100

    for time in range(100):
        obs = 1000 * np.arange(200) + time * moves
        writer.add(obs=obs, next_obs=obs + moves)

    assert len(buffer) == 2000 and np.array_equal(buffer.latest(200)["obs"][:, 0], obs)
