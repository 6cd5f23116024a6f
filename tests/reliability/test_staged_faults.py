"""Faults that a lock-free ring and its sum tree are prone to, each set up on purpose."""

import time
import warnings

import numba
import numpy as np
import pytest
from support.insides import Insides
from support.processes import Child
from support.self_checking import check, fields, rows

import shmreplay as sr
from shmreplay.kernels.layout import ENTERED, FAN_OUT, PID
from shmreplay.kernels.simd import RESOLUTION, pick_child
from shmreplay.store.recovery import PROBE_INTERVAL

STEP = {"step": sr.Field((), "int64")}
EXACT = sr.Proportional(alpha=1, eps=0)


def filled(make_buffer, capacity, priorities=1.0, priority=EXACT):
    buffer = make_buffer(capacity, STEP, priority=priority)
    buffer.extend(step=np.arange(capacity), priority=priorities if priority else None)
    return buffer


def die_after(action):
    with Child(action) as child:
        assert child.join() == 0


def lose_the_mass_of_the_first_node(insides):
    """As if an updater had stopped between storing a stale sum and checking it."""
    insides.seats[insides.store.seats.own, ENTERED] += 1
    insides.levels()[1][0] = 1e-3


@numba.njit
def pick_children(address, draws, picked):
    for index in range(len(draws)):
        picked[index] = pick_child(address + 4 * FAN_OUT * index, draws[index])


def test_rounding_in_the_vector_lanes_never_picks_a_child_without_mass():
    rng = np.random.default_rng(0)
    count = 50_000
    masses = rng.lognormal(0, 3, (count, FAN_OUT)).astype(np.float32)
    masses[:, 1:] *= rng.random((count, FAN_OUT - 1)) < 0.5
    prefixes = masses.copy()
    for step in (1, 2, 4, 8):
        prefixes[:, step:] = prefixes[:, step:] + prefixes[:, :-step]
    node = np.arange(count)
    edges = prefixes[node, rng.integers(FAN_OUT, size=count)] / prefixes[:, -1] * RESOLUTION
    draws = np.clip(edges.astype(np.int64) + rng.integers(-1, 2, count), 0, RESOLUTION - 1)
    targets = prefixes[:, -1] * (draws / RESOLUTION).astype(np.float32)
    first_passing = (prefixes > targets[:, None]).argmax(axis=1)
    assert (masses[node, first_passing] == 0).any(), "these draws must trip the obvious rule"

    picked = np.empty(count, np.int64)
    pick_children(masses.ctypes.data, draws, picked)

    assert picked.min() >= 0
    assert (masses[node, picked] > 0).all()
    ends = masses.astype(float).cumsum(axis=1)
    slack = 1e-6 * ends[:, -1]
    assert (targets <= ends[node, picked] + slack).all()
    assert (targets >= ends[node, picked] - masses[node, picked] - slack).all()


@pytest.mark.parametrize("replace", [True, False])
@pytest.mark.parametrize("garbage", [1e30, np.inf, np.nan, -1.0])
def test_mass_in_the_trees_padding_never_leads_past_the_rows(make_buffer, garbage, replace):
    buffer = filled(make_buffer, 260)
    for level in Insides(buffer).levels():
        level[level == 0] = garbage

    batch = buffer.sample(64, replace=replace)

    assert np.array_equal(batch["step"], batch.ids)
    assert 0 <= batch.ids.min() <= batch.ids.max() < 260


def test_a_root_without_mass_is_an_empty_error(make_buffer):
    with pytest.raises(sr.EmptyError, match="priority above 0"):
        filled(make_buffer, 300, priorities=0.0).sample(1)


def test_rows_get_their_share_again_within_a_second_of_an_updaters_death(make_buffer):
    buffer = filled(make_buffer, 1000, priorities=np.where(np.arange(1000) < FAN_OUT, 50.0, 1.0))
    insides = Insides(buffer)
    die_after(lambda: lose_the_mass_of_the_first_node(Insides(buffer)))
    assert not insides.tree_is_true()

    time.sleep(1)

    assert insides.distribution_p_value(20_000) > 1e-4
    assert insides.is_mended()


def test_rows_get_their_share_again_while_an_updater_stays_paused(make_buffer):
    buffer = filled(make_buffer, 1000, priorities=np.where(np.arange(1000) < FAN_OUT, 50.0, 1.0))
    insides = Insides(buffer)
    with sr.ReplayBuffer.attach(buffer.name) as paused:
        lose_the_mass_of_the_first_node(Insides(paused))
        for _ in range(2):
            time.sleep(PROBE_INTERVAL * 1.1)
            buffer.sample(1)

        assert insides.tree_is_true()
        assert insides.distribution_p_value(20_000) > 1e-4


def test_a_paused_writers_slot_has_no_mass(make_buffer):
    buffer = filled(make_buffer, 100, priorities=np.where(np.arange(100) == 0, 1e30, 1.0))
    insides = Insides(buffer)
    with sr.ReplayBuffer.attach(buffer.name) as paused:
        Insides(paused).stop_inside_write(1)

        assert set(buffer.sample(5000)["step"]) == set(range(1, 100))
        assert insides.tree_is_true()
        assert insides.claimed_slots() == 1


