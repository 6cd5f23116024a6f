"""A name or path stays text in all that the commands print."""

import contextlib
import shlex
import shutil

import pytest

import shmreplay as sr
from shmreplay.cli import main


def test_names_are_printed_whole_and_never_as_markup_or_control_characters(run, folder, make):
    name = "[red]:smile:" + "x" * 150
    make(name)
    (folder / "shmreplay.a\x1b[2J").touch()

    listing = run("ls")

    assert name in listing
    assert "\x1b" not in listing


CLEAR = "\x1b[2J"  # A terminal would wipe its screen.


@pytest.fixture
def printed(capsys):
    def printed(*arguments):
        with contextlib.suppress(SystemExit):
            main([*map(str, arguments)])
        return "".join(capsys.readouterr())

    return printed


@pytest.mark.parametrize(
    "command",
    [
        "ls -d {}",
        "ls -d empty{}",
        "ls {}",
        "{}",
        "info {}",
        "info it",
        "info {}/text",
        "info {}/saved",
        "top {}",
        "top -i {}",
        "top absent -d {}",
        "show it --rows 1 -o {}/picture.{}",
        "show it --rows 1 -o {}/picture.png",
        "save it {}/rows",
        "save it absent{}/rows",
        "save it {}",
        "rm {}",
        "rm absent -d {}",
        "rm text -d {}",
        "clean -d {}",
    ],
)
def test_no_command_passes_on_an_escape_code(printed, make, folder, tmp_path, command):
    odd = f"a{CLEAR};b"
    buffer = make("it", {odd: sr.Field()})
    buffer.add({odd: 1})
    for name in (odd, f"empty{odd}"):
        (tmp_path / name).mkdir()
    buffer.save(tmp_path / odd / "saved")
    for name in ("text", "shmreplay.text", f".shmreplay-{odd}.part"):
        (tmp_path / odd / name).write_text("hello")
    shutil.copy(folder / "shmreplay.it", tmp_path / odd / f"shmreplay.{odd}")
    words = [word.replace("{}", odd) for word in command.split()]

    text = printed(*words, *[] if "-d" in words else ["-d", folder])

    assert "\x1b" not in text and "[2J" in text.upper()


@pytest.mark.parametrize("name", ["two  words", "a; touch b", "$(touch b)", "it's", "-f"])
def test_a_name_that_a_shell_would_split_works_and_its_suggested_removal_is_quoted(
    printed, make, folder, name
):
    make(name, {"x": sr.Field()}, persist=True).close()
    with pytest.raises(FileExistsError) as taken:
        make(name)

    for command in (["info"], ["top", "-n", "1", "-i", "0.001"]):
        assert name in printed(*command, "-d", folder, "--", name)
    _, *words = shlex.split(str(taken.value).split("`")[1])
    assert printed(*words) == f"removed {name}\n"
