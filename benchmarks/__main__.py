"""The command line."""

import argparse
import gc
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from benchmarks import archive, chart, report, sections, summary, timing
from benchmarks.run import measure

WIDTH_WHEN_PIPED = 180


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measure shmreplay beside its peers. The tables and the chart cover the "
        "sections run now, and those that earlier runs left in the output folder.",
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
    parser.add_argument("--report", action="store_true", help="measure nothing, only report")
    parser.add_argument(
        "--output", type=Path, help="folder (default: runs/bench, plus -quick and -alone if given)"
    )
    arguments = parser.parse_args(argv)
    for name in arguments.sections:
        if name not in sections.ALL:
            parser.error(f"there is no section {name!r}; choose from {', '.join(sections.ALL)}")
    if arguments.output is None:  # A trial must not replace the figures of a real run.
        trials = [flag for flag in ("quick", "alone") if getattr(arguments, flag)]
        arguments.output = Path("runs", "-".join(["bench", *trials]))
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse(argv)
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = WIDTH_WHEN_PIPED
    timing.keep_freed_memory()
    failed = []
    for name in () if arguments.report else dict.fromkeys(arguments.sections):
        console.print(f"{name} ...", end=" ")
        try:
            results = measure(name, quick=arguments.quick, alone=arguments.alone)
        except Exception:  # The other sections are still worth having.
            traceback.print_exc()
            failed.append(name)
        else:
            archive.save(arguments.output, name, results)
            console.print(f"{results.sections[name].seconds:.0f} s")
        gc.collect()
    publish(arguments.output, console)
    if failed:
        sys.exit(f"Failed, so any figures shown for them are older: {', '.join(failed)}")


def publish(folder: Path, console: Console) -> None:
    results = archive.combine(folder)
    if results is None:
        sys.exit(f"There is no finished section in {folder} to report on.")
    report.show(results, console)
    report.write_json(results, folder / "results.json")
    report.write_markdown(results, folder / "results.md")
    for picture, name in ((chart, "chart.png"), (summary, "summary.png")):
        if not picture.draw(results, folder / name):
            (folder / name).unlink(missing_ok=True)  # It would be another run's.
    console.print(f"Written to {folder}")


if __name__ == "__main__":
    main()
