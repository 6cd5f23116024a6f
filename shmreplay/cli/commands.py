"""One function per command; its docstring is the command's help.

rich and matplotlib are imported by the commands that draw, so the others work without the extra.
"""

import contextlib
import importlib.util
import json
import os
import sys
import time

from shmreplay import checkpoint, kernels
from shmreplay.buffer.access import observe
from shmreplay.cli import blocks
from shmreplay.memory import names
from shmreplay.schema.leaves import Schema
from shmreplay.support import checks


def complain(error: Exception) -> None:
    print(f"shmreplay: {error}", file=sys.stderr)


def ls(directory: names.Directory) -> None:
    """List every block, also dead and damaged ones."""
    checks.optional_module("rich", "cli")
    from shmreplay.cli import tables

    tables.print_listing(blocks.survey(directory), names.resolve(directory))


def info(name: str, directory: names.Directory, as_json: bool) -> None:
    """Describe a buffer or a checkpoint."""
    folder = names.resolve(directory)
    if os.sep not in name and os.path.lexists(os.path.join(folder, names.PREFIX + name)):
        with observe(name, directory) as buffer:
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
    """Watch fill, rows in and out, replay ratio and attached processes."""
    checks.optional_module("rich", "cli")
    from shmreplay.cli import monitor

    with contextlib.suppress(KeyboardInterrupt):  # The usual way to leave.
        monitor.watch(wanted, directory, interval, count)


def show(name: str, directory: names.Directory, output: str | None, rows: int) -> None:
    """Draw sampled frames and the priority histogram into a PNG."""
    checks.optional_module("matplotlib", "cli")
    from shmreplay.cli import picture

    with observe(name, directory) as buffer:
        figure = picture.draw(buffer, rows)
    path = output or f"{name}.png"
    figure.savefig(path, format=None if os.path.splitext(path)[1] else "png")
    print(f"wrote {path}")


def save(name: str, path: str, directory: names.Directory) -> None:
    """Write a checkpoint of a buffer, without pausing its writers."""
    progress = sys.stderr.isatty() and importlib.util.find_spec("tqdm") is not None
    with observe(name, directory) as buffer:
        buffer.save(path, progress=progress)
    print(f"saved {checkpoint.describe(path)['size']:,} rows to {path}")


def rm(wanted: list[str], directory: names.Directory, force: bool) -> int:
    """Remove blocks that nobody is using."""
    status = 0
    for name in wanted:
        try:
            blocks.remove(name, directory, force)
        except (OSError, ValueError) as error:
            complain(error)
            status = 1
        else:
            print(f"removed {name}")
    return status


def warm() -> None:
    """Compile every kernel into Numba's cache, so that no later program waits for that."""
    started = time.monotonic()
    count = kernels.warm_up()
    print(f"{count} kernels are ready, after {time.monotonic() - started:.0f} s")


def clean(directory: names.Directory) -> None:
    """Remove the blocks whose creator was killed, and no others."""
    names.list_names(directory)  # A mistyped directory is an error, not a clean one.
    removed = names.remove_dead(directory)
    print("\n".join(f"removed {name}" for name in removed) or "no dead blocks")
