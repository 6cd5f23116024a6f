import numpy as np
import pytest
from support import films
from support.saved_buffers import CAPACITY, FIELDS, OPTIONS, assert_same, contents, play

import shmreplay as sr
from shmreplay.checkpoint import contents as members
from shmreplay.kernels.layout import HEAD


@pytest.fixture
def played(make_buffer):
    return play(make_buffer(CAPACITY, FIELDS, **OPTIONS))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.npz"


def reloaded(buffer, path, **options):
    buffer.save(path)
    return sr.ReplayBuffer.load(path, **options)


@pytest.mark.parametrize("adds", [0, 3, 4, 6])
@pytest.mark.parametrize("priority", [sr.Proportional(1, eps=0), sr.Rank()])
def test_ring_at_any_fill_loads_takes_more_rows_and_saves_again(make_buffer, path, adds, priority):
    buffer = make_buffer(4, {"x": sr.Field()}, priority=priority)
    for x in range(adds):
        buffer.add(x=x, priority=x + 1)

    loaded = reloaded(buffer, path)
    assert loaded.latest()["x"].tolist() == list(range(adds))[-4:]
    assert loaded.add(x=adds, priority=adds + 1) == adds
    again = reloaded(loaded, path)

    kept = list(range(adds + 1))[-4:]
    assert again.ids().tolist() == again.latest()["x"].tolist() == kept
    assert again.priorities(kept).tolist() == [x + 1 for x in kept]
    assert set(again.sample(2000)["x"]) == set(kept)


@pytest.mark.parametrize("member_bytes", [1, 500, members.MEMBER_BYTES])
def test_everything_comes_back_however_the_file_is_split(played, path, monkeypatch, member_bytes):
    monkeypatch.setattr(members, "MEMBER_BYTES", member_bytes)
    played.sample(7)

    assert_same(reloaded(played, path), played)


@pytest.mark.parametrize("capacity", [300, 40, 5000])
@pytest.mark.parametrize("member_bytes", [1, members.MEMBER_BYTES])
def test_compressed_frames_stay_packed_and_load_into_any_capacity(
    make_buffer, path, monkeypatch, capacity, member_bytes
):
    monkeypatch.setattr(members, "MEMBER_BYTES", member_bytes)
    film = films.game(250, envs=2)
    buffer = films.record(make_buffer(300, films.screens()), film)

    loaded = reloaded(buffer, path, capacity=capacity)

    assert path.stat().st_size < 300 * 84 * 84 / 8 and len(loaded) == min(capacity, 300)
    films.assert_holds_the_end_of(loaded, film)
    noise = films.noise(20, envs=2)  # Takes every segment that the loaded rows do not need.
    kept = films.record(loaded, noise).latest().take(slice(None, -32))
    assert np.array_equal(kept["obs"], buffer.get(kept.ids)["obs"])


def test_finished_episodes_come_back_and_open_ones_stay_open(played, path):
    def episodes(buffer):
        ids = buffer.sample_sequences(500, buffer.capacity, by="episode").ids
        return {tuple(row[row >= 0]) for row in ids}

    loaded = reloaded(played, path)
    last = loaded.ids()[-2:]
    assert episodes(loaded) == episodes(played) != set()

    play(loaded, 2)
    assert loaded.get(last, n_step=3, gamma=1).steps.tolist() == [1, 1]


def test_new_row_inherits_the_largest_priority_ever_given(make_buffer, path):
    buffer = make_buffer(2, {"x": sr.Field()}, priority=sr.Proportional())
    buffer.extend(x=[0, 1, 2], priority=[50, 1, 1])

    loaded = reloaded(buffer, path)

    assert loaded.priorities(loaded.add(x=3)) == 50


@pytest.mark.parametrize("capacity", [1, 7, 1000])
def test_another_capacity_keeps_the_newest_rows(played, path, capacity):
    loaded = reloaded(played, path, capacity=capacity)

    assert (loaded.capacity, len(loaded)) == (capacity, min(capacity, CAPACITY))
    np.testing.assert_equal(contents(loaded), contents(played, capacity))


def test_smaller_ring_keeps_rows_that_share_a_much_older_frame(make_buffer, path):
    buffer = make_buffer(20_000, {"obs": sr.Frames(1, "int32")})
    writer = buffer.writer(2, autoreset=None)
    for step in range(450):
        writer.add(obs=[-1, step])

    loaded = reloaded(buffer, path, capacity=10)

    np.testing.assert_array_equal(loaded.latest()["obs"], buffer.latest(10)["obs"])


@pytest.mark.parametrize("capacity", [1, 90, 500, 1000, 5000])
@pytest.mark.parametrize("saved_capacity", [1000, 10_000])
def test_any_capacity_keeps_every_row_that_fits(make_buffer, path, saved_capacity, capacity):
    fields = {
        "obs": sr.Frames(4, "int32", stack=4),
        "wide": sr.Frames((2, 75), "int32", stack=2),
        "packed": sr.Frames(4, "int32", stack=2, compress=True),
    }
    numbers = np.arange(4 * 3000).reshape(-1, 4)
    values = {"obs": numbers, "wide": numbers[:, :2, None].repeat(75, axis=2), "packed": numbers}
    saved = make_buffer(saved_capacity, fields)
    saved.extend({name: value[:1000] for name, value in values.items()})

    loaded = reloaded(saved, path, capacity=capacity)

    for end in range(1000, 3001, 500):  # Loaded frames stay while new ones come.
        expected = {name: value[max(end - capacity, 0) : end] for name, value in values.items()}
        np.testing.assert_equal(dict(loaded.latest()), expected)
        assert len(loaded) == min(capacity, end)
        loaded.extend({name: value[end : end + 500] for name, value in values.items()})


