"""Checkpoints and persistent buffers of every format version open, and go on working."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from support.saved_buffers import CAPACITY, FIELDS, FIELDS_V2, OPTIONS, assert_same, contents, play

import shmreplay as sr
from shmreplay.memory import header

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(params=header.LAYOUT_VERSIONS)
def version(request):
    return request.param


@pytest.fixture
def played(make_buffer, version):
    return play(make_buffer(CAPACITY, {1: FIELDS, 2: FIELDS_V2}[version], **OPTIONS))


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


def test_a_buffer_gets_the_oldest_version_that_can_hold_it(played, version, tmp_path):
    played.save(tmp_path / "saved.npz")

    block = Path(f"/dev/shm/shmreplay.{played.name}").read_bytes()
    assert block[8:12] == version.to_bytes(4, "little")
    with (
        np.load(tmp_path / "saved.npz") as now,
        np.load(FIXTURES / f"checkpoint-v{version}.npz") as then,
    ):
        assert now.zip.comment[:-8] == then.zip.comment[:-8]
        assert {name: now[name].dtype for name in now} == {name: then[name].dtype for name in then}
        assert now["manifest"].tobytes() == then["manifest"].tobytes()
