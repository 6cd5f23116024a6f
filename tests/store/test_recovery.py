"""A repair is spread over calls and handles, and no piece of it is done twice."""

import time

import numpy as np
import pytest
from support.insides import Insides
from support.processes import Child, python, run
from support.rows import EXACT

import shmreplay as sr
from shmreplay.kernels import write
from shmreplay.store import recovery

PIECES = 6
CAPACITY = PIECES * recovery.PIECE_SLOTS


@pytest.fixture
def handles(make_buffer, monkeypatch):
    """Three of a full buffer, each of whose calls has time for one piece."""
    monkeypatch.setattr(recovery, "SECONDS_PER_CALL", 0)
    buffer = make_buffer(CAPACITY, {"step": sr.Field((), "int64")}, priority=EXACT)
    buffer.extend(step=np.arange(2 * CAPACITY - 5))
    return [buffer, *(sr.ReplayBuffer.attach(buffer.name) for _ in range(2))]


@pytest.fixture
def rebuilt(monkeypatch):
    """The first slot of each piece of the trees that is derived anew."""
    starts, tidy = [], write.tidy.run
    monkeypatch.setattr(write.tidy, "run", lambda *given: starts.append(given[2]) or tidy(*given))
    return starts


def take_turns(handles, rebuilt):
    """Return how many pieces each call did."""
    done = []
    for handle in handles * PIECES:
        Insides(handle).store.seats.next_probe, before = 0, len(rebuilt)
        handle.update_priorities(handle.sample(1).ids, [1.0])
        done.append(len(rebuilt) - before)
    return done


def test_after_a_death_each_call_does_one_piece_until_all_is_mended(handles, rebuilt):
    with Child(lambda: Insides(handles[0]).stop_inside_write(10)) as writer:
        writer.join()

    assert take_turns(handles, rebuilt) == [1] * PIECES + [0] * 2 * PIECES
    assert rebuilt == list(range(0, CAPACITY, recovery.PIECE_SLOTS))
    assert Insides(handles[0]).is_mended()


def test_one_pause_is_repaired_once_however_many_handles_see_it(handles, rebuilt):
    with sr.ReplayBuffer.attach(handles[0].name) as paused:
        Insides(paused).stop_inside_write(10)
        for _ in range(3):
            take_turns(handles, rebuilt)
            time.sleep(recovery.PROBE_INTERVAL * 0.6)

        assert rebuilt == list(range(0, CAPACITY, recovery.PIECE_SLOTS))
        assert Insides(paused).tree_is_true() and Insides(paused).claimed_slots() == 10


def test_a_repair_goes_on_in_the_very_next_call(handles):
    with Child(lambda: Insides(handles[0]).stop_inside_write(10)) as writer:
        writer.join()
    Insides(handles[0]).store.seats.next_probe = 0

    for step in range(PIECES):
        handles[0].add(step=step)

    assert Insides(handles[0]).is_mended()


def test_the_first_repair_of_a_process_loads_no_kernel():
    source = """
        import os, shmreplay as sr
        from shmreplay.kernels import jit, layout
        frames = {"x": sr.Frames(2), "y": sr.Frames(2, compress=True), "z": sr.Field(mutable=True)}
        for fields, priority in (({"x": sr.Field(2)}, None), (frames, sr.Proportional())):
            buffer = sr.ReplayBuffer(8, fields, priority=priority)
            row = dict.fromkeys(fields.keys() - {"z"}, [1, 2])
            buffer.add(row)
            store, load, jit._load = buffer._handle.store(), jit._load, None
            store.seats.table[9, layout.ENTERED], store.seats.next_probe = 1, 0
            buffer.add(row)
            assert not store.seats.any_busy()
            jit._load = load
    """
    result = run(python(source))

    assert result.returncode == 0, result.stderr
