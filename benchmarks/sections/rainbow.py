"""A short run of the Rainbow example's 200m preset: its speed, and how long its learner waits."""

import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from benchmarks.run import Run

ROOT = Path(__file__).parents[2]
NEEDS = ("ale_py", "gymnasium", "tensorboard")
ALWAYS = "--preset=200m --game=pong --final-games=0"
ON_A_GPU = "--frames=400000 --capacity=100000 --cache-gb=1"
TINY = (
    "--frames=720 --min-size=100 --capacity=1000 --cache-gb=0.01 "
    "--collectors=1 --envs=2 --batch-size=16 --hidden=32"
)
SECONDS_TO_STOP = 15


def measure(run: Run) -> None:
    if missing := [name for name in NEEDS if not find_spec(name)]:
        run.results.notes.append(f"The Rainbow example was left out: no {', '.join(missing)}.")
        return
    import torch

    full = torch.cuda.is_available() and not run.results.conditions.quick
    options = f"{ALWAYS} {ON_A_GPU if full else TINY}"
    result = run_example(options)
    work = "Rainbow's 200m preset" if full else "Rainbow's 200m preset at tiny sizes"
    run.record(f"{work}, training", "frames/s", [result["speed/frames_per_second"]])
    run.record(f"{work}, time that the learner waits", "%", [100 * result["speed/waiting_share"]])
    run.results.notes.append(
        f"Rainbow ran as `examples/atari_rainbow.py {options}`, and was timed from its first "
        "update. A step is four frames. The learner's waits include those for the collectors."
    )


def run_example(options: str) -> dict[str, float]:
    command = [sys.executable, str(ROOT / "examples" / "atari_rainbow.py"), *options.split()]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        child = subprocess.Popen(
            [*command, f"--dir={folder}"], env=os.environ | {"PYTHONPATH": path}
        )
        try:
            if child.wait():
                raise subprocess.CalledProcessError(child.returncode, command)
        finally:  # When time runs out, SIGTERM lets it end its collectors and free its memory.
            child.terminate()
            try:
                child.wait(SECONDS_TO_STOP)
            finally:
                child.kill()
        result: dict[str, float] = json.loads(Path(folder, "result.json").read_text())
    return result
