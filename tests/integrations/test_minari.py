import os
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import shmreplay as sr
from shmreplay.schema.leaves import is_scaled, scaled

minari = pytest.importorskip("minari", reason="Minari needs Python 3.11")

from shmreplay.integrations.minari import from_minari, to_minari  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:env_spec is None")

ID = "tests/played-v0"
STEPS = {"obs": sr.Field(), "action": sr.Field((), "int64"), "reward": sr.Field()}
STEPS |= {"next_obs": sr.Field(), "terminated": sr.Field((), bool), "truncated": sr.Field((), bool)}


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


class Random(gym.Env):
    """Draws from its spaces, for three steps an episode."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self._steps += 1
        return self.observation_space.sample(), self._steps / 4, self._steps == 3, False, {}


def play(recorder, env, episodes):
    env.action_space.seed(0)
    for episode in range(episodes):
        recorder.reset(seed=episode)
        while not any(recorder.step(env.action_space.sample())[2:4]):
            pass


def step(obs, terminated=False, truncated=False):
    row = {"obs": obs, "action": 1, "reward": obs, "next_obs": obs + 1}
    return row | {"terminated": terminated, "truncated": truncated}


def dataset_of(*observations, space=None, infos=None):
    """Written by Minari alone. No step has a flag."""
    episodes = []
    for seen in map(np.asarray, observations):
        zeros = np.zeros(len(seen) - 1, np.int64)
        episodes.append(
            minari.data_collector.EpisodeBuffer(
                None, None, None, seen, zeros, zeros, zeros > 0, zeros > 0, infos
            )
        )
    return minari.create_dataset_from_buffers(
        ID,
        episodes,
        observation_space=space or spaces.Box(-1e9, 1e9, ()),
        action_space=spaces.Discrete(2),
        jpeg_encoding=False,
    )


def assert_same(actual, expected):
    if hasattr(expected, "keys"):
        assert set(actual) == set(expected)
        for key in expected:
            assert_same(actual[key], expected[key])
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def observations_of(dataset):
    return [episode.observations.tolist() for episode in dataset]


def test_a_dataset_from_minaris_own_collector_goes_in_and_out_unchanged():
    env = minari.DataCollector(gym.make("Pendulum-v1", max_episode_steps=7))
    play(env, env, 3)
    original = env.create_dataset(ID)

    with from_minari(ID, sr.fields_for(env) | {"reward": sr.Field((), "float64")}) as buffer:
        assert (len(buffer), buffer.capacity, buffer.stats()["episodes"]) == (21, 21, 3)
        copy = to_minari(buffer, "tests/copy-v0", original.env_spec)

    assert copy.recover_environment().spec.max_episode_steps == 7
    for ours, theirs in zip(minari.load_dataset("tests/copy-v0"), original, strict=True):
        for part in ("observations", "actions", "rewards", "terminations", "truncations"):
            assert_same(getattr(ours, part), getattr(theirs, part))


@pytest.mark.filterwarnings("ignore:Action is not in action space")
def test_a_dataset_mixes_with_an_online_buffer_of_its_env(make_buffer):
    env = minari.DataCollector(gym.make("Pendulum-v1", max_episode_steps=7))
    online = make_buffer(9, sr.fields_for(env))
    recorder = sr.Recorder(online, env)
    recorder.reset(seed=0)
    for _ in range(7):
        recorder.step(np.float64([0.1]))

    with from_minari(env.create_dataset(ID)) as offline:
        assert sr.Mix([offline, online]).sample(4)["reward"].dtype == np.float32
        assert_same(offline.latest(), online.latest())


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
def test_the_arrow_formats_give_back_every_field_or_refuse_it(make_buffer, data_format):
    pytest.importorskip("pyarrow")
    others = {"cost": sr.Field(), "more": {"won": sr.Field((), bool), "h": sr.Field(2, "int8")}}
    buffer = make_buffer(9, STEPS | others)
    buffer.add(step(0, terminated=True), cost=0.1, more={"won": True, "h": [1, 2]})
    options = {"data_format": data_format, "observation_space": spaces.Box(0, 9, (), np.float64)}

    with from_minari(to_minari(buffer, ID, **options)) as back:
        assert_same(back.latest(), buffer.latest())

    wide = sr.Field((), "longdouble")
    for changes in ({"reward": sr.Field(2)}, {"obs": wide, "next_obs": wide}):
        odd = make_buffer(9, STEPS | changes)
        odd.add(step(0, terminated=True) | {"reward": np.ones(odd.fields["reward"].shape)})
        with pytest.raises(sr.SchemaError, match="data_format='hdf5'"):
            to_minari(odd, "tests/odd-v0", **options)


def test_a_dataset_holds_the_rows_that_a_recorder_would_have_stored(make_buffer):
    env = minari.DataCollector(gym.make("CartPole-v1"))
    recorded = make_buffer(500, sr.fields_for(env))
    play(sr.Recorder(recorded, env), env, 4)

    with from_minari(env.create_dataset(ID)) as buffer:
        assert buffer.fields == recorded.fields
        assert_same(buffer.latest(), recorded.latest())


@pytest.mark.parametrize("with_env", [True, False])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 255, (84, 84), np.uint8),  # Minari's default would make a JPEG of it.
        spaces.Box(0, 255, (32, 32, 3), np.uint8),
        spaces.Box(0, 2**62, (2,), np.uint64),
        spaces.Box(0, 1, (2,), bool),
        spaces.Box(-1, 1, (), np.float16),
        spaces.Dict(
            count=spaces.Discrete(2**60),
            pair=spaces.Tuple((spaces.MultiBinary(3), spaces.MultiDiscrete([7, 3]))),
        ),
    ],
    ids=["grey", "colour", "uint64", "bool", "scalar", "nested"],
)
def test_every_kind_of_space_comes_back_bit_for_bit(make_buffer, space, with_env):
    env = Random(space, spaces.Tuple((spaces.Discrete(4), spaces.Box(-1, 1, (2,)))))
    buffer = make_buffer(9, sr.fields_for(env))
    play(sr.Recorder(buffer, env), env, 3)

    dataset = to_minari(buffer, ID, env if with_env else None)

    assert isinstance(dataset[0].actions, tuple if with_env else dict)
    with from_minari(ID) as back, from_minari(dataset, sr.fields_for(dataset)) as by_spaces:
        assert back.fields == buffer.fields
        assert_same(back.latest(), buffer.latest())
        assert_same(by_spaces.latest(), buffer.latest())


def test_real_atari_stacks_come_back_and_are_stored_once_again(make_buffer):
    ale = pytest.importorskip("ale_py.vector_env")
    env = ale.AtariVectorEnv("pong", 1, num_threads=1, max_num_frames_per_episode=300)
    buffer = make_buffer(300, sr.fields_for(env, stack=4))
    recorder = sr.Recorder(buffer, env)
    recorder.reset(seed=0)
    while buffer.stats()["episodes"] < 2:
        recorder.step(np.array([2 + len(buffer) // 5 % 2]))

    with from_minari(to_minari(buffer, ID, env)) as back:
        assert_same(back.latest(), buffer.latest())
        assert back.fields["obs"].stack == back.fields["next_obs"].stack == 4
        assert back.nbytes < back.latest()["obs"].nbytes


def test_other_fields_travel_in_infos_after_an_entry_for_the_reset(make_buffer):
    buffer = make_buffer(9, STEPS | {"policy": {"hidden": sr.Field(2, "float16")}})
    buffer.add(step(0), policy={"hidden": [1, 2]})
    buffer.add(step(1, terminated=True), policy={"hidden": [3, 4]})

    dataset = to_minari(buffer, ID)

    assert dataset[0].infos["policy"]["hidden"].tolist() == [[0, 0], [1, 2], [3, 4]]
    with from_minari(ID) as back:
        assert_same(back.latest(), buffer.latest())


def test_rewards_and_flags_keep_their_agent_axis(make_buffer):
    fields = STEPS | {name: sr.Field(2, bool) for name in ("terminated", "truncated")}
    buffer = make_buffer(9, fields | {"reward": sr.Field(2)})
    buffer.add(step(0, [True, False], [False, False]) | {"reward": [1, 2]})
    buffer.add(step(1, [True, False], [False, True]) | {"reward": [0, 3]})

    with from_minari(to_minari(buffer, ID)) as back:
        assert_same(back.latest(), buffer.latest())


def test_only_whole_episodes_are_written_from_interleaved_streams_of_a_wrapped_ring(make_buffer):
    buffer = make_buffer(13, STEPS)
    first, second = (buffer.writer(1, autoreset=None) for _ in range(2))
    for count in range(8):
        first.add(step(count, terminated=count in (1, 5)))
        second.add(step(100 + count, truncated=count in (0, 2, 4)))

    dataset = to_minari(buffer, ID)

    assert observations_of(dataset) == [[101, 102, 103], [2, 3, 4, 5, 6], [103, 104, 105]]
    assert [episode.terminations[-1] for episode in dataset] == [False, True, False]
    assert [episode.truncations[-1] for episode in dataset] == [True, False, True]
    assert dataset.total_steps == 8


def test_an_episode_that_ended_without_a_flag_is_written_as_truncated(make_buffer):
    fields = {name: STEPS[name] for name in ("obs", "action", "reward", "next_obs")}
    buffer = make_buffer(9, fields | {"done": sr.Field()})
    for obs in (0, 1, 10):  # The jump is a break.
        buffer.add(obs=obs, action=0, reward=0, next_obs=obs + 1, done=0)
    buffer.end_episode()

    dataset = to_minari(buffer, ID)

    assert observations_of(dataset) == [[0, 1, 2], [10, 11]]
    assert [episode.truncations.tolist() for episode in dataset] == [[False, True], [True]]
    with from_minari(ID) as back:
        assert_same(back.latest(), buffer.latest())
        assert back.stats()["episodes"] == 2


def test_writing_a_dataset_is_neither_counted_nor_paced(make_buffer):
    buffer = make_buffer(9, STEPS, rate_limit=sr.RateLimit(1, min_size=9, timeout=1))
    buffer.add(step(0, terminated=True))
    before = buffer.stats()

    assert len(to_minari(buffer, ID)) == 1
    assert buffer.stats() == before


@pytest.mark.parametrize("clears", [False, True])
def test_every_episode_is_written_while_a_writer_runs(make_buffer, monkeypatch, clears):
    buffer = make_buffer(2, STEPS)
    buffer.add(step(0, terminated=True))
    buffer.add(step(10, terminated=True))
    create = minari.create_dataset_from_buffers
    writer = threading.Thread(target=lambda: [buffer.add(step(obs)) for obs in (20, 21, 22)])

    def create_while_a_writer_runs(*args, **kwargs):
        if clears:
            buffer.clear()
        writer.start()
        writer.join(0.1)
        return create(*args, **kwargs)

    monkeypatch.setattr(minari, "create_dataset_from_buffers", create_while_a_writer_runs)

    assert observations_of(to_minari(buffer, ID)) == [[0, 1], [10, 11]]
    writer.join(30)
    assert buffer.latest()["obs"].tolist() == [21, 22]


def test_episodes_stay_apart_although_no_flag_or_jump_parts_them():
    with from_minari(dataset_of([0, 1, 2], [2, 3])) as buffer:
        assert buffer.sample_starts()["obs"].tolist() == [0, 2]
        assert buffer.get(buffer.ids(), n_step=3, gamma=1)["next_obs"].tolist() == [2, 2, 3]


def test_a_value_that_its_space_would_round_widens_the_field():
    with from_minari(dataset_of([0.5, 1.0], [2.0, 0.1])) as buffer:
        assert buffer.latest()["next_obs"].tolist() == [1.0, 0.1]
        assert buffer.fields["obs"] == buffer.fields["next_obs"] == sr.Field((), "float64")


@pytest.mark.parametrize("speeds", [[9, 1, 2], [1, 2]])
def test_declared_fields_choose_among_the_steps_and_infos(speeds):
    dataset = dataset_of([0, 1, 2], infos={"speed": np.array(speeds), "other": np.zeros(3)})

    with from_minari(dataset, {"obs": sr.Field(), "speed": sr.Field()}) as buffer:
        assert_same(buffer.latest(), {"obs": np.float32([0, 1]), "speed": np.float32([1, 2])})


def test_a_filtered_dataset_and_the_buffers_options_are_respected(tmp_path):
    dataset = dataset_of([0, 1], [10, 11, 12], [20, 21, 22]).filter_episodes(lambda e: len(e) > 1)
    where = {"name": "offline", "directory": tmp_path}

    with from_minari(dataset, capacity=3, priority=sr.Proportional(), **where) as buffer:
        assert buffer.priorities(buffer.ids()).tolist() == [1, 1, 1]
        with sr.ReplayBuffer.attach(**where) as other:
            assert other.latest()["obs"].tolist() == [11, 20, 21]


def test_stacks_of_very_short_episodes_all_fit():
    frames = np.random.default_rng(0).integers(256, size=(200, 5, 3, 3), dtype=np.uint8)
    episodes = [[each[:4], each[1:]] for each in frames]
    dataset = dataset_of(*episodes, space=spaces.Box(0, 255, (4, 3, 3), np.uint8))

    with from_minari(dataset, sr.fields_for(dataset, stack=4, axis=0)) as buffer:
        assert_same(buffer.latest()["obs"], frames[:, :4])


def test_stacks_that_do_not_overlap_all_fit():
    noise = np.random.default_rng(0).integers(256, size=(500, 4, 3, 3), dtype=np.uint8)
    dataset = dataset_of(noise, space=spaces.Box(0, 255, (4, 3, 3), np.uint8))

    with from_minari(dataset, sr.fields_for(dataset, stack=4, axis=0)) as buffer:
        assert_same(buffer.latest()["obs"], noise[:-1])


def test_a_read_that_fails_leaves_no_block(tmp_path):
    dataset = dataset_of([0, 1, 2])
    where = {"directory": tmp_path / "blocks", "persist": True}

    with pytest.raises(sr.SchemaError, match=r"\['speed'\], but the infos"):
        from_minari(dataset, {"speed": sr.Field()}, **where)
    assert not os.listdir(tmp_path / "blocks")


def test_what_cannot_be_read_is_named():
    with pytest.raises(
        FileNotFoundError, match=r"datasets/tests/absent-v0.*minari\.download_dataset"
    ):
        from_minari("tests/absent-v0")
    with pytest.raises(TypeError, match="MinariDataset"):
        from_minari(3)
    dataset = dataset_of([0, 1])
    with pytest.raises(sr.EmptyError, match="no steps"):
        from_minari(dataset.filter_episodes(lambda episode: False))


def test_an_existing_dataset_is_never_replaced(make_buffer):
    dataset_of([5, 6])
    buffer = make_buffer(9, STEPS)
    buffer.add(step(0, terminated=True))

    with pytest.raises(FileExistsError, match="Raise its version"):
        to_minari(buffer, ID)
    assert observations_of(minari.load_dataset(ID)) == [[5, 6]]


def test_a_write_that_fails_leaves_the_id_free(make_buffer):
    buffer = make_buffer(9, STEPS)
    buffer.add(step(0))
    with pytest.raises(sr.EmptyError, match="no finished episode"):
        to_minari(buffer, ID)
    buffer.end_episode()
    for malformed in ("unversioned", "../up-v0", ""):
        with pytest.raises(ValueError, match="name-v0"):
            to_minari(buffer, malformed)
    with pytest.raises(sr.SchemaError, match=r"space given has \{'obs': \(4,\)\}"):
        to_minari(buffer, ID, "CartPole-v1")

    assert to_minari(buffer, ID, algorithm_name="none").storage.metadata["algorithm_name"] == "none"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"obs": sr.Field(), "reward": sr.Field()}, r"add \['action', 'next_obs'\]"),
        (STEPS | {"next_obs": sr.Field(2)}, "declare them alike"),
        (STEPS | {"a/b": sr.Field()}, "'a/b' for a path"),
    ],
)
def test_fields_that_minari_cannot_hold_are_refused(make_buffer, fields, message):
    with pytest.raises(sr.SchemaError, match=message):
        to_minari(make_buffer(9, fields), ID)


def test_a_namespace_that_is_too_short_for_minari_is_explained(make_buffer):
    with pytest.raises(ValueError, match="two or more in a namespace"):
        to_minari(make_buffer(9, STEPS), "a/played-v0")


def test_actions_that_are_stored_scaled_are_written_as_the_env_took_them():
    env = Random(spaces.Box(-1, 1, (2,)), spaces.Box(0, 4, (1,)))
    fields = sr.fields_for(env)
    with sr.ReplayBuffer(3, fields | {"action": scaled(fields["action"])}) as buffer:
        recorder = sr.Recorder(buffer, env)
        recorder.reset()
        for action in (0, 1, 4):
            recorder.step(np.float32([action]))
        dataset = to_minari(
            buffer, ID, observation_space=env.observation_space, action_space=env.action_space
        )
        assert buffer.latest()["action"].ravel().tolist() == [-1, -0.5, 1]

    assert dataset[0].actions.ravel().tolist() == [0, 1, 4]
    with from_minari(dataset) as loaded:
        assert not is_scaled(loaded.fields["action"])


def test_a_missing_datasets_folder_is_shown_as_text():
    with pytest.raises(FileNotFoundError) as caught:
        from_minari("\x1b[2J-v0")

    assert str(caught.value).isprintable()
