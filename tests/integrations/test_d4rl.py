"""Which rows and fields flat arrays give. `test_d4rl_sources.py` has the ways to save them."""

import os
import warnings
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.flat_data import assert_holds, flat_data, naive_episodes, write_hdf5, write_npz

import shmreplay as sr
from shmreplay.integrations import d4rl
from shmreplay.integrations.d4rl import from_d4rl
from shmreplay.memory.block import Block

pytestmark = pytest.mark.filterwarnings("error")

FLAGS = {"terminated": sr.Field((), bool), "truncated": sr.Field((), bool)}


def outline(buffer):
    """For each row: where it starts, where it leads, and "T" if terminated or "t" if truncated."""
    rows = buffer.latest()
    parts = rows["obs"][:, 0], rows["next_obs"][:, 0], rows["terminated"], rows["truncated"]
    return " ".join(
        f"{obs:.0f}>{next_obs:.0f}{'T' * int(terminated)}{'t' * int(truncated)}"
        for obs, next_obs, terminated, truncated in zip(*parts, strict=True)
    )


@st.composite
def data_sets(draw):
    length = draw(st.integers(1, 24))
    flags = st.sets(st.integers(0, length - 1), max_size=8).map(list)
    data = flat_data(length, draw(flags), draw(flags))
    if draw(st.booleans()):
        del data["timeouts"]
    if draw(st.booleans()):
        data["episode_terminals"] = np.isin(np.arange(length), draw(flags))
    if draw(st.booleans()):
        data["next_observations"] = flat_data(length + 1)["observations"][1:]
    return data


