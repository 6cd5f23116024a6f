"""Files under a buffer's name that must be refused, and left exactly as they are."""

import errno
import fcntl
import os

import pytest

import shmreplay as sr
from shmreplay.memory import header

STEP = {"step": sr.Field((), "int64")}


@pytest.fixture
def block(tmp_path):
    """The file of a persistent buffer named `kept`, which nobody has open."""
    with sr.ReplayBuffer(4, STEP, name="kept", persist=True, directory=tmp_path) as buffer:
        buffer.add(step=7)
    return tmp_path / "shmreplay.kept"


def assert_refused_untouched(path, error, message):
    name, directory = path.name.removeprefix("shmreplay."), path.parent
    before = path.read_bytes(), path.lstat().st_ino, path.stat().st_mtime_ns

    with pytest.raises(error, match=message):
        sr.ReplayBuffer.attach(name, directory=directory)
    with pytest.raises(FileExistsError):  # Creating also sweeps the directory for dead blocks.
        sr.ReplayBuffer(4, STEP, name=name, directory=directory)

    assert (path.read_bytes(), path.lstat().st_ino, path.stat().st_mtime_ns) == before


def test_a_block_is_private_to_its_user_who_can_open_it_again(block):
    assert block.stat().st_mode & 0o777 == 0o600
    with sr.ReplayBuffer.attach("kept", directory=block.parent) as buffer:
        assert buffer.latest()["step"].tolist() == [7]


@pytest.mark.parametrize("version", [0, header.LAYOUT_VERSIONS[-1] + 1])
def test_a_persistent_block_of_another_layout_version_is_refused(block, version):
    with block.open("r+b") as file:
        file.seek(len(header.MAGIC))
        file.write(version.to_bytes(4, "little"))

    assert_refused_untouched(block, sr.FormatError, f"layout version {version} .*save")


def test_another_users_block_is_refused(block, monkeypatch):
    user = os.geteuid()
    if user == 0:
        os.chown(block, 54321, -1)
    else:  # Only root can give a file away.
        monkeypatch.setattr(os, "geteuid", lambda: user + 1)

    assert_refused_untouched(block, PermissionError, "another user")


def test_a_block_that_other_users_can_change_is_refused(block):
    block.chmod(0o666)

    assert_refused_untouched(block, PermissionError, "0600")


def test_a_symlink_is_refused_even_to_a_good_block(block):
    link = block.with_name("shmreplay.link")
    link.symlink_to(block)

    assert_refused_untouched(link, PermissionError, "symlink")


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_a_pipe_or_directory_is_refused_without_blocking(tmp_path, make):
    make(tmp_path / "shmreplay.odd")

    with pytest.raises(PermissionError, match="regular file"):
        sr.ReplayBuffer.attach("odd", directory=tmp_path)
    with pytest.raises(FileExistsError):
        sr.ReplayBuffer(4, STEP, name="odd", directory=tmp_path)


def test_open_handles_outlive_a_name_that_the_system_removed(make_buffer, tmp_path):
    """This is what systemd's RemoveIPC does at logout."""
    buffer = make_buffer(4, STEP)
    with sr.ReplayBuffer.attach(buffer.name) as other:
        os.unlink(f"/dev/shm/shmreplay.{buffer.name}")

        other.add(step=7)
        buffer.save(tmp_path / "saved")

    with pytest.raises(FileNotFoundError):
        sr.ReplayBuffer.attach(buffer.name)
    with sr.ReplayBuffer.load(tmp_path / "saved") as loaded:
        assert loaded.latest()["step"].tolist() == [7]


def test_a_system_without_the_needed_locks_is_named(monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    with pytest.raises(OSError, match=r"locks.*gVisor"):
        sr.ReplayBuffer(1, {"x": sr.Field()}, directory=tmp_path)
    assert not list(tmp_path.iterdir())
