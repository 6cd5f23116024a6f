"""Every command is pointed at a temporary directory, so none sees anybody else's blocks."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time

import matplotlib.image
import numpy as np
import pytest

import shmreplay as sr
from shmreplay.cli import blocks, main, monitor, picture
from shmreplay.memory.block import Block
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


def lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def names_in(folder):
    return {file.removeprefix("shmreplay.") for file in os.listdir(folder)}


def read_until(descriptor, wanted):
    seen, deadline = b"", time.monotonic() + 120
    while wanted not in seen:
        assert select.select([descriptor], [], [], max(deadline - time.monotonic(), 0))[0], seen
        seen += (more := os.read(descriptor, 4096))
        assert more, seen
    return seen


def test_ls_gives_each_blocks_state_and_removes_nothing(run, folder, every_state):
    before = names_in(folder)

    listing = lines(run("ls"))

    starts = ["NAME", "cut - damaged", "game buffer live 10 20", "kept buffer persistent 0 20"]
    starts += ["killed buffer dead", "link - foreign", "newer - other version", "text - foreign"]
    assert [line[: len(start)] for line, start in zip(listing, starts, strict=False)] == starts
    assert [line.split()[-1] for line in listing[2:5]] == ["1", "0", "-"]
    assert "layout version 99" in " ".join(listing)
    assert "clean" in listing[-1]
    assert names_in(folder) == before


def test_ls_lists_a_block_that_is_no_buffer_and_top_passes_it_over(run, folder):
    block = Block.create("weights", {}, 8, lambda block: None, name="net", directory=folder)

    assert lines(run("ls"))[1].startswith("net weights live")
    assert "no live buffers" in run("top", "-n", "1", "-i", "0.01")
    assert "weights block" in run("info", block.name, status=1)


def test_names_are_printed_whole_and_never_as_markup_or_control_characters(run, folder, make):
    name = "[red]:smile:" + "x" * 150
    make(name)
    (folder / "shmreplay.a\x1b[2J").touch()

    listing = run("ls")

    assert name in listing
    assert "\x1b" not in listing


def test_an_empty_directory_is_not_an_error(run):
    assert "no blocks" in run("ls")
    assert "no dead blocks" in run("clean")


@pytest.mark.parametrize("command", ["ls", "clean", "top"])
def test_a_missing_directory_is_an_error(run, folder, command):
    folder.rmdir()
    assert str(folder) in run(command, status=1)


def test_info_shows_the_counters_settings_and_fields(run, buffer):
    assert {
        "size 10 (50.0% full)",
        "sampled 25",
        f"pids {os.getpid()}",
        "priority Proportional(alpha=0.6, eps=1e-06, normalize='batch', initial='max_seen')",
        "obs (2, 6, 8) uint8 stack=2, axis=0, spare=0.1",
    } <= set(lines(run("info", "game")))


def test_info_as_json_from_another_process_is_stats(start, buffer):
    process = start("info", "game", "--json", stdout=subprocess.PIPE)
    out, err = process.communicate(timeout=120)

    assert (json.loads(out), err, process.returncode) == (buffer.stats(), b"", 0)


def test_save_writes_a_checkpoint_that_loads_and_that_info_describes(run, buffer):
    assert run("save", "game", "rows.npz") == "saved 10 rows to rows.npz\n"

    with sr.ReplayBuffer.load("rows.npz") as loaded:
        np.testing.assert_equal(dict(loaded.latest()), dict(buffer.latest()))
        assert loaded.priorities(loaded.ids()).tolist() == list(range(1, 11))
    described, stats = json.loads(run("info", "rows.npz", "--json")), buffer.stats()
    for key in ("size", "capacity", "added", "sampled", "episodes", "breaks", "priority"):
        assert described[key] == stats[key]
    assert {"size 10 (50.0% full)", "done () bool"} <= set(lines(run("info", "./rows.npz")))


def test_a_buffer_comes_before_a_file_of_its_name(run, buffer, tmp_path):
    (tmp_path / "game").write_text("no checkpoint")

    assert "handles 1" in lines(run("info", "game"))
    assert "game" in run("info", "./game", status=1)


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


class Clock:
    """Stands in for the time of `top`, and does the next step in place of each sleep."""

    def __init__(self, *steps):
        self._steps, self._now = iter(steps), 0

    def monotonic(self):
        return self._now

    def sleep(self, seconds):
        self._now += seconds
        next(self._steps)()


def test_top_gives_fill_rates_ratio_and_processes(run, make, monkeypatch):
    buffer, _ = make("a", {"x": sr.Field()}), make("unwanted")

    def work():
        buffer.extend(x=np.zeros(10))
        buffer.sample(40)

    monkeypatch.setattr(monitor, "time", Clock(work, lambda: None))
    header = "NAME FILL ROWS IN/s OUT/s RATIO PROCESSES"

    assert lines(run("top", "a", "-n", "2", "-i", "2")) == [
        header,
        f"a 50% 10 5 20 4.00 {os.getpid()}",
        header,
        f"a 50% 10 0 0 4.00 {os.getpid()}",
    ]


def test_top_follows_a_name_that_is_reused_and_then_removed(run, make, monkeypatch):
    made = [make("a", {"x": sr.Field()})]

    def restart():
        made[0].unlink()
        made.append(make("a", {"x": sr.Field()}))
        made[1].add(x=1)

    monkeypatch.setattr(monitor, "time", Clock(restart, lambda: made[1].close()))

    assert lines(run("top", "-n", "2"))[1:] == [f"a 5% 1 - - 0.00 {os.getpid()}", "no live buffers"]


def test_top_redraws_a_terminal_until_ctrl_c_and_restores_the_cursor(start, buffer):
    ours, theirs = os.openpty()
    with open(ours), open(theirs):
        process = start(
            "top",
            "--interval=0.05",
            stdout=theirs,
            env=os.environ | {"TERM": "xterm"},
            # A test run in the background would hand down an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        assert b"game" in read_until(ours, b"\x1b[1A")  # Cursor up.
        process.send_signal(signal.SIGINT)
        read_until(ours, b"\x1b[?25h")
        assert (process.wait(60), process.stderr.read()) == (0, b"")


def test_top_ends_quietly_when_its_reader_leaves(start, buffer):
    process = start("top", "--interval=0.01", stdout=subprocess.PIPE)
    read_until(process.stdout.fileno(), b"game")
    process.stdout.close()

    process.wait(60)
    assert process.stderr.read() == b""


def test_show_writes_a_png_named_after_the_buffer(run, buffer):
    assert run("show", "game", "--rows", "2") == "wrote game.png\n"
    assert matplotlib.image.imread("game.png", format="png").std() > 0.1


def test_the_picture_has_each_captioned_rows_frames_and_all_priorities(buffer):
    *cells, priorities, rewards = picture.draw(buffer, 32).axes

    for row, (older, newer) in enumerate(zip(cells[:10], cells[10:], strict=True)):
        assert older.get_title() == f"id {row}\npriority {row + 1}"
        np.testing.assert_allclose(older.images[0].get_array(), np.full((6, 8), row / 10))
        np.testing.assert_allclose(newer.images[0].get_array(), np.full((6, 8), (row + 1) / 10))
    for histogram, low in ((priorities, 1), (rewards, 0)):
        filled = [bar.get_center()[0] for bar in histogram.patches if bar.get_height() == 1]
        np.testing.assert_allclose(filled, np.arange(10) + low, atol=0.1)


@pytest.mark.parametrize(
    ("field", "images"),
    [
        (sr.Field(4), []),
        (sr.Field((6, 8), bool), [(6, 8)]),
        (sr.Field((6, 8, 3), "uint8"), [(6, 8, 3)]),
        (sr.Frames((6, 8, 4), stack=4, axis=-1), [(6, 8)] * 4),
        (sr.Frames((9, 10, 12), stack=3), [(10, 12, 3)] * 3),
        (sr.Frames((2, 6, 8, 3), stack=2), [(6, 8, 3)] * 2),
        (sr.Field((2, 6, 8, 3)), [(6, 8, 3)] * 2),
    ],
)
def test_the_picture_splits_any_layout_into_images_and_leaves_out_the_twin(make, field, images):
    buffer = make("it", {"obs": {"eye": field}, "next_obs": {"eye": field}})
    buffer.add(obs={"eye": np.ones(field.shape)}, next_obs={"eye": np.zeros(field.shape)})

    drawn = [image for axes in picture.draw(buffer, 1).axes for image in axes.images]

    assert [image.get_array().shape for image in drawn] == images


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("values", "priorities"),
    [([np.nan, np.inf, -np.inf], [0, 0, 0]), ([1e30] * 3, [0, 1e-9, 1e9])],
)
def test_show_copes_with_extreme_values(run, make, values, priorities):
    buffer = make("$it_", {"$x^": sr.Field((5, 5))}, priority=sr.Proportional(eps=0))
    buffer.extend({"$x^": np.multiply.outer(values, np.ones((5, 5)))}, priority=priorities)

    run("show", "$it_", "-o", "picture")

    assert matplotlib.image.imread("picture", format="png").std() > 0


def test_show_says_when_there_is_nothing_to_show(run, make):
    make("empty")
    assert "no rows yet" in run("show", "empty", status=1)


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


def test_only_the_commands_that_draw_need_the_extra(run, buffer, monkeypatch):
    for library in ("rich", "matplotlib"):
        monkeypatch.setitem(sys.modules, library, None)

    for command in ("ls", "info game", "top", "show game"):
        assert "shmreplay[cli]" in run(*command.split(), status=1)
    for command in ("info game --json", "save game file", "clean", "rm -f game"):
        run(*command.split())


@pytest.mark.parametrize("path", ["typo.npz", "runs/typo.npz"])
def test_info_on_a_mistyped_checkpoint_names_both_places_it_looked(run, folder, tmp_path, path):
    error = run("info", path, status=1)

    assert f"is in {folder}" in error
    assert f"no checkpoint is at {tmp_path / path}" in error


def test_top_opens_only_the_buffers_it_was_asked_for(run, make, buffer, monkeypatch):
    make("other")
    opened, examine = set(), blocks.examine
    monkeypatch.setattr(blocks, "examine", lambda name, d: opened.add(name) or examine(name, d))

    assert "other" not in run("top", "game", "-n", "1", "-i", "0.01")
    assert opened == {"game"}


def test_the_rarest_reward_has_a_bar_that_can_be_seen(make):
    buffer = make("sparse", {"reward": sr.Field()}, 600)
    buffer.extend(reward=[0] * 587 + [-1] * 13)

    assert picture.draw(buffer, 1).axes[-1].get_ylim()[0] < 1
