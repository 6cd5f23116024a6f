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

# Without `Frames`, which have kernels of their own.
OTHER_FIELDS = {
    "obs": {"camera": sr.Field((24, 24, 3), "uint8"), "joints": sr.Field(7, "float64")},
    "action": sr.Field((), "int16"),
    "reward": sr.Field(2, "float16"),
    "done": sr.Field((), "uint8"),
}


def measure(run: Run) -> None:
    fields = fields_of(tapes.small(run.sizes.small_steps))
    with (
        tempfile.TemporaryDirectory() as folder,
        sr.ReplayBuffer(run.sizes.small_rows, fields, priority=sr.Proportional()) as buffer,
        sr.ReplayBuffer(1000, OTHER_FIELDS, priority=sr.Proportional()) as other,
    ):
        environment = fresh_install(Path(folder))
        cold, learned, compiled = _launch(environment, buffer.name, "learn")
        if not compiled:
            raise RuntimeError("the cold start compiled nothing, so its cache was not empty")
        starts = min(WARM_STARTS, run.sizes.rounds)
        warm = [_launch(environment, buffer.name)[0] for _ in range(starts)]
        *_, compiled = _launch(environment, other.name, "learn")
    run.record("launch to first row, warm Numba cache", "s", warm, limit=1.5)
    run.record("launch to first row, cold Numba cache", "s", [cold], limit=15)
    run.record("launch to first add, sample and update, cold Numba cache", "s", [learned])
    run.record("add, sample and update on a new schema", "functions compiled", [compiled], limit=0)


def fresh_install(folder: Path) -> dict[str, str]:
    """An environment with an empty Numba cache and with Python's bytecode, as pip leaves it.

    Other installers write no bytecode, and every launch would then parse NumPy and Numba anew.
    """
    environment = os.environ | {
        "NUMBA_CACHE_DIR": str(folder / "numba"),
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
    }
    imports = "import numba, shmreplay; numba.njit(lambda: 0)()"  # Numba imports most on use.
    # Whatever an import compiles must still be left for the cold start.
    elsewhere = environment | {"NUMBA_CACHE_DIR": str(folder / "unused")}
    subprocess.run([sys.executable, "-c", imports], cwd=ROOT, env=elsewhere, check=True)
    return environment


def _launch(environment: dict[str, str], *arguments: str) -> tuple[float, float, int]:
    """A new interpreter's seconds to its first row and to its end, and its count of compiles."""
    command = [sys.executable, "-m", "benchmarks.first_row", *arguments]
    start = perf_counter()
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE) as worker:
        assert worker.stdout is not None
        worker.stdout.readline()
        seconds = perf_counter() - start
        compiled = worker.stdout.readline()
        done = perf_counter() - start
    if worker.returncode:
        raise subprocess.CalledProcessError(worker.returncode, command)
    return seconds, done, int(compiled)
