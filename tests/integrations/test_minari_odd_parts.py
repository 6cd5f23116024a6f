"""One odd part does not refuse a Minari dataset, and a bad item is named."""

import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium import spaces

import shmreplay as sr

minari = pytest.importorskip("minari", reason="Minari needs Python 3.11")

from shmreplay.integrations.minari import from_minari, to_minari  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "error", "ignore:.*is set to None", "ignore:env_spec is None"
)

NUMBER, EMPTY, TEXT = spaces.Box(-9, 9, ()), spaces.Box(0, 1, (0,)), spaces.Text(9)
CELLS = np.float32([0, 1, 2, 3])


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def dataset_of(*changes, space=NUMBER):
    """An episode of three steps for each dict of changes."""
    usual = {"observations": CELLS, "actions": np.zeros(3, int), "rewards": np.ones(3)}
    usual |= {"terminations": np.arange(3) == 2, "truncations": np.zeros(3, bool)}
    return minari.create_dataset_from_buffers(
        "tests/odd-v0",
        [minari.data_collector.EpisodeBuffer(**usual | each) for each in changes],
        observation_space=space,
        action_space=spaces.Discrete(2),
    )


def with_mission():
    observations = {"cell": CELLS, "pair": (["go"] * 4, -CELLS), "mission": ["get out"] * 4}
    space = spaces.Dict(cell=NUMBER, pair=spaces.Tuple((TEXT, NUMBER)), mission=TEXT)
    return dataset_of({"observations": observations}, space=space)


def test_parts_that_are_not_declared_are_left_out():
    obs = {"pair": {"1": sr.Field()}}

    with from_minari(with_mission(), {"obs": obs, "next_obs": obs}) as buffer:
        assert buffer.latest()["next_obs"]["pair"]["1"].tolist() == [-1, -2, -3]


def test_without_fields_text_is_left_out_with_one_warning():
    with pytest.warns(UserWarning, match="left out") as caught:
        buffer = from_minari(with_mission())

    with buffer:
        assert buffer.fields["obs"] == {"cell": sr.Field(), "pair": {"1": sr.Field()}}
        assert buffer.latest()["obs"]["cell"].tolist() == [0, 1, 2]
    (message,) = [str(each.message) for each in caught if "left out" in str(each.message)]
    assert "'obs.pair.0'" in message and "'obs.mission'" in message


