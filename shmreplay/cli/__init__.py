"""The `shmreplay` command. Each of its commands is a function, whose docstring is its help.

rich and matplotlib are imported by the commands that draw, so the others work without the extra.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import NoReturn

from shmreplay import __version__, checkpoint, kernels
from shmreplay.cli import blocks
from shmreplay.errors import ReplayError
from shmreplay.kernels.jit import Kernel
from shmreplay.memory import files, names
from shmreplay.schema.leaves import Schema
from shmreplay.support import checks
from shmreplay.support.text import printable

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, as `shmreplay` does in a shell.

    Args:
        argv: The words after `shmreplay`. By default those of this program.

    Returns:
        The exit status: 0, or 1 after an error, which is printed.

    Raises:
        SystemExit: After `--help` or `--version`, or with status 2 for bad arguments.
    """
    arguments = vars(_parser().parse_args(argv))
    command = arguments.pop("command")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: complain(f"warning: {message}")
            status = command(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `shmreplay top | head`. The exit must not flush again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (ReplayError, OSError, ValueError, ImportError, MemoryError) as error:
        complain(str(error))
        return 1
    return status or 0


def complain(message: str) -> None:
    """Print an error or a warning, whose advice may be worded for Python."""
    print(
        f"shmreplay: {printable(message.replace('out hold=False', 'out --no-hold'))}",
        file=sys.stderr,
    )


def ls(directory: names.Directory) -> None:
    """List every block, also dead and damaged ones."""
    checks.optional_module("rich", "cli")
    from shmreplay.cli import tables

    tables.print_listing(blocks.survey(directory), names.resolve(directory))


def info(name: str, directory: names.Directory, as_json: bool) -> None:
    """Describe a buffer or a checkpoint."""
    folder = names.resolve(directory)
    if os.sep not in name and os.path.lexists(os.path.join(folder, names.PREFIX + name)):
        with blocks.observe(name, directory) as buffer:
            stats, schema = buffer.stats(), Schema(buffer.fields)
    elif os.path.isfile(name):
        stats = checkpoint.describe(name)
        schema = Schema(stats.pop("fields"))
    else:
        raise FileNotFoundError(
            f"no buffer named {name!r} is in {folder}, and no checkpoint is at "
            f"{os.path.abspath(name)}. `shmreplay ls` lists buffers; -d DIR looks elsewhere."
        )
    if as_json:
        print(json.dumps(stats, indent=2))
        return
    checks.optional_module("rich", "cli")
    from shmreplay.cli import tables

    tables.print_details(name, stats, schema)


def top(wanted: list[str], directory: names.Directory, interval: float, count: int | None) -> None:
    """Watch fill, rows in and out, replay ratio, and what each process does."""
    checks.optional_module("rich", "cli")
    from shmreplay.cli import monitor

    with contextlib.suppress(KeyboardInterrupt):  # The usual way to leave.
        monitor.watch(wanted, directory, interval, count)


def show(name: str, directory: names.Directory, output: str | None, rows: int) -> None:
    """Draw sampled frames and the priority histogram into a PNG."""
    checks.optional_module("matplotlib", "cli")
    from shmreplay.cli import picture

    with blocks.observe(name, directory) as buffer:
        figure = picture.draw(buffer, rows)
    path = output or f"{name}.png"
    figure.savefig(path, format=None if os.path.splitext(path)[1] else "png")
    print(f"wrote {printable(path)}")


def save(name: str, path: str, directory: names.Directory, hold: bool) -> None:
    """Write a checkpoint of a buffer while its writers go on."""
    progress = sys.stderr.isatty() and importlib.util.find_spec("tqdm") is not None
    with blocks.observe(name, directory) as buffer:
        rows = buffer.save(path, progress=progress, hold=hold)
    print(f"saved {rows:,} rows to {printable(path)}")


def rm(wanted: list[str], directory: names.Directory, force: bool) -> int:
    """Remove blocks that nobody is using."""
    status = 0
    for name in wanted:
        try:
            blocks.remove(name, directory, force)
        except (OSError, ValueError) as error:
            complain(str(error))
            status = 1
        else:
            print(f"removed {name}")
    return status


def warm() -> None:
    """Compile every kernel into Numba's cache, so that no later program waits for that."""
    started = time.monotonic()
    count = kernels.warm_up()
    folders = [x.dispatcher.stats.cache_path for x in kernels.everything() if isinstance(x, Kernel)]
    if None in folders:
        raise OSError(
            "the kernels could not be kept, since Numba found no folder to write to. Set "
            "NUMBA_CACHE_DIR to one, here and for the programs that follow."
        )
    folder = printable(os.path.commonpath(folders))
    print(f"{count} kernels are ready in {folder}, after {time.monotonic() - started:.0f} s")


def clean(directory: names.Directory) -> None:
    """Remove the blocks and half-made files whose maker was killed, and no others."""
    names.list_names(directory)  # A mistyped directory is an error, not a clean one.
    drafts = sorted(files.remove_drafts(names.resolve(directory)))
    removed = [*map(printable, names.remove_dead(directory))]
    removed += [f"the half-made file {printable(draft)}" for draft in drafts]
    print("\n".join(f"removed {each}" for each in removed) or "no dead blocks")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # It may quote an argument.


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="shmreplay", description="Look at, save and remove shared replay buffers."
    )
    parser.add_argument("--version", action="version", version=f"shmreplay {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)

    def add(name: str, command: Callable[..., int | None]) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.add_argument(
            "-d", "--directory", metavar="DIR", help="the buffers' directory= (default: /dev/shm)"
        )
        subparser.set_defaults(command=command)
        return subparser

    add("ls", ls)

    subparser = add("info", info)
    subparser.add_argument("name", metavar="NAME", help="a buffer's name, or a checkpoint's path")
    subparser.add_argument(
        "--json", dest="as_json", action="store_true", help="print stats() as JSON"
    )

    subparser = add("top", top)
    subparser.add_argument(
        "wanted", metavar="NAME", nargs="*", help="buffers to watch (default: all)"
    )
    subparser.add_argument(
        "-i", "--interval", type=_seconds, default=1.0, help="seconds between views (default: 1)"
    )
    subparser.add_argument("-n", "--count", type=_count, help="stop after this many views")

    subparser = add("show", show)
    subparser.add_argument("name", metavar="NAME")
    subparser.add_argument("-o", "--output", metavar="FILE", help="the picture (default: NAME.png)")
    subparser.add_argument(
        "--rows",
        type=int,
        choices=range(1, 33),
        default=8,
        metavar="1..32",
        help="how many rows to sample (default: 8)",
    )

    subparser = add("save", save)
    subparser.add_argument("name", metavar="NAME")
    subparser.add_argument("path", metavar="FILE", help="the checkpoint, replaced atomically")
    subparser.add_argument(
        "--hold",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="whether writers wait rather than overwrite an unsaved row",
    )

    subparser = add("rm", rm)
    subparser.add_argument("wanted", metavar="NAME", nargs="+")
    subparser.add_argument(
        "-f", "--force", action="store_true", help="also if in use or not understood"
    )

    add("clean", clean)
    subparser = subparsers.add_parser("warm", help=warm.__doc__, description=warm.__doc__)
    subparser.set_defaults(command=warm)
    return parser


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86_400:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most 86400 seconds, got {text!r}")
    return seconds


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)
