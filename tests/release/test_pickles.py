"""Pickles that each release made open with everything in them."""

import pickle
import re
import secrets
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support.goal_envs import walks
from support.saved_buffers import CAPACITY, FIELDS, FIELDS_V2, OPTIONS, assert_same, flat, play

import shmreplay as sr

FIXTURES = Path(__file__).parent / "fixtures"
PICKLED_NAME = b"name-of-sixteen1"

pytestmark = pytest.mark.filterwarnings("error")
SINCE_0_2 = pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
# Later releases let no handle into a file.
UNTIL_0_2 = pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
ONLY_0_2 = pytest.mark.parametrize("release", ["0.2.0"])


@pytest.fixture(params=["0.1.0", "0.2.0", "0.3.0"])
def release(request):
    return request.param


@pytest.fixture
def released(release):
    def load(what, name=None, token=None):
        data = zipfile.Path(FIXTURES / f"pickles-{release}.zip", f"{what}.pkl").read_bytes()
        data = re.sub(rb"[0-9a-f]{32}", token.encode(), data) if token else data
        return pickle.loads(data.replace(PICKLED_NAME, name.encode()) if name else data)

    return load


@pytest.fixture
def played(make_buffer):
    return play(make_buffer(CAPACITY, FIELDS, name=secrets.token_hex(8), **OPTIONS))


def test_a_batch_of_n_step_rows(released, played):
    batch = released("rows")

    np.testing.assert_equal(flat(batch), flat(played.get(batch.ids, n_step=3, gamma=0.5)))
    np.testing.assert_allclose(batch.weights, played.priorities(batch.ids) ** -0.2, rtol=1e-4)
    assert batch.mask is None
    np.testing.assert_equal(flat(pickle.loads(pickle.dumps(batch))), flat(batch))


def test_a_batch_of_windows(released, played):
    batch = released("windows")

    assert batch.ids.shape == batch.first.shape == (2, 4) and batch.steps is None
    assert np.array_equal(batch["action"][batch.mask], played.get(batch.ids[batch.mask])["action"])
    assert batch.to("cpu").mask.tolist() == (batch.ids >= 0).tolist()


def test_a_scaler(released):
    scaled = released("scaler").transform({"speed": np.array([3.0, 10.0])})

    assert scaled["speed"].tolist() == [1, 2]


def test_fields_and_settings_are_equal_to_new_ones_and_make_a_buffer(released, make_buffer, played):
    fields, (priority, rate_limit, rank) = released("fields"), released("settings")

    assert fields == FIELDS and hash(fields["action"]) == hash(FIELDS["action"])
    assert repr(fields) == repr(FIELDS)
    assert rank == sr.Rank(0.5, refresh_every=7)
    again = make_buffer(CAPACITY, fields, priority=priority, rate_limit=rate_limit)
    assert_same(play(again), played)


def test_errors(released):
    *errors, unknown_id = released("errors")

    assert [str(error) for error in errors] == ["text"] * 6
    assert all(type(error) is getattr(sr, type(error).__name__) for error in errors)
    assert isinstance(unknown_id, KeyError) and isinstance(unknown_id, ValueError)


@UNTIL_0_2
def test_a_handle_opens_the_buffer_of_its_name(released, played):
    with released("handle", played.name, played._token) as handle:
        assert_same(handle, played)


@ONLY_0_2
@pytest.mark.parametrize("what", ["handle", "mix"])
def test_a_handle_is_refused_if_another_buffer_has_taken_its_name(released, played, what):
    with pytest.raises(FileNotFoundError, match="another has its name"):
        released(what, played.name)
    assert played.stats()["handles"] == 1


@pytest.mark.parametrize("value", [sr.Field(), sr.Rank(), sr.Future(["x"]), sr.EmptyError()])
def test_a_new_pickle_names_only_the_public_package(value):
    assert b"shmreplay." not in pickle.dumps(value)


@UNTIL_0_2
def test_a_handle_of_weights_opens_those_of_its_name(released):
    target = {"w": np.zeros(3)}
    with sr.SharedWeights({"w": np.arange(3.0)}) as weights:
        name = weights.name

        assert released("weights", name).pull(target)
    assert target["w"].tolist() == [0, 1, 2]


def test_the_stable_baselines3_buffer_has_its_rows_and_takes_more(released):
    adapter = released("sb3")
    stack = np.broadcast_to(np.array([7, 8], np.uint8)[:, None, None], (1, 2, 3, 3))
    adapter.add(stack, stack + 1, np.array([1]), np.array([7.0]), np.array([True]), [{}])

    samples = adapter.sample(200)

    first = samples.observations[:, 0, 0, 0].tolist()
    returns = dict(zip(first, samples.rewards[:, 0].tolist(), strict=True))
    assert returns == {0: 0.5, 1: 2, 2: 3.5, 3: 5, 4: 4, 7: 7}


@SINCE_0_2
def test_compressed_and_mutable_fields_and_the_options_of_a_draw(released):
    assert released("fields_v2") == FIELDS_V2
    assert released("options") == [
        sr.Future(["obs"], discount=0.5),
        sr.Hindsight(max, share=0.5, strategy="final"),
    ]


@ONLY_0_2
def test_a_mix_and_a_batch_of_it_with_later_rows(released, played):
    mix, batch = released("mix", played.name, played._token), released("mixed_rows")

    assert mix.shares == (0.75, 0.25)
    assert batch.source.tolist() == mix.sample(4).source.tolist() == [0, 0, 1, 0]
    assert np.array_equal(batch.future["action"], played.get(batch.ids % 2**60)["action"])
    assert not batch.offset.any()


@SINCE_0_2
def test_the_hindsight_buffer_has_its_episodes(released):
    adapter = released("her")
    adapter.set_env(walks())

    data = adapter.sample(1000).next_observations

    reached, goal = data["achieved_goal"][200:], data["desired_goal"][200:]
    first_env = [1, 2, 3, 4, 11, 21, 22, 23]
    assert reached.unique().tolist() == first_env + [
        1000 + t for t in (1, 2, *range(11, 16), 21, 22)
    ]
    assert (reached // 10 == goal // 10).all() and (goal >= reached).all()
