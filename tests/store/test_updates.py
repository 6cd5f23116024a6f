"""Mutable fields, and `update`."""

import numpy as np
import pytest
import torch
from support.insides import Insides
from support.processes import Child, shared_array
from support.rows import STEP, episode
from support.self_checking import GAMMA, check, fields, notes, rows

import shmreplay as sr
from shmreplay.kernels.layout import ENTERED, WORD
from shmreplay.store import updates

MEMORY = {"h": sr.Field(2, mutable=True), "c": sr.Field((), "int16", mutable=True)}
FIELDS = {"memory": MEMORY} | STEP | {"reward": sr.Field(mutable=True)}


@pytest.fixture
def buffer(make_buffer):
    """Rows 2 to 5 are stored."""
    buffer = make_buffer(4, FIELDS)
    buffer.extend(episode(0, 6))
    return buffer


def test_a_mutable_field_that_is_left_out_is_zero_also_in_a_used_slot(buffer):
    buffer.update(buffer.ids(), memory={"h": np.ones((4, 2)), "c": [1] * 4})
    row = {name: value[0] for name, value in episode(9, 1).items()}

    buffer.add(row)
    buffer.add(row, memory={"c": 5})
    buffer.writer(2, autoreset=None).add(episode(20, 2))

    stored = buffer.latest()["memory"]
    assert not stored["h"].any() and stored["c"].tolist() == [0, 5, 0, 0]


def test_any_subset_changes_and_the_rest_stays(buffer):
    assert buffer.update([2, 3], {"memory": {"h": [[1, 2], [3, 4]]}}, reward=[7, 8]) == 2
    assert buffer.update(3, memory={"c": 9}) == 1

    stored = buffer.get([2, 3])
    assert stored["memory"]["h"].tolist() == [[1, 2], [3, 4]]
    assert (stored["memory"]["c"].tolist(), stored["reward"].tolist()) == ([0, 9], [7, 8])


def test_padding_and_gone_rows_are_skipped_and_the_last_of_a_repeated_id_wins(buffer):
    ids = torch.tensor([[-1, 0, 4], [5, 4, 4]])

    assert buffer.update(ids, reward=torch.arange(6.0, requires_grad=True).reshape(2, 3)) == 2
    assert buffer.latest()["reward"].tolist() == [0, 0, 5, 3]
    assert buffer.update([], reward=[]) == 0


def test_returns_merges_and_checkpoints_see_the_new_values(buffer, make_buffer, tmp_path):
    buffer.update(buffer.ids(), reward=[1, 2, 4, 8])
    merged = make_buffer(4, FIELDS)
    merged.extend_from(buffer)
    buffer.save(tmp_path / "saved.npz")

    for each in (buffer, merged, sr.ReplayBuffer.load(tmp_path / "saved.npz")):
        assert each.get(each.ids(), n_step=2, gamma=0.5)["reward"].tolist() == [2, 4, 8, 8]
        assert each.update(each.ids(), reward=np.zeros(4)) == 4


@pytest.mark.parametrize(
    ("ids", "values", "named"),
    [
        ([2], {"obs": [1]}, "mutable=True"),
        ([2], {"memory": {"x": [1]}}, "memory.x"),
        ([2], {"memory": [1]}, "memory.h"),
        ([2, 3], {"memory": {"c": [1]}}, "shape"),
        ([2], {"memory": {"c": [0.5]}}, "exactly"),
        ([2, 6], {}, "never issued"),
        ([2, -2], {}, "never issued"),
        ([2.0], {}, "integers"),
    ],
)
def test_a_bad_update_is_named_and_changes_nothing(buffer, ids, values, named):
    with pytest.raises(ValueError, match=named):
        buffer.update(ids, values, reward=np.ones(len(ids)))

    assert not buffer.latest()["reward"].any()


@pytest.mark.parametrize("name", ["obs", "next_obs", "terminated", "truncated"])
def test_what_decides_where_episodes_end_cannot_be_mutable(name):
    with pytest.raises(sr.SchemaError, match=f"'{name}' cannot be mutable"):
        sr.ReplayBuffer(4, STEP | {name: sr.Field(mutable=True)})
    with pytest.raises(sr.SchemaError, match="Frames cannot be mutable"):
        sr.Frames(3, mutable=True)


def test_readers_get_whole_updates_while_two_processes_update_the_same_rows(make_buffer, tmp_path):
    buffer, counts = make_buffer(18, fields(mutable=True)), shared_array(2)
    ids = buffer.extend(rows(0, np.arange(18)))

    def update(number):
        changes = [notes(0, np.arange(18), salt) for salt in (1 + number, 3 + number)]
        while True:
            for change in changes:
                counts[number] += buffer.update(ids, change)

    with Child(update, 0), Child(update, 1):
        while counts.min() < 100_000:
            check(buffer.get(ids, n_step=2, gamma=GAMMA))
            check(buffer.sample_sequences(4, 5))
        buffer.save(tmp_path / "saved.npz")

    assert check(sr.ReplayBuffer.load(tmp_path / "saved.npz").latest()) == 18


def test_two_processes_that_update_different_fields_of_the_same_rows_lose_nothing(make_buffer):
    buffer = make_buffer(50, dict.fromkeys("ab", sr.Field(64, "int64", mutable=True)))
    ids = buffer.extend(a=np.zeros((50, 64)))

    def count_up(name):
        for count in range(1, 3001):
            assert buffer.update(ids, {name: np.full((50, 64), count)}) == 50
            assert (buffer.get(ids, keys=[name])[name] == count).all()

    with Child(count_up, "a") as first, Child(count_up, "b") as second:
        assert first.join() == second.join() == 0


def stop_inside_update(buffer, row_id):
    insides = Insides(buffer)
    seat, layout = insides.store.seats.own, insides.store.layout
    insides.seats[seat, ENTERED] += 1
    insides.rows[row_id % buffer.capacity, layout.version_word // WORD] += seat + 1


def test_an_update_goes_past_an_updater_that_died_inside_a_row(buffer):
    buffer.update([3], reward=[0])
    with Child(stop_inside_update, buffer, 3) as child:
        assert child.join() == 0

    assert buffer.update([3, 4, 3], reward=[1, 2, 7]) == 2
    assert buffer.get([3, 4])["reward"].tolist() == [7, 2]


def test_an_updater_that_stays_inside_a_row_is_named_with_that_row(buffer, monkeypatch):
    monkeypatch.setattr(updates, "PATIENCE", 0.01)
    with sr.ReplayBuffer.attach(buffer.name) as paused:
        stop_inside_update(paused, 3)
        with pytest.raises(sr.ReplayError, match=r"paused.*\[3\]"):
            buffer.update([3, 4], reward=[1, 2])

    assert buffer.get([3, 4])["reward"].tolist() == [0, 2]


def test_a_state_can_be_mutable_unless_it_is_the_observation(make_buffer):
    state = sr.Field(mutable=True)
    for others in (
        {},
        dict.fromkeys(["observation", "next_observation", "next_state"], sr.Field()),
    ):
        assert make_buffer(4, {"state": state} | others).fields["state"].mutable
    with pytest.raises(sr.SchemaError, match="'state' cannot be mutable"):
        make_buffer(4, {"state": state, "next_state": sr.Field()})
