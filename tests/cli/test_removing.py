"""`shmreplay rm` and `shmreplay clean`."""

import os
import signal
import subprocess
import sys

import numpy as np
from support.cli_output import lines, names_in, read_until
from support.processes import Child, shared_array, wait_until

import shmreplay as sr
from shmreplay.memory import files


def test_rm_refuses_a_buffer_in_use_unless_forced(run, folder, buffer):
    assert f"in use by process {os.getpid()}" in run("rm", "game", status=1)
    assert names_in(folder) == {"game"}

    run("rm", "--force", "game")

    assert not names_in(folder)
    assert len(buffer.latest().ids) == 10


def test_rm_waits_for_the_last_handle_of_a_persistent_buffer(run, folder, make):
    make("kept", persist=True).close()
    with sr.ReplayBuffer.attach("kept", directory=folder) as attached:
        writer = attached.writer(1, autoreset=None)
        writer.add(obs=np.zeros((2, 6, 8)), reward=0, done=False)
        assert "in use" in run("rm", "kept", status=1)

    assert run("rm", "kept") == "removed kept\n"


def test_rm_goes_on_after_a_refusal_and_keeps_what_it_does_not_understand(run, folder, every_state):
    errors = run("rm", "newer", "text", "link", "../blocks", "killed", "cut", status=1)

    assert len(lines(errors)) == 4
    assert names_in(folder) == {"game", "kept", "newer", "text", "link", "unrelated"}
    assert "symlink" in run("rm", "-f", "newer", "text", "link", status=1)
    assert names_in(folder) == {"game", "kept", "link", "unrelated"}


def test_clean_removes_dead_blocks_only(run, folder, every_state):
    before = names_in(folder)

    assert run("clean") == "removed killed\n"
    assert names_in(folder) == before - {"killed"}


def test_a_block_is_dead_once_its_creator_is_killed(run, folder):
    creator = f"""
import shmreplay as sr
buffer = sr.ReplayBuffer(4, dict(x=sr.Field()), name="it", directory={str(folder)!r})
input("ready")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", creator], **pipes) as process:
        read_until(process.stdout.fileno(), b"ready")
        assert run("clean") == "no dead blocks\n"
        assert f"in use by process {process.pid}" in run("rm", "it", status=1)
        process.kill()

    assert lines(run("ls"))[1].startswith("it buffer dead")


def test_clean_names_a_half_made_file_once_its_maker_is_killed(run, folder):
    def begin_a_file():
        os.O_TMPFILE = 0  # Opening the folder itself fails as it does without unnamed files.
        with files.unnamed(str(folder), 0o600):
            is_begun[0] = 1
            signal.pause()

    is_begun = shared_array(1)
    with Child(begin_a_file):
        wait_until(is_begun.any)
        assert run("clean") == "no dead blocks\n"
    (draft,) = os.listdir(folder)

    assert run("clean") == f"removed the half-made file {draft}\n"
    assert not os.listdir(folder)
