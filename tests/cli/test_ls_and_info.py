"""`shmreplay ls` and `shmreplay info`."""

import json
import os
import subprocess

import numpy as np
import pytest
from support.cli_output import lines, names_in

import shmreplay as sr
from shmreplay.memory.block import Block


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


def test_a_buffer_comes_before_a_file_of_its_name(run, buffer, tmp_path):
    (tmp_path / "game").write_text("no checkpoint")

    assert "handles 1" in lines(run("info", "game"))
    assert "game" in run("info", "./game", status=1)


@pytest.mark.parametrize("path", ["typo.npz", "runs/typo.npz"])
def test_info_on_a_mistyped_checkpoint_names_both_places_it_looked(run, folder, tmp_path, path):
    error = run("info", path, status=1)

    assert f"is in {folder}" in error
    assert f"no checkpoint is at {tmp_path / path}" in error


def test_info_shows_what_is_compressed_how_well_and_what_is_mutable(run, make):
    screen = sr.Frames((2, 40, 40), stack=2, compress=True)
    buffer = make("it", {"obs": screen, "value": sr.Field(mutable=True)})
    buffer.extend(obs=np.arange(20)[:, None, None, None] * np.eye(1, 3200).reshape(2, 40, 40))
    fields = {
        "obs (2, 40, 40) uint8 stack=2, axis=0, compress=True",
        "value () float32 mutable=True",
    }
    ratio = buffer.stats()["frame_ratio"]

    run("save", "it", "rows.npz")

    assert ratio > 2 and {*fields, f"frame_ratio {ratio:.2f}"} <= set(lines(run("info", "it")))
    assert fields <= set(lines(run("info", "rows.npz")))
