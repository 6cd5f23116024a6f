"""However a data set was saved, it gives the same rows or an error that names the cause."""

import functools
import os
import sys
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from support.flat_data import assert_holds, flat_data, naive_episodes, write_hdf5, write_npz

import shmreplay as sr
from shmreplay.integrations import d4rl
from shmreplay.integrations.d4rl import from_d4rl

pytestmark = pytest.mark.filterwarnings("error")

DATA = flat_data()
EPISODES, _ = naive_episodes(DATA)
WRITERS = {
    "hdf5": write_hdf5,
    "gzip": functools.partial(write_hdf5, compression="gzip", chunks=True),
    "npz": write_npz,
    "deflated": functools.partial(write_npz, save=np.savez_compressed),
}
FORMS = {
    "float32": lambda array: array.astype(np.float32),
    "float64": lambda array: array.astype(np.float64),
    "big_endian": lambda array: array.astype(">f4"),
    "fortran": np.asfortranarray,
    "columns": lambda array: array.reshape(len(array), -1),
    "integer_flags": lambda array: array.astype(np.uint8) * 255 if array.dtype == bool else array,
}


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    return functools.partial(WRITERS[request.param], tmp_path / "data")


@pytest.fixture
def tiny_pieces(monkeypatch):
    monkeypatch.setattr(d4rl, "PIECE_BYTES", 260)


def assert_reads_as_clean(source):
    with from_d4rl(source) as buffer:
        assert_holds(buffer, EPISODES)


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("this was unpickled",)


@pytest.mark.parametrize("form", FORMS)
def test_any_dtype_and_order_in_a_file_gives_the_same_rows(write, tiny_pieces, form):
    assert_reads_as_clean(write({name: FORMS[form](array) for name, array in DATA.items()}))


@pytest.mark.parametrize(
    "convert",
    [
        *FORMS.values(),
        np.ndarray.tolist,
        list,
        tuple,
        lambda array: array.astype(object),
        lambda array: array[::-1].copy()[::-1],
        lambda array: np.broadcast_to(array, array.shape),
        torch.tensor,
        lambda array: torch.tensor(array, dtype=torch.bfloat16, requires_grad=True),
        lambda array: list(torch.tensor(array)),
    ],
)
def test_arrays_lists_and_tensors_in_a_mapping_give_the_same_rows(tiny_pieces, convert):
    assert_reads_as_clean({name: convert(array) for name, array in DATA.items()})


def test_extra_members_are_never_read(tmp_path):
    path = write_hdf5(tmp_path / "data.h5", DATA | {"infos": {"goal": np.zeros(5)}, "version": "1"})
    with h5py.File(path, "a") as file:
        file["infos/loop"], file["dangling"] = file["infos"], h5py.SoftLink("/nowhere")
    assert_reads_as_clean(path)

    path = write_npz(tmp_path / "data.npz", DATA | {"infos": np.array([Bomb()]), "env": "maze"})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("README", "not an array")
    assert_reads_as_clean(path)

    assert_reads_as_clean(DATA | {"metadata/algorithm": b"SAC", 3: [[1], [2, 3]]})


def test_a_needed_member_is_never_unpickled(tmp_path):
    path = write_npz(tmp_path / "data.npz", DATA | {"observations": np.array([Bomb()] * 12)})

    with np.load(path, allow_pickle=True) as opened:
        for source in (path, opened):
            with pytest.raises(sr.SchemaError, match=r"'observations'.*nothing is unpickled"):
                from_d4rl(source)


def test_an_open_file_or_group_is_read_and_stays_open(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "data.h5", {"train": DATA})) as file:
        assert_reads_as_clean(file["train"])
        assert file["train/rewards"][1] == 2
    with np.load(write_npz(tmp_path / "data.npz", DATA)) as file:
        assert_reads_as_clean(file)
        assert file["rewards"][1] == 2
    with pytest.raises(ValueError, match="is closed"):
        from_d4rl(file)


@pytest.mark.parametrize("name", ["data", "data.npz", "data.hdf5", "my data ü.txt"])
def test_the_content_tells_the_format_and_a_tilde_is_the_home(write, tmp_path, monkeypatch, name):
    write(DATA).rename(tmp_path / name)
    monkeypatch.setenv("HOME", str(tmp_path))

    assert_reads_as_clean(f"~/{name}")


def test_a_group_of_observations_is_nested_without_its_text_and_empty_parts(write, tiny_pieces):
    image = np.asfortranarray(np.arange(12 * 6, dtype=np.uint8).reshape(12, 2, 3))
    parts = {"state": DATA["observations"], "camera": {"left": image}}
    odd = {"mission": np.array([b"go"] * 12), "nothing": np.zeros((12, 0))}
    path = write(DATA | {"observations": parts | odd})
    state = {"state": sr.Field(3)}

    with pytest.warns(UserWarning, match=r"left out \['observations.mission'\]"):
        whole = from_d4rl(path)
    with whole, from_d4rl(path, {"next_obs": state}) as chosen:
        rows = whole.latest()
        assert whole.fields["obs"] == state | {"camera": {"left": sr.Field((2, 3), "uint8")}}
        assert chosen.latest()["next_obs"]["state"].tolist() == rows["next_obs"]["state"].tolist()

    following = [1, 2, 3, 3, 4, 6, 7, 8, 10, 11]
    assert rows["next_obs"]["state"][:, 0].tolist() == following
    assert rows["next_obs"]["camera"]["left"].tolist() == image[following].tolist()


