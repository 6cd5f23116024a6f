"""The one walker for nested values: fields, rows, batches, observations and weights.

A branch is a mapping. With `tuples=True` a tuple is one too, with the names "0", "1", ...
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

Path = tuple[str, ...]


def leaves(value: Any, path: Path = (), *, tuples: bool = False) -> Iterator[tuple[Path, Any]]:
    """Each leaf in order, after the names that lead to it. Names become strings."""
    if isinstance(value, Mapping) or (tuples and isinstance(value, tuple)):
        for name, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(part, (*path, str(name)), tuples=tuples)
    else:
        yield path, value


def nest(items: Iterable[tuple[Path, Any]]) -> Any:
    """The inverse of `leaves`, in plain dicts."""
    root: dict[str, Any] = {}
    for path, value in items:
        if not path:
            return value
        node = root
        for name in path[:-1]:
            node = node.setdefault(name, {})
        node[path[-1]] = value
    return root


def map_leaves(function: Callable[[Any], Any], value: Any, *, tuples: bool = False) -> Any:
    return nest((path, function(leaf)) for path, leaf in leaves(value, tuples=tuples))


def at(value: Any, path: Path) -> Any:
    for name in path:
        value = value[name]
    return value