def test_an_empty_space_is_left_out_without_a_word():
    observations = {"cell": CELLS, "nothing": np.zeros((4, 0), np.float32)}
    dataset = dataset_of(
        {"observations": observations}, space=spaces.Dict(cell=NUMBER, nothing=EMPTY)
    )

    with from_minari(dataset) as buffer:
        assert buffer.fields["next_obs"] == {"cell": sr.Field()}
        assert buffer.latest()["next_obs"]["cell"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("is_dict", [False, True])
def test_a_wholly_empty_space_has_no_field_as_in_fields_for(is_dict):
    nothing = np.zeros((4, 0), np.float32)
    observations, space = ({"a": nothing}, spaces.Dict(a=EMPTY)) if is_dict else (nothing, EMPTY)
    dataset = dataset_of({"observations": observations}, space=space)

    with from_minari(dataset) as buffer:
        assert buffer.fields == sr.fields_for(dataset) and "obs" not in buffer.fields
        assert buffer.latest()["terminated"].tolist() == [False, False, True]


def test_a_mutable_field_is_zero_in_the_episodes_that_lack_it():
    dataset = dataset_of({}, {"infos": {"carry": {"h": CELLS}}}, {"infos": {"other": CELLS}})
    later = sr.Field(mutable=True)

    with from_minari(dataset, {"carry": {"h": later, "c": later}}) as buffer:
        assert buffer.latest()["carry"]["h"].tolist() == [0, 0, 0, 1, 2, 3, 0, 0, 0]
        assert not buffer.latest()["carry"]["c"].any()
    with pytest.raises(sr.SchemaError, match=r"episode 1 have \['carry.h'\]"):
        from_minari(dataset, {"carry": later})


def test_compressed_and_mutable_fields_come_back_with_their_latest_values(make_buffer):
    screen, later = sr.Frames((2, 3, 3), stack=2, compress=True), sr.Field(mutable=True)
    fields = {"obs": screen, "action": sr.Field(), "reward": later, "next_obs": screen}
    buffer = make_buffer(8, fields | {"done": sr.Field((), bool), "value": later})
    stacks = np.random.default_rng(0).integers(256, size=(5, 2, 3, 3))
    ids = buffer.extend(obs=stacks[:-1], action=CELLS, next_obs=stacks[1:], done=[0, 1, 0, 1])
    buffer.update(ids, reward=CELLS, value=-CELLS)

    with from_minari(to_minari(buffer, "tests/packed-v0")) as back:
        assert back.fields == buffer.fields
        np.testing.assert_equal(dict(back.latest()), dict(buffer.latest()))
        assert back.update([0], value=[7]) == 1


def test_an_observation_that_is_only_text_is_refused():
    with pytest.raises(sr.SchemaError, match="obs: the Text space"):
        from_minari(dataset_of({"observations": ["go"] * 4}, space=TEXT))


def test_a_vector_reward_keeps_its_axis():
    with from_minari(dataset_of({"rewards": np.array([[1, 10], [2, 20], [4, 40]])})) as buffer:
        assert buffer.fields["terminated"] == sr.Field((), bool)
        assert buffer.get([0], n_step=3, gamma=1)["reward"].tolist() == [[7, 70]]


def test_a_buffer_that_leaves_out_parts_of_its_env_is_written_without_them():
    env = gym.Env()
    env.action_space = spaces.Discrete(2)
    with pytest.warns(UserWarning, match="left out"):
        buffer = from_minari(dataset := with_mission())
    env.observation_space = spaces.Dict({**dataset.observation_space, "nothing": EMPTY})

    with buffer, from_minari(to_minari(buffer, "tests/copy-v0", env)) as back:
        assert back.fields == buffer.fields
        assert back.latest()["next_obs"]["pair"]["1"].tolist() == [-1, -2, -3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": np.array([0, 1, 0.5])}, r"^episode 2, step 2: field 'action' .* 0\.5"),
        ({"rewards": np.array([0, 1e300, 0])}, "^episode 2, step 1: field 'reward' .* too large"),
        ({"observations": np.zeros((4, 2))}, "^episode 2, step 0: field 'obs' expects shape"),
        ({"observations": CELLS[:3]}, "^episode 2 has 3 rewards.* needs 4 .* there are 3"),
        ({"actions": np.zeros(4, int)}, "^episode 2 has 3 rewards.* needs 3 .* there are 4"),
        ({"infos": {"cost": np.zeros(9)}}, "^episode 2 has 3 rewards.* there are 9"),
        ({"infos": {"cost": ["high"] * 4}}, "^episode 2, step 0: field 'cost' expects"),
        ({"infos": {"other": CELLS}}, r"\['cost'\], but the infos of episode 2 have \['other'\]"),
    ],
)
def test_a_bad_item_is_named_by_its_place_in_the_unfiltered_dataset(changes, message):
    good = {"infos": {"cost": CELLS}}
    dataset = dataset_of(good, good, good | changes).filter_episodes(lambda each: each.id > 0)

    with pytest.raises(sr.SchemaError, match=message):
        from_minari(dataset, sr.fields_for(dataset) | {"cost": sr.Field()})


def test_a_damaged_episode_is_named_and_can_be_left_out():
    dataset = dataset_of({}, {}, {})
    with h5py.File(dataset.storage.data_path / "main_data.hdf5", "a") as file:
        del file["episode_1/actions"]

    with pytest.raises(sr.FormatError, match=r"^episode 1 of .*dataset\.episode_indices"):
        from_minari(dataset)

    dataset.episode_indices = np.array([0, 2])
    with from_minari(dataset) as buffer:
        assert len(buffer) == buffer.capacity == 6