@settings(max_examples=150)
@given(
    data=data_sets(),
    max_steps=st.none() | st.integers(1, 7),
    piece_bytes=st.integers(1, 400),
    write=st.sampled_from([None, write_hdf5, write_npz]),
)
def test_rows_match_a_naive_model_wherever_the_pieces_part(
    tmp_path, data, max_steps, piece_bytes, write
):
    episodes, strays = naive_episodes(data, max_steps)
    source = write(tmp_path / "data", data) if write else data

    with (
        mock.patch.object(d4rl, "PIECE_BYTES", piece_bytes),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        if not episodes:
            with pytest.raises(sr.EmptyError, match="no transition"):
                from_d4rl(source, max_episode_steps=max_steps)
            return
        with from_d4rl(source, max_episode_steps=max_steps) as buffer:
            assert_holds(buffer, episodes)

    assert [str(each.message).split()[0] for each in caught] == [str(strays)] * bool(strays)


def test_a_last_row_without_a_next_observation_stays_only_if_it_is_terminated():
    with from_d4rl(flat_data(10, terminals=[1, 2], timeouts=[3, 6])) as buffer:
        assert outline(buffer) == "0>1 1>1T 2>2T 4>5 5>6t 7>8 8>9t"


def test_every_row_stays_with_next_observations():
    data = flat_data(5, terminals=[1], timeouts=[1, 2])
    data["next_observations"] = flat_data(6)["observations"][1:]

    with from_d4rl(data) as buffer:
        assert outline(buffer) == "0>1 1>2Tt 2>3t 3>4 4>5"


def test_max_episode_steps_counts_from_each_episodes_start():
    with from_d4rl(flat_data(9, terminals=[1, 8], timeouts=[]), max_episode_steps=3) as buffer:
        assert outline(buffer) == "0>1 1>1T 2>3 3>4t 5>6 6>7t 8>8T"


def test_episode_terminals_alone_end_episodes():
    data = flat_data(7, terminals=[1, 2], timeouts=[4])
    data["episode_terminals"] = np.isin(np.arange(7), [2, 6])

    with pytest.warns(UserWarning, match="^1 of the 'terminals'") as caught:
        buffer = from_d4rl(data, max_episode_steps=2)

    with buffer:
        assert outline(buffer) == "0>1 1>2 2>2T 3>4 4>5 5>6t"
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize(
    ("actions", "field"),
    [
        (np.zeros(12, np.int64), sr.Field((), "int64")),
        (np.zeros((12, 1), np.int64), sr.Field((), "int64")),
        (np.zeros((12, 2), np.uint8), sr.Field(2, "uint8")),
        (np.zeros((12, 1)), sr.Field(1)),
    ],
)
def test_the_action_field_is_the_one_that_its_env_would_get(actions, field):
    with from_d4rl(flat_data() | {"actions": actions}) as buffer:
        assert buffer.fields["action"] == field


def test_a_vector_reward_keeps_its_axis():
    data = flat_data(3, terminals=[2]) | {"rewards": [[1, 10], [2, 20], [4, 40]]}

    with from_d4rl(data) as buffer:
        assert buffer.get([0], n_step=3, gamma=1)["reward"].tolist() == [[7, 70]]


def test_declared_fields_choose_the_arrays_and_their_dtypes():
    data = flat_data(3, terminals=[1]) | {"costs": [5, 6, 7], "infos/goal": [8, 9, 10]}
    data["rewards"] = np.array([0.1, 0.2, 0.3])
    fields = {"reward": sr.Field((), "float64"), "done": sr.Field((), "uint8")}
    fields |= {"costs": sr.Field(), "goal": sr.Field(), "infos": {"goal": sr.Field()}}

    with from_d4rl(data, fields) as buffer:
        rows = buffer.latest()

    assert rows["reward"].tolist() == [0.1, 0.2] and rows["done"].tolist() == [0, 1]
    assert rows["costs"].tolist() == [5, 6]
    assert rows["goal"].tolist() == rows["infos"]["goal"].tolist() == [8, 9]


@pytest.mark.parametrize("piece_bytes", [1, 100, 10_000])
@pytest.mark.parametrize("flags", [{}, {"done": sr.Field()}, {"truncated": sr.Field()}])
def test_episodes_stay_apart_in_a_buffer_that_lacks_a_flag(monkeypatch, flags, piece_bytes):
    monkeypatch.setattr(d4rl, "PIECE_BYTES", piece_bytes)

    with from_d4rl(flat_data(8, [2], [5]), {"reward": sr.Field()} | flags) as buffer:
        assert buffer.stats()["episodes"] == 3
        assert sorted(buffer.sample_starts()["reward"].tolist()) == [0, 6, 12]


@pytest.mark.parametrize("length", [1, 2, 50])
def test_stacks_are_stored_once_and_all_fit(length):
    films = np.random.default_rng(0).integers(256, size=(600 // length, length + 3, 8, 8))
    stacks = np.array([film[i : i + 4] for film in films for i in range(length)], np.uint8)
    data = flat_data(600, range(length - 1, 600, length), []) | {"observations": stacks}
    screen = sr.Frames((4, 8, 8), stack=4)
    fields = {"obs": screen, "next_obs": screen, "action": sr.Field(2), "reward": sr.Field()}

    with from_d4rl(data, fields | FLAGS) as buffer:
        assert_holds(buffer, naive_episodes(data)[0])


def test_the_buffers_options_are_respected(tmp_path, capsys):
    where = {"name": "offline", "directory": tmp_path}
    options = {"capacity": 3, "priority": sr.Proportional(), "seed": 1, "progress": True}

    with from_d4rl(flat_data(), persist=True, **options, **where) as buffer:
        drawn = buffer.sample(20).ids.tolist()

    with sr.ReplayBuffer.attach(seed=1, **where) as again:
        assert outline(again) == "7>8t 9>10 10>11t"
        assert again.priorities(again.ids()).tolist() == [1, 1, 1]
        assert again.sample(20).ids.tolist() == drawn
    assert "100%" in capsys.readouterr().err


def test_rows_added_later_start_a_new_episode():
    data = flat_data(2, [], []) | {"next_observations": flat_data(3)["observations"][1:]}

    with from_d4rl(data, capacity=9) as buffer:
        buffer.extend({**buffer.latest(1), "obs": buffer.latest(1)["next_obs"]})

        assert sorted(buffer.sample_starts().ids.tolist()) == [0, 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": None, "moves": [0]}, r"lacks \['actions'\]"),
        ({"terminals": None, "timeouts": None}, r"lacks \['terminals'\]"),
        ({"observations": None, "obs": [0], "states": [0]}, r"\['obs', 'states'\], and it is unc"),
        ({"timeouts": None, "is_last": np.zeros(12)}, "'is_last', and it is unclear"),
        ({"terminals": None, "discounts": np.ones(12)}, "'discounts', and it is unclear"),
        ({"episode_starts": np.array([0, 4])}, "unequal lengths.*'episode_starts': 2"),
        ({"actions": np.zeros(11)}, "unequal lengths.*'observations': 12, 'actions': 11"),
        ({"timeouts": np.zeros(13)}, "unequal lengths.*'timeouts': 13"),
        ({"next_observations": np.zeros((11, 3))}, "'next_observations': 11"),
        ({"terminals": np.zeros((12, 4))}, r"'terminals' of shape \(12, 4\)"),
        ({"terminals": np.array(["False"] * 12)}, "<U5 values .* in 'terminals'"),
        ({"timeouts": False}, r"shape \(\) in 'timeouts'"),
        ({"observations": [{"x": 1}] * 12}, "object values .* in 'observations'"),
        ({"observations": np.zeros((12, 0))}, r"shape \(12, 0\) in 'observations'"),
        ({"next_observations": {"x": np.zeros(12)}}, r"but \['next_observations/x'\]"),
    ],
)
def test_another_layout_is_refused_with_the_keys_found_and_needed(changes, message):
    data = {key: value for key, value in (flat_data() | changes).items() if value is not None}

    with pytest.raises(sr.SchemaError, match=message) as caught:
        from_d4rl(data)

    assert str(list(data)) in str(caught.value)
    assert "needs ['observations', 'actions', 'rewards', 'terminals']" in str(caught.value)


def test_a_long_list_of_keys_is_cut_short():
    with pytest.raises(sr.SchemaError, match=r"'episode_19'\] and 4,980 more"):
        from_d4rl({f"episode_{number}": flat_data() for number in range(5000)})


@pytest.mark.parametrize("piece_bytes", [100, 10_000])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("rewards", 1e300, r"^row 10 \(episode 3, step 1\): field 'reward' .* too large"),
        ("actions", 0.5, r"^row 10 \(episode 3, step 1\): field 'action' .* 0\.5"),
        ("terminals", np.nan, "^row 10 of 'terminals' is NaN"),
        ("timeouts", np.nan, "^row 10 of 'timeouts' is NaN"),
        ("rewards", None, "^row 10 of 'rewards' .* is None"),
        ("rewards", [1, 2], r"^row 10 of 'rewards' .* is \[1, 2\]"),
    ],
)
def test_a_bad_item_is_named_and_no_block_is_left(
    tmp_path, monkeypatch, piece_bytes, name, value, message
):
    monkeypatch.setattr(d4rl, "PIECE_BYTES", piece_bytes)
    data = flat_data() | {"actions": np.zeros(12)}
    data[name] = [*data[name][:10].tolist(), value, 0]
    fields = {"action": sr.Field((), "int64"), "reward": sr.Field()}

    with pytest.raises(sr.SchemaError, match=message):
        from_d4rl(data, fields, directory=tmp_path, persist=True)

    assert not os.listdir(tmp_path)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="max_episode_steps must be at least 1"):
        from_d4rl(flat_data(), max_episode_steps=0)
    with pytest.raises(TypeError, match=r"mapping of arrays.*got list"):
        from_d4rl([flat_data()])
    with pytest.raises(sr.SchemaError, match="no array 'infos/speed'"):
        from_d4rl(flat_data(), {"speed": sr.Field()})
    with pytest.raises(sr.EmptyError, match="no rows"):
        from_d4rl(flat_data(0))


