"""What all commands have in common."""

import sys

import numpy as np
import pytest
from support.cli_output import lines

import shmreplay as sr
from shmreplay.cli import main


def test_an_empty_directory_is_not_an_error(run):
    assert "no blocks" in run("ls")
    assert "no dead blocks" in run("clean")


@pytest.mark.parametrize("command", ["ls", "clean", "top"])
def test_a_missing_directory_is_an_error(run, folder, command):
    folder.rmdir()
    assert str(folder) in run(command, status=1)


@pytest.mark.parametrize("command", ["ls", "info it", "top -n 1 -i 0.01", "show it", "save it f"])
def test_looking_changes_no_byte_and_waits_for_no_rate_limit(run, make, folder, command):
    buffer = make("it", priority=sr.Proportional(), rate_limit=sr.RateLimit(1, min_size=20))
    buffer.add(obs=np.ones((2, 6, 8)), reward=1, done=False)
    before = (folder / "shmreplay.it").read_bytes()

    run(*command.split())

    assert (folder / "shmreplay.it").read_bytes() == before


@pytest.mark.parametrize("command", ["info {}", "top {}", "show {}", "save {} file", "rm {}"])
def test_an_unknown_name_is_one_line_of_error(run, command):
    (line,) = lines(run(*command.format("absent").split(), status=1))
    assert line.startswith("shmreplay: no ")
    assert "'absent'" in line


@pytest.mark.parametrize("command", ["info", "top", "show"])
def test_a_block_that_cannot_be_read_is_explained(run, every_state, command):
    reasons = {"cut": "damaged", "newer": "version 99", "link": "symlink", "killed": "creator"}
    for name, reason in reasons.items():
        assert reason in run(command, name, status=1)


@pytest.mark.parametrize(
    "command", ["nonsense", "rm", "top -i 0", "top -i nan", "top -n 0", "show game --rows 0"]
)
def test_bad_arguments_print_the_usage(run, capsys, command):
    with pytest.raises(SystemExit, match="2"):
        run(*command.split())
    assert "usage: shmreplay" in capsys.readouterr().err


def test_only_the_commands_that_draw_need_the_extra(run, buffer, monkeypatch):
    for library in ("rich", "matplotlib"):
        monkeypatch.setitem(sys.modules, library, None)

    for command in ("ls", "info game", "top", "show game"):
        assert "shmreplay[cli]" in run(*command.split(), status=1)
    for command in ("info game --json", "save game file", "clean", "rm -f game"):
        run(*command.split())


def test_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])

    assert capsys.readouterr().out == f"shmreplay {sr.__version__}\n"
