"""`shmreplay save`."""

import json
import os
import re
import threading

import numpy as np
import pytest
from support.cli_output import lines
from support.processes import PATIENCE, wait_until

import shmreplay as sr
from shmreplay.checkpoint import archive
from shmreplay.cli import main
from shmreplay.store import holds, scan


def test_save_writes_a_checkpoint_that_loads_and_that_info_describes(run, buffer):
    assert run("save", "game", "rows.npz") == "saved 10 rows to rows.npz\n"

    with sr.ReplayBuffer.load("rows.npz") as loaded:
        np.testing.assert_equal(dict(loaded.latest()), dict(buffer.latest()))
        assert loaded.priorities(loaded.ids()).tolist() == list(range(1, 11))
    described, stats = json.loads(run("info", "rows.npz", "--json")), buffer.stats()
    for key in ("size", "capacity", "added", "sampled", "episodes", "breaks", "priority"):
        assert described[key] == stats[key]
    assert {"size 10 (50.0% full)", "done () bool"} <= set(lines(run("info", "./rows.npz")))


@pytest.fixture
def overtaken(make, monkeypatch):
    """A full buffer whose writer sets out on most of a lap once a save has its first row."""
    buffer = make("it", {"x": sr.Field((), int)}, 100)
    buffer.extend(x=np.arange(100))
    writer = threading.Thread(target=buffer.extend, args=({"x": np.arange(100, 180)},))
    add = archive.Draft.add

    def add_and_write(*arguments):
        if writer.ident is None:
            writer.start()
            wait_until(
                lambda: (
                    holds.first_held(buffer._handle.store()) is not None or not writer.is_alive()
                )
            )
            writer.join(0.1)  # Under a hold it cannot finish.
        add(*arguments)

    monkeypatch.setattr(scan, "PIECE_ROWS", 1)
    monkeypatch.setattr(archive.Draft, "add", add_and_write)
    yield buffer
    writer.join(PATIENCE)


@pytest.mark.parametrize("flags", [[], ["--hold"]])
def test_save_keeps_the_rows_that_a_writer_would_overwrite(run, overtaken, flags):
    assert run("save", "it", "rows.npz", *flags) == "saved 100 rows to rows.npz\n"

    with sr.ReplayBuffer.load("rows.npz") as loaded:
        assert loaded.latest()["x"].tolist() == list(range(100))
    wait_until(lambda: overtaken.stats()["added"] == 180)


def test_a_save_without_a_hold_that_is_overtaken_names_the_flag(folder, overtaken, capsys):
    assert main(["save", "it", "rows.npz", "-d", str(folder), "--no-hold"]) == 1

    assert re.search("all but 20 of 100 rows.*--no-hold", capsys.readouterr().err)
    assert not os.path.exists("rows.npz")
