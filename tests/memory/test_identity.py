"""A block is known by what it is, not by its name or inode; and what a killed creator leaves."""

import os
import shlex
import signal

import pytest
from support.processes import PATIENCE, Child
from support.rows import NUMBER

import shmreplay as sr
from shmreplay.memory import block, files, names


def test_unlink_spares_a_later_block_of_the_same_name_and_inode(make_buffer, tmp_path):
    first = make_buffer(4, NUMBER, name="run", directory=tmp_path)
    first.close()
    make_buffer(4, NUMBER, name="run", directory=tmp_path, persist=True).close()
    first._file = os.stat(
        tmp_path / "shmreplay.run"
    )  # File systems reuse inodes, though not always.

    first.unlink()

    sr.ReplayBuffer.attach("run", directory=tmp_path).close()


@pytest.fixture
def old(make_buffer, unique_name, monkeypatch):
    """A collector's handle of a buffer that has lost its name."""
    monkeypatch.setattr(block, "CHECK_INTERVAL", 0)
    fields, limit = {"x": sr.Field(mutable=True)}, sr.RateLimit(1, slack=4, timeout=PATIENCE)
    with make_buffer(8, fields, name=unique_name, rate_limit=limit):
        attached = sr.ReplayBuffer.attach(unique_name)
    with attached:
        attached.add(x=0)
        yield attached


WRITES = {
    "add": lambda buffer: buffer.add(x=1),
    "extend": lambda buffer: buffer.extend(x=[1]),
    "writer": lambda buffer: buffer.writer(1, autoreset=None).add(x=[1]),
    "update": lambda buffer: buffer.update([0], x=[1]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_go_on_without_a_name_and_raise_once_another_buffer_has_it(old, make_buffer, write):
    write(old)
    rows = len(old)
    make_buffer(8, NUMBER, name=old.name)

    for _ in range(2):
        assert len(old.sample(1).ids) == 1
        with pytest.raises(sr.ReplayError, match=r"belongs to a new buffer.*Attach again"):
            write(old)
    assert len(old) == rows


def test_a_write_that_waits_for_the_old_buffers_learner_raises_too(old, make_buffer):
    old.extend(x=range(7))
    make_buffer(8, NUMBER, name=old.name)

    with pytest.raises(sr.ReplayError, match="belongs to a new buffer"):
        old.add(x=1)


def test_without_unnamed_files_a_killed_creator_leaves_only_what_clean_removes(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)

    def die_creating():
        os.posix_fallocate = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        sr.ReplayBuffer(4, NUMBER, directory=tmp_path)

    with files.unnamed(str(tmp_path), 0o600):
        (in_use,) = tmp_path.iterdir()
        with Child(die_creating) as child:
            child.join()

        assert len(names.remove_dead(tmp_path)) == 1
        assert list(tmp_path.iterdir()) == [in_use]


@pytest.mark.parametrize("name", ["two words", "a; touch b", "$(x)'", "-f"])
def test_a_name_stays_one_word_in_the_suggested_command(make_buffer, tmp_path, name):
    folder = tmp_path / "my runs"
    make_buffer(4, NUMBER, name=name, directory=folder)

    with pytest.raises(FileExistsError) as error:
        make_buffer(4, NUMBER, name=name, directory=folder)

    words = shlex.split(str(error.value).split("`")[1])
    assert sorted(set(words) - {"--"}) == sorted(["shmreplay", "rm", name, "-d", str(folder)])


def test_an_escape_code_in_a_name_never_reaches_the_terminal(make_buffer, tmp_path):
    options = {"name": "run", "directory": tmp_path / "\x1b[2J"}
    buffer = make_buffer(4, {"\x1b[2J": sr.Field()}, **options)
    with pytest.raises(FileExistsError) as taken:
        make_buffer(4, NUMBER, **options)
    with pytest.raises(FileNotFoundError) as missing:
        sr.ReplayBuffer.attach("other", directory=options["directory"])

    assert "\x1b" not in f"{buffer!r} {buffer.latest()!r} {taken.value} {missing.value}"


def test_draws_from_a_disk_read_no_pages_ahead(make_buffer, tmp_path):
    buffer = make_buffer(1000, NUMBER, directory=tmp_path)
    if buffer._handle.store().block.in_memory:
        pytest.skip("the temporary directory is in memory")
    buffer.add(x=1), buffer.sample(1)

    with open("/proc/self/smaps") as file:
        mappings = file.read().split(str(tmp_path))[1:]
    flags = [mapping.partition("VmFlags:")[2].partition("\n")[0].split() for mapping in mappings]
    if os.uname().release == "4.4.0":
        pytest.skip("gVisor does not show the advice")
    assert sorted("rr" in each for each in flags) == [False, True]
