"""`make gpu`: the CUDA tests and benchmarks, and the scaling of writers, in one report.

It needs only NumPy, Numba, multiprocess, torch and pytest, and no install of the package.
Where ALE and TensorBoard are installed, it also times the Rainbow example.
"""

import argparse
import signal
import subprocess
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import NoReturn

from benchmarks import machine, report, timing
from benchmarks.results import Conditions, Results
from benchmarks.run import measure

ROOT = Path(__file__).parents[1]
SECTIONS = ("transfer", "loader", "writers", "rainbow")
MARKERS = "cuda or in_place_of_cuda"

# What is not done by then is given up and reported, so that the whole takes under 8 minutes.
TEST_SECONDS = 240
TOTAL_SECONDS = 450
LAST_TEST_LINES = 300


class OutOfTime(BaseException):
    """Not an `Exception`, which the code that it interrupts might catch."""


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it all runs")
    parser.add_argument("--output", type=Path, default=Path("runs", "gpu.md"), help="the report")
    arguments = parser.parse_args(argv)
    deadline = monotonic() + TOTAL_SECONDS
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    installed = {name: x for name, x in machine.versions().items() if x != machine.NOT_INSTALLED}
    results = Results(Conditions(versions=installed, quick=arguments.quick))
    device = describe_device()
    print(device, "tests ...", sep="\n", flush=True)
    passed, test_output = run_tests()

    def write_report() -> str:
        """After every part, so that a crash of the driver leaves what is known."""
        tests = f"`pytest -m '{MARKERS}'` {'passed' if passed else 'FAILED'}."
        blocks = ["# make gpu", device, "## Tests", tests, f"```\n{test_output}\n```"]
        text = "\n\n".join([*blocks, report.markdown(results)])
        arguments.output.write_text(text, encoding="utf-8")
        return text

    timing.keep_freed_memory()
    for name in SECTIONS:
        write_report()
        print(f"{name} ...", flush=True)
        run_section(name, results, deadline - monotonic())
    print(f"\n{write_report()}\nWritten to {arguments.output}")
    if not passed or results.not_run:
        sys.exit(f"Failed: {', '.join(['tests'] * (not passed) + list(results.not_run))}")


def describe_device() -> str:
    import torch  # Not at the top, where each writer process would import it too.

    if torch.cuda.is_available():
        return f"On {torch.cuda.get_device_name()}, with CUDA {torch.version.cuda}."
    return (
        f"torch {torch.__version__} finds no GPU here. The same tests and benchmarks ran on the "
        "CPU, so this report says nothing about CUDA."
    )


def run_tests() -> tuple[bool, str]:
    """Whether they passed, and the end of what pytest printed."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--color=no", "-m", MARKERS]
    command += ["-o", f"faulthandler_timeout={TEST_SECONDS // 2}"]  # Shows where a test hangs.
    try:
        done = subprocess.run(
            command,
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=TEST_SECONDS,
        )
        passed, output = done.returncode == 0, done.stdout
    except subprocess.TimeoutExpired as expired:
        passed, output = False, (expired.stdout or b"") + b"\nStopped after %d s." % TEST_SECONDS
    return passed, "\n".join(output.decode(errors="replace").splitlines()[-LAST_TEST_LINES:])


def run_section(name: str, results: Results, seconds: float) -> None:
    def give_up(*_: object) -> NoReturn:
        raise OutOfTime(f"the run's {TOTAL_SECONDS} s were over")

    previous = signal.signal(signal.SIGALRM, give_up)
    try:
        signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-3))
        results.add(measure(name, quick=results.conditions.quick, alone=True))
    except (Exception, OutOfTime) as error:  # The other sections are still worth having.
        traceback.print_exc()
        results.not_run[f"section {name}"] = f"{type(error).__name__}: {error}"
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


if __name__ == "__main__":
    main()