@pytest.mark.parametrize("order", ["C", "F"])
def test_memory_does_not_grow_with_the_file(write, monkeypatch, order):
    monkeypatch.setattr(d4rl, "PIECE_BYTES", 1 << 16)
    observations = np.zeros((2000, 1024), np.float32, order)
    observations[:, 5] = np.arange(2000)
    path = write(flat_data(2000, [1999]) | {"observations": observations})

    tracemalloc.start()
    try:
        with from_d4rl(path, capacity=2) as buffer:
            assert buffer.latest()["obs"][:, 5].tolist() == [1998, 1999]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak < observations.nbytes / 4


def test_a_file_that_is_cut_short_is_named(write):
    path = write(DATA)
    whole = path.read_bytes()

    for length in range(0, len(whole), len(whole) // 23):
        path.write_bytes(whole[:length])
        with pytest.raises(sr.FormatError, match=f"{path}.*(cut short|is empty)"):
            from_d4rl(path)


@pytest.mark.parametrize("kind", ["gzip", "npz", "deflated"])
def test_damage_inside_an_array_is_named_and_leaves_nothing_open(tmp_path, tiny_pieces, kind):
    noise = np.random.default_rng(0).random((12, 4000), np.float32)
    path = WRITERS[kind](tmp_path / "data", DATA | {"observations": noise})
    damaged = bytearray(path.read_bytes())
    damaged[len(damaged) // 2] ^= 0xFF
    path.write_bytes(damaged)

    with pytest.raises(sr.FormatError, match=r"^'observations' of .* cannot be read"):
        from_d4rl(path, directory=tmp_path / "blocks", persist=True)

    assert not os.listdir(tmp_path / "blocks")
    assert path not in [link.resolve() for link in Path("/proc/self/fd").iterdir()]


def test_a_member_that_claims_more_rows_than_it_has_is_refused(tmp_path):
    path = write_npz(tmp_path / "data.npz", {k: v for k, v in DATA.items() if k != "terminals"})
    with zipfile.ZipFile(path, "a") as archive, archive.open("terminals.npy", "w") as member:
        header = {"descr": "|b1", "fortran_order": False, "shape": (10**15,)}
        np.lib.format.write_array_header_1_0(member, header)

    with pytest.raises(sr.FormatError, match=r"'terminals' .* has 0 bytes"):
        from_d4rl(path)


@pytest.mark.parametrize("layout", ["whole", "chunks", "one_chunk_written", "virtual"])
def test_a_small_file_that_declares_many_rows_is_refused_unread(tmp_path, monkeypatch, layout):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        for name in DATA:
            if layout == "virtual":
                parts = h5py.VirtualLayout((10**9,), "f4")
                parts[:] = h5py.VirtualSource("absent.h5", name, (10**9,))
                file.create_virtual_dataset(name, parts)
            else:
                array = file.create_dataset(
                    name, 10**9, "f4", chunks=None if layout == "whole" else (9,)
                )
                if layout == "one_chunk_written":
                    array[:9] = 1
    monkeypatch.setattr(d4rl, "_count", None)

    with pytest.raises(sr.FormatError, match="declares 1,000,000,000 rows"):
        from_d4rl(tmp_path / "data.h5")


def test_flags_that_were_never_written_are_unset(tmp_path):
    data = flat_data(timeouts=())
    path = write_hdf5(tmp_path / "data.h5", {k: v for k, v in data.items() if k != "timeouts"})
    with h5py.File(path, "a") as file:
        file.create_dataset("timeouts", 12, bool)

    with from_d4rl(path) as buffer:
        assert_holds(buffer, naive_episodes(data)[0])


def test_what_is_no_data_set_is_named(tmp_path):
    (tmp_path / "page.hdf5").write_text("<html>Not found</html>")
    np.save(tmp_path / "one.npy", DATA["rewards"])
    torch.save(DATA, tmp_path / "tensors.pt")
    os.mkfifo(tmp_path / "pipe")

    for name, error, message in [
        ("page.hdf5", sr.FormatError, "neither an HDF5 nor an .npz file: it starts with b'<html>"),
        ("one.npy", sr.FormatError, "NUMPY.*pass a mapping"),
        ("tensors.pt", sr.SchemaError, "Its keys are .*data.pkl"),
        ("pipe", sr.FormatError, "not a regular file"),
        ("", sr.FormatError, "not a regular file"),
        ("absent", FileNotFoundError, "absent"),
    ]:
        with pytest.raises(error, match=message):
            from_d4rl(tmp_path / name)


def test_only_hdf5_needs_h5py(tmp_path, monkeypatch):
    paths = write_npz(tmp_path / "data.npz", DATA), write_hdf5(tmp_path / "data.h5", DATA)
    monkeypatch.setitem(sys.modules, "h5py", None)

    assert_reads_as_clean(paths[0])
    with pytest.raises(ImportError, match=r"shmreplay\[d4rl\]"):
        from_d4rl(paths[1])
