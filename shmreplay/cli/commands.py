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
from shmreplay.cli import blocks
from shmreplay.kernels.jit import Kernel
from shmreplay.memory import files, names
from shmreplay.schema.leaves import Schema
from shmreplay.support import checks
from shmreplay.support.text import printable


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
