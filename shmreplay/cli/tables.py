"""The tables of `ls` and `info`."""

from typing import Any

from rich import filesize
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from shmreplay.cli import blocks
from shmreplay.schema.fields import Field, Frames
from shmreplay.schema.leaves import Schema
from shmreplay.support.text import printable

_STATE_STYLES = {blocks.LIVE: "green", blocks.PERSISTENT: "cyan", blocks.DEAD: "yellow"}
_PIPE_WIDTH = 1000


def new_console() -> Console:
    """Names are not markup, and a program that reads the output wants each line whole."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def new_table(*columns: str | Column) -> Table:
    """A table that folds what does not fit: a name or number cut short would mislead."""
    table = Table(*columns, box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    return table


def numbers(header: str) -> Column:
    return Column(header, justify="right")


def print_listing(found: list[blocks.Found], folder: str) -> None:
    console = new_console()
    if not found:
        console.print(f"no blocks in {printable(folder)}")
        return
    table = new_table(
        "NAME", "KIND", "STATE", *map(numbers, ("ROWS", "CAPACITY", "SIZE", "HANDLES"))
    )
    for block in found:
        rows, capacity, handles = (
            f"{block.stats[key]:,}" if block.stats else "-"
            for key in ("size", "capacity", "handles")
        )
        state = Text(block.state, _STATE_STYLES.get(block.state, "red"))
        size = filesize.decimal(block.file.st_size)
        kind = printable(block.kind or "-")
        table.add_row(printable(block.name), kind, state, rows, capacity, size, handles)
    console.print(table)
    notes = [block.problem for block in found if block.problem]
    if any(block.state == blocks.DEAD for block in found):
        notes.append("`shmreplay clean` removes dead blocks.")
    if notes:
        console.print("", *map(printable, notes), sep="\n", style="dim")


def print_details(title: str, stats: dict[str, Any], schema: Schema) -> None:
    facts = new_table(Column(style="bold"), "")
    facts.show_header = False
    facts.add_row("name", printable(title))
    for key, value in stats.items():
        if key != "name":
            facts.add_row(key, _fact(key, value, stats))
    fields = new_table("FIELD", "SHAPE", "DTYPE", "OPTIONS")
    for leaf in schema.leaves:
        field = leaf.field
        fields.add_row(printable(leaf.label), str(field.shape), field.dtype.name, _options(field))
    new_console().print(facts, "", fields)


def _options(field: Field) -> str:
    if not isinstance(field, Frames):
        return "mutable=True" if field.mutable else ""
    room = "compress=True" if field.compress else f"spare={field.spare:g}"
    return f"stack={field.stack}, axis={field.axis}, {room}"


def _fact(key: str, value: Any, stats: dict[str, Any]) -> str:
    match key, value:
        case "size", _:
            return f"{value:,} ({value / stats['capacity']:.1%} full)"
        case "nbytes", int():
            return f"{value:,} ({filesize.decimal(value)})"
        case "priority", None:
            return "uniform"
        case _, None | []:
            return "none"
        case _, bool():
            return "yes" if value else "no"
        case _, int():
            return f"{value:,}"
        case _, float():
            return f"{value:,.2f}"
        case _, list():
            return " ".join(map(str, value))
        case _, dict():
            options = ", ".join(f"{k}={v!r}" for k, v in value.items() if k != "kind")
            return f"{value['kind']}({options})" if "kind" in value else options
    return printable(str(value))