def test_ids_without_a_row_after_the_last_take_no_capacity(make_buffer, path):
    buffer = make_buffer(100, {"x": sr.Field()})
    buffer.extend(x=np.arange(10))
    buffer._handle.store().control[HEAD] += 5

    assert reloaded(buffer, path, capacity=10).latest()["x"].tolist() == list(range(10))


def test_len_leaves_out_each_gap_for_as_long_as_it_is_in_the_ring(make_buffer, path):
    buffer = make_buffer(20, {"x": sr.Field()})
    for _ in range(4):
        buffer.extend(x=np.arange(3))
        buffer._handle.store().control[HEAD] += 2
    loaded = reloaded(buffer, path)

    for _ in range(22):
        assert len(loaded) == len(loaded.ids())
        loaded.add(x=0)


def test_large_ids_and_the_gaps_between_them_are_kept(make_buffer, path):
    buffer = make_buffer(10, {"x": sr.Field()}, priority=sr.Proportional())
    control = buffer._handle.store().control
    control[HEAD] = 2**40
    first = buffer.add(x=1)
    control[HEAD] += 3  # Taken by a writer that was then killed.
    second = buffer.add(x=2)

    loaded = reloaded(buffer, path)

    assert len(loaded) == 2
    assert loaded.ids().tolist() == [first, second] == [2**40, 2**40 + 4]
    assert loaded.update_priorities([first, second], [3, 4]) == 2


def test_cleared_rows_stay_gone(played, path):
    played.clear()

    assert_same(reloaded(play(played, 2), path), played)


def test_numpy_opens_the_file_and_finds_each_frame_once(played, path, monkeypatch):
    monkeypatch.setattr(members, "MEMBER_BYTES", 500)
    played.save(path)

    with np.load(path, allow_pickle=False) as file:
        arrays = dict(file)
    rows = np.concatenate([array for name, array in arrays.items() if name.startswith("rows")])
    frames = np.concatenate([array for name, array in arrays.items() if "frames" in name])

    np.testing.assert_array_equal(rows["field2"], played.latest()["action"])
    assert len(frames) == len(np.unique(frames["bytes"], axis=0)) == CAPACITY + 2 * 4


def test_load_takes_a_name_a_place_and_a_seed(played, path, tmp_path):
    options = {"name": "kept", "directory": tmp_path / "blocks", "persist": True, "seed": 3}
    with reloaded(played, path, **options) as loaded:
        drawn = loaded.sample(20).ids
        with pytest.raises(FileExistsError):
            sr.ReplayBuffer.load(path, **options)

    with sr.ReplayBuffer.attach("kept", directory=tmp_path / "blocks", seed=3) as attached:
        np.testing.assert_array_equal(attached.sample(20).ids, drawn)


def test_progress_bars_show_only_on_request(played, path, capsys):
    reloaded(played, path)
    assert capsys.readouterr().err == ""

    played.save(path, progress=True)
    sr.ReplayBuffer.load(path, progress=True)

    shown = capsys.readouterr().err
    assert "saving: 100%" in shown
    assert "loading: 100%" in shown


def test_saving_through_a_symlink_replaces_its_target_and_keeps_the_mode(played, path, tmp_path):
    path.write_bytes(b"old")
    path.chmod(0o640)
    (link := tmp_path / "latest.npz").symlink_to(path)

    played.save(link)

    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert_same(sr.ReplayBuffer.load(path), played)


def test_bad_paths_and_capacities_are_refused(played, path, tmp_path):
    with pytest.raises(IsADirectoryError):
        played.save(tmp_path)
    with pytest.raises(IsADirectoryError):
        played.save(f"{tmp_path}/new/")
    with pytest.raises(FileNotFoundError, match="Create it"):
        played.save(tmp_path / "missing" / "buffer.npz")
    with pytest.raises(FileNotFoundError):
        sr.ReplayBuffer.load(path)
    with pytest.raises(ValueError, match="capacity"):
        reloaded(played, path, capacity=0)


def test_capacity_below_the_saved_rate_limit_names_a_remedy(make_buffer, path):
    buffer = make_buffer(100, {"x": sr.Field()}, rate_limit=sr.RateLimit(1, min_size=50))

    with pytest.raises(ValueError, match=r"min_size=50.*rate_limit="):
        reloaded(buffer, path, capacity=10)


@pytest.mark.parametrize("limit", [None, sr.RateLimit(3, min_size=5)])
def test_load_takes_another_rate_limit(make_buffer, path, limit):
    buffer = make_buffer(100, {"x": sr.Field()}, rate_limit=sr.RateLimit(1, min_size=50))
    buffer.extend(x=np.arange(20))

    loaded = reloaded(buffer, path, capacity=10, rate_limit=limit)

    assert loaded.stats()["rate_limit"] == (limit and vars(limit))
    assert loaded.sample(4)["x"].min() >= 10
    with pytest.raises(ValueError, match="rate_limit"):
        reloaded(buffer, path, rate_limit="none")
