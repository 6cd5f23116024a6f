"""A program written against a release keeps working: no name, parameter or flag goes or moves."""

import json
from pathlib import Path

import pytest
from support import interface

from shmreplay import cli

RECORDS = sorted((Path(__file__).parent / "fixtures").glob("interface-*.json"))

# Defaults that have changed on purpose, by call and parameter: the released one, and today's.
CHANGED_DEFAULTS = {
    # Axis 0 cut an (84, 84, 4) stack into strips that never repeat. `None` chooses by the shape.
    ("shmreplay.fields_for", "axis"): ("0", "None"),
    ("shmreplay.integrations.sb3.SharedReplayBuffer", "axis"): ("0", "None"),
    # Without a hold, a save beside fast writers lost rows.
    ("shmreplay.ReplayBuffer.save", "hold"): ("False", "True"),
}


def with_changed_defaults(call, parameters):
    def default_now(name, default):
        released, now = CHANGED_DEFAULTS.get((call, name), (default, default))
        return now if default == released else default

    return [[name, kind, default_now(name, default)] for name, kind, default in parameters]


@pytest.fixture(params=RECORDS, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def breaks(old, new):
    """Why a call that was written for the parameters `old` could fail with `new`."""

    def positional(parameters):
        return [name for name, kind, _ in parameters if kind.startswith("POSITIONAL")]

    reasons = [f"{each[0]} is gone or has changed" for each in old if each not in new]
    if positional(new)[: len(positional(old))] != positional(old):
        reasons.append("the order has changed")
    return reasons + [
        f"{name} is new and has no default"
        for name, kind, default in new
        if [name, kind, default] not in old and default is None and not kind.startswith("VAR")
    ]


def test_every_released_name_is_there_and_takes_what_it_took(released):
    faults = {}
    for module in interface.public_modules():
        now = interface.describe(module)
        for name, old in released["names"].items():
            head, _, member = name.removeprefix(f"{module.__name__}.").partition(".")
            if name.startswith(module.__name__) and head not in ("cli", "integrations"):
                old = with_changed_defaults(name, old or [])
                reasons = breaks(old, now[name] or []) if name in now else ["it is gone"]
                faults |= {f"{head}.{member}": reasons} if reasons else {}

    assert faults == {}


def test_every_released_command_has_its_flags(released):
    now = interface.command_line(cli._parser())

    for command, flags in released["commands"].items():
        assert set(flags) <= set(now[command])


@pytest.mark.parametrize(
    "new",
    [
        [["a", "POSITIONAL_OR_KEYWORD", None]],
        [["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "2"]],
        [["a", "POSITIONAL_OR_KEYWORD", None], ["b", "KEYWORD_ONLY", "1"]],
        [["b", "POSITIONAL_OR_KEYWORD", "1"], ["a", "POSITIONAL_OR_KEYWORD", None]],
    ],
    ids=["removed", "other_default", "keyword_only", "reordered"],
)
def test_the_comparison_notices_a_break(new):
    assert breaks([["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]], new)
