"""The Atari example is stopped, killed and resumed, as a long run would be."""

import contextlib
import csv
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import examples
from support.processes import PATIENCE, python, wait_until

import shmreplay as sr

pytestmark = examples.warnings_are_errors

SMALL = ["--min-size=200", "--batch-size=8"]
SAVED = [*SMALL, "--checkpoint=run.pt", "--curve=curve"]
AS_IT_IS = [sys.executable, examples.EXAMPLES / "atari_apex.py"]
HURRIED = python(
    """
    import functools, sys
    import shmreplay as sr
    sys.path.insert(0, sys.argv[1])
    import atari_apex

    sr.Collectors = functools.partial(sr.Collectors, start_method="fork")
    atari_apex.ENVS, atari_apex.EPSILON = 2, 0.1
    atari_apex.REPORT_SECONDS, atari_apex.MOST_REPORTS = 0.2, 10**6
    atari_apex.main(sys.argv[2:])
    """,
    examples.EXAMPLES,
)


def members_of(session):
    """The live processes of a session: whatever its leader started, orphans included."""
    members = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, _, _, own_session, *_ = (entry / "stat").read_text().rpartition(")")[2].split()
            if int(own_session) == session and state != "Z":
                members.append(int(entry.name))
    return members


def blocks_mapped_by(pid):
    """Found by inode, since a block may be mapped before it has its name."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    inodes = {int(line.split()[4]) for line in lines if "/dev/shm/" in line}
    with os.scandir("/dev/shm") as entries:
        return {Path(entry) for entry in entries if entry.inode() in inodes}


def saved_updates():
    return torch.load("run.pt")["network"]["updates"].item()


def attach():
    return sr.ReplayBuffer.attach(torch.load("run.pt")["buffer"])


def curve():
    with open("curve.csv") as file:
        return [{key: float(cell) for key, cell in line.items()} for line in csv.DictReader(file)]


def assert_holds(buffer, rows):
    found = buffer.get(rows.ids)
    for name in rows:
        np.testing.assert_array_equal(found[name], rows[name])


@pytest.fixture
def script(monkeypatch, tmp_path):
    """The example, to run in this process."""
    examples.fork_collectors(monkeypatch)
    with examples.importer(monkeypatch, tmp_path) as load:
        script = load("atari_apex")
        monkeypatch.setattr(script, "ENVS", 2)  # Each is slow to start.
        monkeypatch.setattr(script, "EPSILON", 0.1)
        yield script
    with contextlib.suppress(FileNotFoundError), attach() as left:
        left.unlink()


@pytest.fixture
def start(script, tmp_path):
    """Starts the example as a terminal would, and waits for its first line of progress."""
    started = []

    def start(command, *arguments):
        log = tmp_path / f"{len(started)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [*command, "--seconds=600", "--collectors=1", *arguments],
                stdout=file,
                stderr=file,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        started.append(process)
        wait_until(lambda: "%" in log.read_text() or process.poll() is not None)  # The fill.
        assert process.poll() is None, log.read_text()
        return process, log

    yield start
    for process in started:
        process.terminate()
        process.wait(PATIENCE)


def test_ctrl_c_leaves_only_the_curve(start):
    process, log = start(AS_IT_IS, *SMALL, "--curve=curve")
    blocks = blocks_mapped_by(process.pid)
    assert len(blocks) == 2 and len(members_of(process.pid)) > 1

    os.killpg(process.pid, signal.SIGINT)

    assert process.wait(PATIENCE) == 0
    wait_until(lambda: not members_of(process.pid))
    assert not any(block.exists() for block in blocks)
    examples.assert_untroubled(log.read_text())
    assert curve()[0]["MB"] < 50  # Plain frames would take 790.
    assert Path("curve.png").read_bytes().startswith(b"\x89PNG")
    assert sorted(os.listdir()) == ["0.log", "curve.csv", "curve.png"]


def test_rows_outlive_a_kill_and_sigterm_and_move_to_each_new_capacity(start, script, capsys):
    killed, _ = start(HURRIED, *SAVED, "--capacity=50000")
    wait_until(saved_updates)
    with pytest.raises(SystemExit, match=f"in use.*{killed.pid}"):
        script.main(SAVED)
    killed.kill()
    wait_until(lambda: not members_of(killed.pid))
    with attach() as buffer:
        size, rows, updates = len(buffer), buffer.latest(100), saved_updates()

    stopped, log = start(HURRIED, *SAVED, "--capacity=60000")
    assert f"resuming at update {updates:,} with {size:,} of 60,000 rows" in log.read_text()
    with attach() as buffer:
        wait_until(lambda: len(buffer) > size + 100)
        size = len(buffer)
    blocks = blocks_mapped_by(stopped.pid)
    for pid in members_of(stopped.pid):  # As a scheduler does.
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)

    assert stopped.wait(PATIENCE) == 143
    wait_until(lambda: not members_of(stopped.pid))
    assert len(blocks) == 2 and not any(block.exists() for block in blocks)
    examples.assert_untroubled(log.read_text())
    with sr.ReplayBuffer.load("run.pt.npz") as buffer:
        assert len(buffer) >= size
        assert_holds(buffer, rows)
        rows = buffer.latest(20)
    history = [line["updates"] for line in curve()]
    assert history == sorted(history) and updates in history[:-1]
    updates = saved_updates()
    assert updates >= history[-1]

    script.main([*SAVED, "--seconds=0", "--capacity=300"])

    assert f"resuming at update {updates:,} with 300 of 300 rows" in capsys.readouterr().out


def test_a_run_that_ends_on_time_resumes_as_it_was_and_refuses_other_settings(script, capsys):
    script.main([*SAVED, "--seconds=0", "--capacity=4000"])
    with pytest.raises(FileNotFoundError):
        attach()
    with sr.ReplayBuffer.load("run.pt.npz") as buffer:
        size, rows = len(buffer), buffer.latest(100)

    for change, saved in [("--game=boxing", "--game pong"), ("--min-size=9", "--min-size 200")]:
        with pytest.raises(SystemExit, match=f"was made with {saved}"):
            script.main([*SAVED, change])
    script.main([*SAVED, "--seconds=0"])

    assert f"resuming at update 1 with {size:,} of 4,000 rows" in capsys.readouterr().out
    with sr.ReplayBuffer.load("run.pt.npz") as buffer:
        assert_holds(buffer, rows)
    first, second = curve()
    assert (first["updates"], second["updates"]) == (1, 2) and second["steps"] >= size


def test_rows_stay_in_shared_memory_if_they_cannot_be_saved(script):
    os.mkdir("run.pt.npz")

    with pytest.raises((OSError, ValueError), match=r"run\.pt\.npz"):
        script.main([*SAVED, "--seconds=0"])

    with attach() as buffer:
        assert len(buffer) >= 200


def test_actors_set_priorities_before_the_learner_does(script, monkeypatch):
    priorities = []

    def learn(network, target, optimizer, batch):
        with attach() as buffer:
            priorities.extend(buffer.priorities(buffer.ids()))
        return torch.tensor(0.25), np.ones(len(batch.ids))

    monkeypatch.setattr(script, "learn", learn)

    script.main([*SAVED, "--seconds=0", "--capacity=4000"])

    assert len(set(priorities)) > 20
    (line,) = curve()
    assert line["loss"] == 0.25 and line["fill"] >= 200 / 4000


def test_a_stuck_collector_is_restarted(script, monkeypatch):
    collect = script.collect

    def stuck_at_first(collector, *args):
        if not collector.restarts:
            collector.report(score=0.0)
            time.sleep(PATIENCE)
        collect(collector, *args)

    monkeypatch.setattr(script, "collect", stuck_at_first)
    monkeypatch.setattr(script, "STALL_SECONDS", 2)

    with pytest.warns(RuntimeWarning, match="collector 0 stalled"):
        script.main([*SAVED, "--seconds=0", "--collectors=1"])

    assert saved_updates() == 1
