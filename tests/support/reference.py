"""Writes docs/reference.md from the docstrings: `make reference`."""

import inspect
import re
import textwrap
from pathlib import Path

from support import interface

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
INTRODUCTION = """# Reference

Every public name, as `help()` shows it. `sr` is `shmreplay`. What is not listed here is private.
"""
_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Example):\n", re.M)


def documented():
    """Each public class, function, method and property, under the name that users write."""
    for module in interface.public_modules():
        for name, member in interface.public_objects(module):
            is_code = (
                callable(member) or inspect.isdatadescriptor(member) or hasattr(member, "__get__")
            )
            is_plumbing = name.endswith("__") and not name.endswith("__call__")
            if is_code and not is_plumbing and not inspect.ismemberdescriptor(member):
                yield name, member


def sections(member):
    """A docstring's free text under "", and each of its sections under its title."""
    text, *rest = _SECTION.split(inspect.getdoc(member) or "")
    return {"": text.strip()} | {
        title: textwrap.dedent(body).strip()
        for title, body in zip(rest[::2], rest[1::2], strict=True)
    }


def entries(section):
    """The `name: text` items of a section."""
    return dict(" ".join(item.split()).split(": ", 1) for item in re.split(r"\n(?=\S)", section))


def _signature(name, member):
    if interface.parameters(name, member) is None:
        return ""
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(member).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(bare)).replace("'", '"')


def _describe(name, member):
    short = name.replace("shmreplay.integrations.", "").removeprefix("shmreplay.")
    is_member = not inspect.isclass(member) and any(part[0].isupper() for part in short.split("."))
    yield f"{'###' if is_member else '##'} `{short}`"
    if signature := _signature(name, member):
        call = (
            short if is_member else name.replace("shmreplay.", "sr.", name.count(".") == 1)
        ) + signature
        yield f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```"
    for title, text in sections(member).items():
        if title in ("Args", "Attributes", "Raises"):
            lead = "Raises " * (title == "Raises")
            items = (f"- {lead}`{key}`: {value}" for key, value in entries(text).items())
            yield "\n".join(textwrap.fill(item, 100, subsequent_indent="  ") for item in items)
        elif title == "Example":
            yield f"```pycon\n{text}\n```"
        else:
            yield textwrap.fill(f"{title}: {text}", 100) if title else text


def page():
    parts = (part for name, member in documented() for part in _describe(name, member))
    return "\n".join([INTRODUCTION, "\n\n".join(parts), ""])


if __name__ == "__main__":
    PAGE.write_text(page())
