"""Checkpoints and persistent buffers of every format version open, and go on working."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from support.saved_buffers import (
    CAPACITY,
    CROWDED,
    CROWDED_CAPACITY,
    FIELDS,
    FIELDS_V2,
    FIELDS_V3,
    OPTIONS,
    assert_same,
    contents,
    play,
    unshared,
)

import shmreplay as sr
from shmreplay.memory import header
from shmreplay.store.store import Store

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(params=header.LAYOUT_VERSIONS)
def version(request):
    return request.param


@pytest.fixture
def played(make_buffer, version):
    return play(make_buffer(CAPACITY, {1: FIELDS, 2: FIELDS_V2, 3: FIELDS_V3}[version], **OPTIONS))


def test_a_checkpoint_loads(played, version):
    assert_same(sr.ReplayBuffer.load(FIXTURES / f"checkpoint-v{version}.npz"), played)


def test_a_persistent_block_opens_and_goes_on(played, version, tmp_path):
    with zipfile.ZipFile(FIXTURES / f"block-v{version}.zip") as packed:
        packed.extractall(tmp_path)
    (tmp_path / f"shmreplay.v{version}").chmod(0o600)

    with sr.ReplayBuffer.attach(f"v{version}", directory=tmp_path) as old:
        assert_same(old, played)
        assert set(old.sample(5000).ids) == set(played.ids())
        np.testing.assert_equal(contents(play(old, 5)), contents(play(played, 5)))


@pytest.mark.parametrize("name", CROWDED)
@pytest.mark.parametrize("way", ["block", "checkpoint"])
def test_stored_frames_are_joined_by_more_than_they_had_room_for(name, way, tmp_path):
    with zipfile.ZipFile(FIXTURES / "crowded.zip") as packed:
        packed.extractall(tmp_path)
    (tmp_path / f"shmreplay.{name}").chmod(0o600)
    fields, stored = CROWDED[name], 150 if name.startswith("v3") else 90

    def assert_holds(buffer, start, stop):
        np.testing.assert_equal(dict(buffer.latest()), unshared(fields, start, stop))

    def opened():
        return sr.ReplayBuffer.attach(name, directory=tmp_path)

    with opened() if way == "block" else sr.ReplayBuffer.load(tmp_path / f"{name}.npz") as old:
        assert_holds(old, 0, stored)
        old.extend(unshared(fields, stored, 700))
        assert_holds(old, 700 - CROWDED_CAPACITY, 700)
        old.save(tmp_path / "again.npz")

    assert_holds(sr.ReplayBuffer.load(tmp_path / "again.npz"), 700 - CROWDED_CAPACITY, 700)
    if way == "block":
        with opened() as reopened:
            assert_holds(reopened, 700 - CROWDED_CAPACITY, 700)


def test_an_old_block_whose_segments_are_too_small_for_its_plain_frames_says_so(tmp_path):
    fields = {"obs": sr.Frames((2, 2000), "int32", stack=2), "x": sr.Frames(1, compress=True)}
    obs = np.arange(400).reshape(200, 2, 1).repeat(2000, axis=2)
    with sr.ReplayBuffer(400, fields) as new:
        settings = new._handle.store().settings
        store = Store.create(settings, version=2, directory=tmp_path, name="old")
        with sr.ReplayBuffer.attach("old", directory=tmp_path) as old:
            old.extend(obs=obs, x=np.zeros(200))
            with pytest.raises(sr.ReplayError, match="extend_from"):
                old.extend(obs=obs, x=np.zeros(200))

            new.extend_from(old)
            assert len(new) == len(old) == len(old.ids()) == (400 + 192) // 2
        store.close()
        assert np.array_equal(new.latest()["obs"][:200], obs)


@pytest.mark.parametrize(
    ("field", "version"), [(sr.Field(), 1), (sr.Field(mutable=True), 2), (sr.Frames(1), 3)]
)
def test_a_buffer_gets_the_oldest_version_that_can_hold_it(make_buffer, field, version, tmp_path):
    buffer = make_buffer(4, {"x": field})
    buffer.save(tmp_path / "saved.npz")

    block = Path(f"/dev/shm/shmreplay.{buffer.name}").read_bytes()
    assert block[8:12] == version.to_bytes(4, "little")
    with np.load(tmp_path / "saved.npz") as saved:
        assert saved.zip.comment.startswith(b"shmreplay checkpoint %d " % version)


@pytest.mark.parametrize("version", header.LAYOUT_VERSIONS)
def test_a_stored_block_is_saved_as_it_was_then(version, tmp_path):
    with zipfile.ZipFile(FIXTURES / f"block-v{version}.zip") as packed:
        packed.extractall(tmp_path)
    (tmp_path / f"shmreplay.v{version}").chmod(0o600)
    with sr.ReplayBuffer.attach(f"v{version}", directory=tmp_path) as old:
        old.save(tmp_path / "saved.npz")

    with (
        np.load(tmp_path / "saved.npz") as now,
        np.load(FIXTURES / f"checkpoint-v{version}.npz") as then,
    ):
        assert now.zip.comment[:-8] == then.zip.comment[:-8]
        assert {name: now[name].dtype for name in now} == {name: then[name].dtype for name in then}
        assert now["manifest"].tobytes() == then["manifest"].tobytes()