@pytest.mark.parametrize("infos", [{}, {"infos": np.ones(12)}, {"infos": {"x": np.ones(12)}}])
def test_a_mutable_field_is_read_if_it_is_there_and_else_zero(infos):
    later = sr.Field(mutable=True)
    fields = {
        "reward": later,
        "value": later,
        "carry": {"h": later, "c": sr.Field(2, mutable=True)},
    }
    data = flat_data(timeouts=()) | {"carry/h": np.arange(12)} | infos

    with from_d4rl(data, fields) as buffer:
        rows = buffer.latest()

    assert rows["carry"]["h"].tolist() == (rows["reward"] / 2).tolist() == list(range(11))
    assert not rows["value"].any() and not rows["carry"]["c"].any()
    with pytest.raises(sr.SchemaError, match=r"no array 'carry', but \['carry/h'\]"):
        from_d4rl(data, {"carry": later})


def test_frames_that_find_no_room_raise_and_leave_no_block(monkeypatch, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(2000, 1, 64, 64), dtype=np.uint8)
    monkeypatch.setattr(Block, "grow", lambda *arguments: None)

    with pytest.raises(MemoryError):
        from_d4rl(
            flat_data(2000) | {"observations": noise},
            {"obs": sr.Frames((1, 64, 64), compress=True)},
            directory=tmp_path,
            persist=True,
        )

    assert not os.listdir(tmp_path)
