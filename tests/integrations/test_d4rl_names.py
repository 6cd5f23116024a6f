"""Other names and conventions give the rows that D4RL's would."""

import numpy as np
import pytest
from support.flat_data import assert_holds, flat_data, naive_episodes, write_hdf5, write_npz

import shmreplay as sr
from shmreplay.integrations import d4rl
from shmreplay.integrations.d4rl import from_d4rl

pytestmark = pytest.mark.filterwarnings("error")

DATA = flat_data()
WITH_NEXT = DATA | {"next_observations": DATA["observations"] + [1, 1, -1]}
WITH_NEXT["next_observations"] = WITH_NEXT["next_observations"].astype(np.float32)
ENDS = DATA["terminals"] | DATA["timeouts"]


@pytest.fixture(autouse=True, params=[1, 300, 10**6], ids=["rows", "pieces", "whole"])
def _piece_bytes(request, monkeypatch):
    monkeypatch.setattr(d4rl, "PIECE_BYTES", request.param)


def changed(data, changes):
    return {name: array for name, array in (data | changes).items() if array is not None}


def six_rows(**arrays):
    return changed(flat_data(6), {"terminals": None, "timeouts": None} | arrays)


def steps_of(buffer):
    rows = buffer.latest()
    parts = rows["obs"][:, 0], rows["next_obs"][:, 0], rows["terminated"], rows["truncated"]
    return " ".join(
        f"{a:.0f}>{b:.0f}{'T' * int(c)}{'t' * int(d)}" for a, b, c, d in zip(*parts, strict=True)
    )


@pytest.mark.parametrize(
    "names",
    [
        "obs acts rews dones truncations next_obs",
        "States Action Reward Terminated TRUNCATED next_states",
        "observation act r infos/terminal infos/TimeLimit.truncated infos/obs_next",
    ],
)
@pytest.mark.parametrize("write", [None, write_hdf5, write_npz])
def test_synonyms_are_read_in_any_case_and_under_infos(tmp_path, names, write):
    data = dict(zip(names.split(), WITH_NEXT.values(), strict=True))

    with from_d4rl(write(tmp_path / "data", data) if write else data) as buffer:
        assert_holds(buffer, naive_episodes(WITH_NEXT)[0])


@pytest.mark.parametrize("data", [DATA, WITH_NEXT], ids=["plain", "next"])
@pytest.mark.parametrize(
    "changes",
    [
        {"timeouts": None, "dones": ENDS},
        {"timeouts": None, "time_limit": DATA["timeouts"]},
        {"terminals": None, "dones": ENDS},
        {"timeouts": None, "episode_starts": np.append(True, ENDS[:-1])},
        {"timeouts": None, "episode_id": np.cumsum(ENDS) - ENDS},
        {"episode_lengths": [2, 3], "timesteps": np.zeros(12)},
        {"timeouts": None, "terminals": ENDS, "masks": 1.0 - DATA["terminals"]},
        {"terminals": None, "not_done": ~DATA["terminals"]},
        {"timeouts": np.zeros(12), "infos": {"truncated": DATA["timeouts"]}},
        {"terminations": DATA["terminals"], "timeout": 1000, "masks": np.eye(12, 3)},
        {"states": np.zeros((12, 9)), "next_states": np.zeros((12, 9))},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_each_way_to_mark_ends_gives_the_same_episodes(data, changes):
    with from_d4rl(changed(data, changes)) as buffer:
        assert_holds(buffer, naive_episodes(data)[0])


@pytest.mark.parametrize(
    "arrays",
    [{"timesteps": [0, 1, 2, 3, 0, 1]}, {"traj_lengths": [4, 2]}, {"episode_ends": [4, 6]}],
)
def test_step_counters_lengths_and_stops_show_time_outs(arrays):
    with from_d4rl(six_rows(terminals=[0, 0, 0, 0, 0, 1], **arrays)) as buffer:
        assert steps_of(buffer) == "0>1 1>2 2>3t 4>5 5>5T"


def test_masks_set_the_discount_and_terminals_only_end_a_trajectory():
    data = six_rows(terminals=[0, 0, 1, 0, 0, 1], masks=[1, 1, 1, 1, 0, 0])
    data["next_observations"] = flat_data(7)["observations"][1:]

    with from_d4rl(data) as buffer:
        assert buffer.get(buffer.ids(), gamma=0.5).discount.tolist() == [0.5] * 4 + [0, 0]
        assert buffer.get([1], n_step=3, gamma=0.5).steps == 2


def test_max_episode_steps_counts_on_past_a_mask():
    data = six_rows(terminals=np.zeros(6), masks=[1, 0, 1, 1, 1, 1])

    with from_d4rl(data, max_episode_steps=4) as buffer:
        assert steps_of(buffer) == "0>1 1>1T 2>3t 4>5t"


@pytest.mark.parametrize(
    ("arrays", "steps"),
    [
        ({"terminals": [0, 1, 1, 0, 1, 1], "rewards": None}, "0>1 1>2t 3>4 4>5t"),
        ({"terminals": [0, 1, 1, 0, 1, 1], "masks": [1, 1, 1, 1, 0, 0]}, "0>1 1>2t 3>4 4>5T"),
        ({}, "0>1 1>2t 3>4 4>5t"),
        ({"terminals": [0, 1, 0, 0, 0, 0], "timeouts": [0, 0, 0, 0, 1, 0]}, "0>1 1>1T 3>4t"),
        ({"next_obs": flat_data(6)["observations"] + 10}, "0>10 1>11t 3>13 4>14t"),
    ],
    ids=["goals", "masks", "alone", "padding", "next"],
)
def test_rows_that_are_not_valid_are_no_transitions(arrays, steps):
    with from_d4rl(six_rows(valids=[1, 1, 0, 1, 1, 0], **arrays)) as buffer:
        assert steps_of(buffer) == steps and buffer.capacity == len(buffer)


def test_goal_data_has_no_reward_and_is_never_terminated():
    with from_d4rl(six_rows(rewards=None, terminals=[0, 0, 1, 0, 0, 1])) as buffer:
        assert "reward" not in buffer.fields
        assert steps_of(buffer) == "0>1 1>2t 3>4 4>5t"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"terminated": ENDS}, r"\['terminals', 'terminated'\] differ in row 8"),
        ({"rewards": None, "dense_reward": np.ones(12)}, r"whether \['dense_reward'\] has"),
        ({"masks": np.full(12, 0.5)}, "row 0 of 'masks' is 0.5"),
        ({"episode_starts": np.arange(12)}, "row 2 of 'episode_starts' is 2"),
    ],
)
def test_flags_that_are_unclear_are_named(changes, message):
    with pytest.raises(sr.SchemaError, match=message):
        from_d4rl(changed(DATA, changes))


@pytest.mark.parametrize(
    "data",
    [
        {"data": {"demo_0": DATA, "demo_1": DATA}, "mask": {"train": np.zeros(1)}},
        {f"{name}_{number}": array for name, array in DATA.items() for number in range(2)},
    ],
    ids=["robomimic", "d3rlpy"],
)
@pytest.mark.parametrize("write", [write_hdf5, write_npz])
def test_arrays_for_each_episode_point_to_the_recipe(tmp_path, data, write):
    with pytest.raises(sr.SchemaError, match=r"arrays for each episode.*buffer\.extend"):
        from_d4rl(write(tmp_path / "data", data))
