"""Pickles that release 0.1.0 made open with everything in them."""

import pickle
import secrets
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support.saved_buffers import CAPACITY, FIELDS, OPTIONS, assert_same, flat, play

import shmreplay as sr

PICKLES = zipfile.Path(Path(__file__).parent / "fixtures" / "pickles-0.1.0.zip")
PICKLED_NAME = b"name-of-sixteen1"

pytestmark = pytest.mark.filterwarnings("error")


def released(what, name=None):
    data = (PICKLES / f"{what}.pkl").read_bytes()
    return pickle.loads(data.replace(PICKLED_NAME, name.encode()) if name else data)


@pytest.fixture
def played(make_buffer):
    return play(make_buffer(CAPACITY, FIELDS, name=secrets.token_hex(8), **OPTIONS))


def test_a_batch_of_n_step_rows(played):
    batch = released("rows")

    np.testing.assert_equal(flat(batch), flat(played.get(batch.ids, n_step=3, gamma=0.5)))
    np.testing.assert_allclose(batch.weights, played.priorities(batch.ids) ** -0.2, rtol=1e-4)
    assert batch.mask is None
    np.testing.assert_equal(flat(pickle.loads(pickle.dumps(batch))), flat(batch))


def test_a_batch_of_windows(played):
    batch = released("windows")

    assert batch.ids.shape == batch.first.shape == (2, 4) and batch.steps is None
    assert np.array_equal(batch["action"][batch.mask], played.get(batch.ids[batch.mask])["action"])
    assert batch.to("cpu").mask.tolist() == (batch.ids >= 0).tolist()


def test_a_scaler():
    scaled = released("scaler").transform({"speed": np.array([3.0, 10.0])})

    assert scaled["speed"].tolist() == [
        1,
        2,
    ]


def test_fields_and_settings_are_equal_to_new_ones_and_make_a_buffer(make_buffer, played):
    fields, (priority, rate_limit, rank) = released("fields"), released("settings")

    assert fields == FIELDS and hash(fields["action"]) == hash(FIELDS["action"])
    assert repr(fields) == repr(FIELDS)
    assert rank == sr.Rank(0.5, refresh_every=7)
    again = make_buffer(CAPACITY, fields, priority=priority, rate_limit=rate_limit)
    assert_same(play(again), played)


def test_errors():
    *errors, unknown_id = released("errors")

    assert [str(error) for error in errors] == ["text"] * 6
    assert all(type(error) is getattr(sr, type(error).__name__) for error in errors)
    assert isinstance(unknown_id, KeyError) and isinstance(unknown_id, ValueError)


def test_a_handle_opens_the_buffer_of_its_name(played):
    with released("handle", played.name) as handle:
        assert_same(handle, played)


def test_a_handle_of_weights_opens_those_of_its_name():
    target = {"w": np.zeros(3)}
    with sr.SharedWeights({"w": np.arange(3.0)}) as weights:
        name = weights.__reduce__()[1][0]

        assert released("weights", name).pull(target)
    assert target["w"].tolist() == [0, 1, 2]


def test_the_stable_baselines3_buffer_has_its_rows_and_takes_more():
    adapter = released("sb3")
    stack = np.broadcast_to(np.array([7, 8], np.uint8)[:, None, None], (1, 2, 3, 3))
    adapter.add(stack, stack + 1, np.array([1]), np.array([7.0]), np.array([True]), [{}])

    samples = adapter.sample(200)

    first = samples.observations[:, 0, 0, 0].tolist()
    returns = dict(zip(first, samples.rewards[:, 0].tolist(), strict=True))
    assert returns == {0: 0.5, 1: 2, 2: 3.5, 3: 5, 4: 4, 7: 7}
