"""This code beside the first release: what uses nothing new must be no slower and no larger."""

import importlib
import io
import re
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from operator import methodcaller
from pathlib import Path
from time import perf_counter
from types import ModuleType

import shmreplay
from benchmarks import tapes
from benchmarks.libraries.contender import Contender
from benchmarks.libraries.ours import Ours
from benchmarks.libraries.settings import OURS
from benchmarks.run import Run
from benchmarks.sections.atari import add_fresh_steps
from benchmarks.sections.startup import ROOT, fresh_install

COMMIT, NAME = "31590d2", "shmreplay_first_release"
FOLDER = ROOT / "runs" / "release"
NOISE = 1.05

FIRST_USE = """
import {} as sr
buffer = sr.ReplayBuffer(1000, {{"obs": sr.Field(3)}}, priority=sr.Proportional())
buffer.add(obs=[1, 2, 3])
buffer.update_priorities(buffer.sample(2).ids, [1, 2])
"""


def first_release() -> ModuleType:
    """From the history, under another name so that both can be in one process."""
    if not (FOLDER / NAME).exists():
        command = ["git", "archive", f"{COMMIT}:shmreplay"]
        packed = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            archive.extractall(FOLDER / NAME, filter="data")
        for source in (FOLDER / NAME).rglob("*.py"):
            source.write_text(re.sub(r"from shmreplay\b", f"from {NAME}", source.read_text()))
    sys.path.append(str(FOLDER))
    return importlib.import_module(NAME)


def measure(run: Run) -> None:
    try:
        releases = {"now": shmreplay, "0.1.0": first_release()}
    except (OSError, subprocess.CalledProcessError) as error:
        run.results.not_run["the first release"] = f"it needs git and the history ({error})"
        return
    sizes, small = run.sizes, tapes.small(run.sizes.small_steps)
    learning = {f"prioritized sample and update {n}": methodcaller("learn", n) for n in (32, 256)}
    uniform = {
        "uniform sample 256": methodcaller("sample", 256),
        "3-step sample 256": lambda x: iter(
            lambda: x.reader("sample", 256, n_step=3, gamma=0.9), None
        ),
        "add 1 row": Contender.add_rows,
        "add 16 envs": Contender.add_steps,
    }
    atari = {f"prioritized sample and update {n}": methodcaller("learn", n) for n in (32, 512)}
    for name, tape, capacity, prioritized, work in (
        ("small", small, sizes.small_rows, False, uniform),
        ("small", small, sizes.small_rows, True, learning),
        (
            "Atari",
            tapes.pong(sizes.pong_steps),
            sizes.atari_rows,
            True,
            atari | {"add 16 envs": add_fresh_steps},
        ),
    ):
        now, then = (Ours(tape, capacity, prioritized, sr=sr) for sr in releases.values())
        with closing(now), closing(then):
            grown = now.buffer.nbytes - then.buffer.nbytes
            run.record(f"beside the release, {name}", "bytes more", [grown], limit=0)
            for what, calls in work.items():
                ways = dict(zip(releases, (calls(now), calls(then)), strict=True))
                run.hold_cost(*run.measure_ours(f"beside the release, {name}, {what}", ways), NOISE)
    turns = {(OURS, name): lambda sr=sr: _first_use(sr) for name, sr in releases.items()}
    figures = run.measure(
        "a first add, sample and update on an empty Numba cache", turns, "s", rounds=2
    )
    run.hold_cost(*figures, limit=0.5)


def _first_use(release: ModuleType) -> float:
    with tempfile.TemporaryDirectory() as folder:
        environment = fresh_install(Path(folder)) | {"PYTHONPATH": str(FOLDER)}
        command = [sys.executable, "-c", FIRST_USE.format(release.__name__)]
        started = perf_counter()
        subprocess.run(command, cwd=ROOT, env=environment, check=True)
        return perf_counter() - started
