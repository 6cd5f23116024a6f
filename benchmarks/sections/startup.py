"""From a worker's launch to its first row, and whether a new schema compiles anything."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import shmreplay as sr
from benchmarks import tapes
from benchmarks.libraries.ours import fields_of
from benchmarks.run import Run

WARM_STARTS = 5
ROOT = Path(__file__).parents[2]

OTHER_FIELDS = {
    "obs": {"camera": sr.Frames((24, 24, 3), stack=3, axis=-1), "joints": sr.Field(7, "float64")},
    "action": sr.Field((), "int16"),
    "reward": sr.Field(2, "float16"),
    "done": sr.Field((), "uint8"),
}


def measure(run: Run) -> None:
    fields = fields_of(tapes.small(run.sizes.small_steps))
    with (
        tempfile.TemporaryDirectory() as cache,
        sr.ReplayBuffer(run.sizes.small_rows, fields, priority=sr.Proportional()) as buffer,
        sr.ReplayBuffer(1000, OTHER_FIELDS, priority=sr.Proportional()) as other,
    ):
        cold, compiled = _launch(cache, buffer.name, "learn")
        if not compiled:
            raise RuntimeError("the cold start compiled nothing, so its cache was not empty")
        warm = [_launch(cache, buffer.name)[0] for _ in range(min(WARM_STARTS, run.sizes.rounds))]
        _, compiled = _launch(cache, other.name, "learn")
    run.record("launch to first row, warm Numba cache", "s", warm, limit=1.5)
    run.record("launch to first row, cold Numba cache", "s", [cold], limit=15)
    run.record("add, sample and update on a new schema", "functions compiled", [compiled], limit=0)


def _launch(cache: str, *arguments: str) -> tuple[float, int]:
    """The seconds until a new interpreter has added a row, and the functions that it compiled."""
    command = [sys.executable, "-m", "benchmarks.first_row", *arguments]
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    start = perf_counter()
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE) as worker:
        assert worker.stdout is not None
        worker.stdout.readline()
        seconds = perf_counter() - start
        compiled = worker.stdout.read()
    if worker.returncode:
        raise subprocess.CalledProcessError(worker.returncode, command)
    return seconds, int(compiled)
