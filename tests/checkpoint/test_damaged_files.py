"""Both parsers, fed damaged files: the answer is `FormatError` or sound data, never a crash."""

import collections
import contextlib
import os
import pickle
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import mutations
from support.saved_buffers import contents

import shmreplay as sr
from shmreplay.memory import header, room

FIXTURES = Path(__file__).parents[1] / "release" / "fixtures"
CHECKPOINT = (FIXTURES / "checkpoint-v1.npz").read_bytes()
MEMBERS = mutations.members_of(CHECKPOINT)
BLOCK = zipfile.Path(FIXTURES / "block-v1.zip", "shmreplay.v1").read_bytes()
PACING = {"samples_per_insert": 2, "min_size": 1, "slack": 1e9, "timeout": 60}


@pytest.fixture(autouse=True)
def no_unpickling_and_no_large_block(monkeypatch):
    def require_room(directory, nbytes, smaller):
        assert nbytes < 1e6, "a damaged file asked for a large block"

    for name in ("load", "loads"):
        monkeypatch.setattr(pickle, name, _refusing_arrays(getattr(pickle, name)))
    monkeypatch.setattr(room, "require_room", require_room)


def _refusing_arrays(unpickle):
    def guarded(*arguments, **options):
        value = unpickle(*arguments, **options)  # Numba's cache is pickled too.
        assert not isinstance(value, np.ndarray), "an array was unpickled"
        return value

    return guarded


@pytest.fixture
def load(tmp_path):
    def load_bytes(data):
        (tmp_path / "damaged.npz").unlink(missing_ok=True)
        (tmp_path / "damaged.npz").write_bytes(data)
        return sr.ReplayBuffer.load(tmp_path / "damaged.npz")

    return load_bytes


@pytest.fixture
def attach(tmp_path):
    def attach_bytes(data):
        (tmp_path / "shmreplay.v1").unlink(missing_ok=True)
        (tmp_path / "shmreplay.v1").touch(0o600)
        (tmp_path / "shmreplay.v1").write_bytes(data)
        return sr.ReplayBuffer.attach("v1", directory=tmp_path)

    return attach_bytes


def assert_usable(buffer):
    """For a file that was changed into another valid one: every kernel can walk it."""
    ids = buffer.ids()
    assert len(buffer) == len(ids)
    rows = buffer.latest()
    stats = buffer.stats()
    unpaced = stats["rate_limit"] == PACING and stats["added"] + stats["sampled"] < 1e6
    if unpaced and len(ids):
        with contextlib.suppress(sr.EmptyError):
            assert np.isin(buffer.sample_sequences(4, 6, burn_in=6).ids, [-1, *ids]).all()
            assert np.isin(buffer.sample_sequences(4, 24, by="episode").ids, [-1, *ids]).all()
        assert len(buffer.extend(rows)) == len(ids)


def fuzz(cases, mutate, open_bytes, check):
    outcomes = collections.Counter()
    for seed in range(cases):
        data = mutate(random.Random(seed))
        try:
            with open_bytes(data) as buffer:
                check(buffer)
            outcomes["opened"] += 1
        except sr.FormatError:
            outcomes["refused"] += 1
        except Exception as error:
            raise AssertionError(f"mutation {seed} raised {error!r}") from error
    print(dict(outcomes))
    return outcomes


def same_as(original):
    expected = contents(original)
    return lambda buffer: np.testing.assert_equal(contents(buffer), expected)


def test_any_change_to_a_checkpoint_is_refused(load):
    def mutate(rng):
        while (data := mutations.in_bytes(rng, CHECKPOINT)) == CHECKPOINT:
            pass
        return data

    assert fuzz(3000, mutate, load, assert_usable) == {"refused": 3000}


def test_changed_bytes_under_a_fitting_checksum_are_refused_or_change_nothing(load):
    def mutate(rng):
        return mutations.with_new_checksum(mutations.in_bytes(rng, CHECKPOINT))

    assert fuzz(1500, mutate, load, same_as(load(CHECKPOINT)))["refused"] > 1000


def test_changed_manifest_is_refused_or_gives_a_sound_buffer(load):
    outcomes = fuzz(1500, lambda rng: mutations.in_manifest(rng, MEMBERS), load, assert_usable)

    assert outcomes["refused"] > 1000


def test_changed_ids_links_and_frame_ids_are_refused_or_give_a_sound_buffer(load):
    outcomes = fuzz(1000, lambda rng: mutations.in_records(rng, MEMBERS), load, assert_usable)

    assert outcomes["refused"] > 500


@pytest.mark.parametrize(
    ("part", "version"), [("manifest", 2), ("rows", 2), ("segments", 2), ("rows", 3)]
)
def test_a_changed_checkpoint_with_compressed_frames_is_refused_or_sound(load, part, version):
    members = mutations.members_of((FIXTURES / f"checkpoint-v{version}.npz").read_bytes())
    mutate = {
        "manifest": mutations.in_manifest,
        "rows": mutations.in_records,
        "segments": mutations.in_segments,
    }[part]

    outcomes = fuzz(400, lambda rng: mutate(rng, members, version), load, assert_usable)

    assert outcomes["refused"] > 40 and outcomes["opened"] > 10


def test_changed_header_bytes_are_refused_or_change_nothing(attach):
    used = len(BLOCK[: header.PAGE].rstrip(b"\0"))

    def mutate(rng):
        end = rng.choice([28, used])
        return mutations.in_bytes(rng, BLOCK[:end]) + BLOCK[end:]

    assert fuzz(2000, mutate, attach, same_as(attach(BLOCK)))["refused"] > 1500


def test_changed_settings_in_a_header_are_refused_or_give_a_sound_buffer(attach):
    def mutate(rng):
        return mutations.in_header_json(rng, BLOCK) + BLOCK[header.PAGE :]

    def read_all(buffer):
        assert np.isin(buffer.latest().ids, buffer.ids()).all()

    assert fuzz(1500, mutate, attach, read_all)["refused"] > 1000


def test_newer_checkpoint_is_refused_with_both_versions(load):
    with pytest.raises(sr.FormatError, match=r"version 4 .* up to 3\. Upgrade"):
        load(mutations.packed(MEMBERS, version=4))


def test_pickled_or_compressed_members_are_refused(load):
    with pytest.raises(sr.FormatError):
        load(mutations.packed({**MEMBERS, "manifest": np.array([{}], dtype=object)}))
    with pytest.raises(sr.FormatError, match="compressed"):
        load(mutations.packed(MEMBERS, compression=zipfile.ZIP_DEFLATED))


def test_other_kinds_of_file_are_refused(tmp_path):
    np.savez(tmp_path / "plain.npz", x=np.zeros(3))
    (tmp_path / "empty").touch()
    os.mkfifo(tmp_path / "pipe")

    for name in ("plain.npz", "empty", "pipe"):
        with pytest.raises(sr.FormatError):
            sr.ReplayBuffer.load(tmp_path / name)
