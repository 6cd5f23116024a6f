"""The `shmreplay` command: its arguments, and how errors end it."""

import argparse
import math
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import NoReturn

from shmreplay import __version__
from shmreplay.cli import commands
from shmreplay.errors import ReplayError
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
            warnings.showwarning = lambda message, *_: commands.complain(f"warning: {message}")
            status = command(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `shmreplay top | head`. The exit must not flush again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (ReplayError, OSError, ValueError, ImportError, MemoryError) as error:
        commands.complain(str(error))
        return 1
    return status or 0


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

    add("ls", commands.ls)

    info = add("info", commands.info)
    info.add_argument("name", metavar="NAME", help="a buffer's name, or a checkpoint's path")
    info.add_argument("--json", dest="as_json", action="store_true", help="print stats() as JSON")

    top = add("top", commands.top)
    top.add_argument("wanted", metavar="NAME", nargs="*", help="buffers to watch (default: all)")
    top.add_argument(
        "-i", "--interval", type=_seconds, default=1.0, help="seconds between views (default: 1)"
    )
    top.add_argument("-n", "--count", type=_count, help="stop after this many views")

    show = add("show", commands.show)
    show.add_argument("name", metavar="NAME")
    show.add_argument("-o", "--output", metavar="FILE", help="the picture (default: NAME.png)")
    show.add_argument(
        "--rows",
        type=int,
        choices=range(1, 33),
        default=8,
        metavar="1..32",
        help="how many rows to sample (default: 8)",
    )

    save = add("save", commands.save)
    save.add_argument("name", metavar="NAME")
    save.add_argument("path", metavar="FILE", help="the checkpoint, replaced atomically")
    save.add_argument(
        "--hold",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="whether writers wait rather than overwrite an unsaved row",
    )

    rm = add("rm", commands.rm)
    rm.add_argument("wanted", metavar="NAME", nargs="+")
    rm.add_argument("-f", "--force", action="store_true", help="also if in use or not understood")

    add("clean", commands.clean)
    warm = subparsers.add_parser(
        "warm", help=commands.warm.__doc__, description=commands.warm.__doc__
    )
    warm.set_defaults(command=commands.warm)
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
