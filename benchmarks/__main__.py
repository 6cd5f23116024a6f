"""The command line."""

import argparse
import gc
import importlib
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter

from rich.console import Console

from benchmarks import chart, report, sections, sizes, timing
from benchmarks.run import Run

WIDTH_WHEN_PIPED = 180


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Measure shmreplay beside its peers."
    )
    parser.add_argument(
        "sections",
        nargs="*",
        default=sections.DEFAULT,
        metavar="SECTION",
        help=f"by default {', '.join(sections.DEFAULT)}; on request {', '.join(sections.OPT_IN)}",
    )
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it all runs")
    parser.add_argument(
        "--output", type=Path, default=Path("runs/bench"), help="folder (default: %(default)s)"
    )
    arguments = parser.parse_args(argv)
    known = (*sections.DEFAULT, *sections.OPT_IN)
    for name in arguments.sections:
        if name not in known:
            parser.error(f"there is no section {name!r}; choose from {', '.join(known)}")
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse(argv)
    arguments.output.mkdir(parents=True, exist_ok=True)
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = WIDTH_WHEN_PIPED
    run = Run(sizes.QUICK if arguments.quick else sizes.FULL, alone=arguments.alone)
    if arguments.quick:
        run.results.notes.append("A quick run at tiny sizes: its figures mean nothing.")
    timing.keep_freed_memory()
    try:
        for name in dict.fromkeys(arguments.sections):
            console.print(f"{name} ...", end=" ")
            start = perf_counter()
            importlib.import_module(f"{sections.__name__}.{name}").measure(run)
            gc.collect()
            run.results.section_seconds[name] = seconds = perf_counter() - start
            console.print(f"{seconds:.0f} s")
    except BaseException as error:
        run.results.not_run[f"{name} and later sections"] = repr(error)
        raise
    finally:  # Minutes of finished sections survive a failure or Ctrl-C.
        publish(run, arguments.output, console)


def publish(run: Run, folder: Path, console: Console) -> None:
    report.show(run.results, console)
    report.write_json(run.results, folder / "results.json")
    report.write_markdown(run.results, folder / "results.md")
    if not chart.draw(run.results, folder / "chart.png"):
        (folder / "chart.png").unlink(missing_ok=True)  # It would be another run's.
    console.print(f"Written to {folder}")


if __name__ == "__main__":
    main()
