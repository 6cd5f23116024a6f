"""Every command is pointed at a temporary directory, so none sees anybody else's blocks."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import shmreplay as sr
from shmreplay.cli import main
from shmreplay.memory.header import MAGIC

FIELDS = {"obs": sr.Frames((2, 6, 8), stack=2), "reward": sr.Field(), "done": sr.Field((), bool)}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for forced_terminal in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(forced_terminal, raising=False)
    (tmp_path / "blocks").mkdir()
    return tmp_path / "blocks"


@pytest.fixture
def run(folder, capsys):
    """Run a command, check its status, and return what it printed on the fitting stream."""

    def run(*arguments, status=0):
        assert main([*arguments, "--directory", str(folder)]) == status
        out, err = capsys.readouterr()
        assert status or not err
        return err if status else out

    return run


@pytest.fixture
def start(folder):
    """Start `python -m shmreplay` in a process of its own."""
    started = []

    def start(*arguments, **options):
        command = [sys.executable, "-m", "shmreplay", *arguments, "-d", folder]
        started.append(subprocess.Popen(command, stderr=subprocess.PIPE, **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def make(make_buffer, folder):
    def make(name, fields=FIELDS, capacity=20, **options):
        return make_buffer(capacity, fields, name=name, directory=folder, **options)

    return make


@pytest.fixture
def buffer(make):
    """Half full. The frames of row i are filled with i and i + 1, and its priority is i + 1."""
    buffer = make("game", priority=sr.Proportional())
    for row in range(10):
        obs = np.broadcast_to(np.array([row, row + 1])[:, None, None], (2, 6, 8))
        buffer.add(obs=obs, reward=row, done=row == 4, priority=row + 1)
    buffer.sample(25)
    return buffer


@pytest.fixture
def every_state(folder, make, buffer):
    make("kept", persist=True).close()
    # Nobody holds a lock on a copy, just as on the block of a killed creator.
    shutil.copy(folder / "shmreplay.game", folder / "shmreplay.killed")
    block = (folder / "shmreplay.kept").read_bytes()
    contents = {"cut": block[:-1], "newer": MAGIC + b"\x63" + block[9:], "text": b"hello"}
    for name, content in contents.items():
        (folder / f"shmreplay.{name}").write_bytes(content)
        (folder / f"shmreplay.{name}").chmod(0o600)
    (folder / "shmreplay.link").symlink_to(folder / "shmreplay.kept")
    (folder / "unrelated").touch()