@pytest.mark.parametrize("priority", [None, EXACT, sr.Rank()], ids=repr)
def test_when_paused_writers_hold_every_slot_calls_raise(make_buffer, priority):
    buffer = filled(make_buffer, 8, priority=priority)
    with sr.ReplayBuffer.attach(buffer.name) as paused:
        Insides(paused).stop_inside_write(8)

        with pytest.raises(sr.EmptyError):
            buffer.sample(1)
        with pytest.raises(sr.ReplayError, match=r"paused writers hold every slot.*capacity"):
            buffer.add(step=8)


def test_when_dead_writers_hold_every_slot_add_frees_them(make_buffer):
    buffer = filled(make_buffer, 8)
    for _ in range(8):
        die_after(lambda: Insides(buffer).stop_inside_write(1))
    assert Insides(buffer).claimed_slots() == 8

    ids = buffer.extend(step=np.arange(8))

    assert np.array_equal(buffer.get(ids)["step"], np.arange(8))
    assert Insides(buffer).is_mended()


def test_a_newcomer_in_a_dead_writers_seat_frees_its_claims(make_buffer):
    buffer = filled(make_buffer, 8)
    insides = Insides(buffer)
    die_after(lambda: Insides(buffer).stop_inside_write(3))
    insides.seats[2:, [PID, ENTERED]] = 1  # Idle seats are taken first, so leave none.

    with sr.ReplayBuffer.attach(buffer.name) as newcomer:
        assert Insides(newcomer).store.seats.own == 1
        assert insides.claimed_slots() == 0
        assert insides.tree_is_true()


@pytest.mark.parametrize("envs", [100, 128, 180])
def test_many_envs_on_1000_spare_frames_do_not_rewrite_them(make_buffer, envs):
    steps, frames = 400, sr.Frames(4, "int64", stack=4)
    buffer = make_buffer(10_000, {"obs": frames, "next_obs": frames})
    writer = buffer.writer(envs, autoreset=None)
    shown = np.maximum(np.arange(steps + 1)[:, None, None] + np.arange(-3, 1), 0)
    stacks = shown + 1000 * np.arange(envs)[:, None]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(steps):
            writer.add(obs=stacks[step], next_obs=stacks[step + 1])

    assert Insides(buffer).frame_heads[0][0] == envs * (steps + 1)
    assert np.array_equal(buffer.latest()["obs"], stacks[:-1].reshape(-1, 4)[-10_000:])


def test_more_envs_than_spare_frames_cost_no_row(make_buffer):
    shape, streams = (4, 2), np.arange(900)
    buffer = make_buffer(1000, fields(*shape, spare=0))
    writer = buffer.writer(len(streams), autoreset=None)
    for step in range(20):
        writer.add(rows(streams, step, shape))

    assert check(buffer.latest()) == len(buffer) == 1000


@pytest.mark.parametrize("zero_padded", [False, True])
def test_short_episodes_share_their_padding_frames(make_buffer, zero_padded):
    length, episodes = 30, 1000
    frames = sr.Frames((4, 1), "int64", stack=4)
    buffer = make_buffer(20_000, {"obs": frames, "next_obs": frames, "done": sr.Field((), "bool")})
    shown = np.arange(length + 1)[:, None] + np.arange(-3, 1)
    stacks = 100 * np.arange(1, episodes + 1)[:, None, None] + np.maximum(shown, 0)
    stacks *= (shown >= 0) | (not zero_padded)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        buffer.extend(
            obs=stacks[:, :-1].reshape(-1, 4),
            next_obs=stacks[:, 1:].reshape(-1, 4),
            done=np.tile(np.arange(length) == length - 1, episodes),
        )

    assert Insides(buffer).frame_heads[0][0] == episodes * (length + 1 + zero_padded)
    assert np.array_equal(buffer.latest()["obs"][..., 0], stacks[:, :-1].reshape(-1, 4)[-20_000:])


def test_priorities_that_would_overflow_the_sums_are_refused(make_buffer):
    buffer = filled(make_buffer, 1000)
    with pytest.raises(ValueError, match="priorit"):
        buffer.update_priorities(buffer.ids(), np.full(1000, 1e37))
    with pytest.raises(ValueError, match="priorit"):
        buffer.add(step=0, priority=1e37)
    assert (buffer.priorities(np.arange(1000)) == 1).all()

    buffer.update_priorities(buffer.ids(), np.full(1000, 1.7e35))

    assert Insides(buffer).distribution_p_value(20_000) > 1e-4
    assert (buffer.sample(64).weights == 1).all()


def test_a_positive_priority_never_underflows_to_no_mass(make_buffer):
    buffer = filled(make_buffer, 20, priorities=1e-10, priority=sr.Proportional(alpha=8, eps=0))

    batch = buffer.sample(1000)

    assert set(batch["step"]) == set(range(20))
    assert (batch.weights == 1).all()
