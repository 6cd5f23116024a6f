"""The public names of the package and their parameters, as plain data."""

import importlib
import inspect

MODULES = ("shmreplay", "shmreplay.cli")
INTEGRATIONS = ("d4rl", "distributed", "minari", "sb3", "torchrl")
# Users get these from a call, and never construct them.
MADE_ELSEWHERE = ("Batch", "Collector", "Reader", "Writer")
PROTOCOLS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__next__")


def public_modules():
    """Those that can be imported here: Minari needs Python 3.11."""
    for name in (*MODULES, *(f"shmreplay.integrations.{name}" for name in INTEGRATIONS)):
        try:
            yield importlib.import_module(name)
        except ImportError:
            continue


def public_objects(module):
    """Each exported object under its full name, and the members that we define for a class."""
    for name in module.__all__:
        exported = getattr(module, name)
        yield f"{module.__name__}.{name}", exported
        if inspect.isclass(exported):
            ours = [kind for kind in exported.__mro__ if kind.__module__.startswith("shmreplay")]
            for member in dict.fromkeys(member for kind in ours for member in vars(kind)):
                if not member.startswith("_") or member in PROTOCOLS:
                    yield f"{module.__name__}.{name}.{member}", getattr(exported, member)


def parameters(name, member):
    """A call's parameters as `[name, kind, default]`, or `None` for what users do not call."""
    last = name.rpartition(".")[2]
    is_error = inspect.isclass(member) and issubclass(member, Exception)
    if not callable(member) or is_error or last in MADE_ELSEWHERE or last == "__exit__":
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(member).parameters.values()
        if each.name != "self"
    ]


def describe(module):
    return {name: parameters(name, member) for name, member in public_objects(module)}


def command_line(parser):
    """The flags of each command."""
    (commands,) = parser._subparsers._group_actions
    return {name: sorted(each._option_string_actions) for name, each in commands.choices.items()}
